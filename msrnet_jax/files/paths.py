"""Parsing and normalization of local and `gs://` paths."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from msrnet_jax.errors import InputError, check_extra_installed

Location = str | os.PathLike[str]
"""A local path or a `gs://` URL, as the user passes it."""


def as_path(location: Location) -> Path:
    """Return a `pathlib.Path` for a local path, or an `epath.Path` with the same interface for a `gs://` URL.

    A leading `~` is expanded, because no shell does so in Python code, in `--out=~/maps` or in `NAME=~/run`.

    Raises:
        InputError: If `location` has another URL scheme, which `pathlib` would treat as a directory name.
    """
    text = os.fspath(location)
    # `pathlib` collapses `gs://` to `gs:/`, so accept both.
    if bucket_match := re.match("gs:/+(.*)", text):
        check_extra_installed("gcs", text, "gcsfs")
        from etils import epath

        return cast(Path, epath.Path(f"gs://{bucket_match[1]}"))
    if re.match(r"\w\w+:/", text):
        raise InputError(f"{text} has an unsupported URL scheme. Use a local path or a gs:// URL.")
    return Path(os.path.expanduser(text))


def as_local_path(location: Location) -> Path:
    """Return `location` as a `Path`, and raise `InputError` if it is a `gs://` URL."""
    path = as_path(location)
    if is_remote(path):
        raise InputError(f"{path} is a gs:// URL, but this argument must be a local path.")
    return path


def as_list(locations: Location | Iterable[Location]) -> list[str]:
    """Return one path, or an iterable of paths, as a list of strings."""
    if isinstance(locations, str | os.PathLike):
        return [os.fspath(locations)]
    return [os.fspath(location) for location in locations]


def split_name(text: str) -> tuple[str, str]:
    """Split `NAME=PATH` into `(name, path)`.

    The name is empty if `text` is only a path. An existing path that contains `=` is not split.
    """
    name, _, path = text.partition("=")
    return (name, path) if path and not as_path(text).exists() else ("", text)


def get_existing_path(location: Location, kind: str) -> Path:
    """Return `location` as a path, and raise `InputError` if it does not exist.

    `kind` describes the path in the error message, such as "file" or "directory".
    """
    path = as_path(location)
    if not path.exists():
        raise InputError(f"There is no {kind} {path}. Check the path.")
    return path


def is_remote(path: Path) -> bool:
    """Return whether a path from `as_path` is a `gs://` URL."""
    return not isinstance(path, Path)


def make_absolute(path: Path) -> Path:
    """Return the absolute path. A `gs://` URL is unchanged, because `epath` would prepend the working directory."""
    return path if is_remote(path) else path.absolute()


def list_parents(path: Path) -> list[Path]:
    """Return the ancestors of the absolute `path`, nearest first. Those of a `gs://` URL end with the bucket."""
    return list(path.parents)[: -2 if is_remote(path) else None]


def resolve_path(path: Path) -> Path:
    """Return the absolute path with symbolic links resolved. A `gs://` URL is unchanged."""
    return path if is_remote(path) else Path(os.path.realpath(path))
