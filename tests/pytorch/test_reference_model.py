"""The PyTorch reference models against tensors recorded from the authors' code."""

import numpy as np
import pytest
import torch

from msrnet_jax.config import resolve_config
from msrnet_jax.data.batch import Batch
from msrnet_jax.images.postprocess import sigmoid
from msrnet_jax.pytorch.compare import compute_reference_gradients, compute_reference_outputs
from msrnet_jax.pytorch.reference_model import ReferenceModel
from msrnet_jax.pytorch.training import ReferenceTrainer, compute_loss
from msrnet_jax.training.recipe import get_recipe, make_hyperparams
from reference import EVALUATION_RECORDS, RECORDS_DIRECTORY, TRAINING_RECORDS, Record


@pytest.mark.parametrize(("source", "preset"), EVALUATION_RECORDS)
def test_stages_and_logits_match_record(source, preset):
    record = Record(source, preset)
    errors = record.compute_stage_errors(
        compute_reference_outputs(ReferenceModel(record.config, record.weights), record.views)
    )
    assert max(errors.values()) <= record.get_tolerance("eval_logits", 1e-4), errors


@pytest.mark.parametrize(("source", "preset"), TRAINING_RECORDS)
def test_loss_gradients_and_statistics_match_record(source, preset):
    record = Record(source, preset)
    model = ReferenceModel(record.config, record.weights)
    batch = Batch(record.views, record["input/mask"])
    loss, gradients, logits = compute_reference_gradients(model, batch, record["train/progress"])
    state = record.layout.to_pytorch(model.to_flax_layout(model.network.state_dict()))
    record.check_training_step(loss, sigmoid(logits), record.layout.to_pytorch(gradients), state)


@pytest.mark.sweep
def test_nine_step_loss_curve_matches_record():
    record = Record("real", "msrnet_pvt_v2_b0")
    config = resolve_config(record.config, {"train.steps": 9})
    trainer = ReferenceTrainer(ReferenceModel(config, record.weights), make_hyperparams(config, 8))
    *views, target = trainer.model.to_tensors([*record.views, record["input/mask"]])
    np.testing.assert_allclose([trainer.step(views, target) for _ in range(9)], record["recipe/losses"], rtol=1.5e-2)


@pytest.mark.parametrize(("loss", "variant"), [("weighted_bce_iou", "weighted"), ("bce_iou", "as_released")])
def test_structure_loss_gradient_matches_record(loss, variant):
    record = np.load(RECORDS_DIRECTORY / "atdmnet/structure_loss.npz")
    logits = torch.tensor(record["input"], requires_grad=True)
    recipe = get_recipe(resolve_config("atdmnet_resnet50", {"train.loss": loss}))
    compute_loss(recipe, [logits], torch.tensor(record["mask"]).movedim(1, -1), 0).backward()
    np.testing.assert_allclose(logits.grad, record[f"grad_input_{variant}"], rtol=1e-4, atol=1e-9)
