"""Helpers for threads and processes, including a parallel map over images with bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module

MAX_PIXELS_IN_FLIGHT = 100_000_000
"""The pixel budget of all threads together, at about 15 bytes per pixel. A larger image is processed alone."""
MAX_WORKERS = 16
MAX_PENDING_ITEMS_PER_WORKER = 4

_thread_state = threading.local()
_pixels_released = threading.Condition()
_reserved_pixels: dict[int, int] = {}
"""The number of reserved pixels, by thread ID."""


def get_usable_cores() -> frozenset[int]:
    """Return the indices of the cores that this process may use. Slurm may grant only some cores."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def get_worker_count() -> int:
    """Return the size of a thread pool: the number of usable cores, at most `MAX_WORKERS`."""
    return min(len(get_usable_cores()), MAX_WORKERS)


@contextmanager
def scope_pixel_reservation() -> Iterator[None]:
    """Enable `reserve_pixels` in this thread for the block, and release the reservation on exit."""
    _thread_state.is_in_scope = True
    try:
        yield
    finally:
        _thread_state.is_in_scope = False
        release_pixels()


def reserve_pixels(pixel_count: int) -> None:
    """Block until `pixel_count` pixels fit in the budget, and reserve them for this thread.

    The call has no effect outside `scope_pixel_reservation`, or if the thread already holds that many pixels.
    """
    thread_id = threading.get_ident()
    if not getattr(_thread_state, "is_in_scope", False) or pixel_count <= _reserved_pixels.get(thread_id, 0):
        return
    release_pixels()  # Waiting while holding a smaller reservation could deadlock two threads.
    with _pixels_released:
        _pixels_released.wait_for(
            lambda: not _reserved_pixels or sum(_reserved_pixels.values()) + pixel_count <= MAX_PIXELS_IN_FLIGHT
        )
        _reserved_pixels[thread_id] = pixel_count


def release_pixels() -> None:
    """Release this thread's pixel reservation, if it has one."""
    with _pixels_released:
        if _reserved_pixels.pop(threading.get_ident(), None) is not None:
            _pixels_released.notify_all()


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], count_pixels: Callable[[Item], int] = lambda item: 0
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, computing a few items ahead in a thread pool.

    Args:
        function: Runs in a worker thread, inside `scope_pixel_reservation`.
        items: The inputs, which are consumed lazily.
        count_pixels: Returns the number of decoded pixels that an item holds. Large items reduce the prefetch depth.
    """
    worker_count = get_worker_count()
    pending: deque[tuple[Future[Result], int]] = deque()

    def is_queue_full() -> bool:
        return (
            len(pending) > MAX_PENDING_ITEMS_PER_WORKER * worker_count
            or sum(pixel_count for _, pixel_count in pending) > MAX_PIXELS_IN_FLIGHT // 2
        )

    with ThreadPoolExecutor(worker_count) as pool:
        for item in items:
            pending.append((pool.submit(scope_pixel_reservation()(function), item), count_pixels(item)))
            while is_queue_full():
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()


@contextmanager
def unlink_new_semaphores() -> Iterator[None]:
    """On exit, remove the names of the semaphores that were created in the block. They keep working.

    The queues of `multiprocessing` use named semaphores, whose files would stay in `/dev/shm` after SIGKILL to the
    process group. There is no public way to unlink them early. No process that starts later can open them.
    """
    finalizers = import_module("multiprocessing.util")._finalizer_registry
    unlink_semaphore = import_module("multiprocessing.synchronize").SemLock._cleanup
    old_keys = set(finalizers)
    try:
        yield
    finally:
        for key, finalizer in list(finalizers.items()):
            if key not in old_keys and finalizer._callback is unlink_semaphore:
                finalizer()
