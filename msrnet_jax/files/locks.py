"""File locks that keep a second process from writing the same outputs."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from msrnet_jax.errors import InputError, make_locked_error
from msrnet_jax.files.leases import hold_leases
from msrnet_jax.files.paths import is_remote, list_parents

DIRECTORY_LOCK_NAME = ".msrnet_jax.lock"


@contextmanager
def lock_outputs(files: Iterable[Path], directory: Path | None, nested_directories: Iterable[Path]) -> Iterator[None]:
    """Hold exclusive write access to outputs, or raise `InputError` if another process has it.

    The operating system releases the locks of a killed process. On exit, the lock files are deleted, and so are the
    directories that were created only for them. In a bucket, the lock files are leases, which expire.

    Args:
        files: The resolved paths of the files that need a lock of their own.
        directory: The resolved path of a directory to lock with everything under it, if any.
        nested_directories: The directories under `directory` that will be written to.
    """
    # The name is hashed, because a suffix could exceed the file system's limit.
    own = {x.with_name(f".msrnet_jax.{hashlib.sha256(os.fsencode(x.name)).hexdigest()[:16]}.lock"): x for x in files}
    others = {}
    if directory:
        own[directory / DIRECTORY_LOCK_NAME] = directory
        others = {x / DIRECTORY_LOCK_NAME: x for x in (*list_parents(directory), *nested_directories)}
    own_leases, other_leases = ({file: x for file, x in group.items() if is_remote(x)} for group in (own, others))
    with ExitStack() as locks:
        if own_leases:
            locks.enter_context(hold_leases(own_leases, other_leases))
        for lock_file, output in own.items():
            if lock_file not in own_leases:
                locks.enter_context(_acquire_lock(lock_file, output))
        for lock_file, output in others.items():
            if lock_file not in other_leases and os.path.exists(lock_file):
                with _acquire_lock(lock_file, output):
                    pass
        yield


@contextmanager
def _acquire_lock(lock_file: Path, output: Path) -> Iterator[None]:
    import filelock

    new_directories = list(takewhile(lambda directory: not os.path.exists(directory), lock_file.parents))
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(lock_file).acquire(blocking=False)
    except filelock.Timeout:
        raise make_locked_error(output) from None
    except PermissionError as error:
        raise InputError(f"{output} cannot be written: {error.strerror}. Choose another output path.") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # A directory is not empty, or Windows cannot delete the open file.
                lock_file.unlink()
                for directory in new_directories:
                    directory.rmdir()
