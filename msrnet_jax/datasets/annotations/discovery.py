"""Discovery of annotation files in the directory layouts that labeling tools export."""

import functools
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from msrnet_jax.datasets.annotations import yolo
from msrnet_jax.datasets.annotations.coco import read_coco_annotations
from msrnet_jax.datasets.annotations.dataset import AnnotationSet, build_dataset, read_text_file
from msrnet_jax.datasets.annotations.labelme import read_labelme_annotations
from msrnet_jax.datasets.directory_names import SPLIT_DIRECTORIES, get_dataset_name, log_selected_split, select_splits
from msrnet_jax.datasets.inventory import list_visible_files
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.datasets.pairs import DatasetFiles, is_image_file
from msrnet_jax.errors import InputError, format_list
from msrnet_jax.files import make_absolute

log = logging.getLogger(__name__)

SPLITS_BY_NAME = {name: split for split, names in SPLIT_DIRECTORIES.items() for name in names}
OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_", "labels_")
"""The prefixes of the files that COCO and CVAT store next to `instances_*.json`."""
CONTAINER_DIRECTORIES = ("annotations", "images", *yolo.LABEL_DIRECTORIES)
"""A dataset is named after the directory above these."""


class Candidate(NamedTuple):
    """A dataset whose annotation files were found, but not yet parsed."""

    name: str
    split: str
    """A key of `SPLIT_DIRECTORIES`, or "" if the dataset is not a split."""
    read: Callable[[], AnnotationSet]


class JsonKeys(msgspec.Struct):
    """The top-level keys that identify the format of a JSON file."""

    shapes: msgspec.Raw = msgspec.Raw()
    images: msgspec.Raw = msgspec.Raw()
    annotations: msgspec.Raw = msgspec.Raw()


def is_annotation_file(path: Path) -> bool:
    """Return whether `path` is a JSON file or a YOLO `data.yaml`."""
    if path.suffix.lower() in yolo.YAML_SUFFIXES:
        return path.is_file() and yolo.read_yolo_config(path) is not None
    return path.suffix.lower() == ".json" and path.is_file()


def has_annotation_files(directory: Path) -> bool:
    """Return whether annotations are directly in `directory`: COCO or LabelMe files, or YOLO labels next to images."""
    files = list(directory.iterdir())
    text_stems = {file.stem for file in files if file.suffix == ".txt"}
    return any(_detect_json_format(file) or (file.stem in text_stems and is_image_file(file)) for file in files)


def find_annotated_datasets(source: Path, options: DataOptions, requires_images: bool) -> list[DatasetFiles]:
    """Return the selected datasets in an annotation file or a directory, or none if it has no annotations."""
    candidates = _search_directory(source, options) if source.is_dir() else _open_file(source, options)
    splits = {split: split for split in SPLIT_DIRECTORIES if any(item.split == split for item in candidates)}
    # Labeling tools export an unsplit dataset as `train`. A test set is never selected for training automatically.
    is_unsplit = len(splits) == 1 and "test" not in splits and options.split != "val"
    if splits:
        selected_splits = list(splits) if is_unsplit else select_splits(source, splits, options.split)
        log_selected_split(source, splits, options.split)
        candidates = [item for split in selected_splits for item in candidates if item.split == split]
    return [build_dataset(item.name, item.read(), options, requires_images) for item in candidates]


def _open_file(file: Path, options: DataOptions) -> list[Candidate]:
    if file.suffix.lower() in yolo.YAML_SUFFIXES:
        if candidates := _open_yolo_config(file, options):
            return candidates
        raise InputError(f"The train, val and test paths in {file} lead to no images. Correct them, or its `path`.")
    if _detect_json_format(file) == "LabelMe":
        images = [path for path in file.parent.iterdir() if path.stem == file.stem and is_image_file(path)]
        return [Candidate(file.stem, "", functools.partial(read_labelme_annotations, [file], images, options))]
    return [Candidate(_name_coco_file(file), "", functools.partial(read_coco_annotations, file, options))]


def _search_directory(directory: Path, options: DataOptions) -> list[Candidate]:
    """Return the datasets of one format. LabelMe comes first, because the others are often converted from it."""
    files = list_visible_files(directory)
    json_files = defaultdict(list)
    for file in files:
        if not options.mask_folder or options.mask_folder in file.parts:
            json_files[_detect_json_format(file)].append(file)
    candidates = _find_labelme(directory, json_files["LabelMe"], files, options) or _find_yolo(
        directory, files, options
    )
    if not candidates:
        return _find_coco(directory, json_files["COCO"], options)
    if json_files["COCO"]:
        log.warning(f"These COCO files are not read. To read one, pass its path:{format_list(json_files['COCO'])}")
    return candidates


