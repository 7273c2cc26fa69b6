"""Sharding, gradient accumulation, rematerialization and parameter groups, and lowering for other hardware."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import msrnet_jax
from helpers import ROOT, SMALL_CONFIG, TINY_ARGUMENTS, have_same_weights, read_losses, start_cli, wait_for_exit
from msrnet_jax.cli.arguments import split_overrides
from msrnet_jax.config import resolve_config
from msrnet_jax.distributed import sharding
from msrnet_jax.measurement import compute_relative_error
from msrnet_jax.testing import make_sample_batch
from msrnet_jax.training import compiled
from msrnet_jax.training.initialization import make_initial_weights
from msrnet_jax.training.step import accumulate_gradients

pytestmark = pytest.mark.slow
sweep = pytest.mark.sweep

TINY_OVERRIDES = split_overrides(TINY_ARGUMENTS)[1]
FORCED_KERNELS = {"run.fast_forms": "mlp,layer_norm,packing"}


def describe_steps(platforms, source, overrides, device_count):
    command = [sys.executable, ROOT / "tests/support/lower_step.py", platforms, source, json.dumps(overrides)]
    result = subprocess.run(
        command, env=os.environ | {"JAX_NUM_CPU_DEVICES": str(device_count)}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("source", "size", "has_cudnn_attention"),
    [
        pytest.param("msrnet_pvt_v2_nano", 352, True, marks=sweep),
        pytest.param("atdmnet_pvt_v2_nano", 448, True, marks=sweep),
        pytest.param(f"{ROOT}/configs/pod.py", 384, True, marks=sweep),
        ("scout_dinov2_nano", 392, True),
        pytest.param("atdmnet_res2net50", 448, False, marks=sweep),
    ],
)
def test_step_lowers_for_16_tpus_and_gpus_with_their_implementations(source, size, has_cudnn_attention):
    overrides = {"image_size": size, "precision": "bfloat16", "train.batch_size": 32, "run.deterministic": True}
    tpu, cuda = describe_steps("tpu,cuda", source, overrides, device_count=16)
    assert tpu == {
        "device_count": 16,
        "has_grouped_convolution": "scout" not in source,
        "has_loop": False,
        "has_cudnn_attention": False,
        "max_kernel_tokens": 0,
    }
    assert cuda == tpu | {"has_cudnn_attention": has_cudnn_attention}


@sweep
@pytest.mark.parametrize("parallelism", ["jit", "pmap"])
def test_pallas_kernels_get_one_batch_shard_on_16_gpus(parallelism):
    overrides = {"image_size": 96, "precision": "bfloat16", "train.batch_size": 32, "train.parallelism": parallelism}
    (cuda,) = describe_steps("cuda", "msrnet_pvt_v2_b0", overrides | FORCED_KERNELS, device_count=16)
    assert cuda["device_count"] == 16
    assert cuda["max_kernel_tokens"] == 2 * (48**2 + 24**2 + 36**2)
    assert not cuda["has_grouped_convolution"]


@pytest.mark.parametrize(
    ("source", "overrides"),
    [
        pytest.param("msrnet_pvt_v2_nano", TINY_OVERRIDES | FORCED_KERNELS, marks=sweep),
        pytest.param("msrnet_pvt_v2_nano", TINY_OVERRIDES, marks=sweep),
        (SMALL_CONFIG, {"train.batch_size": 8, "train.accumulate": 2, "run.recompute": True}),
        pytest.param("atdmnet_pvt_v2_nano", {"image_size": 64}, marks=sweep),
    ],
)
def test_all_reduce_is_the_only_collective(source, overrides):
    (collectives,) = describe_steps("cpu", source, overrides, device_count=4)
    assert collectives.keys() == {"all-reduce"}


def test_pmap_equals_jit_on_one_device(small_command, small_run, run_cli, tmp_path):
    assert run_cli(*small_command, "--workdir", tmp_path, "--config.train.parallelism=pmap").code == 0
    assert have_same_weights(tmp_path, small_run)


@sweep
def test_pmap_trains_with_per_device_batch_norm(small_command, run_cli, tmp_path):
    command = [
        *small_command,
        "--config.train.batch_size=8",
        "--config.train.steps=200",
        "--config.model.drop_path=0",
        "--config.train.augmentation=none",
        "--config.train.schedule=constant",
        "--config.run.checkpoint_every=200",
    ]
    wait_for_exit(start_cli(*command, "--config.train.parallelism=pmap", "--workdir", tmp_path / "pmap", devices=4))
    run_cli(*command, "--workdir", tmp_path / "jit")
    pmap_losses, jit_losses = ([loss for _, loss in read_losses(tmp_path / name)] for name in ("pmap", "jit"))
    assert np.mean(pmap_losses[-5:]) < 0.8 * pmap_losses[0]
    assert 1e-5 < abs(pmap_losses[0] / jit_losses[0] - 1) < 0.1


def test_recompute_changes_only_rounding(small_command, small_run, run_cli, tmp_path):
    assert run_cli(*small_command, "--workdir", tmp_path, "--config.run.recompute=True").code == 0
    actual, expected = (load_file(directory / "weights.safetensors") for directory in (tmp_path, small_run))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-4), actual, expected)


def test_accumulation_equals_sequential_microbatches():
    config = resolve_config(SMALL_CONFIG, {"model.drop_path": 0.0})
    trainer = compiled.make_trainer(config, sharding.make_mesh())
    params, buffers = trainer.split_weights(make_initial_weights(config))
    batch, progress, key = make_sample_batch([], config.views, 4), 0.5, jax.random.key(0)
    compute_grads = jax.jit(trainer.compute_gradients)

    actual = jax.jit(accumulate_gradients(compute_grads, 2))(params, buffers, batch, progress, key)

    first = compute_grads(params, buffers, jax.tree.map(lambda x: x[0::2], batch), progress, key)
    second = compute_grads(params, buffers | first.statistics, jax.tree.map(lambda x: x[1::2], batch), progress, key)
    expected = jax.tree.map(lambda x, y: (x + y) / 2, first, second)._replace(statistics=second.statistics)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-6), actual, expected)


def test_batch_norm_rejects_one_image_per_microbatch(small_command, run_failing_cli, tmp_path):
    error = run_failing_cli(*small_command, "--workdir", tmp_path, "--config.train.accumulate=4")
    assert "train.batch_size=4 and train.accumulate=4 give 1" in error
    process = start_cli(*small_command, "--workdir", tmp_path, "--config.train.parallelism=pmap", devices=4)
    assert "on 4 devices with train.parallelism=pmap give 1" in wait_for_exit(process, code=1)


def test_run_resumes_with_and_without_parameter_groups(train_dataset, small_run, tmp_path, monkeypatch):
    """A run that moves between an accelerator and a CPU does this."""

    def train_until(last_step, ungrouped_platforms):
        def stop_at_last_step(step, metrics):
            if step == last_step:
                raise KeyError

        monkeypatch.setattr(compiled, "UNGROUPED_PLATFORMS", ungrouped_platforms)
        with suppress(KeyError):
            msrnet_jax.train(SMALL_CONFIG, train_dataset, tmp_path, callback=stop_at_last_step)

    train_until(4, ungrouped_platforms=())
    train_until(8, ungrouped_platforms=("cpu",))
    train_until(None, ungrouped_platforms=())
    actual, expected = (load_file(directory / "weights.safetensors") for directory in (tmp_path, small_run))
    assert compute_relative_error(actual, expected) < 1e-5
