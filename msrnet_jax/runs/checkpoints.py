"""Saving and restoring of the training state. This is the only module that uses Orbax.

The state is replicated on every device, so only the main host writes and reads it, as NumPy arrays. A checkpoint
can therefore be restored on any number of hosts and devices.
"""

import logging
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
from orbax.checkpoint.utils import checkpoint_steps

from msrnet_jax.distributed.runtime import align_process_id
from msrnet_jax.errors import TrainingError, format_list, get_first_line
from msrnet_jax.files import invalidate_listing_cache, make_absolute
from msrnet_jax.runs.migrations import adapt_restore_target, migrate_checkpoint

log = logging.getLogger(__name__)


def list_checkpoint_steps(directory: Path) -> list[int]:
    """Return the steps of the complete checkpoints in `directory`, in ascending order."""
    invalidate_listing_cache(directory)
    return sorted(checkpoint_steps(directory)) if directory.exists() else []


def restore_checkpoint(directory: Path, step: int, target: dict[str, Any]) -> dict[str, Any]:
    """Read the checkpoint of `step` and verify its checksums.

    Args:
        directory: The run's `checkpoints` directory.
        step: The step to restore.
        target: For each part to restore, a pytree with its shapes and dtypes, or None to use the stored structure.

    Returns:
        A pytree of NumPy arrays for each key of `target`.

    Raises:
        TrainingError: The checkpoint is corrupt or cannot be read.
    """
    path = make_absolute(directory) / str(step)
    abstract_parts = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), target)
    try:
        with _make_single_host_context():
            stored: Any = ocp.checkpointables_metadata(path)
            parts = ocp.load_checkpointables(path, adapt_restore_target(abstract_parts, stored.metadata))
        for name, part in parts.items():
            if _compute_checksum(part) != stored.custom_metadata["checksums"][name]:
                raise ValueError(f"checksum mismatch in its {name!r} part")
    except Exception as error:  # TensorStore, JSON and Orbax each raise different exceptions for a corrupt file.
        raise TrainingError(f"The checkpoint {path} is corrupt ({get_first_line(error)}).") from error
    return migrate_checkpoint(parts)


def restore_latest_checkpoint(
    directory: Path, target: dict[str, Any], quarantine: Callable[[Path], Path] | None = None
) -> dict[str, Any]:
    """Return the result of `restore_checkpoint` for the latest valid checkpoint.

    If given, `quarantine` moves each newer, corrupt checkpoint and returns its new path. It is called only after an
    older checkpoint has been read, so that a temporary storage outage moves nothing.

    Raises:
        TrainingError: No checkpoint can be read.
    """
    errors_by_step: dict[int, TrainingError] = {}
    for step in reversed(list_checkpoint_steps(directory)):
        try:
            parts = restore_checkpoint(directory, step, target)
        except TrainingError as error:
            errors_by_step[step] = error
            continue
        for corrupt_step, reason in errors_by_step.items():
            action = f" Moved it to {quarantine(directory / str(corrupt_step))}." if quarantine else ""
            log.warning(f"{reason}{action}")
        return parts
    raise TrainingError(
        f"No checkpoint in {directory} can be read. Check that the storage is accessible. If it is, move that "
        f"directory elsewhere and rerun the command to restart from step 0.{format_list(errors_by_step.values())}"
    )


class CheckpointWriter:
    """Writes checkpoints in the background, and keeps the latest `keep` of them.

    An old checkpoint is deleted only after a newer one is complete. Write failures raise `TrainingError`.
    """

    def __init__(self, directory: Path, keep: int) -> None:
        self._directory = directory
        with self._wrap_write_errors():
            self._checkpointer = ocp.training.Checkpointer(
                make_absolute(directory),
                context=_make_single_host_context(),
                preservation_policy=ocp.training.preservation_policies.LatestN(keep),
                cleanup_tmp_directories=True,
            )

    def save(self, step: int, parts: dict[str, Any]) -> None:
        """Start writing `parts`, which maps each part's name to a pytree of NumPy arrays, with their checksums."""
        metadata: Any = {"checksums": {name: _compute_checksum(part) for name, part in parts.items()}}
        with self._wrap_write_errors():
            self._checkpointer.save_checkpointables_async(step, parts, force=True, custom_metadata=metadata)

    def close(self) -> None:
        """Wait until the last checkpoint is written."""
        with self._wrap_write_errors():
            self._checkpointer.close()

    @contextmanager
    def _wrap_write_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise TrainingError(
                f"A checkpoint could not be written to {self._directory} ({get_first_line(error)}). "
                "If the disk is full, free some space. The earlier checkpoints are intact; rerun the command to resume."
            ) from error


def _make_single_host_context() -> ocp.Context:
    """Return an Orbax context in which this host does not synchronize with the others."""
    context = ocp.Context()
    if jax.process_count() > 1:
        align_process_id()
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
    return context


def _compute_checksum(tree: Any) -> int:
    """Return the CRC-32 of all leaves. The storage format detects truncation, but not every changed byte."""
    checksum = 0
    for leaf in jax.tree.leaves(tree):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).data, checksum)
    return checksum
