"""The data augmentation and postprocessing of ATDMNet's released code."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from msrnet_jax.images.enhance import enhance_brightness, enhance_color, enhance_contrast, enhance_sharpness
from msrnet_jax.images.postprocess import Postprocessor, normalize_min_max

ENHANCEMENT_RANGES = (
    (enhance_brightness, 5, 15),
    (enhance_contrast, 5, 15),
    (enhance_color, 0, 20),
    (enhance_sharpness, 0, 30),
)
"""Each enhancement with its minimum and maximum factor, in tenths."""
BICUBIC_MARGIN = 4
"""An upper bound on the pixels by which bicubic interpolation extends a rotated object."""


def augment(image: np.ndarray, mask: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Apply a random flip, center crop, rotation and color jitter, and add salt-and-pepper noise to the mask.

    Args:
        image: A uint8 RGB array of shape (height, width, 3).
        mask: A uint8 array of shape (height, width).
        random: The source of all random draws.

    Returns:
        The uint8 image and mask, up to 30 pixels smaller in each dimension.
    """
    if random.random() < 0.5:
        image, mask = cv2.flip(image, 1), cv2.flip(mask, 1)
    rows, columns = (_make_center_slice(length, int(random.integers(1, 31))) for length in mask.shape)
    image, mask = image[rows, columns], mask[rows, columns].copy()
    if random.random() < 0.2 and (degrees := int(random.integers(-15, 15))):
        image = _rotate_array(image, degrees)
        _rotate_mask_in_place(mask, degrees)
    for enhance, min_tenths, max_tenths in ENHANCEMENT_RANGES:
        if (factor := int(random.integers(min_tenths, max_tenths + 1)) / 10) != 1:
            image = enhance(image, factor)
    noise_indices = random.integers(mask.size, size=int(0.0015 * mask.size))
    mask.flat[noise_indices] = 255 * random.integers(2, size=len(noise_indices))
    return image, mask


def _rotate_array(array: np.ndarray, degrees: int, center: tuple[float, float] | None = None) -> np.ndarray:
    # OpenCV's bicubic kernel has a=-0.75 and Pillow's has a=-1, so their results differ by more than rounding.
    return np.asarray(Image.fromarray(array).rotate(degrees, Image.Resampling.BICUBIC, center=center))


def _rotate_mask_in_place(mask: np.ndarray, degrees: int) -> None:
    """Rotate `mask` about its center. Only the box that contains the object before and after is interpolated."""
    left, top, width, height = cv2.boundingRect(mask)
    center = np.array(mask.shape[::-1]) / 2
    corners = np.array([(x, y, 1) for x in (left, left + width) for y in (top, top + height)])
    points = np.concatenate([corners[:, :2], corners @ cv2.getRotationMatrix2D(tuple(center), degrees, 1).T])
    left, top = (points.min(0).astype(int) - BICUBIC_MARGIN).clip(0)
    right, bottom = points.max(0).astype(int) + BICUBIC_MARGIN
    region = mask[top:bottom, left:right]
    region[:] = _rotate_array(region, degrees, (center[0] - left, center[1] - top))


def _make_center_slice(length: int, num_removed: int) -> slice:
    num_removed = min(num_removed, length - 1)
    start = num_removed // 2
    return slice(start, start + length - num_removed)


class MinMaxPostprocessor(Postprocessor):
    """Min-max normalizes each prediction to the range [0, 1]."""

    def compute_probabilities(self, logits: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        return normalize_min_max(super().compute_probabilities(logits, shape))
