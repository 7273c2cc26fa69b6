"""The data augmentation and postprocessing of MSRNet's released code."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

import cv2
import numpy as np

from msrnet_jax.images.enhance import PIXEL_VALUES
from msrnet_jax.images.postprocess import Postprocessor, normalize_min_max, sigmoid
from msrnet_jax.images.views import resize


def augment(image: np.ndarray, mask: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Apply a horizontal flip, a rotation, brightness and contrast jitter, and HSV jitter, each with probability 0.5.

    Args:
        image: A uint8 RGB array of shape (height, width, 3).
        mask: A uint8 array of shape (height, width).
        random: The source of all random draws.

    Returns:
        The image and the mask, with unchanged shapes and dtypes.
    """
    if random.random() < 0.5:
        image, mask = cv2.flip(image, 1), cv2.flip(mask, 1)
    if random.random() < 0.5:
        degrees = random.uniform(-90, 90)
        image, mask = _rotate_array(image, degrees, cv2.INTER_LINEAR), _rotate_array(mask, degrees, cv2.INTER_NEAREST)
    if random.random() < 0.5:
        contrast, brightness = random.uniform(-0.1, 0.1, 2)
        image = cv2.LUT(image, _clip_to_uint8(PIXEL_VALUES * (1 + contrast) + 255 * brightness))
    if random.random() < 0.5:
        hue, saturation, value = random.uniform(-1, 1, 3) * (5, 10, 10)
        table = _clip_to_uint8(np.dstack([(PIXEL_VALUES + hue) % 180, PIXEL_VALUES + saturation, PIXEL_VALUES + value]))
        hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
        image = cv2.cvtColor(cv2.LUT(hsv, table, dst=hsv), cv2.COLOR_HSV2RGB)
    return image, mask


def _rotate_array(array: np.ndarray, degrees: float, interpolation: int) -> np.ndarray:
    height, width = array.shape[:2]
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
    return cv2.warpAffine(array, matrix, (width, height), flags=interpolation, borderMode=cv2.BORDER_REPLICATE)


def _clip_to_uint8(values: np.ndarray) -> np.ndarray:
    return values.clip(0, 255).astype(np.uint8)


class TruncatingPostprocessor(Postprocessor):
    """Resizes probabilities instead of logits, and truncates them to 8 bits instead of rounding.

    If `group_size` is above 1, the probabilities are first min-max normalized over each batch of that size.
    """

    def transform_logits(self, logits: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        predictions = map(sigmoid, logits)
        if self.group_size == 1:
            return predictions
        return (prediction for batch in batched(predictions, self.group_size) for prediction in _normalize_batch(batch))

    def compute_probabilities(self, logits: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        return resize(logits, shape)  # `transform_logits` has already applied the sigmoid.

    def to_uint8(self, probabilities: np.ndarray) -> np.ndarray:
        return np.multiply(probabilities, 255, out=np.empty(probabilities.shape, np.uint8), casting="unsafe")


def _normalize_batch(predictions: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Min-max normalize `predictions` with their common minimum and maximum."""
    normalized = normalize_min_max(np.concatenate(predictions, axis=None))
    chunks = np.split(normalized, np.cumsum([prediction.size for prediction in predictions])[:-1])
    return [chunk.reshape(prediction.shape) for chunk, prediction in zip(chunks, predictions, strict=True)]
