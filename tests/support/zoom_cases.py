"""First-pass logits, and a pointwise stand-in for a network, for comparing the graphs' zoom passes with the host's."""

import cv2
import numpy as np

from msrnet_jax.images.views import Views
from msrnet_jax.inference import zoom

LOGITS_SHAPE = (50, 70)
IMAGE_SHAPE = (125, 105)
"""2.5 and 1.5 times `LOGITS_SHAPE`, so that scaling a box has to round halves."""
ZOOM_VIEWS = Views(((24, 20),), antialias=True)


def make_logits_cases():
    """Return logits with no detection, a full image, a chain beyond the growth limit, and many random objects."""
    rng = np.random.default_rng(0)
    chain = np.full(LOGITS_SHAPE, -5, np.float32)
    chain[20:22, ::2] = 5
    cases = [np.full(LOGITS_SHAPE, -5, np.float32), np.full(LOGITS_SHAPE, 5, np.float32), chain]
    for _ in range(150):
        noise = cv2.GaussianBlur(rng.standard_normal(LOGITS_SHAPE, np.float32), (0, 0), rng.uniform(0.5, 5))
        cases.append(noise / noise.std() - np.float32(rng.uniform(2.5, 5)))
    return cases


def find_expected_boxes(logits):
    """Return the boxes of `zoom.find_crops`, each as [[top, left], [bottom, right]]."""
    boxes = (crop.box for crop in zoom.find_crops(logits, IMAGE_SHAPE))
    return [[[rows.start, columns.start], [rows.stop, columns.stop]] for rows, columns in boxes]


def make_image():
    return np.random.default_rng(1).integers(0, 256, (*IMAGE_SHAPE, 3), np.uint8)


def compute_expected_blend(logits, image):
    """Return `zoom.blend_logits`, where the logits of a zoom pass are the red channel of its view."""
    crops = zoom.find_crops(logits, IMAGE_SHAPE)
    views = (ZOOM_VIEWS.resize_image(zoom.crop_and_mirror(image, crop.box))[0] for crop in crops)
    return zoom.blend_logits(logits, crops, [view[..., 0] / np.float32(255) for view in views])
