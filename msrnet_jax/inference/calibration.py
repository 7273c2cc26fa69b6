"""A model's postprocessing in a closed form, which a computation graph can apply."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from msrnet_jax.errors import InputError
from msrnet_jax.images.postprocess import Postprocessor, sigmoid
from msrnet_jax.images.views import resize


@dataclass(frozen=True)
class Calibration(Postprocessor):
    """Computes `sigmoid(scale * logits + offset)`, and resizes before or after the sigmoid."""

    scale: float = 1.0
    offset: float = 0.0
    resizes_probabilities: bool = False

    def transform_logits(self, logits: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return (self.scale * x + self.offset for x in logits)

    def compute_probabilities(self, logits: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        return resize(sigmoid(logits), shape) if self.resizes_probabilities else sigmoid(resize(logits, shape))


def postprocess_logits(postprocessor: Postprocessor, logits: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Convert one image's 2-D `logits` to probabilities of `shape`."""
    (raw_output,) = postprocessor.transform_logits([logits])
    return postprocessor.compute_probabilities(raw_output, shape)


def infer_calibration(postprocessor: Postprocessor) -> Calibration:
    """Return the `Calibration` that computes the same function as `postprocessor`.

    A postprocessor is NumPy code that cannot be traced, and may be custom, so it is identified from its outputs.

    Raises:
        InputError: If no `Calibration` is equivalent.
    """
    probabilities = postprocess_logits(postprocessor, np.array([[0.0, 1.0]]), (1, 2))[0]
    with np.errstate(all="ignore"):
        offset, logit_at_one = np.log(probabilities / (1 - probabilities)).tolist()
        logits, shape = np.random.default_rng(0).normal(0, 4, (8, 8)), (12, 12)
        expected = postprocess_logits(postprocessor, logits, shape)
        for resizes_probabilities in (False, True):
            calibration = Calibration(
                scale=round(logit_at_one - offset, 6),
                offset=round(offset, 6),
                resizes_probabilities=resizes_probabilities,
            )
            if np.allclose(postprocess_logits(calibration, logits, shape), expected, atol=1e-4):
                return calibration
    raise InputError(
        f"The postprocessor {type(postprocessor).__name__} does not compute sigmoid(scale * logits + offset), "
        "so a graph would not match `predict`. Move its other steps into the model."
    )
