"""Helpers that create image files for tests."""

import cv2
import numpy as np
from PIL import ExifTags, Image


def save_image(path, image, **options):
    """Save an array or a Pillow image with Pillow's `options`, creating parent directories. Return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def make_smooth_image(height, width):
    """Return a fixed uint8 RGB image that is smooth enough to survive lossy compression."""
    return cv2.resize(np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8), (width, height))


def make_palette_image(indices, colors):
    """Return a Pillow palette image from uint8 `indices` and a list of RGB `colors`."""
    image = Image.fromarray(indices)
    image.putpalette(np.ravel(colors).tolist())
    return image


def make_exif(orientation):
    """Return EXIF data that contains only `orientation`."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def make_two_object_labels():
    """Return integer labels of shape (48, 64): background 0, and two separate rectangles 1 and 2."""
    labels = np.zeros((48, 64), int)
    labels[5:25, 6:30] = 1
    labels[30:44, 36:58] = 2
    return labels
