"""Fault injection tests: no fault may corrupt the training state or lose a saved checkpoint."""

import os
import random
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import (
    ROOT,
    SMALL_CONFIG,
    count_logged_steps,
    have_same_weights,
    read_log,
    read_losses,
    start_cli,
    wait_for_exit,
    wait_until,
)
from msrnet_jax.config import resolve_config
from msrnet_jax.distributed import sharding
from msrnet_jax.runs.checkpoints import list_checkpoint_steps
from msrnet_jax.testing import make_sample_batch
from msrnet_jax.training import loop
from msrnet_jax.training.compiled import compile_step, make_trainer
from msrnet_jax.training.initialization import make_initial_weights
from msrnet_jax.training.monitor import Monitor
from msrnet_jax.training.recipe import make_hyperparams
from msrnet_jax.weights.load import load_trained_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")]


@pytest.fixture
def incomplete_run(small_run, tmp_path):
    """A copy of `small_run` without its final weights and last checkpoint."""
    directory = shutil.copytree(small_run, tmp_path / "run")
    (directory / "weights.safetensors").unlink()
    shutil.rmtree(directory / "checkpoints/8")
    return directory


@pytest.mark.parametrize("fault", ["loss", "gradient", "statistic"])
def test_non_finite_value_leaves_state_unchanged(fault):
    config = resolve_config(SMALL_CONFIG)
    trainer = make_trainer(config, sharding.make_mesh())
    batch = make_sample_batch([], config.views, 4)
    weights = jax.tree.map(np.array, make_initial_weights(config))
    if fault == "loss":
        batch.target[0, 0, 0] = np.nan
    elif fault == "gradient":  # The two factors cancel in the forward pass, and overflow in the backward pass.
        weights["levels.0.narrow.kernel"] *= 1e-30
        weights["levels.0.head.kernel"] *= 1e30
    else:  # The variance overflows, so the layer's output is zero and the loss stays finite.
        weights["backbone.stages.3.conv.kernel"] *= 1e20
    hyperparams = make_hyperparams(config, 14)
    old_state = jax.device_get(trainer.init(weights, hyperparams))

    compiled = compile_step(trainer, config)
    new_state, metrics = compiled.run(sharding.replicate(old_state, trainer.mesh), batch, hyperparams)

    assert np.isfinite(metrics["loss"]) == (fault != "loss")
    assert np.isfinite(metrics["gradient_norm"]) == (fault == "statistic")
    for field in ("params", "buffers", "opt_state", "ema"):
        assert jax.tree.all(jax.tree.map(np.array_equal, getattr(old_state, field), getattr(new_state, field)))
    assert new_state.counters == {"step": 1, "skipped": 1, "skipped_in_a_row": 1}


def test_skipped_steps_are_counted_and_consecutive_skips_stop_run(
    small_command, run_failing_cli, tmp_path, monkeypatch
):
    make_training_batches = loop.make_training_batches

    def iter_corrupt_batches(*arguments):
        for step, batch in enumerate(make_training_batches(*arguments), 1):
            yield batch._replace(target=batch.target * np.nan) if step in (2, 5, 6, 7, 8) else batch

    monkeypatch.setattr(loop, "make_training_batches", iter_corrupt_batches)
    message = run_failing_cli(*small_command, "--workdir", tmp_path, "--config.run.max_skipped_steps=3")
    assert "Stopped at step 7" in message
    assert "3 consecutive steps" in message
    assert [record["skipped"] for record in read_log(tmp_path)] == [0, 1, 1, 1, 2, 3, 4]
    assert all(np.isfinite(x).all() for x in load_trained_model(tmp_path, SMALL_CONFIG).weights.values())


