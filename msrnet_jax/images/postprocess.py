"""Postprocessing: converts a model's logits to a prediction at the size of the image or its mask."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from msrnet_jax.images.views import resize


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return the elementwise sigmoid. It allocates one array, because a prediction can have 100 million pixels."""
    x = np.maximum(logits, -80)
    np.exp(np.negative(x, out=x), out=x)
    return np.reciprocal(np.add(x, 1, out=x), out=x)


def normalize_min_max(values: np.ndarray) -> np.ndarray:
    """Rescale `values` linearly to [0, 1]. A constant array becomes all 0."""
    return (values - values.min()) / (values.max() - values.min() + 1e-8)


@dataclass(frozen=True)
class Postprocessor:
    """Resizes logits, applies the sigmoid and quantizes to uint8.

    A model family overrides the steps in which its paper differs.
    """

    mask_rule: str = "auto"
    """The rule for reading the masks that the predictions are scored against."""
    group_size: int = 1
    """The number of consecutive images that `transform_logits` must process together."""

    def transform_logits(self, logits: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Transform a dataset's (height, width) logits at the model's resolution. They arrive sorted by name."""
        return iter(logits)

    def compute_probabilities(self, logits: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Convert one output of `transform_logits` to float probabilities of `shape`, which is (height, width)."""
        return sigmoid(resize(logits, shape))

    def to_uint8(self, probabilities: np.ndarray) -> np.ndarray:
        """Scale `probabilities` from [0, 1] to [0, 255] and round to the nearest integer."""
        return cv2.convertScaleAbs(probabilities, alpha=255)
