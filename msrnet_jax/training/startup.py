"""Run startup: the initial training state, the selection of op implementations, and the first log messages."""

import logging

from jax.sharding import Mesh

from msrnet_jax import distributed
from msrnet_jax.config import Config
from msrnet_jax.config.autotuning import AutotuningResult, autotune_for_training
from msrnet_jax.distributed import sharding
from msrnet_jax.runs.directory import Manifest, RunDirectory
from msrnet_jax.training.compiled import get_abstract_state
from msrnet_jax.training.recipe import Hyperparams
from msrnet_jax.training.step import Trainer, TrainState
from msrnet_jax.training.writer import RunWriter

log = logging.getLogger(__name__)


def load_initial_state(
    trainer: Trainer, hyperparams: Hyperparams, manifest: Manifest, writer: RunWriter | None
) -> TrainState:
    """Initialize or restore the state on the main host, and return it replicated on every device.

    Every host must call this. `writer` is None on all hosts but the main one.
    """
    with distributed.synchronize_errors():
        if writer:
            state = writer.open_run(manifest, trainer, hyperparams)
        else:
            state = sharding.make_host_zeros(get_abstract_state(trainer))
    return sharding.replicate(distributed.broadcast_from_main_host(state), trainer.mesh)


def select_implementations(config: Config, mesh: Mesh, directory: RunDirectory) -> AutotuningResult:
    """Autotune the ops, store the result in `directory` and return it. Call this on the main host only.

    A resumed run reuses its stored result, because other implementations would round differently.
    """
    stored = AutotuningResult.read(directory.autotuning_file) if directory.has_started() else None
    result = autotune_for_training(config, mesh, stored)
    result.write(directory.autotuning_file)
    return result


def log_run_summary(config: Config, trainer: Trainer, hyperparams: Hyperparams) -> None:
    """Log the model, dtype, devices and length of the run, and warn about unused GPUs."""
    mesh = trainer.mesh
    log.info(
        f"Training {config} in {trainer.numerics.dtype} on {mesh.size} x {mesh.devices[0].device_kind}: "
        f"{hyperparams.total_steps} steps of {config.train.batch_size} images. The first step includes compilation."
    )
    if idle_count := distributed.count_idle_gpus():
        log.warning(f"{idle_count} visible GPUs are not used. For details, launch `msrnet doctor` in the same way.")
