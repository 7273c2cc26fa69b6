"""All reads and writes of the run directory during training, which only the main host performs."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

import jax
import numpy as np

from msrnet_jax.config import Config
from msrnet_jax.errors import InputError, TrainingError
from msrnet_jax.metric_table import METRIC_TABLE
from msrnet_jax.models.abstract import Weights
from msrnet_jax.runs.checkpoints import CheckpointWriter, list_checkpoint_steps, restore_latest_checkpoint
from msrnet_jax.runs.directory import Manifest, RunDirectory
from msrnet_jax.runs.log import RunLog
from msrnet_jax.training.compiled import get_abstract_state
from msrnet_jax.training.initialization import make_initial_weights
from msrnet_jax.training.recipe import Hyperparams
from msrnet_jax.training.step import Trainer, TrainState
from msrnet_jax.weights.stored import TrainedModel, read_weights_file, write_model

log = logging.getLogger(__name__)

Callback = Callable[[int, dict[str, float]], object]
"""Takes a step number and its metrics, with keys such as `train/loss` and `validation/mae`."""

SAMPLE_GRID_TAG = "validation/photograph, mask, prediction"
"""The TensorBoard tag of the sample predictions. Stored runs use it, so a resumed run continues the same series."""


def get_checkpoint_parts(state: TrainState) -> dict[str, Any]:
    """Return the non-empty parts of `state` by their checkpoint names, with parameter groups split."""
    optimizer_leaves = jax.tree.leaves(state.groups.split(state.opt_state))
    parts = {"weights": state.weights, "optimizer": optimizer_leaves, "ema": state.ema, "counters": state.counters}
    return {name: part for name, part in parts.items() if part}


class RunWriter:
    """Writes a run's logs, checkpoints and weights. The lock and open files are released when `resources` closes.

    Attributes:
        callback_error: The exception that the callback raised, if any. The loop saves a checkpoint and then raises it.
    """

    def __init__(
        self, directory: RunDirectory, config: Config, resources: ExitStack, callback: Callback | None
    ) -> None:
        self._directory = directory
        self._config = config
        self._resources = resources
        self._callback = callback
        self.callback_error: BaseException | None = None

    def open_run(self, manifest: Manifest, trainer: Trainer, hyperparams: Hyperparams) -> TrainState:
        """Lock the run directory, and return the restored or initial state as NumPy arrays. Call this first."""
        directory, config = self._directory, self._config
        # Read the weights before the directory is created, so that invalid weights leave no files behind.
        weights = {} if list_checkpoint_steps(directory.checkpoints) else make_initial_weights(config)
        self._resources.enter_context(directory.acquire_lock())
        directory.check_same_run(config, manifest)  # Another run may have started since the check without the lock.
        if list_checkpoint_steps(directory.checkpoints):
            state = self._restore_state(trainer)
            log.info(f"Resuming from step {state.counters['step']}.")
        else:
            state = jax.device_get(trainer.init(weights, hyperparams))
        directory.write_metadata(config, manifest, [device.device_kind for device in jax.devices()])
        self._checkpoints = CheckpointWriter(directory.checkpoints, config.run.keep_checkpoints)
        self._resources.enter_context(closing(self._checkpoints))
        self.log = self._resources.enter_context(closing(RunLog(directory, int(state.counters["step"]))))
        self._best_score = self._read_best_score()
        return state

    def has_validated(self, step: int) -> bool:
        """Return whether the log had a validation of `step` when the run was opened, and best weights exist."""
        return self._best_score is not None and step in self.log.validated_steps

    def record_metrics(self, step: int, metrics: Mapping[str, float], kind: str = "train") -> None:
        """Log `metrics` and pass them to the callback. `kind` is "train" or "validation"."""
        self.log.write_metrics(step, kind, metrics)
        if self._callback and self.callback_error is None:
            try:
                self._callback(step, {f"{kind}/{name}": value for name, value in metrics.items()})
            except (Exception, SystemExit) as error:
                self.callback_error = error

    def record_validation(
        self, step: int, weights: Weights, summary: Mapping[str, float], sample_grid: np.ndarray
    ) -> None:
        """Log the metrics in `summary` and the RGB image `sample_grid`, and save `weights` if they are the best."""
        self._check_lock_owner()
        metric_name = self._config.train.best_by
        metric, score = METRIC_TABLE[metric_name], summary[metric_name]
        is_best = self._best_score is None or metric.is_better(score, self._best_score)
        if is_best:
            model = TrainedModel(self._config, weights)
            write_model(self._directory.best_weights, model, step=step, validation=summary)
            self._best_score = score
        self.record_metrics(step, summary, "validation")
        self.log.write_image(step, SAMPLE_GRID_TAG, sample_grid)
        suffix = ", the best so far" if is_best else ""
        log.info(f"Step {step}: validation {metric.label} {score:.4f}{suffix}.")

    def save_checkpoint(self, step: int, state: TrainState) -> None:
        """Flush the log, and start writing a checkpoint of `state` in the background."""
        self._check_lock_owner()
        self.log.sync()
        self._checkpoints.save(step, get_checkpoint_parts(jax.device_get(state)))

    def save_final_weights(self, step: int, weights: Weights) -> None:
        """Write `weights.safetensors`, which marks the run as finished."""
        self._check_lock_owner()
        write_model(self._directory.final_weights, TrainedModel(self._config, weights), step=step)

    def _restore_state(self, trainer: Trainer) -> TrainState:
        abstract_state = get_abstract_state(trainer)
        groups = abstract_state.groups
        target = jax.eval_shape(get_checkpoint_parts, abstract_state)
        parts = restore_latest_checkpoint(self._directory.checkpoints, target, self._directory.quarantine)
        optimizer_structure = jax.tree.structure(jax.eval_shape(groups.split, abstract_state.opt_state))
        params, buffers = trainer.split_weights(parts["weights"])
        params, opt_state = groups.join((params, jax.tree.unflatten(optimizer_structure, parts.get("optimizer", []))))
        return TrainState(params, buffers, opt_state, parts.get("ema", {}), parts["counters"], groups)

    def _read_best_score(self) -> float | None:
        """Read the score from the header of the best weights, so that the two cannot disagree after a crash."""
        file = self._directory.best_weights
        if not file.exists():
            return None
        try:
            return (read_weights_file(file).header or {})["validation"][self._config.train.best_by]
        except InputError as error:
            new_path = self._directory.quarantine(file)
            log.warning(f"{error} Moved it to {new_path}. The best weights will be selected from later validations.")
            return None

    def _check_lock_owner(self) -> None:
        if not self._directory.is_lock_owner():
            raise TrainingError(
                f"Another run has taken over the lock on {self._directory.path}, so this run stops without saving. "
                "Use a separate --workdir for each run."
            )
