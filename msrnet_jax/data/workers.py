"""Input worker processes. Grain runs them and delivers their messages, and the batches go through shared memory."""

import multiprocessing
import os
import pickle
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import cloudpickle
import grain

from msrnet_jax.data import worker_main
from msrnet_jax.data.batch import Batch
from msrnet_jax.data.pickling import pickle_with_user_code
from msrnet_jax.data.shared_memory import BatchLayout, BatchPool, create_memory_file
from msrnet_jax.errors import InputError
from msrnet_jax.parallel import unlink_new_semaphores

BATCHES_PER_WORKER = 5
"""The batches in a worker's memory: one in progress, three in Grain's queues, and one that the training step uses."""
DESCRIPTORS_PER_WORKER = 32
CLOSE_TIMEOUT_SECONDS = 5.0
"""The time for workers to finish their current batch, after which they are killed."""

Message = int | bytes
"""A worker's process ID, the index of a slot that holds a batch, or a pickled exception."""

_startup_lock = threading.Lock()


class WorkerDiedError(InputError):
    """An input worker process exited unexpectedly. Like any input error, it stops a run after a checkpoint."""


class WorkerIterator(Iterator[Batch]):
    """Yields the batches of `samples` in order. Worker `i` computes batches `i`, `i + worker_count`, and so on.

    The constructor returns when every worker is ready, and otherwise raises the reason. The caller must call `close`.
    """

    def __init__(self, samples: grain.MapDataset[Any], layout: BatchLayout, worker_count: int) -> None:
        if sys.platform != "linux":
            raise OSError(f"worker processes require Linux, but the platform is {sys.platform}")
        self._workers: list[_Worker] = []
        batch_indices = range(len(samples) // layout.batch_size)
        self._worker_indices = (index % worker_count for index in batch_indices)
        _raise_descriptor_limit(worker_count)
        with ExitStack() as on_failure, open(create_memory_file("msrnet_jax-samples"), "wb") as samples_file:
            on_failure.callback(self.close)
            # Through a file, the samples are pickled once for all workers, and no worker's startup delays the next.
            samples_file.write(pickle_with_user_code(samples))
            samples_file.flush()
            for index in range(worker_count):
                self._workers.append(_Worker(samples_file.fileno(), layout, batch_indices[index::worker_count]))
            _start_workers(self._workers)
            on_failure.pop_all()

    def __next__(self) -> Batch:
        if not self._workers:
            raise ValueError("The batch iterator is closed.")
        return self._workers[next(self._worker_indices)].receive_batch()

    def close(self) -> None:
        """Stop the workers and release their shared memory. The batches that were returned stay valid."""
        workers, self._workers = self._workers, []
        threads = [threading.Thread(target=worker.request_stop, daemon=True) for worker in workers]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        try:
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))
        finally:
            for worker in workers:
                worker.kill()


class _Worker:
    """The training process's handle of one worker process."""

    def __init__(self, samples_descriptor: int, layout: BatchLayout, batch_indices: range) -> None:
        pool_descriptor = create_memory_file("msrnet_jax-batches")
        self._pool = BatchPool(pool_descriptor, layout)
        self._process: BaseProcess | None = None
        descriptors = Path(f"/proc/{os.getpid()}/fd")
        task = _WorkerTask(
            descriptors / str(samples_descriptor), descriptors / str(pool_descriptor), layout, batch_indices
        )
        messages = grain.MapDataset.range(1 + len(batch_indices)).map(task.make_message)
        dataset = messages.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        options = grain.MultiprocessingOptions(num_workers=1, per_worker_buffer_size=1)
        self._messages = iter(dataset.mp_prefetch(options, worker_init_fn=worker_main.watch_parent))

    def start(self) -> None:
        """Start the process, and wait until it has loaded the samples. The calling thread must be a temporary one."""
        # The process inherits this thread's mask, so that no signal kills it before it can ignore them.
        signal.pthread_sigmask(signal.SIG_BLOCK, worker_main.IGNORED_SIGNALS)
        process_id = self._receive_message()
        self._process = next((child for child in multiprocessing.active_children() if child.pid == process_id), None)

    def receive_batch(self) -> Batch:
        """Return the worker's next batch, or raise the exception that computing it raised."""
        return self._pool.read_batch(self._receive_message())

    def request_stop(self) -> None:
        """Wait until the process has finished its current batch and exited."""
        self._messages.close()

    def kill(self) -> None:
        """Kill the process if it is still running, and release the shared memory."""
        if self._process is not None:
            self._process.kill()
            self._process.join(CLOSE_TIMEOUT_SECONDS)
        self._pool.close()

    def _receive_message(self) -> int:
        try:
            message = next(self._messages)
        except RuntimeError as error:
            # Grain reports the exit code only in the text.
            if match := re.search(r"terminated unexpectedly with exit code (-?\d+)", str(error)):
                raise WorkerDiedError(_describe_death(int(match[1]))) from None
            raise
        if isinstance(message, bytes):
            raise pickle.loads(message)
        return message


