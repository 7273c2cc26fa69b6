"""The conventional names of a dataset's subdirectories, and the selection of a split."""

import logging
from collections.abc import Mapping
from pathlib import Path

from msrnet_jax.errors import InputError
from msrnet_jax.files import make_absolute, resolve_path

log = logging.getLogger(__name__)

IMAGE_DIRECTORIES = ("image", "images", "imgs", "img", "im")
MASK_DIRECTORIES = ("mask", "masks", "gt", "gts", "gt_object")
SPLIT_DIRECTORIES = {
    "train": ("train", "traindataset", "trainvaldataset", "traindataset_per_sq"),
    "val": ("val", "valid", "validation", "valdataset"),
    "test": ("test", "testdataset", "testdataset_per_sq"),
}
SPLIT_NAMES = {name for names in SPLIT_DIRECTORIES.values() for name in names}


class MissingSplitError(InputError):
    """A dataset has splits, but not the requested one."""


def get_dataset_name(directory: Path) -> str:
    """Return the name of `directory`, prefixed with its parent's if it is only a split name, as in `CAMO/Test`."""
    directory = make_absolute(directory) if directory.name not in ("", "..") else resolve_path(directory)
    is_split_name = directory.name.lower() in (*SPLIT_DIRECTORIES, "valid")
    return f"{directory.parent.name}/{directory.name}" if is_split_name else directory.name


def select_splits(source: Path, split_names: Mapping[str, str], requested_split: str | None) -> list[str]:
    """Return the keys of `split_names` to read. Its values are the names that `source` uses, such as `valid`."""
    if not split_names or requested_split == "both":
        return list(split_names)
    if requested_split is None or requested_split not in split_names:
        raise MissingSplitError(
            f"{source} is split into {' and '.join(split_names.values())}. "
            "Pass the directory or file of one split, or select one with --split (which does not apply to --val-data)."
        )
    return [requested_split]


def log_selected_split(source: Path, split_names: Mapping[str, str], requested_split: str | None) -> None:
    """Log which split is read, if `source` has others."""
    if len(split_names) > 1 and requested_split and requested_split in split_names:
        names = " and ".join(split_names.values())
        log.info(f"{source} contains {names}. Reading {split_names[requested_split]}; --split selects another.")
