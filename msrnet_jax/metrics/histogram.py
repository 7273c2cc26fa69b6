"""The joint histogram of an 8-bit prediction and its mask, which determines every metric except weighted F."""

import cv2
import numpy as np

EPS = float(np.spacing(1))
MAX_EXACT_FLOAT32_INTEGER = 2**24


def compute_joint_histogram(prediction: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Count the background and foreground pixels at each gray level of `prediction`.

    Args:
        prediction: A uint8 array of shape (height, width).
        mask: A bool array of the same shape.

    Returns:
        float64 counts of shape (2, 256). Row 0 is the background and row 1 the foreground.
    """
    histogram = np.zeros((2, 256))
    if mask.size:
        # OpenCV returns float32 counts, so a large image is split into strips whose counts stay exact.
        strip_height = max(1, MAX_EXACT_FLOAT32_INTEGER // mask.shape[1])
        for top in range(0, len(mask), strip_height):
            rows = slice(top, top + strip_height)
            strips = [mask[rows].view(np.uint8), prediction[rows]]
            histogram += cv2.calcHist(strips, [0, 1], None, [2, 256], [0, 2, 0, 256])
    return histogram


def compute_level_values(histogram: np.ndarray, stretch: bool) -> np.ndarray:
    """Return the value in [0, 1] of each gray level, as an array of shape (256,).

    With `stretch`, the levels that occur in `histogram` are min-max normalized, unless the prediction is constant.
    """
    values = np.arange(256) / 255
    low, high = values[histogram.any(0)][[0, -1]]
    return np.clip((values - low) / (high - low), 0, 1) if stretch and high > low else values


def compute_mean_and_variance(counts: np.ndarray, values: np.ndarray) -> tuple[float, float]:
    """Return the mean and the unbiased variance of a sample in which `values[i]` occurs `counts[i]` times.

    The variance is exactly 0 if only one value occurs.
    """
    total = counts.sum()
    mean = (counts / total) @ values
    return mean, counts @ (values - mean) ** 2 / max(total - 1, 1)
