"""Tracking of the files under a directory, so that each one is either used or reported as skipped."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from msrnet_jax.errors import format_list
from msrnet_jax.files import list_files

log = logging.getLogger(__name__)

SYSTEM_FILE_NAMES = ("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir")


def is_system_file(name: str) -> bool:
    """Return whether a file or directory `name` is hidden or was created by the operating system."""
    return name.startswith(".") or name in SYSTEM_FILE_NAMES


def list_visible_files(directory: Path) -> list[Path]:
    """Return the files under `directory` recursively, without hidden and system files."""
    return [file for file in list_files(directory) if not any(map(is_system_file, file.parts[len(directory.parts) :]))]


class FileInventory:
    """The files under `directory`, recursively. Each starts as pending, and is then used or skipped for a reason."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._pending = dict.fromkeys(list_files(directory))
        self._skipped_by_reason: dict[str, list[Path]] = defaultdict(list)
        self.exclude(
            "a hidden or system file", lambda file: any(map(is_system_file, file.parts[len(directory.parts) :]))
        )

    def exclude(self, reason: str, predicate: Callable[[Path], bool]) -> None:
        """Mark the pending files that satisfy `predicate` as skipped for `reason`."""
        for file in list(filter(predicate, self._pending)):
            self._skipped_by_reason[reason].append(file)
            del self._pending[file]

    def mark_used(self, files: Iterable[object]) -> None:
        """Mark `files` as used. Those that are not pending are ignored."""
        for file in files:
            self._pending.pop(file, None)  # type: ignore[call-overload]

    def select_by_suffix(self, suffixes: Collection[str]) -> list[Path]:
        """Return the pending files that have one of the lowercase `suffixes`, and mark them as used."""
        files = [file for file in self._pending if file.suffix.lower() in suffixes]
        self.mark_used(files)
        return files

    def log_skipped(self, get_reason: Callable[[Path], str | None] = lambda file: None) -> None:
        """Log the number of skipped files per reason, including those still pending.

        Args:
            get_reason: Returns why a pending file was not used, or None to report it by its suffix.
        """
        for file in self._pending:
            file_type = f"a {file.suffix.lower()} file" if file.suffix else "a file without a suffix"
            self._skipped_by_reason[get_reason(file) or f"{file_type}, which is not read"].append(file)
        lines = [
            f"{len(files)} x {reason}, such as {files[0].name}" for reason, files in self._skipped_by_reason.items()
        ]
        if lines:
            log.info(f"Skipped in {self.directory}:{format_list(lines, limit=len(lines))}")
