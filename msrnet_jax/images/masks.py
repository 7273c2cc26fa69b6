"""Mask binarization. One rule is resolved per dataset, and an ambiguous or implausible rule raises an error."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from msrnet_jax.errors import InputError, format_list
from msrnet_jax.images.decode import ImageFile
from msrnet_jax.images.mask_channels import DecodedMask, decode_mask, scale_to_levels
from msrnet_jax.images.mask_rules import MASK_RULES, VALUES_PREFIX, describe_mask_rule, parse_object_values
from msrnet_jax.images.mask_values import (
    BLACK,
    MAX_COMPRESSION_NOISE,
    MAX_TINT_LEVEL,
    THRESHOLD,
    WHITE,
    Color,
    MaskStatistics,
    compute_mask_statistics,
    find_flat_colors,
    is_near_any,
)

MAX_GRAY_LABEL_COUNT = 5
"""A dataset with more nonzero gray levels holds saliency values, as PASCAL-S does, and is thresholded."""
UNSTABLE_LEVELS = range(86, 170)
"""The levels of a region that compression artifacts can move across `THRESHOLD`."""
INVERTED_EDGE_FRACTION = 0.6
"""A mask looks inverted if the object covers more than this fraction of the image's edge pixels."""
INVERTED_MASK_FRACTION = 0.75
"""A dataset is rejected if at least this fraction of its masks look inverted."""

InspectedMask = tuple[ImageFile, MaskStatistics]


def read_mask(file: ImageFile, rule: str) -> np.ndarray:
    """Return the object pixels of `file` as a boolean array of shape (height, width).

    Args:
        file: The mask file.
        rule: A key of `MASK_RULES`, or `VALUES_PREFIX` followed by a list of values.
    """
    decoded = decode_mask(file)
    if rule.startswith(VALUES_PREFIX):
        return _match_object_values(decoded, rule.removeprefix(VALUES_PREFIX))
    levels = scale_to_levels(decoded.values)
    if rule == "nonzero":
        return levels > 0
    if rule == "labels" and not (decoded.is_lossy and levels.max() <= MAX_COMPRESSION_NOISE):
        return (levels > 0) & (levels <= THRESHOLD)
    return levels > THRESHOLD


def inspect_mask(file: ImageFile) -> tuple[MaskStatistics, tuple[int, ...]]:
    """Return the statistics and the (height, width) of a mask file."""
    decoded = decode_mask(file)
    return compute_mask_statistics(decoded), decoded.values.shape


def resolve_mask_rule(masks: Iterable[InspectedMask], rule: str) -> str:
    """Return the mask rule for a dataset.

    Args:
        masks: Every mask file of the dataset, with its statistics.
        rule: The requested rule, or "auto" to infer the rule that fits all masks.

    Raises:
        InputError: Every mask would be all object, the listed values match no pixel, or "auto" finds no plausible rule.
    """
    masks = list(masks)
    nonuniform = [file for file, stats in masks if not stats.is_uniform]
    nonempty = [(file, stats) for file, stats in masks if not stats.is_empty]
    resolved_rule = _infer_mask_rule([stats for _, stats in nonempty]) if rule == "auto" else rule
    if rule.startswith(VALUES_PREFIX) or all(stats.min_level for _, stats in masks):  # Other rules never select 0.
        check_has_background([file for file, _ in masks], resolved_rule)
    if rule == "auto":
        if nonuniform and not nonempty:
            reason = "every mask would be empty, but not all are black. A lossy format such as JPEG destroys 0/1 masks"
            raise _make_ambiguity_error(reason, nonuniform)
        _check_rule_fits_values(nonempty, resolved_rule)
    elif rule.startswith(VALUES_PREFIX) and nonuniform and not any(read_mask(file, rule).any() for file in nonuniform):
        raise _make_ambiguity_error(f"no pixel of any mask matches {rule.removeprefix(VALUES_PREFIX)}", nonuniform)
    return resolved_rule


def check_has_background(files: Sequence[ImageFile], rule: str) -> None:
    """Raise `InputError` if each of the mask `files` is all object under `rule`. Usually decodes only the first."""
    if files and all(read_mask(file, rule).all() for file in files):
        raise _make_ambiguity_error(f"if {describe_mask_rule(rule)}, every mask would be all object", files)


def _infer_mask_rule(masks: Sequence[MaskStatistics]) -> str:
    """Return the rule that the distinct values of the nonempty `masks` suggest."""
    if masks and all(stats.max_level <= THRESHOLD for stats in masks):
        return "labels"
    values = {value for stats in masks for value in stats.values}
    has_few_values = len(values - {BLACK}) <= MAX_GRAY_LABEL_COUNT
    # Gray labels must share a mask with a bright value. Otherwise, the dataset may mix 0/1 and 0/255 masks.
    has_dark_objects = any(
        stats.dark_labels and (_has_color(stats) or (has_few_values and stats.max_level > THRESHOLD)) for stats in masks
    )
    return "nonzero" if has_dark_objects and BLACK in values and all(x.is_discrete for x in masks) else "threshold"


