"""Cutouts: the detected objects on a transparent background."""

from collections.abc import Iterable

import cv2
import numpy as np

from msrnet_jax.images.objects import DetectedObject

OPAQUE_FRACTION = 0.4
"""The opacity rises from 0 at the threshold to 1 at this fraction of the distance from there to a probability of 1."""
EDGE_WINDOW = (7, 7)


def make_cutout(
    colors: np.ndarray,
    alpha: np.ndarray | None,
    probabilities: np.ndarray,
    objects: Iterable[DetectedObject],
    threshold: float,
) -> np.ndarray:
    """Return `objects` as uint8 RGBA of shape (height, width, 4). Other pixels keep their color, with alpha 0.

    The probabilities are not used as the opacity, because they are above 0 around an object and in the background.

    Args:
        colors: uint8 RGB of shape (height, width, 3).
        alpha: The image's uint8 alpha, if any. It multiplies the opacity, so transparent pixels stay transparent.
        probabilities: The float prediction, of shape (height, width).
        objects: The result of `find_objects` for `probabilities` and `threshold`.
        threshold: The minimum probability of a foreground pixel.
    """
    cutout = np.dstack([colors, np.zeros(probabilities.shape, np.uint8)])
    for box, mask, _, _ in objects:
        scale = 255 / (OPAQUE_FRACTION * (1 - threshold))
        opacity = cv2.convertScaleAbs(probabilities[box] * mask, alpha=scale, beta=-scale * threshold) * mask
        pixels = _extend_opaque_colors(colors[box], opacity)
        if alpha is not None:
            opacity = cv2.multiply(opacity, alpha[box], scale=1 / 255)
        np.copyto(cutout[box], np.dstack([pixels, opacity]), where=opacity[..., None] > 0)
    return cutout


def _extend_opaque_colors(colors: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    """Give each translucent pixel the mean of the opaque ones near it, since its own color is partly background."""
    is_opaque = (opacity == 255).view(np.uint8)
    counts = cv2.boxFilter(is_opaque, -1, EDGE_WINDOW, normalize=False)
    sums = cv2.boxFilter(colors * is_opaque[..., None], cv2.CV_16U, EDGE_WINDOW, normalize=False)
    is_edge = (opacity > 0) & (opacity < 255) & (counts > 0)
    colors = colors.copy()
    colors[is_edge] = sums[is_edge] // counts[is_edge, None]
    return colors