def _find_coco(directory: Path, files: Sequence[Path], options: DataOptions) -> list[Candidate]:
    files = [file for file in files if not file.name.startswith(OTHER_COCO_TASKS)] or files
    names = list(map(_name_coco_file, files))
    return [
        Candidate(
            name if names.count(name) == 1 else f"{name}/{file.stem}",
            _get_split(file.parts[len(directory.parts) : -1]) or _get_split(_split_words(file.stem)),
            functools.partial(read_coco_annotations, file, options),
        )
        for name, file in zip(names, files, strict=True)
    ]


def _find_labelme(
    directory: Path, json_files: Sequence[Path], files: Sequence[Path], options: DataOptions
) -> list[Candidate]:
    images_by_split = _group_by_split(directory, filter(is_image_file, files))
    return [
        Candidate(
            _name_dataset(directory, split),
            split,
            functools.partial(read_labelme_annotations, group, images_by_split.get(split, []), options),
        )
        for split, group in _group_by_split(directory, json_files).items()
    ]


def _find_yolo(directory: Path, files: Sequence[Path], options: DataOptions) -> list[Candidate]:
    config_files = (file for file in files if file.parent == directory and file.suffix.lower() in yolo.YAML_SUFFIXES)
    has_text_files = any(file.suffix == ".txt" for file in files)
    for file in config_files if has_text_files else ():
        if candidates := _open_yolo_config(file, options):
            return candidates
    if not any(map(is_image_file, files)):
        image_directory = yolo.find_image_directory(directory, options)
        if not (has_text_files and image_directory and image_directory.is_dir()):
            return []
        directory, files = image_directory, list_visible_files(image_directory)
    images = yolo.select_yolo_images(files, options)
    return [
        Candidate(
            _name_dataset(directory, split), split, functools.partial(yolo.read_yolo_annotations, group, None, options)
        )
        for split, group in _group_by_split(directory, images).items()
    ]


def _open_yolo_config(file: Path, options: DataOptions) -> list[Candidate]:
    return [
        Candidate(
            _name_dataset(file.parent, split),
            split,
            functools.partial(yolo.read_yolo_annotations, images, file, options),
        )
        for split, images in yolo.list_images_by_split(file, yolo.read_yolo_config(file) or {}).items()
    ]


def _detect_json_format(file: Path) -> str | None:
    """Return "LabelMe" or "COCO", or None for any other file."""
    if file.suffix.lower() != ".json" or file.is_dir():
        return None
    content = read_text_file(file)
    try:
        keys = msgspec.json.decode(content, type=JsonKeys)
    except msgspec.ValidationError:
        return None
    except (ValueError, RecursionError):
        # Attribute a corrupt file to a format, whose reader then reports it. Otherwise its labels would be skipped.
        return (
            "LabelMe" if b'"shapes"' in content else "COCO" if re.search(b'"(images|annotations)"', content) else None
        )
    return "LabelMe" if keys.shapes else "COCO" if keys.images and keys.annotations else None


def _group_by_split(directory: Path, files: Iterable[Path]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[_get_split(file.parts[len(directory.parts) : -1])].append(file)
    return dict(groups)


def _get_split(names: Iterable[str]) -> str:
    """Return the split of the first of `names` that denotes one, such as `Train` or `val2017`, or else ""."""
    return next(filter(None, (SPLITS_BY_NAME.get(re.sub(r"\d{4}$", "", name.lower())) for name in names)), "")


def _split_words(stem: str) -> list[str]:
    return re.split(r"[-_. ]", stem)


def _name_coco_file(file: Path) -> str:
    return _name_dataset(file.parent, _get_split(_split_words(file.stem)))


def _name_dataset(directory: Path, split: str) -> str:
    """Return `<dataset>/<split>`, or `<dataset>` if there is no split."""
    directory = make_absolute(directory)
    for _ in range(2):  # `images/train` or `train/images`
        if directory.name.lower() in CONTAINER_DIRECTORIES:
            directory = directory.parent
        elif directory_split := _get_split([directory.name]):
            directory, split = directory.parent, split or directory_split
    name = get_dataset_name(directory)
    return f"{name}/{split}" if split else name
