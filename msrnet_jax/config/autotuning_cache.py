"""The on-disk cache of autotuning results, which also records a candidate that terminated its process."""

import functools
import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import msgspec

from msrnet_jax.compilation import get_cache_directory
from msrnet_jax.files import write_text
from msrnet_jax.ops.autotuning import OpSelection

SOURCE_ROOT = Path(__file__).parents[1]
HASHED_PACKAGES = ("ops", "models")


class CacheEntry(msgspec.Struct):
    """The results for one model, device and training workload."""

    selections: dict[str, OpSelection] = {}
    running_switch: str | None = None
    """Set while a switch is being autotuned. If it is found set, that process terminated abnormally."""
    crash_counts: dict[str, int] = {}


def get_model_directory(model_key: Any) -> Path:
    """Return the cache directory for `model_key`, which is JSON-serializable, and for this package's source code."""
    return get_cache_directory() / "forms" / compute_key_digest([model_key, _compute_source_digest(SOURCE_ROOT)])


def compute_key_digest(key: Any) -> str:
    """Return a short hash of the JSON-serializable `key`."""
    return hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:16]


def read_entry(file: Path) -> CacheEntry:
    """Return the entry in `file`, or an empty one if the file is missing or corrupt."""
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=CacheEntry)
    return CacheEntry()


def read_latest_selections(directory: Path) -> dict[str, OpSelection]:
    """Return the selections of the most recently written entry in a model's `directory`, if there is one."""
    with suppress(OSError, ValueError):
        return read_entry(max(directory.glob("[!.]*.json"), key=lambda file: file.stat().st_mtime)).selections
    return {}


def write_entry(file: Path, entry: CacheEntry) -> None:
    """Write `entry` atomically, unless the cache is read-only."""
    with suppress(OSError):
        write_text(file, msgspec.json.encode(entry).decode())


@contextmanager
def lock_entry(file: Path) -> Iterator[CacheEntry]:
    """Yield the entry in `file` under a lock, so that another process's work in progress is never taken for a crash."""
    with ExitStack() as stack:
        with suppress(OSError):  # The cache may be read-only.
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(file.with_suffix(".lock")))
        yield read_entry(file)


@functools.cache
def _compute_source_digest(root: Path) -> str:
    files = sorted(file for package in HASHED_PACKAGES for file in (root / package).rglob("*.py"))
    return compute_key_digest([file.read_bytes() for file in files])
