"""Scout's data augmentation and postprocessing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from msrnet_jax.images.boxes import Box, add_margins, get_bounding_box
from msrnet_jax.images.postprocess import Postprocessor

EMPTY_CROP_PROBABILITY = 0.14
PARTIAL_CROP_PROBABILITY = 0.06
"""Small crops that contain part of an object keep the model from learning that a blurry image is an empty one."""
ZOOM_CROP_PROBABILITY = 0.2
SMALL_CROP_RANGE = (0.25, 0.5)
"""The side length of empty and partial crops, as a fraction of the image's."""
MAX_CROP_ATTEMPTS = 20


def augment(
    image: np.ndarray, mask: np.ndarray, random: np.random.Generator, empty_share: float = EMPTY_CROP_PROBABILITY
) -> tuple[np.ndarray, np.ndarray]:
    """Apply a random crop, a horizontal flip, and brightness and contrast jitter.

    The crop covers most of the image, the objects' bounding box as in the zoom pass, a part of an object, or only
    background.

    Args:
        image: A uint8 RGB array of shape (height, width, 3).
        mask: A uint8 array of shape (height, width).
        random: The source of all random draws.
        empty_share: The probability of trying a crop that contains only background.

    Returns:
        The cropped uint8 image and mask.
    """
    box = _sample_crop(mask, random, empty_share)
    image, mask = image[box], mask[box]
    if random.random() < 0.5:
        image, mask = cv2.flip(image, 1), cv2.flip(mask, 1)
    brightness, contrast = random.uniform(0.8, 1.2, 2)
    mean = sum(cv2.sumElems(image)) / image.size
    table = brightness * (mean + contrast * (np.arange(256) - mean))
    return cv2.LUT(image, table.clip(0, 255).astype(np.uint8)), np.ascontiguousarray(mask)


def _sample_crop(mask: np.ndarray, random: np.random.Generator, empty_probability: float) -> Box:
    sample = random.random()
    if sample < empty_probability + PARTIAL_CROP_PROBABILITY:
        for _ in range(MAX_CROP_ATTEMPTS):
            box = _sample_box(mask.shape, random.uniform(*SMALL_CROP_RANGE) * random.uniform(0.85, 1.15, 2), random)
            object_fraction = cv2.mean(mask[box])[0] / 255
            is_accepted = object_fraction == 0 if sample < empty_probability else 0.2 < object_fraction < 0.7
            if is_accepted:
                return box
    elif sample < empty_probability + PARTIAL_CROP_PROBABILITY + ZOOM_CROP_PROBABILITY:
        return add_margins(get_bounding_box(mask > 0), mask.shape, random.uniform(0.1, 0.4, 4))
    return _sample_box(mask.shape, np.sqrt(random.uniform(0.6, 1)) * random.uniform(0.9, 1.1, 2), random)


def _sample_box(shape: tuple[int, ...], side_fractions: np.ndarray, random: np.random.Generator) -> Box:
    """Return a box at a uniformly random position, with sides that are `side_fractions` of `shape`."""
    lengths = np.clip(np.rint(side_fractions * shape), 1, shape).astype(int)
    top, left = random.integers(shape - lengths + 1)
    return slice(top, top + lengths[0]), slice(left, left + lengths[1])


@dataclass(frozen=True)
class CalibratedPostprocessor(Postprocessor):
    """Replaces the logits by `scale * logits + offset`."""

    scale: float = 1.0
    offset: float = 0.0

    def transform_logits(self, logits: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return (self.scale * x + self.offset for x in logits)
