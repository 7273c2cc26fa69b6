"""Inference on overlapping tiles, for objects that are too small to detect in the downscaled image."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np

from msrnet_jax.errors import InputError
from msrnet_jax.images.boxes import Box

MIN_OVERLAP_FRACTION = 1 / 3
MIN_TILE_SIZE = 32


class Region(NamedTuple):
    """A part of an image that is predicted separately."""

    crop: Box
    """The model's input."""
    target: Box
    """The part of `crop` whose prediction is kept."""


class Stitcher(Protocol):
    """Splits an image into regions, and assembles their probabilities on a float32 canvas that starts at zero."""

    combine: np.ufunc
    """Merges a patch into its target on the canvas."""

    def find_regions(self, image_shape: Sequence[int]) -> list[Region]:
        """Return at least one region."""

    def make_patch(self, probabilities: np.ndarray, region: Region, image_shape: Sequence[int]) -> np.ndarray:
        """Convert the probabilities of `region.crop` to the patch for `region.target`."""

    def finish(self, canvas: np.ndarray, regions: Sequence[Region]) -> np.ndarray:
        """Return the image's probabilities, given the canvas with all patches."""


class Tiling:
    """The `Stitcher` of evenly spaced, overlapping tiles of at most `tile_size` pixels per side."""

    combine: np.ufunc = np.add

    def __init__(self, tile_size: int) -> None:
        if tile_size < MIN_TILE_SIZE:
            raise InputError(f"The tile size (--tile) must be at least {MIN_TILE_SIZE} pixels, but is {tile_size}.")
        self.tile_size = tile_size

    def find_regions(self, image_shape: Sequence[int]) -> list[Region]:
        boxes = product(self._make_spans(image_shape[0]), self._make_spans(image_shape[1]))
        return [Region(box, box) for box in boxes]

    def make_patch(self, probabilities: np.ndarray, region: Region, image_shape: Sequence[int]) -> np.ndarray:
        return _make_weights(region.target, image_shape) * probabilities

    def finish(self, canvas: np.ndarray, regions: Sequence[Region]) -> np.ndarray:
        total_weight = np.zeros_like(canvas)
        for _, box in regions:
            total_weight[box] += _make_weights(box, canvas.shape)
        return np.divide(canvas, total_weight, out=total_weight).clip(0, 1, out=total_weight)

    def _make_spans(self, image_side: int) -> list[slice]:
        length = min(self.tile_size, image_side)
        max_stride = length * (1 - MIN_OVERLAP_FRACTION)
        starts = np.linspace(0, image_side - length, 1 + math.ceil((image_side - length) / max_stride))
        return [slice(round(start), round(start) + length) for start in starts]


def _make_weights(box: Box, image_shape: Sequence[int]) -> np.ndarray:
    """Return a tile's float32 weights. They fall to 0 at its edges inside the image, so that no boundary is visible."""
    return np.outer(*map(_make_window, box, image_shape))


def _make_window(span: slice, image_side: int) -> np.ndarray:
    """Return a Hann window over `span`, held at 1 in each half that touches the image border."""
    length = span.stop - span.start
    position = (np.arange(length, dtype=np.float32) + 0.5) / length
    low = 0.5 if span.start == 0 else 0.0
    high = 0.5 if span.stop == image_side else 1
    return np.sin(np.pi * position.clip(low, high)) ** 2
