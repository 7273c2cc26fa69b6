"""Validation during training: its schedule, and the evaluation itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from msrnet_jax import distributed
from msrnet_jax.config import Config
from msrnet_jax.config.autotuning import AutotuningResult
from msrnet_jax.datasets.examples import Example
from msrnet_jax.evaluation.model import draw_sample_predictions, score_model
from msrnet_jax.inference.predictor import Predictor
from msrnet_jax.metrics import SetScores
from msrnet_jax.training.recipe import Hyperparams
from msrnet_jax.training.step import TrainState, fetch_inference_weights
from msrnet_jax.training.writer import RunWriter


@dataclass
class Validator:
    """Evaluates the training state on `examples`. All hosts share the work, and the main host records the result."""

    config: Config
    examples: Sequence[Example]
    hyperparams: Hyperparams
    autotuning: AutotuningResult
    writer: RunWriter | None

    def is_due(self, step: int) -> bool:
        """Return whether to validate after `step`. At step 0, only weights from `config.init` are validated."""
        if not self.examples:
            return False
        if step == 0:
            return self.config.init is not None
        interval = self.config.run.validate_every or self.hyperparams.steps_per_epoch
        return step % interval == 0 or step == self.hyperparams.total_steps

    def is_pending(self, step: int) -> bool:
        """Return whether the validation of `step` is due but not recorded. Only the main host can return True.

        This is the case before the first step of fine-tuning, and when a run resumes after a failed validation.
        """
        return self.is_due(step) and self.writer is not None and not self.writer.has_validated(step)

    def validate_state(self, step: int, state: TrainState) -> None:
        """Compute and record the validation metrics of `state`. Every host must call this."""
        weights = fetch_inference_weights(state)
        predictor = Predictor(self.config, weights, self.config.precision, autotuning=self.autotuning)
        summary = SetScores.of(score_model(predictor, self.examples)).summary()
        with distributed.synchronize_errors():
            if self.writer:
                sample_grid = draw_sample_predictions(predictor, self.examples)
                self.writer.record_validation(step, weights, summary, sample_grid)
