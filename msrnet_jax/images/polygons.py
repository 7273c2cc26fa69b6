"""Conversion between masks and polygons.

A polygon is an array of (x, y) vertices. As in COCO, the pixel in column 0 spans from x = 0 to x = 1.
"""

from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from msrnet_jax.images.run_lengths import Rle, decode_union

MIN_POLYGON_IOU = 0.99
SIMPLIFICATION_TOLERANCES = (2.0, 1.4, 1.0, 0.75)
"""In pixels. The first one that reaches `MIN_POLYGON_IOU` is used, because fewer vertices are easier to edit."""


def trace_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """Return one integer polygon per connected part of the boolean `mask`. Their union has an IoU of 0.99 or more.

    No label format has holes, so each hole is joined to its outline by a cut of zero width.
    """
    # Contours pass through pixel centers. At twice the resolution, they round to the corners of the original pixels.
    upsampled = mask.repeat(2, 0).repeat(2, 1).view(np.uint8)
    contours, hierarchy = cv2.findContours(upsampled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings_by_part: dict[int, list[np.ndarray]] = defaultdict(list)
    for index, contour in enumerate(contours):
        ring = (contour[:, 0] + 1) // 2
        ring = ring[(ring != np.roll(ring, 1, 0)).any(1)]
        parent = hierarchy[0, index, 3]
        if parent < 0:
            rings_by_part[index].insert(0, ring)
        else:
            rings_by_part[parent].append(ring)
    for tolerance in SIMPLIFICATION_TOLERANCES:
        polygons = [join_rings([_simplify_ring(ring, tolerance) for ring in rings]) for rings in rings_by_part.values()]
        rasterized = decode_union(encode_polygons(polygons, mask.shape), mask.shape)
        if np.count_nonzero(rasterized & mask) >= MIN_POLYGON_IOU * np.count_nonzero(rasterized | mask):
            return polygons
    return [join_rings(rings) for rings in rings_by_part.values()]


def join_rings(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Return one polygon that joins each of `rings` to the first one, by a cut of zero width at their closest vertices.

    Under the even-odd rule, a ring inside the first one is a hole, and a ring outside it is another part.
    """
    first, *others = rings
    if not others:
        return first
    from scipy.spatial import KDTree

    tree = KDTree(first)
    detours: dict[int, list[np.ndarray]] = defaultdict(list)
    for ring in others:
        distances, indices = tree.query(ring)
        start = distances.argmin()
        detours[indices[start]] += [ring[start:], ring[: start + 1], first[indices[start], None]]
    return np.concatenate([part for index in range(len(first)) for part in (first[index, None], *detours[index])])


def encode_polygons(polygons: Sequence[np.ndarray], shape: Sequence[int]) -> list[Rle]:
    """Rasterize each polygon that has at least three vertices in an image of `shape`.

    Raises:
        ValueError: A vertex is not finite, or is far outside the image. pycocotools allocates memory in proportion
            to the perimeter.
    """
    height, width = shape
    margin = 2 * max(height, width)
    for polygon in polygons:
        if not ((polygon >= -margin) & (polygon <= margin)).all():
            raise ValueError(f"a polygon has a vertex far outside the image of {width}x{height} pixels")
    coordinates = [polygon.ravel().tolist() for polygon in polygons if len(polygon) >= 3]
    return coco_mask.frPyObjects(coordinates, height, width) if coordinates else []


def _simplify_ring(ring: np.ndarray, tolerance: float) -> np.ndarray:
    simplified = cv2.approxPolyDP(ring, tolerance, closed=True)[:, 0]
    return simplified if len(simplified) > 3 else ring
