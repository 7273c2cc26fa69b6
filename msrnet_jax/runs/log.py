"""The metrics log of a run, written as JSON Lines and as TensorBoard events."""

import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
from tensorboardX import SummaryWriter

from msrnet_jax.files import is_remote, write_text
from msrnet_jax.runs.directory import RunDirectory

log = logging.getLogger(__name__)


class RunLog:
    """Appends to `log.jsonl` and `tensorboard/`.

    Attributes:
        validated_steps: The steps that had a validation record when the log was opened.
    """

    def __init__(self, directory: RunDirectory, step: int) -> None:
        """Open the log to continue after `step`. Records of later steps are dropped, because those steps run again."""
        self._directory = directory
        # Object stores cannot append, so the log is written to a local directory and uploaded at each checkpoint.
        self._staging = TemporaryDirectory() if is_remote(directory.path) else None
        self._local_directory = RunDirectory(Path(self._staging.name)) if self._staging else directory
        self._uploaded_sizes: dict[Path, int] = {}

        records = [record for record in _recover_records(directory) if record["step"] <= step]
        self.validated_steps = {record["step"] for record in records if record["kind"] == "validation"}
        write_text(self._local_directory.log_file, "".join(json.dumps(record) + "\n" for record in records))
        self._jsonl_file = self._local_directory.log_file.open("ab")
        # Without the suffix, two starts within one second would use the same event file name.
        self._summary_writer = SummaryWriter(
            str(self._local_directory.tensorboard), purge_step=step + 1, flush_secs=30, filename_suffix=f".{step}"
        )

    def write_metrics(self, step: int, kind: str, metrics: Mapping[str, float]) -> None:
        """Append a record of `kind` "train" or "validation". Non-finite values are null, and absent in TensorBoard."""
        finite_metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        record = {"step": step, "kind": kind, **dict.fromkeys(metrics), **finite_metrics}
        self._jsonl_file.write(json.dumps(record).encode() + b"\n")
        self._jsonl_file.flush()
        for name, value in finite_metrics.items():
            self._summary_writer.add_scalar(f"{kind}/{name}", value, step)

    def write_image(self, step: int, tag: str, image: np.ndarray) -> None:
        """Add a uint8 image of shape (height, width, 3) to TensorBoard."""
        self._summary_writer.add_image(tag, image, step, dataformats="HWC")

    @contextmanager
    def record_trace(self) -> Iterator[None]:
        """Record a profiler trace of the block, for TensorBoard's profile page or Perfetto."""
        with jax.profiler.trace(self._local_directory.tensorboard, create_perfetto_trace=True):
            yield

    def sync(self) -> None:
        """Flush the log to durable storage. Call this before each checkpoint, so that the log is never behind it."""
        os.fsync(self._jsonl_file.fileno())
        self._summary_writer.flush()
        self._upload_staged_files()

    def close(self) -> None:
        """Close the files, and upload any staged ones unless another run has taken over the directory."""
        self._summary_writer.close()
        self._jsonl_file.close()
        if self._staging:
            if self._directory.is_lock_owner():
                self._upload_staged_files()
            self._staging.cleanup()

    def _upload_staged_files(self) -> None:
        if not self._staging:
            return
        staging_path = self._local_directory.path
        for file in staging_path.rglob("*"):
            if file.is_file() and self._uploaded_sizes.get(file) != file.stat().st_size:
                content = file.read_bytes()
                (self._directory.path / file.relative_to(staging_path).as_posix()).write_bytes(content)
                self._uploaded_sizes[file] = len(content)


def _recover_records(directory: RunDirectory) -> list[dict[str, Any]]:
    """Return the valid records of the existing log, and quarantine the file if it has invalid lines."""
    records = [_parse_record(line) for line in _read_lines(directory.log_file)]
    if not all(records[:-1]):  # The last line is exempt, because a killed process may have truncated it.
        new_path = directory.quarantine(directory.log_file)
        log.warning(f"{directory.log_file} has lines that cannot be parsed. The original file is kept as {new_path}.")
    return [record for record in records if record]


def _read_lines(file: Path) -> list[bytes]:
    """Return the non-blank lines, tolerating NUL bytes from a power failure and line endings changed by an editor."""
    content = file.read_bytes() if file.exists() else b""
    return [line for line in content.replace(b"\0", b"\n").splitlines() if line.strip()]


def _parse_record(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        record = json.loads(line)
        if isinstance(record, dict) and isinstance(record.get("step"), int) and "kind" in record:
            return record
    return None
