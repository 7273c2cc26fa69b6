"""The training loop. Every host runs all of this module, and only the main host has a `RunWriter`.

Calls into `distributed` are collective: all hosts must make them in the same order.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from jax.sharding import Mesh

from msrnet_jax import distributed
from msrnet_jax.compilation import enable_compilation_cache
from msrnet_jax.config import Config
from msrnet_jax.data.splits import Splits
from msrnet_jax.distributed import sharding
from msrnet_jax.errors import InputError, Interrupted
from msrnet_jax.parallel import unlink_new_semaphores
from msrnet_jax.runs.directory import RunDirectory
from msrnet_jax.training.compiled import CompiledStep, compile_step, make_trainer
from msrnet_jax.training.input import make_training_batches, resolve_worker_count
from msrnet_jax.training.monitor import Monitor
from msrnet_jax.training.preemption import BatchPrefetcher, StopFlag, catch_stop_signals
from msrnet_jax.training.profiling import StepProfiler
from msrnet_jax.training.recipe import Hyperparams, make_hyperparams
from msrnet_jax.training.startup import load_initial_state, log_run_summary, select_implementations
from msrnet_jax.training.step import TrainState, fetch_inference_weights
from msrnet_jax.training.validation import Validator
from msrnet_jax.training.writer import Callback, RunWriter

log = logging.getLogger(__name__)


def run_training(config: Config, splits: Splits, directory: RunDirectory, callback: Callback | None = None) -> None:
    """Train in `directory`, resuming from its latest checkpoint if it has one.

    Raises:
        Interrupted: A signal stopped the run, and a checkpoint was saved.
        InputError: `directory` contains a different run, an input file could not be read, or an input worker died.
        Exception: Whatever `callback` raised, after a checkpoint was saved.
    """
    enable_compilation_cache()
    mesh = sharding.make_mesh()
    manifest = splits.build_manifest()
    trainer = make_trainer(config, mesh)
    hyperparams = make_hyperparams(config, len(splits.training))
    distributed.run_on_main_host(lambda: directory.check_same_run(config, manifest))
    if distributed.run_on_main_host(directory.final_weights.exists):
        log.info(f"The run in {directory} is finished. To train further, use --init {directory} and a new --workdir.")
        return

    with ExitStack() as resources:
        # The handlers are removed last, so that a repeated SIGTERM cannot interrupt the final checkpoint.
        signal_handlers = resources.enter_context(ExitStack())
        writer = RunWriter(directory, config, resources, callback) if distributed.is_main_host() else None
        with unlink_new_semaphores():  # The TensorBoard writer creates a `multiprocessing` queue for its own thread.
            state = load_initial_state(trainer, hyperparams, manifest, writer)
        log_run_summary(config, trainer, hyperparams)
        stop_request = signal_handlers.enter_context(catch_stop_signals())
        autotuning = distributed.run_on_main_host(lambda: select_implementations(config, mesh, directory))
        compiled = compile_step(trainer, config, autotuning)
        validator = Validator(config, splits.validation, hyperparams, autotuning, writer)
        step, error = Loop(config, splits, hyperparams, mesh, compiled, validator, writer, stop_request).run(state)
    distributed.run_on_main_host(lambda: None)  # A barrier: no host exits before the files are complete.
    if writer and writer.callback_error is not None:
        writer.callback_error.add_note(f"Raised by `callback`. Saved a checkpoint at step {step}; rerun to resume.")
        raise writer.callback_error
    if error:
        raise InputError(f"{error}\nSaved a checkpoint at step {step}. Fix the cause and rerun the command to resume.")
    if step < hyperparams.total_steps:
        message = f"Saved a checkpoint at step {step}. Rerun the command to resume."
        log.info(message)
        raise Interrupted(message)
    log.info(f"Finished: {directory.final_weights}")


@dataclass
class Loop:
    """Runs the compiled step on each batch, with validation and checkpoints between steps."""

    config: Config
    splits: Splits
    hyperparams: Hyperparams
    mesh: Mesh
    compiled: CompiledStep
    validator: Validator
    writer: RunWriter | None
    stop_request: threading.Event

    def run(self, state: TrainState) -> tuple[int, InputError | None]:
        """Train from `state` until the last step, a stop signal, an input error or an exception in the callback.

        Returns:
            The step of the last checkpoint, and the input error that stopped the run, if any.
        """
        step, total_steps = int(state.counters["step"]), self.hyperparams.total_steps
        if distributed.run_on_main_host(lambda: self.validator.is_pending(step)):
            self.validator.validate_state(step, state)

        steps = range(step, total_steps)
        host_shard, worker_count = distributed.get_host_shard(), resolve_worker_count(self.config)
        with ExitStack() as resources:
            with distributed.synchronize_errors():
                iterator = make_training_batches(self.config, self.splits.training, steps, host_shard, worker_count)
                resources.callback(iterator.close)
            batches = BatchPrefetcher(iterator)
            monitor = Monitor(self.writer.record_metrics if self.writer else None, self.config, steps, worker_count)
            profiler = resources.enter_context(closing(StepProfiler(self.config.run.profile_at, self.writer, monitor)))
            resources.callback(monitor.close)
            step, state, error = self._run_steps(step, state, batches, monitor, profiler)

        error = error or _catch_input_error(batches.raise_if_failed)
        if self.writer and step == total_steps and not error:
            self.writer.save_final_weights(step, fetch_inference_weights(state))
        return step, error

    def _run_steps(
        self, step: int, state: TrainState, batches: BatchPrefetcher, monitor: Monitor, profiler: StepProfiler
    ) -> tuple[int, TrainState, InputError | None]:
        """Run the steps after `step`, and return the last step, its state and any error from validation."""
        total_steps = self.hyperparams.total_steps
        hyperparams = sharding.replicate(self.hyperparams, self.mesh)
        stop_flag = StopFlag(self.mesh)
        error, should_stop = None, False
        while step < total_steps and not should_stop:
            step += 1
            profiler.start_if_due(step)
            with monitor.measure_input_wait():
                batch = batches.get_batch()
            state, metrics = self.compiled.run(state, sharding.shard_batch(batch, self.mesh), hyperparams)
            monitor.add_step(metrics)
            profiler.stop_if_due(step)

            has_callback_failed = self.writer is not None and self.writer.callback_error is not None
            has_failed = has_callback_failed or batches.error is not None
            should_stop = stop_flag.all_reduce(self.stop_request.is_set() or has_failed)
            if self.validator.is_due(step):
                with monitor.pause():
                    error = _catch_input_error(self.validator.validate_state, step, state)
                should_stop |= error is not None
            if should_stop or step == total_steps or step % self.config.run.checkpoint_every == 0:
                self._save_checkpoint(step, state, monitor)
        return step, state, error

    def _save_checkpoint(self, step: int, state: TrainState, monitor: Monitor) -> None:
        with monitor.pause():  # On every host, so that all of them check the same steps for non-finite values.
            if self.writer:
                self.writer.save_checkpoint(step, state)


def _catch_input_error(function: Callable[..., None], *arguments: Any) -> InputError | None:
    """Call `function`, and return the `InputError` that it raises, if any."""
    try:
        function(*arguments)
    except InputError as error:
        return error
    return None
