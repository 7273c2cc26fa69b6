"""The inputs of an `Augmentation`, and the validation of its results."""

import cv2
import numpy as np

from msrnet_jax.datasets.examples import Example
from msrnet_jax.errors import InputError
from msrnet_jax.images.views import Augmentation, resize

type ImageAndMask = tuple[np.ndarray, np.ndarray]


def read_pair(example: Example) -> ImageAndMask:
    """Return the inputs of an `Augmentation`: the image at the size of the mask, and the mask with values 0 and 255."""
    mask = example.read_mask().view(np.uint8) * np.uint8(255)
    return resize(example.read_image(), mask.shape), mask


def apply_augmentation(
    augment: Augmentation, pair: ImageAndMask, rng: np.random.Generator, source: object
) -> ImageAndMask:
    """Return `augment(*pair, rng)`, or raise an `InputError` that names `source` if the result is not valid."""
    image, mask = augment(*pair, rng)
    if image.dtype != np.uint8 or mask.dtype != np.uint8 or image.shape != (*mask.shape, 3):
        raise InputError(
            "train.augmentation must return a uint8 image of shape (height, width, 3) and a uint8 mask of shape "
            f"(height, width), both from 0 to 255; got {image.dtype} {image.shape} and {mask.dtype} {mask.shape}."
        )
    if _is_zero_one_mask(mask, pair[1]):
        raise InputError(
            f"train.augmentation returned a mask in the range 0 to 1 for {source}, but the range must be 0 to 255, "
            "with 255 for the object. Multiply the mask by 255."
        )
    return image, mask


def _is_zero_one_mask(mask: np.ndarray, input_mask: np.ndarray) -> bool:
    """Return whether `mask` marks the object with 1. A crop that grazes an interpolated edge has only a few 1s."""
    if mask.max() != 1:
        return False
    has_solid_region = cv2.erode(np.ascontiguousarray(mask), np.ones((5, 5), np.uint8), borderValue=(0,)).any()
    return bool(has_solid_region or np.count_nonzero(mask) == np.count_nonzero(input_mask))