@pytest.mark.parametrize("fault", ["truncated", "removed", "bit_flip"])
def test_corrupt_latest_checkpoint_is_quarantined(fault, incomplete_run, small_run, small_command, run_cli):
    # Only this directory's file is certain to be read; its siblings also contain unused nodes.
    (file,) = incomplete_run.glob("checkpoints/6/weights/d/*")
    content = bytearray(file.read_bytes())
    content[len(content) // 3] ^= 1
    file.unlink()
    if fault != "removed":
        file.write_bytes(content if fault == "bit_flip" else content[:100])

    stderr = run_cli(*small_command, "--workdir", incomplete_run).err
    assert "checkpoints/6 is corrupt" in stderr
    assert "damaged/1-6" in stderr
    assert "Resuming from step 4" in stderr
    assert (incomplete_run / "damaged/1-6/counters").is_dir()
    assert have_same_weights(incomplete_run, small_run)


@pytest.mark.parametrize(("max_bytes", "message"), [(1000, "The disk is full"), (5000, "If the disk is full")])
def test_full_disk_keeps_earlier_checkpoints(max_bytes, message, incomplete_run, small_run, small_command, run_cli):
    """A file size limit simulates a full disk. The lower limit fails the log, and the higher one only a checkpoint."""
    launcher = [sys.executable, ROOT / "tests/support/run_with_file_size_limit.py", str(max_bytes)]
    command = [*small_command, "--workdir", incomplete_run]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run([*launcher, *command], env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1, result.stderr
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert list_checkpoint_steps(incomplete_run / "checkpoints") == [4, 6]
    assert not (incomplete_run / "weights.safetensors").exists()
    assert run_cli(*command).code == 0
    assert have_same_weights(incomplete_run, small_run)
    assert read_losses(incomplete_run) == read_losses(small_run)


def test_resume_from_last_checkpoint_writes_final_weights(small_run, small_command, run_cli, tmp_path):
    directory = shutil.copytree(small_run, tmp_path / "run", ignore=shutil.ignore_patterns("weights.safetensors"))
    assert run_cli(*small_command, "--workdir", directory).code == 0
    assert have_same_weights(directory, small_run)


def test_out_of_memory_error_suggests_settings(small_command, run_failing_cli, run_cli, tmp_path, monkeypatch):
    def exhaust_memory(*_):
        return jnp.ones(2**50).block_until_ready()

    with monkeypatch.context() as patch:
        patch.setattr(loop, "compile_step", lambda *_: SimpleNamespace(run=exhaust_memory))
        message = run_failing_cli(*small_command, "--workdir", tmp_path, "--config.train.batch_size=8")
    assert all(fragment in message for fragment in ("out of memory", "run.recompute", "train.accumulate"))
    assert run_cli(*small_command, "--workdir", tmp_path).code == 0


def test_run_stops_after_losing_lock(small_command, run_failing_cli, tmp_path, monkeypatch):
    """This simulates an object store, where no file lock prevents a second run from starting."""
    monkeypatch.setattr(Monitor, "add_step", lambda *_: (tmp_path / ".owner").write_text("a newer run"))
    assert "taken over" in run_failing_cli(*small_command, "--workdir", tmp_path)
    assert list_checkpoint_steps(tmp_path / "checkpoints") == []


@pytest.mark.parametrize("kill_count", [3, pytest.param(20, marks=pytest.mark.sweep)])
def test_repeatedly_killed_run_is_bit_exact(kill_count, small_command, val_dataset, run_cli, tmp_path):
    command = [*small_command, f"--config.train.steps={25 * kill_count}", "--config.run.checkpoint_every=4"]
    command += ["--val-data", val_dataset, "--config.run.validate_every=10"]
    killed_run, reference_run = tmp_path / "killed", tmp_path / "reference"
    rng = random.Random(0)
    interrupted_save_count = 0

    def find_incomplete_checkpoints():
        return set(killed_run.glob("checkpoints/*tmp*"))

    for kill_index in range(kill_count):
        target_step = count_logged_steps(killed_run) + rng.randint(1, 8)
        stale_checkpoints = find_incomplete_checkpoints()
        kill_during_save = kill_index % 2 == 0
        process = start_cli(*command, "--workdir", killed_run)
        try:
            wait_until(lambda step=target_step: count_logged_steps(killed_run) >= step, process)
            if kill_during_save:
                wait_until(lambda stale=stale_checkpoints: find_incomplete_checkpoints() - stale, process)
            time.sleep(rng.uniform(0, 0.02 if kill_during_save else 0.1))  # Vary the point at which the process dies.
        finally:
            process.kill()
        wait_for_exit(process, code=-9)
        interrupted_save_count += bool(find_incomplete_checkpoints())
    print(f"{interrupted_save_count} of {kill_count} kills interrupted a checkpoint write")

    assert run_cli(*command, "--workdir", killed_run).code == 0
    assert run_cli(*command, "--workdir", reference_run).code == 0
    assert interrupted_save_count
    assert have_same_weights(killed_run, reference_run)
    assert read_losses(killed_run) == read_losses(reference_run)
    assert read_log(killed_run, "validation") == read_log(reference_run, "validation")
    assert (killed_run / "best.safetensors").read_bytes() == (reference_run / "best.safetensors").read_bytes()
