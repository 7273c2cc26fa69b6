"""Zoom passes: further forward passes on mirrored crops, one around each object that the first pass detected."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from msrnet_jax.images.boxes import Box, add_margins, get_box_shape, scale_box
from msrnet_jax.images.views import resize

DETECTION_LOGIT_THRESHOLD = -1.5
MIN_DETECTION_FRACTION = 3e-4
"""A crop needs at least this fraction of the image's pixels to be detected, and not covered by another crop."""
SEED_GRID_SIZE = 16
"""The search for an object starts from the window of 4 x 4 cells, in a grid of this size, with most detections."""
GROWTH_FRACTIONS = (0.1, 0.02)
"""An object includes the detections within this fraction of its own side, plus this fraction of the image's side."""
MAX_GROWTH_STEPS = 16
CROP_MARGIN_FRACTION = 0.25
MAX_ZOOM_FACTOR = 4
MAX_ZOOM_PASSES = 6
"""The limit per image. Smaller detections keep the result of the first pass."""
WINDOW_CELL_COUNT = SEED_GRID_SIZE // MAX_ZOOM_FACTOR
ZOOM_PASS_WEIGHT = 0.75
EDGE_RAMP_FRACTION = 0.1
"""A crop's weight falls to 0 over this fraction of its side, where it lacks context and may cut another object."""


class Crop(NamedTuple):
    """The input of a zoom pass: a box in an image of `image_shape`."""

    box: Box
    image_shape: Sequence[int]


def downscale_for_zoom(image: np.ndarray, model_side: int) -> np.ndarray:
    """Limit each side of `image` to `MAX_ZOOM_FACTOR * model_side`, the most that a zoom pass can use."""
    height, width = (min(side, MAX_ZOOM_FACTOR * model_side) for side in image.shape[:2])
    if (height, width) == image.shape[:2]:
        return image
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


def find_crops(logits: np.ndarray, image_shape: Sequence[int]) -> list[Crop]:
    """Return up to `MAX_ZOOM_PASSES` crops of an image around the detections in its 2-D `logits`, largest first.

    Nearby detections, such as a body and a detached leg, share a crop. The rule uses only boxes and a bounded number
    of steps, not connected components, so that `traced_zoom.py` and `export/onnx_zoom.py` can compute it too.
    """
    unassigned = logits > DETECTION_LOGIT_THRESHOLD
    uncovered = unassigned.copy()
    crops: list[Crop] = []
    while len(crops) < MAX_ZOOM_PASSES and (window := _find_densest_window(uncovered)):
        box = _grow_box(_shrink_box(window, uncovered), unassigned)
        crop_box = add_margins(box, logits.shape, CROP_MARGIN_FRACTION, 1 / MAX_ZOOM_FACTOR)
        unassigned[box] = uncovered[crop_box] = False
        crops.append(Crop(scale_box(crop_box, logits.shape, image_shape), image_shape))
    return crops


def crop_and_mirror(image: np.ndarray, box: Box) -> np.ndarray:
    """Return the part of `image` in `box`, flipped horizontally, as a contiguous array."""
    return cv2.flip(image[box], 1)


def blend_logits(full_logits: np.ndarray, crops: Sequence[Crop], crop_logits: Sequence[np.ndarray]) -> np.ndarray:
    """Blend the logits of the zoom passes into those of the first pass. Overlapping crops are averaged.

    Args:
        full_logits: The 2-D logits of the full image.
        crops: The result of `find_crops`.
        crop_logits: For each crop, the 2-D logits of `crop_and_mirror(image, crop.box)`.

    Returns:
        Logits of the full image, upsampled to keep the detail of `crop_logits` but no larger than the image.
    """
    if not crops:
        return full_logits
    image_shape = crops[0].image_shape
    smallest_crop_shape = np.min([get_box_shape(crop.box) for crop in crops], axis=0)
    shape = [
        min(image_side, math.ceil(logits_side * image_side / crop_side))
        for logits_side, image_side, crop_side in zip(
            crop_logits[0].shape, image_shape, smallest_crop_shape, strict=False
        )
    ]
    blended = resize(full_logits, shape).copy()
    regions = [scale_box(crop.box, image_shape, shape) for crop in crops]
    weights = [np.outer(*map(_make_edge_ramp, region, shape)) for region in regions]
    total_weight = np.zeros_like(blended)
    corrections = []
    for region, weight, logits in zip(regions, weights, crop_logits, strict=True):
        total_weight[region] += weight
        corrections.append(weight * (resize(cv2.flip(logits, 1), weight.shape) - blended[region]))
    for region, correction in zip(regions, corrections, strict=True):
        blended[region] += ZOOM_PASS_WEIGHT * correction / np.maximum(total_weight[region], 1)
    return blended


def get_grid_edges(side: int) -> np.ndarray:
    """Return the `SEED_GRID_SIZE + 1` cell boundaries along an axis of length `side`."""
    return np.arange(SEED_GRID_SIZE + 1) * side // SEED_GRID_SIZE


def compute_reach(box_side: int, image_side: int) -> int:
    """Return the distance along one axis within which a box grows over further detections."""
    box_fraction, image_fraction = GROWTH_FRACTIONS
    return math.ceil(box_fraction * box_side + image_fraction * image_side)


def _find_densest_window(detected: np.ndarray) -> Box | None:
    """Return the window of the smallest crop's size that has the most true pixels, or None if it has too few."""
    row_edges, column_edges = map(get_grid_edges, detected.shape)
    sums = cv2.integral(detected.view(np.uint8))[np.ix_(row_edges, column_edges)]
    span = WINDOW_CELL_COUNT
    counts = sums[span:, span:] - sums[:-span, span:] - sums[span:, :-span] + sums[:-span, :-span]
    if counts.max() < MIN_DETECTION_FRACTION * detected.size:
        return None
    row, column = np.unravel_index(counts.argmax(), counts.shape)
    return slice(row_edges[row], row_edges[row + span]), slice(column_edges[column], column_edges[column + span])


def _grow_box(box: Box, detected: np.ndarray) -> Box:
    """Extend `box` over the true pixels near it, until there are no more."""
    for _ in range(MAX_GROWTH_STEPS):
        reaches = map(compute_reach, get_box_shape(box), detected.shape)
        rows, columns = (slice(max(x.start - reach, 0), x.stop + reach) for x, reach in zip(box, reaches, strict=True))
        previous, box = box, _shrink_box((rows, columns), detected)
        if box == previous:
            break
    return box


def _shrink_box(box: Box, detected: np.ndarray) -> Box:
    """Return the bounding box of the true pixels in `box`."""
    left, top, width, height = cv2.boundingRect(detected[box].view(np.uint8))
    top, left = int(box[0].start) + top, int(box[1].start) + left
    return slice(top, top + height), slice(left, left + width)


def _make_edge_ramp(span: slice, image_side: int) -> np.ndarray:
    """Return float32 weights over `span` that are 1, except near each end that is not at the image border."""
    length = span.stop - span.start
    ramp = np.minimum((np.arange(length, dtype=np.float32) + 0.5) / (EDGE_RAMP_FRACTION * length), 1)
    return np.minimum(ramp if span.start else np.ones_like(ramp), ramp[::-1] if span.stop < image_side else 1)
