"""Detection of images that come from one video or one original, and so must not be split between two sets."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np

from msrnet_jax.datasets.examples import Example
from msrnet_jax.datasets.layouts import FRAME_STEM
from msrnet_jax.parallel import parallel_map

ROBOFLOW_SUFFIX = re.compile(r"(_[a-z]{3,4})?\.rf\.[0-9a-z]+$", re.IGNORECASE)
"""Roboflow names the augmented copies of `a.jpg` `a_jpg.rf.<hash>`."""
LABEL_STUDIO_PREFIX = re.compile(r"^(?!0\d{7}|20\d{6})[0-9a-f]{8}-")
"""Label Studio exports an uploaded `a.jpg` as `<hash>-a.jpg`. A counter or a date is not such a hash."""
NUMBERED_NAME = re.compile(r"(.*?)(?<!\d)(\d{1,18})(\D*)", re.DOTALL)
VIDEO_PREFIX = re.compile(r"(\b|_)(frame|mp4|mov|avi|mkv)[-_ ]?$", re.IGNORECASE)
COMPARED_PAIR_COUNT = 5
THUMBNAIL_SIZE = 32
MIN_FRAME_CORRELATION = 0.8
"""Consecutive images are frames of a clip if the median correlation of their thumbnails is at least this."""


def get_original_name(example: Example) -> str:
    """Return the name of the image that `example` is an augmented copy of, or else its own name."""
    return ROBOFLOW_SUFFIX.sub("", example.pair.name)


def find_clips(examples: Sequence[Example]) -> list[list[Example]]:
    """Return the frames of each video clip among `examples`, in order.

    The candidates are images whose names differ only in their last number. Still images are numbered too, so unless
    the layout or the names denote frames, a few consecutive images are compared.
    """
    sequences = defaultdict(list)
    for example in examples:
        directory, basename = _split_original_name(example)
        match = NUMBERED_NAME.fullmatch(basename)
        if example.is_frame:
            sequences[example.dataset_name, directory, "", ""].append((int(match[2]) if match else 0, example))
        elif match:
            sequences[example.dataset_name, directory, match[1], match[3]].append((int(match[2]), example))
    candidates = [
        [example for _, example in sorted(sequence, key=lambda item: item[0])]
        for sequence in sequences.values()
        if len({number for number, _ in sequence}) > 1 or sequence[0][1].is_frame
    ]
    return list(itertools.compress(candidates, parallel_map(_is_clip, candidates)))


def _split_original_name(example: Example) -> tuple[str, str]:
    """Return the directory and the stem that the image had before a labeling tool renamed it."""
    directory, _, basename = get_original_name(example).rpartition("/")
    return directory, LABEL_STUDIO_PREFIX.sub("", basename)


def _is_clip(sequence: Sequence[Example]) -> bool:
    directory, basename = _split_original_name(sequence[0])
    match = NUMBERED_NAME.fullmatch(basename)
    if (
        sequence[0].is_frame
        or (match and VIDEO_PREFIX.search(match[1]))
        or (directory and FRAME_STEM.fullmatch(basename))
    ):
        return True
    originals = list({get_original_name(example): example for example in sequence}.values())
    starts = np.unique(np.linspace(0, len(originals) - 2, COMPARED_PAIR_COUNT).astype(int)).tolist()
    thumbnails = {index: _read_thumbnail(originals[index]) for index in {*starts, *(start + 1 for start in starts)}}
    return bool(np.median([thumbnails[start] @ thumbnails[start + 1] for start in starts]) >= MIN_FRAME_CORRELATION)


def _read_thumbnail(example: Example) -> np.ndarray:
    """Return a downscaled image as a unit vector, with the mean of each channel removed."""
    size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    pixels = cv2.resize(example.read_image(), size, interpolation=cv2.INTER_AREA).astype(float)
    pixels -= pixels.mean((0, 1))
    return pixels.ravel() / (np.linalg.norm(pixels) or 1)
