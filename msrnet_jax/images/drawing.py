"""Visualization of masks and predictions: overlays and image grids."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from msrnet_jax.files import write_atomically

OVERLAY_COLOR = (255, 40, 90)


def write_png(path: Path, pixels: np.ndarray, **options: Any) -> None:
    """Write a grayscale, RGB or RGBA array to `path` atomically, with further `options` of Pillow's PNG encoder."""
    with write_atomically(path, durable=False) as temporary_path:
        Image.fromarray(pixels).save(temporary_path, "PNG", compress_level=1, **options)


def draw_overlay(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return a copy of `image` tinted with `OVERLAY_COLOR`, at up to 50% opacity.

    Args:
        image: uint8 RGB of shape (height, width, 3).
        mask: uint8 mask or prediction of shape (height, width), which scales the opacity.
    """
    overlay = Image.fromarray(image)
    overlay.paste(OVERLAY_COLOR, mask=Image.fromarray(mask // 2))
    return np.asarray(overlay)


def draw_image_grid(rows: list[list[np.ndarray]], cell_size: int = 128, gap: int = 4) -> np.ndarray:
    """Return a uint8 RGB grid of grayscale, boolean or RGB images, each resized to `cell_size` x `cell_size`."""
    stride = cell_size + gap
    grid = Image.new("RGB", (len(rows[0]) * stride + gap, len(rows) * stride + gap), "white")
    for row, images in enumerate(rows):
        for column, pixels in enumerate(images):
            cell = Image.fromarray(pixels).convert("RGB").resize((cell_size, cell_size))
            grid.paste(cell, (gap + column * stride, gap + row * stride))
    return np.asarray(grid)
