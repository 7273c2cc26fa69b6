"""Verification of files in the Hugging Face cache, which the Hub's client checks only while it downloads them."""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from msrnet_jax.compilation import TIMESTAMP_RESOLUTION_SECONDS, get_cache_directory
from msrnet_jax.errors import InputError
from msrnet_jax.files import is_remote, write_text


def record_hub_digest(repository: str, file: Path) -> None:
    """Store the Hub's SHA-256 of the cached `file`, if the cache has no symbolic links that would give it."""
    import huggingface_hub

    if file.is_symlink() or file.parent.parent.name != "snapshots" or _get_digest_file(file).exists():
        return
    with suppress(Exception):  # The Hub is unreachable. The exception types depend on its HTTP client.
        url = huggingface_hub.hf_hub_url(repository, file.name, revision=file.parent.name)
        write_text(_get_digest_file(file), huggingface_hub.get_hf_file_metadata(url).etag or "")


def check_hub_digest(file: Path) -> None:
    """Raise `InputError` if `file` is in the Hugging Face cache and does not have the SHA-256 that the Hub gave.

    The check needs no network. A verified file is hashed again only after its inode, size or timestamps change.
    """
    if not (expected_digest := _read_expected_digest(file)):
        return
    status = file.stat()
    signature = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()
    is_stable = time.time() - status.st_ctime > TIMESTAMP_RESOLUTION_SECONDS
    record_file = get_cache_directory() / "verified" / expected_digest
    with suppress(OSError):
        if record_file.read_bytes() == signature:
            return
    with file.open("rb") as stream:
        actual_digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if actual_digest != expected_digest:
        raise InputError(
            f"The cached download {file} is corrupt: its SHA-256 is {actual_digest}, not the Hub's {expected_digest}. "
            f"Delete {file.resolve()} and rerun the command to download it again."
        )
    if is_stable:
        with suppress(OSError):  # With a read-only cache directory, the file is hashed at each start.
            record_file.parent.mkdir(parents=True, exist_ok=True)
            record_file.write_bytes(signature)


def _read_expected_digest(file: Path) -> str | None:
    """Return the SHA-256 in the name of the blob that `file` links to, or the one from `record_hub_digest`."""
    match = None
    if os.path.islink(file):
        match = re.search(r"\bblobs/([0-9a-f]{64})$", file.readlink().as_posix())
    elif not is_remote(file) and os.path.exists(digest_file := _get_digest_file(file)):
        match = re.fullmatch("([0-9a-f]{64})", digest_file.read_text())  # A small file has a Git hash instead.
    return match[1] if match else None


def _get_digest_file(file: Path) -> Path:
    return get_cache_directory() / "hub_digests" / hashlib.sha256(os.fsencode(file.absolute())).hexdigest()
