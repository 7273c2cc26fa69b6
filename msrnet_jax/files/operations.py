"""Listing, copying, moving and deleting, on the local file system or in a Cloud Storage bucket."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from msrnet_jax.files.paths import as_path, is_remote, resolve_path


def list_files(directory: Path) -> list[Path]:
    """Return all files under `directory` recursively, sorted. Symbolic links are followed unless they form a cycle."""
    if is_remote(directory):
        object_names = get_bucket_client().find(str(directory))
        return [as_path(f"gs://{name}") for name in object_names if not name.endswith("/")]
    return list(_iter_local_files(directory, ancestors=frozenset()))


def invalidate_listing_cache(path: Path) -> None:
    """Clear the bucket client's cached listings if `path` is remote, because other clients may have made them stale."""
    if is_remote(path):
        get_bucket_client().invalidate_cache()


@contextmanager
def open_local_copy(path: Path) -> Iterator[Path]:
    """Yield `path` if it is local, or else a temporary local copy, for libraries that open only local files."""
    if not is_remote(path):
        yield path
        return
    with TemporaryDirectory() as directory:
        local_path = Path(directory, path.name)
        with path.open("rb") as source, local_path.open("wb") as destination:
            shutil.copyfileobj(source, destination)
        yield local_path


def move_path(source: Path, destination: Path) -> None:
    """Move a file or directory, creating the parent directories of `destination`."""
    if is_remote(source):  # `epath` rejects a destination whose parent directory has no objects yet.
        get_bucket_client().mv(str(source), str(destination), recursive=True)
    else:
        destination.parent.mkdir(parents=True, exist_ok=True)
        source.rename(destination)


def remove_directory(directory: Path) -> None:
    """Delete `directory` recursively, ignoring any `OSError`."""
    with suppress(OSError):
        if is_remote(directory):
            cast(Any, directory).rmtree()
        else:
            shutil.rmtree(directory)


def get_bucket_client() -> Any:
    """Return the fsspec file system that `epath` uses, so that both share one listing cache."""
    from etils.epath.backend import fsspec_backend

    return fsspec_backend.fs("gs://")


def _iter_local_files(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    resolved_directory = resolve_path(directory)
    if resolved_directory in ancestors:
        return
    for path in sorted(directory.iterdir()):
        if os.path.isdir(path):
            yield from _iter_local_files(path, ancestors | {resolved_directory})
        else:
            yield path
