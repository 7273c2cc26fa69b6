"""Test scenes that are derived from a dataset: background crops, mosaics and large frames."""

from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np

from msrnet_jax.datasets.examples import Example
from msrnet_jax.images.views import resize

FRAME_SHAPE = (3000, 4000)
PASTED_LONG_SIDE = 640
MOSAIC_CELL_SHAPE = (600, 800)


def crop_background_corner(image: np.ndarray, mask: np.ndarray, start_index: int) -> np.ndarray | None:
    """Return a corner crop of `image` that has no foreground in `mask`, or None if all four corners have some.

    The crop has a third of the mask's height and width. The search starts at corner `start_index % 4`.
    """
    height, width = (side // 3 for side in mask.shape)
    corners = [(y, x) for y in (slice(height), slice(-height, None)) for x in (slice(width), slice(-width, None))]
    for offset in range(4):
        corner = corners[(start_index + offset) % 4]
        if not mask[corner].any():
            return resize(image, mask.shape)[corner]
    return None


def generate_large_frames(examples: Sequence[Example]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (image, mask) pairs of `FRAME_SHAPE`, each with one example pasted at a random position.

    The rest of the frame is filled with reflections of a background corner. Examples without one are skipped.
    """
    rng = np.random.default_rng(0)
    for index, example in enumerate(examples):
        mask = example.read_mask()
        shape = [round(side * PASTED_LONG_SIDE / max(mask.shape)) for side in mask.shape]
        image = resize(example.read_image(), shape, antialias=True)
        mask = resize(mask * np.uint8(255), shape) > 127
        corner = crop_background_corner(image, mask, index)
        if corner is None:
            continue
        padding = [(0, frame_side - side) for frame_side, side in zip(FRAME_SHAPE, corner.shape, strict=False)]
        frame = np.pad(corner, [*padding, (0, 0)], "reflect")
        frame_mask = np.zeros(FRAME_SHAPE, bool)
        top, left = rng.integers(np.subtract(FRAME_SHAPE, shape))
        region = slice(top, top + shape[0]), slice(left, left + shape[1])
        frame[region] = image
        frame_mask[region] = mask
        yield frame, frame_mask


def generate_background_crops(examples: Sequence[Example]) -> Iterator[np.ndarray]:
    """Yield one corner without foreground from each example that has one."""
    for index, example in enumerate(examples):
        if (crop := crop_background_corner(example.read_image(), example.read_mask(), index)) is not None:
            yield crop


def generate_mosaics(examples: Sequence[Example]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the (image, mask) of a 2 x 2 mosaic for every four consecutive examples."""

    def join_cells(cells: Sequence[np.ndarray]) -> np.ndarray:
        cells = [resize(cell, MOSAIC_CELL_SHAPE, antialias=True) for cell in cells]
        return np.vstack([np.hstack(cells[:2]), np.hstack(cells[2:])])

    for group in batched(examples[: len(examples) // 4 * 4], 4):
        mask = join_cells([example.read_mask() * np.uint8(255) for example in group]) > 127
        yield join_cells([example.read_image() for example in group]), mask
