"""Reading of YOLO segmentation labels: one text file per image, with a class ID and a polygon on each line."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from msrnet_jax.datasets.annotations.dataset import BOX, AnnotatedImage, Annotation, AnnotationSet, read_text_file
from msrnet_jax.datasets.annotations.masks import Region
from msrnet_jax.datasets.annotations.paths import get_relative_stems, is_existing_path, iter_candidate_paths, join_path
from msrnet_jax.datasets.directory_names import IMAGE_DIRECTORIES, SPLIT_DIRECTORIES
from msrnet_jax.datasets.inventory import list_visible_files
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.datasets.pairs import is_image_file
from msrnet_jax.errors import InputError
from msrnet_jax.files import make_absolute

log = logging.getLogger(__name__)

LABEL_DIRECTORIES = ("labels", "label")
YAML_SUFFIXES = (".yaml", ".yml")
CLASS_LIST_NAMES = ("classes.txt", "obj.names")
MAX_COORDINATE_EXCESS = 0.5
"""How far a normalized coordinate may be outside 0 to 1. Beyond that, the file probably has pixel coordinates."""


def read_yolo_config(file: Path) -> dict[str, Any] | None:
    """Return the content of an Ultralytics `data.yaml`, or None if `file` is another kind of file."""
    try:
        config = yaml.safe_load(read_text_file(file))
    except yaml.YAMLError:
        return None
    if not isinstance(config, dict) or not config.keys() & {"names", "nc"}:
        return None
    return config if any(isinstance(config.get(split), str | list) for split in SPLIT_DIRECTORIES) else None


def list_images_by_split(file: Path, config: Mapping[str, Any]) -> dict[str, list[Path]]:
    """Return the images of each split in a `data.yaml` that exists. If all are the same, the only key is ""."""
    roots = [file.parent]
    if isinstance(config.get("path"), str):
        roots[:0] = [join_path(file.parent, config["path"])]
    images_by_split = {}
    for split in SPLIT_DIRECTORIES:
        entries = config.get(split) or []
        entries = entries if isinstance(entries, list) else [entries]
        if images := [image for entry in entries for image in _iter_entry_images(str(entry), roots)]:
            images_by_split[split] = list(dict.fromkeys(images))
    if len(images_by_split) > 1 and len(set(map(tuple, images_by_split.values()))) == 1:
        return {"": next(iter(images_by_split.values()))}
    return images_by_split


def find_label_directory(image_directory: Path, options: DataOptions) -> Path | None:
    """Return `a/labels/b` for `a/images/b`, if `a/labels` exists."""
    image_names = [options.image_folder] if options.image_folder else IMAGE_DIRECTORIES
    label_names = [options.mask_folder] if options.mask_folder else LABEL_DIRECTORIES
    return _replace_ancestor(image_directory, image_names, label_names)


def find_image_directory(label_directory: Path, options: DataOptions) -> Path | None:
    """Return `a/images/b` for `a/labels/b`, if `a/images` exists."""
    image_names = [options.image_folder] if options.image_folder else IMAGE_DIRECTORIES
    label_names = [options.mask_folder] if options.mask_folder else LABEL_DIRECTORIES
    return _replace_ancestor(label_directory, label_names, image_names)


def has_yolo_labels(image_directory: Path, options: DataOptions) -> bool:
    """Return whether there are text files in the label directory of `image_directory`."""
    label_directory = find_label_directory(image_directory, options)
    return label_directory is not None and any(label_directory.glob("*.txt"))


def select_yolo_images(files: Sequence[Path], options: DataOptions) -> list[Path]:
    """Return the images among `files` whose directory has a label directory, or has label files itself."""
    images = list(filter(is_image_file, files))
    text_files = {file for file in files if file.suffix == ".txt"}
    directories = {image.parent for image in images if text_files and image.with_suffix(".txt") in text_files}
    all_directories = {image.parent for image in images}
    if any(has_yolo_labels(directory, options) for directory in all_directories):
        directories |= {directory for directory in all_directories if find_label_directory(directory, options)}
    return [image for image in images if image.parent in directories]


def read_yolo_annotations(images: Sequence[Path], config_file: Path | None, options: DataOptions) -> AnnotationSet:
    """Return the annotations of `images`. As in Ultralytics, an image without a label file has no objects.

    Args:
        images: The images of one dataset.
        config_file: The `data.yaml` with the class names. If None, the names are searched for near the images.
        options: Provides `image_folder` and `mask_folder`.
    """
    label_files: dict[Path, Path] = {}  # By the path of the image without its suffix.
    unpaired = {}
    for directory in dict.fromkeys(image.parent for image in images):
        image_stems = {path.stem for path in directory.iterdir() if is_image_file(path)} if directory.is_dir() else ()
        label_directory = find_label_directory(directory, options) or directory
        for file in sorted(label_directory.glob("[!.]*.txt")):
            if file.stem in image_stems:
                label_files[directory / file.stem] = file
            elif label_directory != directory and file.name not in CLASS_LIST_NAMES:
                unpaired[file] = "image"
    files = [label_files.get(image.parent / image.stem) for image in images]
    if not any(files):
        raise InputError(
            f"None of the {len(images)} images such as {images[0]} has a YOLO label file with its stem. "
            "Select a labeled split with --split, or pass the label directory's name with --mask-folder."
        )
    if missing_count := files.count(None):
        log.info(f"{missing_count} images have no label file. As in Ultralytics, their masks are empty.")
    names_file, categories = _read_class_names(config_file, next(filter(None, files)).parent)
    declares_categories = bool(categories)
    annotated_images = []
    for image, stem, label_file in zip(images, get_relative_stems(images), files, strict=True):
        annotations = _read_label_file(label_file) if label_file else []
        for annotation in annotations:
            categories.setdefault(str(annotation.category), str(annotation.category))
        annotated_images.append(AnnotatedImage(stem, image, label_file or image, annotations))
    source_files = list(filter(None, [names_file, *files]))
    return AnnotationSet("YOLO", annotated_images, categories, source_files, unpaired, declares_categories)


def _iter_entry_images(entry: str, roots: Sequence[Path]) -> Iterator[Path]:
    """Yield the images of a split's entry, which is a directory or a text file with one path per line."""
    path = next(filter(is_existing_path, iter_candidate_paths(entry, roots)), None)
    if path is not None and path.is_dir():
        yield from filter(is_image_file, list_visible_files(path))
    elif path is not None:
        for line in filter(None, map(str.strip, _read_lines(path))):
            candidates = iter_candidate_paths(line, [path.parent, *roots])
            yield next(filter(is_existing_path, candidates), join_path(path.parent, line))


