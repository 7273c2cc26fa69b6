"""Leases that keep a second process from writing the same outputs in a bucket, which has no locks."""

import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from msrnet_jax.errors import make_locked_error
from msrnet_jax.files.operations import get_bucket_client

RENEWAL_SECONDS = 4.0
EXPIRY_RENEWAL_COUNT = 4
"""A lease that has missed this many renewals belongs to a killed process. No clocks are compared."""


@contextmanager
def hold_leases(own: Mapping[Path, Path], others: Mapping[Path, Path]) -> Iterator[None]:
    """Create the lease files in `own`, rewrite them periodically during the block, and delete them on exit.

    Args:
        own: The output that each lease file protects, by the file's `gs://` path.
        others: The same for leases that must not be held by another process, but are not acquired.

    Raises:
        InputError: Another process holds one of the leases.
    """
    client, is_released = get_bucket_client(), threading.Event()
    acquired: list[str] = []

    def renew_leases() -> None:
        while not is_released.wait(RENEWAL_SECONDS):
            with suppress(Exception):  # The client has many exception types, and the next renewal may succeed.
                client.pipe(dict.fromkeys(acquired, uuid.uuid4().bytes))

    _remove_expired_leases({**others, **own})
    renewal_thread = threading.Thread(target=renew_leases, daemon=True)
    try:
        for lease_file, output in own.items():
            try:
                client.pipe_file(str(lease_file), uuid.uuid4().bytes, mode="create")
            except FileExistsError:
                raise make_locked_error(output) from None
            acquired.append(str(lease_file))
        renewal_thread.start()
        yield
    finally:
        is_released.set()
        if renewal_thread.is_alive():
            renewal_thread.join()
        for name in acquired:
            with suppress(OSError):
                client.rm_file(name)


def _remove_expired_leases(outputs: Mapping[Path, Path]) -> None:
    """Watch the lease files that exist until one is renewed, which raises `InputError`, or all have expired."""
    tokens = {file: token for file in outputs if (token := _read_token(file))}
    for _ in range(EXPIRY_RENEWAL_COUNT if tokens else 0):
        time.sleep(RENEWAL_SECONDS)
        for file, token in tokens.items():
            if _read_token(file) not in (token, None):
                raise make_locked_error(outputs[file])
    for file, token in tokens.items():
        if _read_token(file) == token:
            get_bucket_client().rm_file(str(file))


def _read_token(lease_file: Path) -> bytes | None:
    try:
        return get_bucket_client().cat_file(str(lease_file))
    except FileNotFoundError:
        return None
