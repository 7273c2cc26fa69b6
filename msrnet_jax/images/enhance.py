"""Pillow's four `ImageEnhance` operations on uint8 RGB arrays, with OpenCV, which is faster and releases the GIL.

Each function returns a new array of the same shape. `factor` is a multiple of 0.1, and 1 leaves the image unchanged.
"""

from fractions import Fraction

import cv2
import numpy as np

PIXEL_VALUES = np.arange(256, dtype=np.float32)


def enhance_brightness(image: np.ndarray, factor: float) -> np.ndarray:
    """Scale the pixel values by `factor`."""
    return _blend_with_level(image, 0, factor)


def enhance_contrast(image: np.ndarray, factor: float) -> np.ndarray:
    """Scale each value's difference from the image's mean gray level by `factor`."""
    mean_level = cv2.mean(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))[0]
    return _blend_with_level(image, int(mean_level + 0.5), factor)


def enhance_color(image: np.ndarray, factor: float) -> np.ndarray:
    """Scale each value's difference from its pixel's gray level by `factor`."""
    gray = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return cv2.addWeighted(image, factor, gray, 1 - factor, _get_rounding_bias(factor), dst=gray)


def enhance_sharpness(image: np.ndarray, factor: float) -> np.ndarray:
    """Scale each value's difference from the smoothed image by `factor`. The outermost pixels do not change."""
    # Pillow's smoothing kernel is 9/13 of a 3x3 mean plus 4/13 of the center pixel.
    blurred_weight = (1 - factor) * 9 / 13
    blurred = cv2.blur(image, (3, 3))
    output = cv2.addWeighted(
        image, 1 - blurred_weight, blurred, blurred_weight, _get_rounding_bias(factor), dst=blurred
    )
    output[[0, -1]] = image[[0, -1]]
    output[:, [0, -1]] = image[:, [0, -1]]
    return output


def _blend_with_level(image: np.ndarray, level: int, factor: float) -> np.ndarray:
    """Apply `Image.blend` with a uniform image of `level` as a lookup table, in the same float32 arithmetic."""
    table = level + np.float32(factor) * (PIXEL_VALUES - level) + 0.5
    return cv2.LUT(image, table.clip(0, 255).astype(np.uint8))


def _get_rounding_bias(factor: float) -> float:
    """Return the mean error of Pillow's rounding of multiples of `factor`. It rounds half up, and OpenCV to even."""
    denominator = Fraction(round(10 * factor), 10).denominator
    return 0 if denominator % 2 else 0.5 / denominator
