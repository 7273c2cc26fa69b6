"""Bounding boxes, represented as `(rows, columns)` slices that index an image."""

from collections.abc import Sequence

import numpy as np

Box = tuple[slice, slice]


def get_bounding_box(mask: np.ndarray) -> Box:
    """Return the bounding box of the true pixels of the 2-D `mask`, or the full image if there are none."""
    if not mask.any():
        return slice(0, mask.shape[0]), slice(0, mask.shape[1])
    rows, columns = np.flatnonzero(mask.any(1)).tolist(), np.flatnonzero(mask.any(0)).tolist()
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def add_margins(box: Box, image_shape: Sequence[int], margins: float | np.ndarray, min_fraction: float = 0.0) -> Box:
    """Return `box`, enlarged and then clipped to an image of `image_shape`.

    Args:
        box: The box to enlarge.
        image_shape: The image's (height, width).
        margins: Padding as a fraction of the box's side: one value, or four for (top, bottom, left, right).
        min_fraction: Minimum side of the box before it is clipped to the image, as a fraction of the image's side.
    """
    spans = []
    for span, side, (before, after) in zip(box, image_shape, np.broadcast_to(margins, 4).reshape(2, 2), strict=False):
        length = span.stop - span.start
        extra = max(0, min_fraction * side - (1 + before + after) * length) / 2
        start, stop = round(span.start - before * length - extra), round(span.stop + after * length + extra)
        spans.append(slice(max(0, start), min(side, stop)))
    return spans[0], spans[1]


def get_box_shape(box: Box) -> tuple[int, int]:
    """Return the (height, width) of `box`."""
    rows, columns = box
    return rows.stop - rows.start, columns.stop - columns.start


def merge_boxes(first: Box, second: Box) -> Box:
    """Return the smallest box that contains both boxes."""
    rows, columns = (slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return rows, columns


def get_relative_box(box: Box, outer: Box) -> Box:
    """Return `box` in the coordinates of the crop `outer`, which contains it."""
    rows, columns = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))
    return rows, columns


def scale_box(box: Box, source_shape: Sequence[int], target_shape: Sequence[int]) -> Box:
    """Map `box` from an image of `source_shape` to one of `target_shape`, keeping at least one pixel per side."""
    spans = []
    for span, source_side, target_side in zip(box, source_shape, target_shape, strict=False):
        start = min(round(span.start * target_side / source_side), target_side - 1)
        spans.append(slice(start, max(round(span.stop * target_side / source_side), start + 1)))
    return spans[0], spans[1]
