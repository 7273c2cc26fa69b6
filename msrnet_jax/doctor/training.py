"""Doctor checks of the training step and of saving and restoring a checkpoint."""

import statistics
import time
import uuid
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from msrnet_jax import distributed
from msrnet_jax.config import Config
from msrnet_jax.config.autotuning import AutotuningResult
from msrnet_jax.distributed import sharding
from msrnet_jax.doctor.result import CheckResult
from msrnet_jax.errors import TrainingError
from msrnet_jax.files import remove_directory
from msrnet_jax.measurement import get_peak_memory_bytes, measure_seconds
from msrnet_jax.models.abstract import Weights
from msrnet_jax.runs.checkpoints import CheckpointWriter, restore_checkpoint
from msrnet_jax.testing import make_sample_batch
from msrnet_jax.training.compiled import compile_step, make_trainer
from msrnet_jax.training.recipe import make_hyperparams

ROUND_COUNT = 3
TARGET_SECONDS_PER_ROUND = 2
MAX_STEPS_PER_ROUND = 20


def benchmark_training_step(
    config: Config, weights: Weights, mesh: Mesh, autotuning: AutotuningResult, image_count: int
) -> tuple[dict[str, Any], CheckResult]:
    """Compile and time the step that `msrnet train` would run, on a synthetic batch.

    Args:
        config: The config of the planned run.
        weights: The initial weights.
        mesh: The devices to run on. All of its hosts must call this function.
        autotuning: The selected implementation of each op.
        image_count: The size of the training dataset, which determines the number of steps in a run.

    Returns:
        The `step` entry of the doctor's report, and a check that fails if any step was not finite.
    """
    trainer = make_trainer(config, mesh)
    hyperparams = make_hyperparams(config, image_count)
    start_time = time.perf_counter()
    compiled = compile_step(trainer, config, autotuning)
    compile_seconds = time.perf_counter() - start_time
    state, device_hyperparams = sharding.replicate(
        jax.device_get((trainer.init(weights, hyperparams), hyperparams)), mesh
    )
    _, host_count = distributed.get_host_shard()
    batch = sharding.shard_batch(make_sample_batch([], config.views, config.train.batch_size // host_count), mesh)

    def run_step() -> Any:
        nonlocal state
        state, _ = compiled.run(state, batch, device_hyperparams)
        return state

    measure_seconds(run_step)  # Warm up.
    # All hosts must run the same number of steps, so they use the slowest host's time.
    estimated_seconds = max(distributed.all_gather_object(measure_seconds(run_step)))
    steps_per_round = int(np.clip(TARGET_SECONDS_PER_ROUND / estimated_seconds, 1, MAX_STEPS_PER_ROUND))
    step_seconds = statistics.median(measure_seconds(run_step, steps_per_round) for _ in range(ROUND_COUNT))
    metrics = {
        "precision": trainer.numerics.dtype.name,
        "recomputes": compiled.recomputes,
        "xla_options": dict(trainer.xla_options),
        "compile_seconds": compile_seconds,
        "step_seconds": step_seconds,
        "images_per_second": config.train.batch_size / step_seconds,
        "peak_memory_gb": max(distributed.all_gather_object(get_peak_memory_bytes())) / 1e9,
        "planned_memory_gb": compiled.planned_bytes / 1e9,
        "run_steps": hyperparams.total_steps,
        "run_hours": hyperparams.total_steps * step_seconds / 3600,
    }
    skipped_count = int(state.counters["skipped"])
    step_count = int(state.counters["step"])
    detail = f"{step_count - skipped_count} of {step_count} were finite"
    remedy = "Try --config.precision=float32 or a lower --config.train.lr."
    return metrics, CheckResult("training steps", not skipped_count, detail, remedy)


def check_checkpoint(weights: Weights, workdir: Path) -> CheckResult:
    """Save and restore `weights` as a checkpoint in a temporary subdirectory of `workdir`."""
    name = f"checkpoint in {workdir}"
    remedy = "Choose another --workdir, or give this job write permission there."
    directory = workdir / f"doctor-{uuid.uuid4().hex[:8]}"
    parts = {"weights": weights}
    start_time = time.perf_counter()
    try:
        with closing(CheckpointWriter(directory, keep=1)) as writer:
            writer.save(1, parts)
        restore_checkpoint(directory, 1, parts)  # Also verifies the checksums.
    except TrainingError as error:
        return CheckResult(name, False, str(error.__cause__ or error), remedy)
    finally:
        remove_directory(directory)
    megabytes = sum(array.nbytes for array in weights.values()) / 1e6
    seconds = time.perf_counter() - start_time
    return CheckResult(name, True, f"saved and restored {megabytes:.0f} MB in {seconds:.1f} s", remedy)
