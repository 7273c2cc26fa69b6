"""Log messages and progress bars on standard error, for a terminal, a notebook or a batch job's log file."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm

INTERACTIVE_INTERVAL_SECONDS = 0.2
LOG_FILE_INTERVAL_SECONDS = 30


class _FailSafeStderr:
    """Standard error that discards output after a failed write, so that a run survives a closed terminal or pipe."""

    def write(self, text: str) -> None:
        try:
            if sys.stderr:
                sys.stderr.write(text)
                sys.stderr.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())

    def flush(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


STDERR: Any = _FailSafeStderr()


def _is_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook, where a progress bar can be redrawn."""
    return bool(sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules


class _TqdmLogHandler(logging.Handler):
    """A handler that prints log messages without overwriting an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if _is_interactive():
            tqdm.write(record.getMessage(), file=STDERR)
        else:  # In a log file, each progress update is a separate line, so there is no bar to redraw.
            print(record.getMessage(), file=STDERR)


@contextmanager
def show_log_messages(always: bool = False) -> Iterator[None]:
    """Print the package's log messages to standard error within the block.

    If the caller has configured logging handlers, they receive the messages instead, unless `always` is set.
    """
    log = logging.getLogger("msrnet_jax")
    handler = _TqdmLogHandler()
    previous_level = log.level
    previous_propagate = log.propagate
    if always or not log.hasHandlers():
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)
        log.propagate = previous_propagate


def make_progress_bar(items: Iterable[Any] | None = None, **options: Any) -> "tqdm":
    """Return a tqdm progress bar over `items`, passing `options` to tqdm.

    The bar first appears after one update interval, unless `options` sets `delay`.
    """
    from tqdm import tqdm

    interval = INTERACTIVE_INTERVAL_SECONDS if _is_interactive() else LOG_FILE_INTERVAL_SECONDS
    options = {"delay": interval, "miniters": 1, "dynamic_ncols": True} | options
    if not _is_interactive():  # A log file cannot be redrawn, so write one line per update.
        options |= {"bar_format": "{l_bar}{r_bar}\n", "position": 0, "leave": True}
    return tqdm(items, file=STDERR, mininterval=interval, maxinterval=interval, **options)
