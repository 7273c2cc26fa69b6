"""Resolution of the paths in annotation files, which were often written on another machine."""

import os
import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from msrnet_jax.files import as_path, is_remote, make_absolute, resolve_path


def split_path(text: str) -> list[str]:
    """Return the names in a POSIX or Windows path, without its drive, its root and any `..`."""
    return [part for part in text.replace("\\", "/").split("/") if part.strip(".") and not part.endswith(":")]


def get_stem(text: str) -> str:
    """Return a path as a relative path without its suffix. Outputs are named after it, so it has no `..`."""
    return unicodedata.normalize("NFC", posixpath.splitext("/".join(split_path(text)))[0])


def get_relative_stems(files: Sequence[Path]) -> list[str]:
    """Return the stems of `files` relative to their deepest common directory."""
    parts = [make_absolute(file).parts for file in files]
    prefix_length = len(
        list(takewhile(lambda names: len(set(names)) == 1, zip(*(x[:-1] for x in parts), strict=False)))
    )
    return [get_stem("/".join(item[prefix_length:])) for item in parts]


def join_path(directory: Path, text: str) -> Path:
    """Return the normalized path `text`, which is absolute or relative to `directory`."""
    text = text.replace("\\", "/")
    if text.startswith("gs://"):
        return as_path(text)
    path = directory / text
    if ".." not in text or "\0" in text:
        return path
    normalized = as_path(posixpath.normpath(path))
    # After a symbolic link, `..` does not cancel the previous component.
    return normalized if is_remote(path) or resolve_path(normalized) == resolve_path(path) else path


def iter_candidate_paths(text: str, directories: Sequence[Path]) -> Iterator[Path]:
    """Yield the path `text` in each of `directories`, and then with each leading component removed in turn."""
    parts = split_path(text)
    for suffix in dict.fromkeys([text, *("/".join(parts[start:]) for start in range(len(parts)))]):
        for directory in directories:
            yield join_path(directory, suffix)


def is_existing_path(path: Path) -> bool:
    """Return whether `path` exists. A name that the file system cannot represent does not."""
    return path.exists() if is_remote(path) else os.path.exists(path)