class _WorkerTask:
    """The code that runs in a worker process. The paths name the training process's memory files."""

    def __init__(self, samples_path: Path, pool_path: Path, layout: BatchLayout, batch_indices: range) -> None:
        self._samples_path = samples_path
        self._pool_path = pool_path
        self._layout = layout
        self._batch_indices = batch_indices

    def make_message(self, message_index: int) -> Message:
        """Return the process ID as message 0, and then the slot index of each batch."""
        try:
            samples, pool = self._resources
            if message_index == 0:
                return os.getpid()
            batch_size = self._layout.batch_size
            start = self._batch_indices[message_index - 1] * batch_size
            return pool.write_batch(samples[index] for index in range(start, start + batch_size))
        except BaseException as error:  # Grain would wait forever after `sys.exit(0)` or an unpicklable exception.
            return _pickle_error(error)

    @cached_property
    def _resources(self) -> tuple[grain.MapDataset[Any], BatchPool]:
        samples = pickle.loads(self._samples_path.read_bytes())
        return samples, BatchPool(os.open(self._pool_path, os.O_RDWR), self._layout)


def _start_workers(workers: Sequence[_Worker]) -> None:
    with _startup_lock, _replace_main_module(), unlink_new_semaphores(), ThreadPoolExecutor(len(workers)) as pool:
        futures = [pool.submit(worker.start) for worker in workers]
    for future in futures:
        future.result()


@contextmanager
def _replace_main_module() -> Iterator[None]:
    """Make the processes that are spawned in the block run `worker_main` in place of the user's script."""
    main_module = sys.modules["__main__"]
    original_spec = getattr(main_module, "__spec__", None)
    main_module.__spec__ = worker_main.__spec__
    try:
        yield
    finally:
        main_module.__spec__ = original_spec


def _raise_descriptor_limit(worker_count: int) -> None:
    """Raise the soft limit on open files if necessary. The usual 1,024 are too few for the workers of eight GPUs."""
    import resource  # Windows lacks this module.

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    required_limit = min(hard_limit, 1024 + DESCRIPTORS_PER_WORKER * worker_count)
    if soft_limit < required_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (required_limit, hard_limit))


def _pickle_error(error: BaseException) -> bytes:
    formatted_traceback = "".join(traceback.format_exception(error))
    try:
        copied_error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copied_error = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, InputError):
        copied_error.add_note(f"In an input worker process:\n{formatted_traceback}")
    return cloudpickle.dumps(copied_error)


def _describe_death(exit_code: int) -> str:
    if exit_code == -signal.SIGKILL:
        return (
            "An input worker process was killed by SIGKILL, which usually means that the machine ran out "
            "of memory. Reduce --config.run.input_workers, or give the job more memory."
        )
    cause = f"signal {-exit_code} ({signal.strsignal(-exit_code)})" if exit_code < 0 else f"exit code {exit_code}"
    return (
        f"An input worker process died with {cause}. To debug the augmentation or the image decoder in the "
        "training process, set --config.run.input_workers=0."
    )
