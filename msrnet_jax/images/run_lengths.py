"""COCO's run-length encoding (RLE) of masks, through pycocotools."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from msrnet_jax.images.boxes import Box

Rle = dict[str, Any]
"""`size` as [height, width], and the compressed `counts`."""

COMPRESSED_COUNTS = re.compile(r"(?:[P-o]{0,6}[0-O])++")
"""Each count is up to seven characters of five bits. All but its last character have a continuation bit."""


def encode_rle(box_mask: np.ndarray, box: Box, image_shape: Sequence[int]) -> Rle:
    """Return the compressed RLE of an image that is `box_mask` inside `box` and false elsewhere.

    Only the box is scanned, so the time for many small objects does not grow with the image's size.
    """
    height, width = image_shape
    columns, rows = np.nonzero(np.diff(box_mask.T, prepend=False, append=False))
    # A run that ends at the bottom of a column and continues at the top of the next gives the same transition twice.
    transitions, counts = np.unique((box[1].start + columns) * height + box[0].start + rows, return_counts=True)
    run_lengths = np.trim_zeros(np.diff([0, *transitions[counts == 1], height * width]), "b").tolist()
    rle = coco_mask.frPyObjects({"size": [height, width], "counts": run_lengths}, height, width)
    return {"size": [height, width], "counts": rle["counts"].decode()}


def parse_rle(counts: str | list[int], shape: Sequence[int]) -> Rle:
    """Return the RLE of compressed or uncompressed `counts`.

    Raises:
        ValueError: The runs do not cover `shape` exactly. pycocotools would return uninitialized memory for them.
    """
    height, width = shape
    run_lengths = _decompress_counts(counts) if isinstance(counts, str) else counts
    if min(run_lengths, default=0) < 0 or sum(run_lengths) != height * width:
        raise ValueError(f"its RLE counts do not add up to {width}x{height} pixels")
    return coco_mask.frPyObjects({"size": [height, width], "counts": run_lengths}, height, width)


def decode_union(rles: Sequence[Rle], shape: Sequence[int]) -> np.ndarray:
    """Return the union of `rles`, which all have the size `shape`, as a boolean array."""
    return coco_mask.decode(coco_mask.merge(list(rles))).view(bool) if rles else np.zeros(shape, bool)


def _decompress_counts(text: str) -> list[int]:
    """Return the run lengths of compressed counts, which pycocotools does not expose for validation."""
    if not COMPRESSED_COUNTS.fullmatch(text):
        raise ValueError("its RLE counts are not in COCO's compressed encoding")
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(codes < 32)
    lengths = np.diff(ends, prepend=-1)
    starts = ends + 1 - lengths
    values = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - starts.repeat(lengths)), starts)
    values -= (codes[ends] >> 4) << 5 * lengths  # The highest bit is the sign.
    for start in (1, 2):  # From the fourth on, a value is the difference from the previous run of the same color.
        values[start::2] = values[start::2].cumsum()
    return values.tolist()
