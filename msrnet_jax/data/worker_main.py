"""The main module of an input worker process. It runs before the worker imports Grain or any of the user's code.

By default, `multiprocessing` would run the user's script in each worker, which needs a `__main__` guard.
"""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from importlib import import_module

IGNORED_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]
"""Terminals and schedulers send these to every process of a job. Only the training process may act on them."""
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
}
"""Hides the accelerators from an augmentation that uses JAX or PyTorch, and limits each worker to one core."""


def initialize_worker() -> None:
    """Configure this process as an input worker."""
    for ignored_signal in IGNORED_SIGNALS:
        signal.signal(ignored_signal, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, IGNORED_SIGNALS)  # The parent blocked them for the startup.
    os.environ.update(ENVIRONMENT)
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # The training process has validated the images.
    _import_grain_without_jax()


def watch_parent(worker_index: int, worker_count: int) -> None:
    """Make this worker exit when the training process dies. After SIGKILL, that process cannot stop its workers.

    This is Grain's `worker_init_fn`, because the parent is not yet known when the main module runs.
    """
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _import_grain_without_jax() -> None:
    """Import Grain, but not its optional dependencies, which would double a worker's memory and startup time."""
    blocked_names = [name for name in ("jax", "orbax") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked_names))  # type: ignore[arg-type]
    import_module("grain")
    for name in blocked_names:
        del sys.modules[name]


if __name__ == "__mp_main__":
    initialize_worker()
