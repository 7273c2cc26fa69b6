"""The rule that splits a prediction or a mask into objects. `predict` and the evaluation report share it."""

import functools
import math
from typing import NamedTuple

import cv2
import numpy as np

from msrnet_jax.images.boxes import Box, merge_boxes

MAX_PART_FRACTION = 0.3
"""A component can be a detached part of one whose area it has at most this fraction of."""
MAX_PART_GAP = 0.3
"""The largest gap to a part, as a fraction of the square root of the main component's area."""
MIN_RELATIVE_AREA = 0.02
"""By default, an object needs this fraction of the largest one's area."""
MIN_IMAGE_FRACTION = 1e-4
MAX_DEFAULT_MIN_AREA = 64
"""By default, an object needs `MIN_IMAGE_FRACTION` of the image's pixels, but never more than this many."""


class DetectedObject(NamedTuple):
    """One object of a prediction."""

    box: Box
    mask: np.ndarray
    """A boolean array of the shape of `box`. It can have several disconnected parts."""
    area: int
    score: float
    """The mean probability of its pixels."""


def find_objects(
    probabilities: np.ndarray, threshold: float = 0.5, min_area: int | None = None
) -> list[DetectedObject]:
    """Return the objects in `probabilities >= threshold`, largest first.

    An object is a connected component, together with the much smaller components near it, such as detached legs.

    Args:
        probabilities: A float array of shape (height, width).
        threshold: The minimum probability of a foreground pixel.
        min_area: The number of pixels that an object's main component needs. None selects the default rule.
    """
    _, labels, statistics, _ = cv2.connectedComponentsWithStats((probabilities >= threshold).view(np.uint8))
    areas = statistics[:, cv2.CC_STAT_AREA].copy()
    areas[0] = 0  # The background.
    if min_area is None:
        min_area = int(
            max(MIN_RELATIVE_AREA * areas.max(), min(MIN_IMAGE_FRACTION * labels.size, MAX_DEFAULT_MIN_AREA))
        )

    def get_component_box(label: int) -> Box:
        left, top, width, height, _ = statistics[label].tolist()
        return slice(top, top + height), slice(left, left + width)

    is_unassigned = areas > 0
    objects = []
    for label in sorted(np.flatnonzero(areas >= max(min_area, 1)).tolist(), key=lambda label: -areas[label]):
        if not is_unassigned[label]:
            continue
        nearby = _find_nearby_labels(labels, label, get_component_box(label), MAX_PART_GAP * math.sqrt(areas[label]))
        members = [label, *nearby[is_unassigned[nearby] & (areas[nearby] <= MAX_PART_FRACTION * areas[label])]]
        is_unassigned[members] = False
        box = functools.reduce(merge_boxes, map(get_component_box, members))
        mask = np.isin(labels[box], members)
        objects.append(DetectedObject(box, mask, int(areas[members].sum()), float(probabilities[box][mask].mean())))
    return sorted(objects, key=lambda detected: -detected.area)


def _find_nearby_labels(labels: np.ndarray, label: int, box: Box, max_gap: float) -> np.ndarray:
    """Return the labels of the other components within `max_gap` pixels of the component `label` in `box`."""
    margin = math.ceil(max_gap)
    window = labels[tuple(slice(max(span.start - margin, 0), span.stop + margin) for span in box)]
    is_outside = window != label
    is_other = is_outside & (window > 0)
    if not is_other.any():
        return np.empty(0, labels.dtype)
    distances = cv2.distanceTransform(is_outside.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
    return np.unique(window[is_other & (distances <= max_gap)])
