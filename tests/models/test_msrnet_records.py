"""Tests of MSRNet against tensors recorded from the authors' code. Run pytest with -s to see the errors.

`Numerics.activate` keeps matmuls in float32 on a GPU, where the default is TF32.
"""

import jax
import numpy as np
import pytest

from msrnet_jax.config import resolve_config
from msrnet_jax.data.batch import Batch
from msrnet_jax.distributed import sharding
from msrnet_jax.models import normalise
from msrnet_jax.ops.precision import Numerics
from msrnet_jax.training.compiled import compile_step, make_trainer
from msrnet_jax.training.recipe import make_hyperparams
from reference import EVALUATION_RECORDS, TRAINING_RECORDS, Record


@pytest.mark.parametrize(("source", "preset"), EVALUATION_RECORDS)
def test_stages_and_logits_match_record(source, preset):
    check_stages(Record(source, preset), Numerics())


@pytest.mark.sweep
def test_stages_and_logits_match_record_with_packed_views_and_kernels():
    check_stages(Record("portable", "msrnet_pvt_v2_b0"), Numerics(reference_switches=()))


def check_stages(record, numerics):
    @jax.jit
    def run_model(weights, views):
        model = record.abstract.bind(weights)
        model.eval()
        return model([normalise(view) for view in views])

    with numerics.activate():
        outputs = run_model(record.weights, record.views)
    errors = record.compute_stage_errors(outputs)
    print(f"logits {errors['logits']:.1e}, worst stage {max(errors.values()):.1e}")
    assert max(errors.values()) <= record.get_tolerance("eval_logits", 1e-4), errors


@pytest.mark.parametrize(("source", "preset"), TRAINING_RECORDS)
def test_training_step_matches_record(source, preset):
    check_training_step(Record(source, preset), Numerics())


@pytest.mark.sweep
def test_training_step_matches_record_with_packed_views_and_kernels():
    # On a CPU, the MLP's backward kernel is too slow to compile for a complete model.
    reference_switches = ("mlp",) if jax.default_backend() == "cpu" else ()
    check_training_step(Record("portable", "msrnet_pvt_v2_b0"), Numerics(reference_switches=reference_switches))


def check_training_step(record, numerics):
    trainer = make_trainer(record.config, sharding.make_mesh())
    batch = Batch(record.views, record["input/mask"])

    inputs = (*trainer.split_weights(record.weights), batch, record["train/progress"], jax.random.key(0))
    with numerics.activate():
        results = jax.jit(jax.grad(trainer.loss_fn, has_aux=True))(*inputs)
    gradients, (losses, statistics, logits) = jax.device_get(results)

    to_pytorch = record.layout.to_pytorch
    record.check_training_step(losses["loss"], jax.nn.sigmoid(logits), to_pytorch(gradients), to_pytorch(statistics))


@pytest.mark.sweep
def test_nine_training_steps_match_recorded_losses():
    record = Record("real", "msrnet_pvt_v2_b0")
    config = resolve_config(record.config, {"train.steps": 9, "train.batch_size": 4})
    mesh = sharding.make_mesh()
    trainer = make_trainer(config, mesh)
    hyperparams = make_hyperparams(config, 4)
    state = sharding.replicate(trainer.init(record.weights, hyperparams), mesh)
    losses = []
    for _ in range(9):
        batch = Batch(record.views, record["input/mask"])
        state, metrics = compile_step(trainer, config).run(state, batch, hyperparams)
        losses.append(float(metrics["loss"]))

    print(f"worst step {np.abs(losses / record['recipe/losses'] - 1).max():.1e}")
    np.testing.assert_allclose(losses, record["recipe/losses"], rtol=1.5e-2)
    unchanged = {name for name, value in state.weights.items() if np.array_equal(value, record.weights[name])}
    assert unchanged >= {name for name in record.weights if name.startswith("backbone.stages.0.embed.")}
    assert "backbone.stages.1.embed.conv.kernel" not in unchanged
