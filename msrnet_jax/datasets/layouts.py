"""Discovery of images and masks in the directory layouts that public datasets are distributed in."""

import re
from collections.abc import Sequence
from pathlib import Path

from msrnet_jax.datasets.annotations.discovery import find_annotated_datasets, has_annotation_files, is_annotation_file
from msrnet_jax.datasets.annotations.yolo import has_yolo_labels
from msrnet_jax.datasets.dataset_yaml import YamlSelection
from msrnet_jax.datasets.directory_names import (
    IMAGE_DIRECTORIES,
    MASK_DIRECTORIES,
    SPLIT_DIRECTORIES,
    SPLIT_NAMES,
    MissingSplitError,
    get_dataset_name,
    log_selected_split,
    select_splits,
)
from msrnet_jax.datasets.examples import Example, PairInspector, check_label_options, inspect_pairs, validate_datasets
from msrnet_jax.datasets.inventory import FileInventory, is_system_file, list_visible_files
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.datasets.pairs import (
    DatasetFiles,
    FileSource,
    index_files_by_stem,
    is_image_file,
    pair_directories,
    pair_files,
    split_images_and_masks,
)
from msrnet_jax.datasets.prepared import is_prepared, open_prepared
from msrnet_jax.errors import InputError, format_list
from msrnet_jax.files import as_path, make_absolute

FRAME_STEM = re.compile(r"(frame|img|image)?[-_]?0\d{2,}", re.IGNORECASE)


def open_datasets(
    sources: Sequence[str | Path], options: DataOptions, inspect: PairInspector = inspect_pairs
) -> dict[str, list[Example]]:
    """Find and validate every dataset in `sources`, and return the examples by dataset name."""
    datasets = [dataset for source in sources for dataset in find_datasets(source, options)]
    check_label_options([dataset.pairs[0].mask for dataset in datasets], options)
    return validate_datasets(datasets, options.rule, inspect)


def find_datasets(source: str | Path, options: DataOptions, requires_images: bool = True) -> list[DatasetFiles]:
    """Return the paired files of each dataset in `source`, without decoding them.

    Args:
        source: A directory, prepared data, a COCO file, a YOLO `data.yaml`, a `dataset.yaml`, or some entries of the
            latter as `dataset.yaml:one,two`.
        options: Selects the split and the subdirectories, and controls how files are paired.
        requires_images: If false, a COCO or LabelMe image that is not found is a `MissingImage`, not unpaired.

    Raises:
        InputError: `source` does not exist, has no pairs, or has an ambiguous layout.
    """
    path = as_path(source)
    if is_annotation_file(path):
        return find_annotated_datasets(path, options, requires_images)
    if selection := YamlSelection.from_source(source):
        entries = selection.read_entries()
        datasets = [pair_directories(name, images, masks, options) for name, (images, masks) in entries.items()]
        for directory in dict.fromkeys(files.directory for entry in entries.values() for files in entry):
            log_unused_files(directory, datasets)
        return [dataset._replace(source_files=[selection.file]) for dataset in datasets]
    if path.is_file():
        raise InputError(f"{path} is not a dataset. Pass a directory, a COCO .json file or a .yaml file.")
    if not path.is_dir():
        raise InputError(
            f"There is no {'file' if path.suffix == '.json' else 'directory'} {path}. Check the dataset path."
        )
    if is_prepared(path):
        return open_prepared(path)
    try:
        datasets = _search_directory(path, options, depth=2)
    except MissingSplitError:  # The splits of an annotated dataset need not be its subdirectories.
        if not (datasets := find_annotated_datasets(path, options, requires_images)):
            raise
    datasets = datasets or find_annotated_datasets(path, options, requires_images)
    if not datasets:
        raise InputError(
            f"No pairs in {path}: expected an image directory ({', '.join(IMAGE_DIRECTORIES)}) next to a mask "
            f"directory ({', '.join(MASK_DIRECTORIES)}), in upper or lower case. "
            "For other names, pass --image-folder and --mask-folder. COCO JSON, LabelMe JSON, and YOLO labels with "
            "their images are read too. Convert other annotations, such as Pascal VOC or CVAT XML, to one of these."
        )
    log_unused_files(path, datasets)
    return datasets


