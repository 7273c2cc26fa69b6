"""The distinct values of one mask. A value is an RGB color, and its level is its maximum channel."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from msrnet_jax.images.mask_channels import DecodedMask, scale_to_levels

Color = tuple[int, ...]
BLACK, WHITE = (0, 0, 0), (255, 255, 255)

THRESHOLD = 128
"""Levels above this are called bright, and the others dark."""
MAX_COMPRESSION_NOISE = 16
"""The highest level that compression artifacts reach in an empty JPEG mask."""
COLOR_TOLERANCE = 24
"""In a mask that is not discrete, colors that differ by at most this in each channel are the same value."""
MAX_TINT_LEVEL = 64
"""In a mask that is not discrete, a color up to this level is tinted black."""
MAX_CLASS_LABEL = 20
"""Levels up to this are treated as class labels, not as saliency values."""
MAX_DISCRETE_VALUES = 32
"""A lossless mask with at most this many distinct colors is discrete."""


class MaskStatistics(NamedTuple):
    """The properties of one mask from which the dataset's mask rule is inferred."""

    values: frozenset[Color]
    """The distinct colors of a discrete mask, or the colors of the flat regions of any other mask."""
    dark_labels: frozenset[Color]
    """The dark values that mark regions: all but the background, antialiased edges, tints and soft gray levels."""
    min_level: int
    max_level: int
    is_discrete: bool
    is_lossy: bool
    is_uniform: bool
    has_ignore_border: bool
    edge_fractions: dict[int, float]
    """For the levels 0 and `THRESHOLD`, the fraction of the image's edge pixels that are above it."""

    @property
    def is_empty(self) -> bool:
        """Whether the mask is all 0, apart from compression artifacts."""
        return self.max_level <= (MAX_COMPRESSION_NOISE if self.is_lossy else 0)

    @property
    def background(self) -> Color:
        """The darkest value."""
        return _get_darkest(self.values)


def compute_mask_statistics(decoded: DecodedMask) -> MaskStatistics:
    """Return the distinct values of a mask, and the other properties that the mask rules depend on."""
    levels = scale_to_levels(decoded.values)
    pixels = levels if decoded.colors is None else decoded.colors
    unique_levels = np.flatnonzero(cv2.calcHist([levels], [0], None, [256], [0, 256])).tolist()
    min_level, max_level = unique_levels[0], unique_levels[-1]
    discrete_values = set() if decoded.is_lossy else _find_discrete_values(decoded.colors, unique_levels)
    values = discrete_values or _find_continuous_values(pixels, levels)

    background = _get_darkest(values)
    dark_labels = {value for value in values - {background} if max(value) <= THRESHOLD}
    has_ignore_border = False
    if not discrete_values:
        dark_labels = {x for x in dark_labels if max(x) > MAX_TINT_LEVEL and max(x) - min(x) > COLOR_TOLERANCE}
    elif dark_labels and max_level > THRESHOLD:
        bound = background[: pixels[0, 0].size]
        is_label = (levels <= THRESHOLD) & (cv2.inRange(pixels, bound, bound) == 0)
        if _erode_region(is_label).any():
            has_ignore_border = _has_ignore_border(levels, is_label, unique_levels)
        else:
            dark_labels = set()

    edge_levels = np.concatenate([levels[0], levels[-1], levels[:, 0], levels[:, -1]])
    return MaskStatistics(
        values=frozenset(values),
        dark_labels=frozenset(dark_labels),
        min_level=min_level,
        max_level=max_level,
        is_discrete=bool(discrete_values),
        is_lossy=decoded.is_lossy,
        is_uniform=len(values) == 1 and bool(decoded.values.min() == decoded.values.max()),
        has_ignore_border=has_ignore_border,
        edge_fractions={level: float(np.mean(edge_levels > level)) for level in (0, THRESHOLD)},
    )


def find_flat_colors(pixels: np.ndarray) -> set[Color]:
    """Return the colors of the regions of at least 5 x 5 pixels in a uint8 gray or RGB array, to within 16 levels.

    Blurred edges and compression artifacts are not flat, so they add no color.
    """
    samples = np.ascontiguousarray(pixels[::2, ::2])
    channel_count = samples[0, 0].size
    local_range = cv2.morphologyEx(samples, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    is_flat = cv2.inRange(local_range, (0,) * channel_count, (MAX_COMPRESSION_NOISE,) * channel_count)
    counts = cv2.calcHist([samples], range(channel_count), is_flat, [16] * channel_count, [0, 256] * channel_count)
    counts = counts.reshape([16] * channel_count)
    colors: set[Color] = set()
    for bin_index in sorted(np.argwhere(counts), key=lambda index: -counts[tuple(index)]):
        if not is_near_any(color := _to_color(17 * bin_index), colors):
            colors.add(color)
    return colors


def is_near_any(color: Color, others: Iterable[Color]) -> bool:
    """Return whether `color` is within `COLOR_TOLERANCE` of one of `others`."""
    return any(all(abs(a - b) <= COLOR_TOLERANCE for a, b in zip(color, other, strict=True)) for other in others)


def _find_discrete_values(colors: np.ndarray | None, unique_levels: list[int]) -> set[Color]:
    """Return the distinct colors of a gray or RGB mask, or none if there are more than `MAX_DISCRETE_VALUES`."""
    if colors is None:
        return {(level,) * 3 for level in unique_levels if len(unique_levels) <= MAX_DISCRETE_VALUES}
    return {_to_color(color) for _, color in Image.fromarray(colors).getcolors(MAX_DISCRETE_VALUES) or ()}


def _find_continuous_values(pixels: np.ndarray, levels: np.ndarray) -> set[Color]:
    """Return the flat colors. If none is bright, add that of a small or faint object, which has no flat region."""
    values = find_flat_colors(pixels)
    if all(max(value) <= THRESHOLD for value in values):
        is_object = levels >= min(levels.max(), THRESHOLD + 1)
        median_index = levels[is_object].argsort()[np.count_nonzero(is_object) // 2]
        values.add(_to_color(pixels[is_object][median_index]))
    return values


def _to_color(pixel: Any) -> Color:
    """Return a gray level or an RGB triple as a `Color`."""
    channels = tuple(np.ravel(pixel).tolist())
    return channels * (3 // len(channels))


def _get_darkest(colors: Iterable[Color]) -> Color:
    return min(colors, key=lambda color: (max(color), color))


def _erode_region(region: np.ndarray, kernel_size: int = 5) -> np.ndarray:
    """Erode a boolean region, which removes antialiased edges entirely."""
    return cv2.erode(region.view(np.uint8), np.ones((kernel_size, kernel_size), np.uint8), borderValue=(0,))


def _has_ignore_border(levels: np.ndarray, is_label: np.ndarray, unique_levels: list[int]) -> bool:
    """Detect class labels together with 255, or a thin bright outline around the dark labels."""
    if unique_levels[-1] == 255 and unique_levels[-2] <= MAX_CLASS_LABEL:
        return True
    is_brightest = levels == unique_levels[-1]
    is_outline = cv2.dilate(is_label.view(np.uint8), np.ones((3, 3), np.uint8)) > is_label
    return bool(is_brightest[is_outline].mean() > 0.5 and _erode_region(is_brightest, 9).sum() < is_brightest.sum() / 4)
