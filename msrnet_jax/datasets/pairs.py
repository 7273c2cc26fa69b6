"""Pairing of images or predictions with masks by file name.

A stem is a file's path relative to the dataset's image or mask directory, without the suffix: `clip/0001`.
"""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from msrnet_jax.datasets.inventory import is_system_file
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.errors import InputError, format_list
from msrnet_jax.files import list_files
from msrnet_jax.images.decode import IMAGE_SUFFIXES, ImageFile

log = logging.getLogger(__name__)

NONCAM_PREFIX = "COD10K-NonCAM-"
MASK_STEM_SUFFIX = re.compile(r"[-_. ](masks?|gt|seg|segmentation|labels?|anno|annotation)$", re.IGNORECASE)
PREDICTION_STEM_SUFFIX = re.compile(r"[-_. ](pred|prediction|map|sal)$", re.IGNORECASE)


class Pair(NamedTuple):
    """An image file and its mask file."""

    name: str
    """The stem, including subdirectories."""
    image: ImageFile
    """The input image or, when saved predictions are scored, the prediction."""
    mask: ImageFile


class DatasetFiles(NamedTuple):
    """The paired files of one dataset, before validation."""

    name: str
    pairs: list[Pair]
    mask_rule: str = "auto"
    """Only prepared data and annotations have a resolved rule."""
    unpaired: Sequence[str] = ()
    """One message per unpaired file."""
    reported_files: Sequence[ImageFile] = ()
    """Files outside `pairs` that `log_unused_files` omits, because they were already logged as skipped."""
    has_clips: bool = False
    """Whether the images are frames of video clips."""
    source_files: Sequence[Path] = ()
    """The other files that the dataset is read from: annotation files, a YAML file, or prepared records."""


class FileSource(NamedTuple):
    """The image files under a directory."""

    directory: Path
    suffix: str = ""
    """If set, selects only the names that end with it, such as `_gt.png`, and is removed to obtain the stem."""


def is_image_file(path: Path) -> bool:
    """Return whether `path` has an image suffix and is not a system file. The file is not accessed."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not is_system_file(path.name)


def index_files_by_stem(source: FileSource, suffixes: Collection[str] = IMAGE_SUFFIXES) -> dict[str, Path]:
    """Return the files of `source` that have one of `suffixes`, recursively, by stem.

    Raises:
        InputError: The directory does not exist, or two files have the same stem.
    """
    if not source.directory.is_dir():
        raise InputError(f"There is no directory {source.directory}. Check the dataset path.")
    files: dict[str, Path] = {}
    for path in list_files(source.directory):
        parts = path.parts[len(source.directory.parts) :]
        if path.suffix.lower() in suffixes and path.name.lower().endswith(source.suffix.lower()):
            # macOS stores accented characters in decomposed form (NFD).
            stem = unicodedata.normalize("NFC", "/".join(parts)[: -len(source.suffix or path.suffix)])
            if not any(map(is_system_file, parts)) and files.setdefault(stem, path) != path:
                raise InputError(f"{files[stem]} and {path} have the same stem. Remove or rename one of them.")
    return files


def split_images_and_masks(files: Mapping[str, Path]) -> tuple[dict[str, Path], dict[str, Path]]:
    """Partition files by stem into (images, masks). A mask's stem has a suffix such as `_mask`."""
    masks = {stem: file for stem, file in files.items() if MASK_STEM_SUFFIX.search(stem)}
    return {stem: file for stem, file in files.items() if stem not in masks}, masks


def pair_directories(
    name: str,
    image_source: FileSource,
    mask_source: FileSource,
    options: DataOptions,
    all_split_stems: Iterable[str] = (),
) -> DatasetFiles:
    """Pair the files of `image_source` and `mask_source` as the dataset `name`.

    If several splits share the mask directory, `all_split_stems` has the image stems of all of them. The masks of
    the other splits are then not reported as unpaired.
    """
    images = index_files_by_stem(image_source)
    masks = index_files_by_stem(mask_source)
    other_split_masks = set(_match_stems(set(all_split_stems) - images.keys(), masks).values())
    masks = {stem: file for stem, file in masks.items() if stem not in other_split_masks}
    return pair_files(name, images, masks, options, "image", f"{image_source.directory} and {mask_source.directory}")


