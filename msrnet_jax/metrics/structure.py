"""The structure measure S (Fan et al., ICCV 2017)."""

import cv2
import numpy as np

from msrnet_jax.metrics.histogram import EPS, compute_joint_histogram, compute_mean_and_variance


def compute_quadrant_histograms(prediction: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Split the image at the foreground's centroid and return the quadrants' joint histograms, shape (4, 2, 256)."""
    row, column = (_find_split_index(mask, axis) for axis in (0, 1))
    return np.array(
        [
            compute_joint_histogram(prediction[rows, columns], mask[rows, columns])
            for rows in (slice(row), slice(row, None))
            for columns in (slice(column), slice(column, None))
        ]
    )


def compute_s_measure(quadrants: np.ndarray, level_values: np.ndarray) -> float:
    """Return the S-measure: the mean of the object-aware and the region-aware structural similarity.

    Args:
        quadrants: The result of `compute_quadrant_histograms`, of shape (4, 2, 256).
        level_values: The value in [0, 1] of each gray level, of shape (256,).
    """
    background, foreground = quadrants.sum(0)
    pixel_count = quadrants.sum()
    if not foreground.any():
        return 1 - background @ level_values / pixel_count
    if not background.any():
        return foreground @ level_values / pixel_count
    object_score = _compute_object_score(foreground, level_values) + _compute_object_score(background, 1 - level_values)
    # A centroid in the last row or column leaves empty quadrants, which contribute 0.
    region_score = sum(_compute_region_score(histogram, level_values) for histogram in quadrants if histogram.any())
    return max(0.0, (object_score + region_score) / (2 * pixel_count))


def _find_split_index(mask: np.ndarray, axis: int) -> int:
    profile = cv2.reduce(mask.view(np.uint8), 1 - axis, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel().astype(float)
    # The original MATLAB code indexes from 1, which puts the centroid in the first quadrant.
    return round(profile @ np.arange(len(profile)) / max(profile.sum(), 1)) + 1


def _compute_object_score(counts: np.ndarray, level_values: np.ndarray) -> float:
    """Return the object-aware similarity of the foreground or the background, times its area."""
    mean, variance = compute_mean_and_variance(counts, level_values)
    return counts.sum() * 2 * mean / (mean**2 + 1 + np.sqrt(variance) + EPS)


def _compute_region_score(histogram: np.ndarray, level_values: np.ndarray) -> float:
    """Return the structural similarity of one quadrant, times its area."""
    area = histogram.sum()
    labels = np.array([0.0, 1.0])
    mean, variance = compute_mean_and_variance(histogram.sum(0), level_values)
    mask_mean, mask_variance = compute_mean_and_variance(histogram.sum(1), labels)
    covariance = (labels - mask_mean) @ histogram @ (level_values - mean) / max(area - 1, 1)
    numerator = 4 * mean * mask_mean * covariance
    denominator = (mean**2 + mask_mean**2) * (variance + mask_variance)
    return area * (numerator / (denominator + EPS) if numerator else float(denominator == 0))
