"""Graceful shutdown: on a signal or an input error, all hosts stop after the same step so that it can be saved."""

import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from msrnet_jax import distributed
from msrnet_jax.data.batch import Batch
from msrnet_jax.distributed import sharding
from msrnet_jax.errors import InputError
from msrnet_jax.training.monitor import MAX_PENDING_STEPS

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def catch_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that is set by the first of `STOP_SIGNALS`.

    After that, SIGINT raises `KeyboardInterrupt` as usual. SIGHUP stays ignored under `nohup`. Outside the main thread,
    Python cannot install handlers, so the event is never set.
    """
    stop_request = threading.Event()

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        if stop_request.is_set() and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        stop_request.set()

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for stop_signal in STOP_SIGNALS:
            if stop_signal.name != "SIGHUP" or signal.getsignal(stop_signal) != signal.SIG_IGN:
                previous_handlers[stop_signal] = signal.signal(stop_signal, handle_signal)
    try:
        yield stop_request
    finally:
        for stop_signal, handler in previous_handlers.items():
            signal.signal(stop_signal, handler)


class StopFlag:
    """Makes all hosts stop after the same step when any of them requests it."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._reduce_any = jax.jit(jnp.any, out_shardings=sharding.make_replicated_sharding(mesh))
        self._pending_results: deque[jax.Array] = deque()

    def all_reduce(self, should_stop: bool) -> bool:
        """Return whether any host has passed `should_stop=True`. Every host must call this once per step.

        With several hosts, the result is delayed by `MAX_PENDING_STEPS` calls, so that no device waits for it.
        """
        if jax.process_count() == 1:
            return should_stop
        local_flags = np.full(len(self._mesh.local_devices), should_stop)
        self._pending_results.append(self._reduce_any(sharding.shard_batch(local_flags, self._mesh)))
        return len(self._pending_results) > MAX_PENDING_STEPS and bool(self._pending_results.popleft())


class BatchPrefetcher:
    """Buffers enough batches that a host whose input has failed can continue until `StopFlag` stops all hosts.

    Attributes:
        error: The error that this host's input pipeline raised, if any.
    """

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches
        self._buffer: deque[Batch] = deque()
        self.error: InputError | None = None
        for _ in range(MAX_PENDING_STEPS + 1):
            self._prefetch_batch()
        self.raise_if_failed()

    def get_batch(self) -> Batch:
        """Return the next batch, and read one more into the buffer."""
        self._prefetch_batch()
        return self._buffer.popleft()

    def raise_if_failed(self) -> None:
        """Raise the input error of any host on all hosts. Every host must call this."""
        with distributed.synchronize_errors():
            if self.error:
                raise self.error

    def _prefetch_batch(self) -> None:
        try:
            if not self.error and (batch := next(self._batches, None)):
                self._buffer.append(batch)
        except InputError as error:
            self.error = InputError(*error.args)  # Drop the exception notes that Grain added.
