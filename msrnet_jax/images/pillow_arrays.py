"""Conversion of Pillow images to NumPy arrays that holds the GIL only briefly."""

import cv2
import numpy as np
from PIL import Image

STRIP_PIXELS = 2**18
MAX_SINGLE_COPY_PIXELS = 2**20
"""Up to this size, `np.asarray` is faster than strips."""


def copy_pixels(image: Image.Image) -> np.ndarray:
    """Return the pixels of `image` like `np.asarray`, which repacks all of them into new memory with the GIL held.

    For a large image of mode RGB or L, the GIL is held only to copy one cached strip at a time in Pillow's own layout.
    """
    width, height = image.size
    if width * height <= MAX_SINGLE_COPY_PIXELS or image.mode not in ("RGB", "L"):
        return np.asarray(image)
    pixels = np.empty((height, width, 3) if image.mode == "RGB" else (height, width), np.uint8)
    strip_height = max(1, STRIP_PIXELS // width)
    for top in range(0, height, strip_height):
        destination = pixels[top : top + strip_height]
        strip = image.crop((0, top, width, top + len(destination)))
        if image.mode == "RGB":
            padded = np.frombuffer(strip.tobytes("raw", "RGBX"), np.uint8).reshape(-1, width, 4)
            cv2.cvtColor(padded, cv2.COLOR_RGBA2RGB, dst=destination)
        else:
            destination[:] = np.asarray(strip)
    return pixels
