"""Error reporting: which exceptions are printed without a traceback, and how the process exits after a failure."""

import logging
import os
import sys
import threading
import warnings
from contextlib import suppress
from typing import Any

from msrnet_jax.errors import (
    OUT_OF_MEMORY_HINT,
    InputError,
    TrainingError,
    get_first_line,
    is_disk_full,
    is_out_of_memory,
)

CONNECTION_ERROR_PATTERNS = ("Gloo", "NCCL", "UNAVAILABLE", "DEADLINE_EXCEEDED", "Connection")


def format_error(error: Exception) -> str | None:
    """Return the message to print for `error`, or None if it indicates a bug and needs a traceback."""
    if is_disk_full(error):
        return f"The disk is full ({error}). Previously saved files are intact. Free space and rerun the command."
    if isinstance(error, InputError | TrainingError | OSError):
        return str(error)
    if is_out_of_memory(error):
        return f"The device ran out of memory ({get_first_line(error)}). {OUT_OF_MEMORY_HINT}"
    if _is_multi_host() and any(pattern in str(error) for pattern in CONNECTION_ERROR_PATTERNS):
        return (
            f"Another host has stopped or is unreachable ({get_first_line(error)}). "
            "The saved checkpoints are intact. Rerun the same command on every host to resume."
        )
    return None


def silence_library_logs() -> None:
    """Suppress Pillow's image size warning, and the tracebacks that Orbax's threads print when a checkpoint fails.

    The checkpoint error itself still reaches `format_error`.
    """
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's threshold is below this package's.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    previous_unraisable_hook = sys.unraisablehook
    previous_thread_hook = threading.excepthook

    def handle_unraisable_exception(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            previous_unraisable_hook(event)

    def handle_thread_exception(event: Any) -> None:
        if not type(event.thread).__module__.startswith("orbax"):
            previous_thread_hook(event)

    sys.unraisablehook = handle_unraisable_exception
    threading.excepthook = handle_thread_exception


def exit_process(exit_code: int) -> int:
    """Exit immediately in a multi-host job. On a single host, return `exit_code` for the caller to exit with.

    After a failure, JAX's normal shutdown would wait minutes at a barrier that the other hosts never reach.
    """
    if _is_multi_host():
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(exit_code)
    return exit_code


def _is_multi_host() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
