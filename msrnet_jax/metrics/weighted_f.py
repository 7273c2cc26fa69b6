"""The weighted F-measure (Margolin et al., CVPR 2014).

Only pixels near the foreground are processed one by one. All others have a constant weight, so the histogram suffices.
"""

import cv2
import numpy as np

from msrnet_jax.metrics.histogram import EPS

BLUR_KERNEL = cv2.getGaussianKernel(7, 5, cv2.CV_32F)
BLUR_RADIUS = 3
HALVING_DISTANCE = 5
"""A false positive has the weight 2 - 0.5 ** (distance / HALVING_DISTANCE)."""
SATURATION_DISTANCE = 24 * HALVING_DISTANCE
"""Beyond this distance from the foreground, that weight rounds to 2 in float32."""
SEARCH_RADIUS = 4
"""A background pixel under the blur kernel has its nearest foreground pixel within this many rows and columns."""


def _build_offset_table() -> np.ndarray:
    """Return up to eight (row, column) offsets per squared distance, in the order in which SciPy breaks ties."""
    table = np.zeros((2 * BLUR_RADIUS**2 + 1, 8, 2), np.intp)
    span = range(-SEARCH_RADIUS, SEARCH_RADIUS + 1)
    for squared_distance, offsets in enumerate(table):
        matches = [(row, column) for column in span for row in span if row**2 + column**2 == squared_distance]
        offsets[: len(matches)] = np.reshape(matches, (-1, 2))
    return table


OFFSETS_BY_SQUARED_DISTANCE = _build_offset_table()


def compute_weighted_f(
    prediction: np.ndarray, mask: np.ndarray, histogram: np.ndarray, level_values: np.ndarray
) -> float:
    """Return the weighted F-measure, which is 0 if `mask` is empty.

    Args:
        prediction: A uint8 array of shape (height, width).
        mask: A bool array of the same shape.
        histogram: Their joint histogram, of shape (2, 256).
        level_values: The value in [0, 1] of each gray level, of shape (256,).
    """
    foreground_area = histogram[1].sum()
    if not foreground_area:
        return 0.0
    crop = _get_padded_box(mask, SATURATION_DISTANCE)
    mask = mask[crop]
    probabilities = cv2.LUT(prediction[crop], level_values.astype(np.float32))
    distance = _compute_distance_transform(mask)

    decay = np.exp2(distance * np.float32(-1 / HALVING_DISTANCE))
    false_positives = 2 * histogram[0] @ level_values - _sum_where(probabilities * decay, ~mask)
    blur_box = _get_padded_box(mask, BLUR_RADIUS)
    false_negatives = _sum_false_negatives(1 - probabilities[blur_box], mask[blur_box], distance[blur_box])
    true_positives = foreground_area - false_negatives
    recall = true_positives / foreground_area
    precision = true_positives / (true_positives + false_positives + EPS)
    return 2 * recall * precision / (recall + precision + EPS)


def _compute_distance_transform(mask: np.ndarray) -> np.ndarray:
    """Return each pixel's Euclidean distance to the nearest foreground pixel."""
    # Intel IPP is slower here, and its last bit depends on the array's address. The setting is thread-local.
    was_ipp_enabled = cv2.ipp.useIPP()
    cv2.ipp.setUseIPP(False)
    distance = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    cv2.ipp.setUseIPP(was_ipp_enabled)
    return distance


def _sum_false_negatives(error: np.ndarray, mask: np.ndarray, distance: np.ndarray) -> float:
    """Return the sum of min(error, blurred error) over the foreground. `error` is modified in place."""
    dilated = cv2.dilate(mask.view(np.uint8), np.ones((len(BLUR_KERNEL),) * 2, np.uint8)).view(bool)
    rows, columns = np.divmod(np.flatnonzero(dilated & ~mask), mask.shape[1])
    # Each background pixel takes the error of its nearest foreground pixel, so the blur does not cross the boundary.
    offsets = OFFSETS_BY_SQUARED_DISTANCE[np.rint(distance[rows, columns] ** 2).astype(np.intp)]
    padded = cv2.copyMakeBorder(mask.view(np.uint8), *(SEARCH_RADIUS,) * 4, cv2.BORDER_CONSTANT | cv2.BORDER_ISOLATED)
    width = padded.shape[1]
    flat_indices = (rows + SEARCH_RADIUS) * width + columns + SEARCH_RADIUS
    candidates = flat_indices[:, None] + offsets[..., 0] * width + offsets[..., 1]
    nearest = offsets[np.arange(len(rows)), padded.ravel()[candidates].argmax(1)]
    error[rows, columns] = error[rows + nearest[:, 0], columns + nearest[:, 1]]
    blurred = cv2.sepFilter2D(error, -1, BLUR_KERNEL, BLUR_KERNEL, borderType=cv2.BORDER_CONSTANT)
    return _sum_where(np.minimum(error, blurred), mask)


def _get_padded_box(mask: np.ndarray, margin: int) -> tuple[slice, slice]:
    """Return the foreground's bounding box, extended by `margin` pixels on each side."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    return slice(max(top - margin, 0), top + height + margin), slice(max(left - margin, 0), left + width + margin)


def _sum_where(values: np.ndarray, where: np.ndarray) -> float:
    return cv2.mean(values, where.view(np.uint8))[0] * np.count_nonzero(where)
