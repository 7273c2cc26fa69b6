"""The constants of `zoom.find_crops` as lookup tables, with which a float32 graph finds exactly the same crops."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from msrnet_jax.inference import zoom


class CropTables(NamedTuple):
    """The tables for logits of one shape. Axis 0 of each array selects rows or columns."""

    window_starts: np.ndarray
    """The first index of each seed window."""
    window_stops: np.ndarray
    reaches: np.ndarray
    """By side length of a box, the distance within which it grows over further detections."""
    margins: np.ndarray
    """By side length of a box, the padding at each end that makes it a crop."""
    min_detection_count: int

    @classmethod
    def from_shape(cls, shape: Sequence[int]) -> "CropTables":
        """Return the tables for logits of shape (height, width)."""
        edges = np.stack([zoom.get_grid_edges(side) for side in shape])
        lengths = np.arange(max(shape) + 1)
        min_margins = (np.array(shape)[:, None] / zoom.MAX_ZOOM_FACTOR - lengths) / 2
        reaches = [[zoom.compute_reach(length, side) for length in lengths.tolist()] for side in shape]
        return cls(
            window_starts=edges[:, : -zoom.WINDOW_CELL_COUNT],
            window_stops=edges[:, zoom.WINDOW_CELL_COUNT :],
            reaches=np.array(reaches),
            margins=np.maximum(zoom.CROP_MARGIN_FRACTION * lengths, min_margins).astype(np.float32),
            min_detection_count=math.ceil(zoom.MIN_DETECTION_FRACTION * math.prod(shape)),
        )

    def make_window_matrix(self, axis: int, side: int) -> np.ndarray:
        """Return the float32 matrix of shape (windows, side) that sums each seed window along `axis`."""
        indices = np.arange(side)
        is_inside = (indices >= self.window_starts[axis, :, None]) & (indices < self.window_stops[axis, :, None])
        return is_inside.astype(np.float32)
