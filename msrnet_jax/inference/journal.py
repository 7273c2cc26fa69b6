"""The journal of exported objects, from which `predict --resume` completes the `--objects` file.

The saved predictions cannot serve this purpose, because they are rounded to 8 bits.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from msrnet_jax.files import is_remote, write_atomically


class Journal:
    """An append-only file with one line per record: a key, a space and JSON."""

    def __init__(self, stream: IO[bytes]) -> None:
        """Index the records in `stream`, and remove an incomplete last line."""
        self._stream = stream
        self._offsets: dict[str, int] = {}
        offset = stream.seek(0)
        for line in stream:
            if not line.endswith(b"\n"):
                break
            if b"\0" not in line:  # A power failure can leave zero-filled blocks.
                self._offsets[line.partition(b" ")[0].decode(errors="replace")] = offset
            offset += len(line)
        stream.truncate(offset)

    def __contains__(self, key: str) -> bool:
        """Return whether the file had a record for `key` when it was opened."""
        return key in self._offsets

    def read_record(self, key: str) -> Any:
        """Return the record that an earlier run stored under `key`."""
        self._stream.seek(self._offsets[key])
        return json.loads(self._stream.readline().partition(b" ")[2])

    def append_record(self, key: str, record: Any) -> None:
        """Store `record` under `key`, which must not contain whitespace. It survives if the process is killed."""
        self._stream.seek(0, os.SEEK_END)
        self._stream.write(f"{key} {json.dumps(record)}\n".encode())
        self._stream.flush()


@contextmanager
def open_journal(path: Path, resume: bool) -> Iterator[Journal]:
    """Yield the journal at `path`, which is emptied unless `resume` is set.

    An object store cannot append, so a `gs://` journal is uploaded when the block ends, even by an exception.
    """
    if not is_remote(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b" if resume else "w+b") as stream:
            yield Journal(stream)
        return
    with TemporaryFile() as local_stream:
        if resume and path.exists():
            with path.open("rb") as remote_stream:
                shutil.copyfileobj(remote_stream, local_stream)
        try:
            yield Journal(local_stream)
        finally:
            local_stream.seek(0)
            with write_atomically(path) as temporary_path, temporary_path.open("wb") as upload_stream:
                shutil.copyfileobj(local_stream, upload_stream)