def _check_rule_fits_values(masks: Sequence[InspectedMask], rule: str) -> None:
    """Raise `InputError` unless the inferred `rule` gives each value of the nonempty `masks` one plausible meaning."""
    cutoff = THRESHOLD if rule == "threshold" else 0

    def is_split(stats: MaskStatistics) -> bool:
        """Return whether the mask has both object and background."""
        return stats.min_level <= cutoff < stats.max_level

    split_masks = [(file, stats) for file, stats in masks if is_split(stats)]
    known_values = {BLACK, WHITE} | {
        value
        for _, stats in split_masks
        for value in stats.values
        if value == stats.background or max(value) > cutoff or (stats.is_lossy and max(value) <= MAX_TINT_LEVEL)
    }

    def has_unknown_value(stats: MaskStatistics) -> bool:
        return any(stats.is_discrete or not is_near_any(value, known_values) for value in stats.values - known_values)

    def has_unstable_level(stats: MaskStatistics) -> bool:
        return not cutoff or any(
            level in UNSTABLE_LEVELS for level in (max(stats.background), max(map(max, stats.values)))
        )

    premise = f"if {describe_mask_rule(rule)}"
    faults: dict[str, Callable[[MaskStatistics], object]] = {
        "masks have class labels and one bright value, like an 'ignore' border": lambda stats: stats.has_ignore_border,
        "a mask in a lossy format has values that are neither near black nor near full brightness": lambda stats: (
            stats.is_lossy and has_unstable_level(stats)
        ),
        f"{premise}, some masks would be empty or all object, with values that the others do not have": lambda stats: (
            not is_split(stats) and has_unknown_value(stats)
        ),
        f"{premise}, several distinct values would be background": lambda stats: (
            cutoff and stats.dark_labels and (stats.background != BLACK or _has_color(stats))
        ),
    }
    for reason, has_fault in faults.items():
        if files := [file for file, stats in masks if has_fault(stats)]:
            raise _make_ambiguity_error(reason, files)
    inverted = [file for file, stats in split_masks if stats.edge_fractions[cutoff] > INVERTED_EDGE_FRACTION]
    if inverted and len(inverted) >= INVERTED_MASK_FRACTION * len(split_masks):
        reason = "the object would surround nearly every image. For a black object on white, pass --object-values 0-127"
        raise _make_ambiguity_error(f"{premise}, {reason}", inverted)


def _has_color(stats: MaskStatistics) -> bool:
    return any(min(value) < max(value) for value in stats.values)


def _make_ambiguity_error(reason: str, files: Sequence[ImageFile]) -> InputError:
    return InputError(
        f"Cannot determine which mask values are the object: {reason}."
        + format_list(f"{file} has {_format_histogram(decode_mask(file))}" for file in files[:3])
        + "\nList the object's values with --object-values, such as 1,3 or 0-127 or '#b46e1e', or pass --mask-rule:"
        + format_list(f"{name}: {description}" for name, description in MASK_RULES.items())
    )


def _format_histogram(decoded: DecodedMask) -> str:
    """Return the six most frequent values or colors, each with its percentage of the pixels."""
    pixels = decoded.values if decoded.colors is None else _pack_rgb(decoded.colors)
    template = "{:g}" if decoded.colors is None else "#{:06x}"
    values, counts = np.unique(pixels, return_counts=True)
    most_common = Counter(dict(zip(map(template.format, values), counts, strict=True))).most_common(6)
    parts = [f"{value} ({count / counts.sum():.1%})" for value, count in most_common]
    if len(values) > len(most_common):
        parts.append(f"and {len(values) - len(most_common)} other values")
    return ", ".join(parts)


def _match_object_values(decoded: DecodedMask, object_values: str) -> np.ndarray:
    ranges, packed_colors = parse_object_values(object_values)
    colors = [tuple(packed.to_bytes(3)) for packed in packed_colors]
    if decoded.is_lossy and decoded.colors is None:  # Compression scatters a single gray level as it does a color.
        colors += [(low,) * 3 for low, high in ranges if low == high <= 255]
    mask = np.zeros(decoded.values.shape, bool)
    for low, high in ranges:
        mask |= (decoded.values >= low) & (decoded.values <= high)
    if colors:
        rgb = np.dstack([scale_to_levels(decoded.values)] * 3) if decoded.colors is None else decoded.colors
        mask |= _match_nearest_color(rgb, colors) if decoded.is_lossy else np.isin(_pack_rgb(rgb), packed_colors)
    return mask


def _match_nearest_color(rgb: np.ndarray, object_colors: Sequence[Color]) -> np.ndarray:
    """Return where a lossy mask is nearer to one of `object_colors` than to any other of its flat colors."""

    def compute_min_distance(colors: Iterable[Color]) -> np.ndarray:
        distance = np.full(rgb.shape[:2], np.iinfo(np.int32).max, np.int32)
        for color in colors:
            difference = rgb - np.array(color, np.int32)
            np.minimum(distance, np.einsum("hwc,hwc->hw", difference, difference), out=distance)
        return distance

    other_colors = [color for color in find_flat_colors(rgb) if not is_near_any(color, object_colors)]
    return compute_min_distance(object_colors) < compute_min_distance(other_colors)


def _pack_rgb(colors: np.ndarray) -> np.ndarray:
    """Convert RGB triples to 0xRRGGBB integers."""
    return colors @ np.array([1 << 16, 1 << 8, 1], np.int32)
