"""Reusable shared memory for the batches that one worker process sends to the training process.

Grain's own transport creates a file in `/dev/shm` for each array. That costs the training process a page fault for
every page, crashes with SIGBUS if `/dev/shm` is small, and leaves files after SIGKILL. An anonymous memory file has no
size limit of its own, and the kernel frees it with its last user.
"""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Iterable
from itertools import accumulate, count

import numpy as np

from msrnet_jax.data.batch import Batch
from msrnet_jax.images.views import Views

MFD_CLOEXEC = 1
HEADER_BYTES = mmap.PAGESIZE
"""The size of a slot's header, whose first byte is 1 while the slot holds a batch that is still needed."""


def create_memory_file(name: str) -> int:
    """Return the descriptor of a new anonymous memory file. Portable builds of Python lack `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create failed: {os.strerror(ctypes.get_errno())}")
    return descriptor


class BatchLayout:
    """The positions of a batch's arrays in a slot. Each starts on a page, so that XLA need not copy it to align it."""

    def __init__(self, views: Views, batch_size: int) -> None:
        self.batch_size = batch_size
        self._specs: list[tuple[tuple[int, ...], np.dtype]] = [
            *(((batch_size, *shape, 3), np.dtype(np.uint8)) for shape in views.shapes),
            ((batch_size, *views.shapes[views.main], 1), np.dtype(np.float32)),
        ]
        page_counts = [math.ceil(math.prod(shape) * dtype.itemsize / mmap.PAGESIZE) for shape, dtype in self._specs]
        offsets = accumulate((page_count * mmap.PAGESIZE for page_count in page_counts), initial=HEADER_BYTES)
        *self._offsets, self.slot_bytes = offsets

    def view_batch(self, slot: np.ndarray) -> Batch:
        """Return the batch whose arrays are views of the uint8 array `slot`."""
        *views, target = (
            np.ndarray(shape, dtype, slot, offset)
            for (shape, dtype), offset in zip(self._specs, self._offsets, strict=True)
        )
        return Batch(tuple(views), target)


class BatchPool:
    """One process's access to a memory file of batch slots. One process writes batches, and another reads them.

    A slot is reused only when the reader has dropped all references to its arrays. The file grows if no slot is free.
    """

    def __init__(self, descriptor: int, layout: BatchLayout) -> None:
        self._descriptor = descriptor
        self._layout = layout
        self._slots: dict[int, mmap.mmap] = {}

    def write_batch(self, samples: Iterable[Batch]) -> int:
        """Stack `samples` in a free slot, and return the slot's index."""
        slot_index = next(index for index in count() if index not in self._slots or not self._slots[index][0])
        if slot_index not in self._slots:
            os.ftruncate(self._descriptor, (slot_index + 1) * self._layout.slot_bytes)
        slot = self._map_slot(slot_index)
        batch = self._layout.view_batch(np.frombuffer(slot, np.uint8))
        for index, sample in enumerate(samples):
            for array, values in zip((*batch.views, batch.target), (*sample.views, sample.target), strict=True):
                np.copyto(array[index], values, casting="no")
        slot[0] = 1
        return slot_index

    def read_batch(self, slot_index: int) -> Batch:
        """Return the batch in a slot, without a copy. It stays valid after `close`."""
        slot = self._map_slot(slot_index)
        # Every view of the batch keeps this array alive, and so does JAX until it has finished with the view.
        base_array = np.frombuffer(slot, np.uint8)
        weakref.finalize(base_array, slot.__setitem__, 0, 0)
        return self._layout.view_batch(base_array)

    def close(self) -> None:
        """Release the file. The kernel frees its memory when no batch refers to it."""
        self._slots.clear()
        os.close(self._descriptor)

    def _map_slot(self, index: int) -> mmap.mmap:
        if index not in self._slots:
            slot_bytes = self._layout.slot_bytes
            self._slots[index] = mmap.mmap(self._descriptor, slot_bytes, offset=index * slot_bytes)
        return self._slots[index]
