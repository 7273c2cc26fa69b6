"""Decoding of mask and prediction files: selects the channel that holds the values."""

import functools
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageOps

from msrnet_jax.images.decode import ImageFile, open_image
from msrnet_jax.images.pillow_arrays import copy_pixels
from msrnet_jax.images.pixel_formats import decode_high_bit_depth


class DecodedMask(NamedTuple):
    """The pixel values of a mask or prediction file, before any mask rule is applied."""

    values: np.ndarray
    """Shape (height, width), in the file's dtype: the alpha channel, the gray level, or the maximum over RGB."""
    colors: np.ndarray | None = None
    """uint8 RGB of shape (height, width, 3), or None if every pixel is gray."""
    is_lossy: bool = False
    """Whether the file uses lossy compression."""


def decode_mask(file: ImageFile) -> DecodedMask:
    """Decode a mask or prediction file and apply its EXIF orientation.

    The alpha channel is used only if the color channels do not already contain a mask.
    """
    with open_image(file) as image:
        is_lossy = _is_lossy(image)
        pixels, palette_indices = decode_high_bit_depth(image), None
        if pixels is None:
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode in ("1", "L") and not image.has_transparency_data:
                return DecodedMask(copy_pixels(image.convert("L")), None, is_lossy)
            pixels = np.asarray(image.convert("RGBA"))
            palette_indices = np.asarray(image) if image.mode == "P" else None
    if pixels.ndim == 2:
        return DecodedMask(pixels)

    bands = cv2.split(pixels)
    channels = list(bands[:3])
    values = functools.reduce(np.maximum, channels)
    alpha = bands[3] if len(bands) == 4 else np.ones_like(values)
    # If every pixel is black, a smaller difference in alpha can be the mask.
    is_transparent = alpha <= int(int(alpha.max()) * (0.5 if values.any() else 0.9))
    if is_transparent.any():
        visible_values = values[~is_transparent] if alpha.any() else values
        black_fraction = np.mean(visible_values == 0)
        is_mask_in_colors = 0.1 <= black_fraction < 1 or (black_fraction == 1 and np.mean(is_transparent) < 0.01)
        if not is_mask_in_colors and (alpha.any() or not _has_two_colors(channels)):
            return DecodedMask(alpha)
        values, *channels = (band * (~is_transparent | ~alpha.any()) for band in (values, *channels))
    if palette_indices is not None and not values.any():  # The palette is all black, so the indices are the labels.
        return DecodedMask(palette_indices)
    is_gray = all(np.array_equal(channels[0], channel) for channel in channels[1:])
    return DecodedMask(values, None if is_gray else scale_to_levels(np.dstack(channels)), is_lossy)


def scale_to_levels(values: np.ndarray) -> np.ndarray:
    """Scale a mask's values to uint8. 16-bit values are rounded up, so that no label becomes 0."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind == "f" and values.max() <= 1:
        return np.rint(255 * values.clip(0)).astype(np.uint8)
    return (values if values.max() <= 255 else np.ceil(values / 257).clip(0, 255)).astype(np.int32).astype(np.uint8)


def _has_two_colors(channels: list[np.ndarray]) -> bool:
    return len(Image.fromarray(scale_to_levels(np.dstack(channels))).getcolors(2) or ()) == 2


def _is_lossy(image: Any) -> bool:
    if image.format == "WEBP":
        image.fp.seek(0)
        return b"VP8L" not in image.fp.read()
    return image.format in ("JPEG", "MPO", "AVIF", "HEIF") or "jpeg" in str(image.info.get("compression"))
