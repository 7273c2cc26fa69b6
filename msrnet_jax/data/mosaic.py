"""Mosaic augmentation: several training examples in one image, which teaches a model small and multiple objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np

from msrnet_jax.data.augmentation import ImageAndMask, apply_augmentation, read_pair
from msrnet_jax.datasets.examples import Example
from msrnet_jax.images.views import Augmentation, resize_antialiased

GRID_SHAPES = ((1, 2), (2, 1), (2, 2), (2, 2), (2, 2), (2, 3), (3, 2), (3, 3))
"""The (rows, columns) to choose from."""
BORDER_JITTER = 0.25
"""The maximum shift of a border between cells, as a fraction of a cell's side."""
REPEAT_PROBABILITY = 0.3
"""The probability that all cells show the same example, like a group of one species in one habitat."""
BLEND_PROBABILITY = 0.6
"""The probability that the cells fade into each other. Real scenes have no seams, so a model must not rely on them."""
MAX_BLEND_FRACTION = 0.12
"""The maximum half width of a blended border, as a fraction of a cell's side."""


@dataclass(frozen=True)
class MosaicAugmentation:
    """An `Augmentation` that sometimes tiles its input with other examples. Each cell is augmented separately."""

    augment: Augmentation
    examples: Sequence[Example]
    probability: float
    shape: tuple[int, int]
    """The (height, width) of a mosaic."""

    def __call__(self, image: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> ImageAndMask:
        if rng.random() >= self.probability:
            return self.augment(image, mask, rng)
        row_count, column_count = GRID_SHAPES[rng.integers(len(GRID_SHAPES))]
        is_repeated = rng.random() < REPEAT_PROBABILITY
        blend_fraction = rng.uniform(0, MAX_BLEND_FRACTION) if rng.random() < BLEND_PROBABILITY else 0
        mosaic = np.zeros((*self.shape, 4), np.float32)
        is_first_cell = True
        for rows, row_weights in _split_axis(self.shape[0], row_count, blend_fraction, rng):
            for columns, column_weights in _split_axis(self.shape[1], column_count, blend_fraction, rng):
                if not (is_first_cell or is_repeated):
                    image, mask = read_pair(self.examples[int(rng.integers(len(self.examples)))])
                is_first_cell = False
                weights = np.outer(row_weights, column_weights)
                # A copy, because an augmentation may modify its inputs, and a repeated example is used again.
                augmented = apply_augmentation(self.augment, (image.copy(), mask.copy()), rng, "a mosaic's cell")
                cell = [resize_antialiased(array, weights.shape) for array in augmented]
                mosaic[rows, columns] += np.dstack(cell) * weights[..., None]
        pixels = cv2.convertScaleAbs(mosaic)
        return np.ascontiguousarray(pixels[..., :3]), np.ascontiguousarray(pixels[..., 3])


def _split_axis(
    length: int, cell_count: int, blend_fraction: float, rng: np.random.Generator
) -> list[tuple[slice, np.ndarray]]:
    """Return the span and the float32 weights of each cell along one axis. The weights of each pixel add up to 1."""
    cell_length = length / cell_count
    borders = cell_length * (np.arange(1, cell_count) + rng.uniform(-BORDER_JITTER, BORDER_JITTER, cell_count - 1))
    ramp_length = max(2 * blend_fraction * cell_length, 1)
    positions = np.arange(length) + 0.5
    ramps = [np.clip((positions - round(border)) / ramp_length + 0.5, 0, 1) for border in borders]
    cells = []
    for start_ramp, stop_ramp in pairwise([np.ones(length), *ramps, np.zeros(length)]):
        weights = (start_ramp - stop_ramp).astype(np.float32)
        indices = np.flatnonzero(weights)
        cells.append((slice(indices[0], indices[-1] + 1), weights[indices]))
    return cells