def log_unused_files(directory: Path, datasets: Sequence[DatasetFiles]) -> None:
    """Log the files under `directory` that belong to none of `datasets` and were not already reported."""

    def get_reason(file: Path) -> str | None:
        if not is_image_file(file):
            return None
        if subdirectories := file.parts[len(directory.parts) : -1]:
            return f"an image in {subdirectories[-1]}/ that is not part of the selected data"
        return "an image that belongs to no dataset"

    inventory = FileInventory(directory)
    for dataset in datasets:
        inventory.mark_used([*dataset.reported_files, *dataset.source_files])
        inventory.mark_used(file for pair in dataset.pairs for file in (pair.image, pair.mask))
    inventory.log_skipped(get_reason)


def find_sibling_images(mask_directory: Path) -> dict[str, Path]:
    """Return the images next to `mask_directory`, by stem.

    The result is empty unless `mask_directory` has a standard name and exactly one sibling in `IMAGE_DIRECTORIES`.
    """
    mask_directory = make_absolute(mask_directory)
    siblings = [path for path in _list_subdirectories(mask_directory.parent) if path.name.lower() in IMAGE_DIRECTORIES]
    if len(siblings) == 1 and mask_directory.name.lower() in MASK_DIRECTORIES:
        return index_files_by_stem(FileSource(siblings[0]))
    return {}


def is_mask_directory(directory: Path, options: DataOptions) -> bool:
    """Return whether `directory` contains only masks, as opposed to one or more datasets."""
    images, masks = _list_images_and_masks(directory)
    if (images and masks) or _find_mask_directory(directory, options):
        return False
    has_mask_name = make_absolute(directory).name.lower() in MASK_DIRECTORIES
    if images and not has_mask_name:
        return not (has_annotation_files(directory) or has_yolo_labels(directory, options))
    return bool(images or masks) or (has_mask_name and not _find_splits(directory) and not _has_only_labels(directory))


def _search_directory(directory: Path, options: DataOptions, depth: int) -> list[DatasetFiles]:
    """Try each layout on `directory`, then recurse into its splits or up to `depth` levels of other subdirectories."""
    # images/ and masks/, optionally with a subdirectory per split.
    image_directory = _find_subdirectory(directory, options.image_folder, IMAGE_DIRECTORIES, "--image-folder")
    mask_directory = _find_mask_directory(directory, options)
    if image_directory and mask_directory:
        if splits := _select_splits(image_directory, options):
            log_selected_split(image_directory, _get_split_names(image_directory), options.split)
            return [_pair_split(split, mask_directory, options) for split in splits]
        name = get_dataset_name(directory)
        return [pair_directories(name, FileSource(image_directory), FileSource(mask_directory), options)]

    # `directory` is itself images/<split>.
    parents = make_absolute(directory).parents
    is_image_split = directory.name.lower() in SPLIT_NAMES and parents[0].name.lower() in IMAGE_DIRECTORIES
    if is_image_split and (mask_directory := _find_mask_directory(parents[1], options)):
        return [_pair_split(directory, mask_directory, options)]

    # x.jpg and x_mask.png in the same directory.
    if all(_list_images_and_masks(directory)):
        images, masks = split_images_and_masks(index_files_by_stem(FileSource(directory)))
        return [pair_files(get_dataset_name(directory), images, masks, options, "image", str(directory))]

    splits = _select_splits(directory, options)
    children = splits or (_list_subdirectories(directory) if depth else [])
    datasets = [dataset for child in children for dataset in _search_directory(child, options, max(depth - 1, 0))]
    if splits and datasets:
        log_selected_split(directory, _get_split_names(directory), options.split)
    return datasets if splits else _merge_clips(directory, datasets)