def pair_files(
    name: str,
    images: Mapping[str, ImageFile],
    masks: Mapping[str, ImageFile],
    options: DataOptions,
    image_kind: str,
    location: str,
) -> DatasetFiles:
    """Match `images` with `masks`, and return the pairs sorted by name.

    Args:
        name: The dataset's name.
        images: The input images or predictions, by stem.
        masks: The masks, by stem.
        options: Provides `keep_noncam` and `allow_unpaired`.
        image_kind: "image" or "prediction". A pair is named after its image, but a prediction's after its mask.
        location: Describes the directories in error messages.

    Raises:
        InputError: There are no pairs, or a file is unpaired and `options.allow_unpaired` is false.
    """
    noncam_files: list[ImageFile] = []
    if not options.keep_noncam and (
        noncam := {stem for stem in {*images, *masks} if _get_basename(stem).startswith(NONCAM_PREFIX)}
    ):
        log.info(f"Skipped {len(noncam)} {NONCAM_PREFIX}* images, as the papers do. Pass --keep-noncam to keep them.")
        noncam_files = [files[stem] for files in (images, masks) for stem in noncam & files.keys()]
        images = {stem: file for stem, file in images.items() if stem not in noncam}
        masks = {stem: file for stem, file in masks.items() if stem not in noncam}

    matches = _match_stems(images, masks)
    if not matches:
        raise InputError(
            f"No pairs in {location}: none of the {len(images)} {image_kind}s{_format_example(images)} has the name "
            f"of one of the {len(masks)} masks{_format_example(masks)}."
        )
    # A subdirectory without masks, such as one of overlays, is not part of the dataset. `log_unused_files` reports it.
    directories = {stem.rpartition("/")[0] for stem in (*matches, *masks)} | {""}
    missing_kinds = {
        images[stem]: "mask"
        for stem in sorted(images.keys() - matches.keys())
        if stem.rpartition("/")[0] in directories
    }
    missing_kinds |= {masks[stem]: image_kind for stem in sorted(masks.keys() - set(matches.values()))}
    unpaired = [f"{file} has no {kind}" for file, kind in missing_kinds.items()]
    check_unpaired(unpaired, len(matches), options)
    pairs = [
        Pair(image_stem if image_kind == "image" else mask_stem, images[image_stem], masks[mask_stem])
        for image_stem, mask_stem in matches.items()
    ]
    pairs.sort(key=lambda pair: pair.name)
    return DatasetFiles(name, pairs, unpaired=unpaired, reported_files=[*noncam_files, *missing_kinds])


def check_unpaired(messages: Sequence[str], pair_count: int, options: DataOptions) -> None:
    """Raise `InputError` with one message per unpaired file, or log them if `options.allow_unpaired` is true."""
    if messages and not options.allow_unpaired:
        raise InputError(
            f"{len(messages)} of the files are unpaired:{format_list(messages)}\n"
            f"Pass --allow-unpaired to continue with the {pair_count} pairs."
        )
    if messages:
        log.info(f"Skipped {len(messages)} unpaired files:{format_list(messages)}")


def list_input_paths(datasets: Iterable[DatasetFiles]) -> list[Path]:
    """Return every file of `datasets` that has a path, including the skipped ones. No output may replace them."""
    files: list[object] = []
    for dataset in datasets:
        files += [*dataset.source_files, *dataset.reported_files]
        files += [file for pair in dataset.pairs for file in (pair.image, pair.mask)]
    return [cast(Path, file) for file in files if isinstance(file, os.PathLike)]


def _match_stems(image_stems: Collection[str], mask_stems: Collection[str]) -> dict[str, str]:
    """Map image stems to mask stems, keeping only unique matches.

    Stems are compared exactly, then without a suffix such as `_mask`, and then, if either collection has no
    subdirectories, by basename.
    """
    key_functions: list[Callable[[str], str]] = [str, _strip_stem_suffix]
    if not any("/" in stem for stem in image_stems) or not any("/" in stem for stem in mask_stems):
        key_functions.append(lambda stem: _strip_stem_suffix(_get_basename(stem)))
    matches: dict[str, str] = {}
    for get_key in key_functions:
        groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for stem in set(image_stems) - matches.keys():
            groups[get_key(stem)][0].append(stem)
        for stem in set(mask_stems) - set(matches.values()):
            groups[get_key(stem)][1].append(stem)
        matches |= {images[0]: masks[0] for images, masks in groups.values() if len(images) == len(masks) == 1}
        if matches and get_key is _strip_stem_suffix:
            break  # Otherwise an overlay with the same basename could replace a missing prediction.
    return matches


def _strip_stem_suffix(stem: str) -> str:
    return PREDICTION_STEM_SUFFIX.sub("", MASK_STEM_SUFFIX.sub("", stem))


def _get_basename(stem: str) -> str:
    return stem.rpartition("/")[2]


def _format_example(files: Mapping[str, ImageFile]) -> str:
    return f" (such as {min(files)})" if files else ""
