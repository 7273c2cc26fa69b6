"""For any two colors in any format, the mask reader returns the true mask or raises an error."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from image_files import make_palette_image
from msrnet_jax import InputError
from msrnet_jax.images.decode import InMemoryFile
from msrnet_jax.images.masks import inspect_mask, read_mask, resolve_mask_rule

DATASET_COUNT = 60
SPECIAL_LEVELS = [0, 0, 0, 1, 13, 64, 127, 128, 129, 140, 254, 255, 255]
MIN_LOSSY_CONTRAST = 8
"""Compression can erase a smaller difference, and then the file is a valid empty mask."""


def encode_with_pillow(image, file_format, **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer, file_format, **options)
    return buffer.getvalue()


def encode_16_bit_png(pixels):
    return cv2.imencode(".png", pixels.astype(np.uint16) * 257)[1].tobytes()


# For each format: the number of channels, and a function of a mask's color indices and the two colors.
ENCODERS = {
    "gray_png": (1, lambda indices, colors: encode_with_pillow(colors[indices, 0], "PNG")),
    "gray_alpha_png": (2, lambda indices, colors: encode_with_pillow(colors[indices], "PNG")),
    "rgb_png": (3, lambda indices, colors: encode_with_pillow(colors[indices], "PNG")),
    "rgba_png": (4, lambda indices, colors: encode_with_pillow(colors[indices], "PNG")),
    "palette_png": (3, lambda indices, colors: encode_with_pillow(make_palette_image(indices, colors), "PNG")),
    "gray_16_bit_png": (1, lambda indices, colors: encode_16_bit_png(colors[indices])),
    "rgb_16_bit_png": (3, lambda indices, colors: encode_16_bit_png(colors[indices])),
    "rgba_16_bit_png": (4, lambda indices, colors: encode_16_bit_png(colors[indices])),
    "float_tiff": (1, lambda indices, colors: encode_with_pillow(colors[indices, 0] / np.float32(255), "TIFF")),
    "bmp": (3, lambda indices, colors: encode_with_pillow(colors[indices], "BMP")),
    "gif": (3, lambda indices, colors: encode_with_pillow(make_palette_image(indices, colors), "GIF")),
    "webp": (3, lambda indices, colors: encode_with_pillow(colors[indices], "WEBP", lossless=True, method=0)),
    "lossy_gray_jpeg": (1, lambda indices, colors: encode_with_pillow(colors[indices, 0], "JPEG")),
    "lossy_rgb_jpeg": (3, lambda indices, colors: encode_with_pillow(colors[indices], "JPEG")),
    "lossy_webp": (3, lambda indices, colors: encode_with_pillow(colors[indices], "WEBP", method=0)),
}


def generate_colors(rng, channel_count, min_contrast):
    """Return a background and an object color. Half of the channels are near a limit of the rules."""
    while True:
        shape = (2, channel_count)
        colors = np.where(rng.random(shape) < 0.5, rng.choice(SPECIAL_LEVELS, shape), rng.integers(256, size=shape))
        if rng.random() < 0.3:
            colors[0] = 0
        if np.abs(colors[0] - colors[1]).max() >= min_contrast:
            return colors.astype(np.uint8)


def generate_masks(rng):
    """Return one to three masks with an ellipse each, and sometimes an empty mask."""
    masks = [np.zeros((48, 64), np.uint8) for _ in range(rng.integers(1, 4))]
    for mask in masks:
        cv2.ellipse(mask, rng.integers(12, 40, 2).tolist(), rng.integers(6, 18, 2).tolist(), 0, 0, 360, 1, -1)
    return masks + [np.zeros_like(masks[0])] * (rng.random() < 0.3)


@pytest.mark.parametrize("format_name", ENCODERS)
def test_two_colors_give_true_mask_or_error(format_name):
    channel_count, encode = ENCODERS[format_name]
    is_lossy = format_name.startswith("lossy")
    rng = np.random.default_rng(list(format_name.encode()))
    accepted_count = 0
    for _ in range(DATASET_COUNT):
        colors = generate_colors(rng, channel_count, MIN_LOSSY_CONTRAST if is_lossy else 1)
        masks = generate_masks(rng)
        files = [InMemoryFile(encode(mask, colors), "mask") for mask in masks]
        try:
            rule = resolve_mask_rule([(file, inspect_mask(file)[0]) for file in files], "auto")
        except InputError:
            # In a lossless format without alpha, any object on black is unambiguous.
            assert is_lossy or channel_count in (2, 4) or colors[0].any(), colors
            continue
        accepted_count += 1
        for file, expected in zip(files, masks, strict=True):
            is_wrong = read_mask(file, rule) != expected
            if is_lossy:  # Chroma subsampling moves the outline by up to two pixels.
                is_wrong &= cv2.morphologyEx(expected, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)) == 0
            assert not is_wrong.any(), (colors, rule)
    assert accepted_count >= DATASET_COUNT // 10