def _merge_clips(directory: Path, datasets: list[DatasetFiles]) -> list[DatasetFiles]:
    """Merge `datasets` into one if they are video clips with numbered frames, as in MoCA-Mask."""
    has_frame_names = len(datasets) > 1 and all(FRAME_STEM.fullmatch(clip.pairs[0].name) for clip in datasets)
    if not (has_frame_names or (datasets and directory.name.lower().endswith("_per_sq"))):
        return datasets
    merged = DatasetFiles(
        get_dataset_name(directory),
        [pair._replace(name=f"{clip.name}/{pair.name}") for clip in datasets for pair in clip.pairs],
        unpaired=[message for clip in datasets for message in clip.unpaired],
        reported_files=[file for clip in datasets for file in clip.reported_files],
        has_clips=True,
    )
    return [merged]


def _pair_split(image_split: Path, mask_directory: Path, options: DataOptions) -> DatasetFiles:
    """Pair `images/<split>` with `masks/<split>` or, as in CAMO, with one mask directory shared by all splits."""
    name = get_dataset_name(mask_directory.parent / image_split.name)
    if mask_split := _find_subdirectory(mask_directory, None, (image_split.name.lower(),), "--mask-folder"):
        return pair_directories(name, FileSource(image_split), FileSource(mask_split), options)
    all_splits = _list_subdirectories(make_absolute(image_split).parent)
    all_stems = [stem for split in all_splits for stem in index_files_by_stem(FileSource(split))]
    return pair_directories(name, FileSource(image_split), FileSource(mask_directory), options, all_stems)


def _find_splits(directory: Path) -> dict[str, Path]:
    """Return the split subdirectories by split name. A `val` directory alone does not count."""
    splits = {
        split: path
        for split, names in SPLIT_DIRECTORIES.items()
        if (path := _find_subdirectory(directory, None, names, "--data"))
    }
    return {} if splits.keys() == {"val"} else splits


def _get_split_names(directory: Path) -> dict[str, str]:
    return {split: path.name for split, path in _find_splits(directory).items()}


def _select_splits(directory: Path, options: DataOptions) -> list[Path]:
    split_names = _get_split_names(directory)
    return [directory / split_names[split] for split in select_splits(directory, split_names, options.split)]


def _list_images_and_masks(directory: Path) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the images and the masks directly in `directory`, by stem."""
    return split_images_and_masks({path.stem: path for path in directory.iterdir() if is_image_file(path)})


def _list_subdirectories(directory: Path) -> list[Path]:
    # Exclude images by name first: on an object store, each `is_dir` call is a request.
    return sorted(
        path
        for path in directory.iterdir()
        if not is_image_file(path) and not is_system_file(path.name) and path.is_dir()
    )


def _find_mask_directory(directory: Path, options: DataOptions) -> Path | None:
    path = _find_subdirectory(directory, options.mask_folder, MASK_DIRECTORIES, "--mask-folder")
    return None if path is None or _has_only_labels(path) else path


def _has_only_labels(directory: Path) -> bool:
    """Return whether `directory` has annotation files in place of mask images."""
    if any(map(is_image_file, directory.iterdir())):
        return False
    files = list_visible_files(directory)
    return any(file.suffix.lower() in (".json", ".txt") for file in files) and not any(map(is_image_file, files))


def _find_subdirectory(directory: Path, name: str | None, default_names: tuple[str, ...], flag: str) -> Path | None:
    """Return the subdirectory called `name` or, if `name` is None, the one whose lowercase name is a default."""
    matches = [
        path
        for path in _list_subdirectories(directory)
        if (path.name == name if name else path.name.lower() in default_names)
    ]
    if len(matches) > 1:
        raise InputError(
            f"{directory} has several matching subdirectories. Select one with {flag}:{format_list(matches)}"
        )
    return matches[0] if matches else None