def _replace_ancestor(directory: Path, old_names: Sequence[str], new_names: Sequence[str]) -> Path | None:
    """Replace the last component of `directory` that is in `old_names` by its sibling in `new_names`, ignoring case."""
    old_keys, new_keys = ({name.lower() for name in names} for names in (old_names, new_names))
    absolute_directory = make_absolute(directory)
    # The relative path comes first, so that the result compares equal to the paths in a listing.
    for path in (directory, absolute_directory):
        if ancestor := next((item for item in (path, *path.parents) if item.name.lower() in old_keys), None):
            siblings = (item for item in sorted(ancestor.parent.iterdir()) if item.name.lower() in new_keys)
            sibling = next((item for item in siblings if item.is_dir()), None)
            return sibling.joinpath(*path.parts[len(ancestor.parts) :]) if sibling else None
    return None


def _read_class_names(config_file: Path | None, label_directory: Path) -> tuple[Path | None, dict[str, str]]:
    """Return the file that names the classes, and the names by class ID."""
    label_directory = make_absolute(label_directory)
    nearby_files = (
        file
        for directory in (label_directory, *label_directory.parents[:2])
        for pattern in ("*.yaml", "*.yml", *CLASS_LIST_NAMES)
        for file in sorted(directory.glob(pattern))
    )
    for file in [config_file] if config_file else nearby_files:
        if file.name in CLASS_LIST_NAMES:
            return file, {str(index): line.strip() for index, line in enumerate(_read_lines(file)) if line.strip()}
        if config := read_yolo_config(file):
            if "kpt_shape" in config:
                raise InputError(f"{file} describes keypoints, which do not define masks. Export it for segmentation.")
            names = config.get("names")
            items = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else [])
            return file, {str(key): str(name) for key, name in items}
    return None, {}


def _read_lines(file: Path) -> list[str]:
    return read_text_file(file).decode(errors="surrogateescape").splitlines()


def _read_label_file(file: Path) -> list[Annotation]:
    annotations = []
    for line_number, line in enumerate(_read_lines(file), 1):
        try:
            annotations += [_parse_label(line)] if line.strip() else []
        except ValueError as error:
            raise InputError(
                f"Line {line_number} of {file} is not a YOLO segmentation label: {error}. "
                "The format is `class x1 y1 x2 y2 x3 y3 ...`, with coordinates from 0 to 1."
            ) from None
    return annotations


def _parse_label(line: str) -> Annotation:
    class_id, *coordinates = map(float, line.split())
    if not class_id.is_integer() or class_id < 0:
        raise ValueError(f"its class ID is {class_id}")
    if len(coordinates) in (4, 5):  # The fifth number is a confidence.
        return Annotation(str(int(class_id)), None, BOX)
    if len(coordinates) < 6 or len(coordinates) % 2:
        raise ValueError(f"it has {len(coordinates)} coordinates")
    if not all(-MAX_COORDINATE_EXCESS <= value <= 1 + MAX_COORDINATE_EXCESS for value in coordinates):
        raise ValueError(f"its coordinates range from {min(coordinates):g} to {max(coordinates):g}")
    return Annotation(str(int(class_id)), Region(list(coordinates), is_normalized=True))
