"""Atomic writes: after a crash, a file has either its old or its new content."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from msrnet_jax.files.paths import is_remote

MAX_NAME_BYTES = 200
"""A longer file name gets a random temporary name, because a prefix could exceed the file system's 255 bytes."""


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a local temporary path to write to, which replaces `path` if the block succeeds.

    Args:
        path: The local or `gs://` destination. Missing parent directories are created.
        durable: Whether to call `fsync` before the rename. Files that are cheap to regenerate do not need it.
    """
    if is_remote(path):  # An upload to an object store is atomic.
        with TemporaryDirectory() as directory:
            temporary_path = Path(directory, path.name)
            yield temporary_path
            path.write_bytes(temporary_path.read_bytes())
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _make_temporary_path(path)
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 and without newline translation."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def remove_temporary_files(*paths: Path) -> None:
    """Delete the temporary files that a killed `write_atomically` left next to the local `paths`.

    The caller must be the only writer of `paths`, because a write in progress would lose its temporary file too.
    """
    for path in paths:
        for temporary_path, name in list_temporary_files(path.parent):
            if name == path.name:
                temporary_path.unlink()


def list_temporary_files(directory: Path) -> list[tuple[Path, str]]:
    """Return each temporary file of `write_atomically` in `directory`, with the name of its destination."""
    if is_remote(directory) or not os.path.isdir(directory):
        return []
    matches = (re.fullmatch(r"\.\d+\.(.+)", name, re.DOTALL) for name in os.listdir(directory))
    return [(directory / match[0], match[1]) for match in matches if match]


def _make_temporary_path(path: Path) -> Path:
    if len(os.fsencode(path.name)) < MAX_NAME_BYTES:
        return path.with_name(f".{os.getpid()}.{path.name}")
    return path.with_name(f".{uuid.uuid4().hex}")
