"""The planner of outputs: each command declares what it reads and writes here, before it starts its work."""

import functools
import os
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from msrnet_jax.errors import InputError, format_list
from msrnet_jax.files.atomic import list_temporary_files
from msrnet_jax.files.locks import lock_outputs
from msrnet_jax.files.paths import as_path, is_remote, list_parents, make_absolute, resolve_path

FRAME_STEM = re.compile(r"\d{6}|[1-9]\d{6,}", re.ASCII)
MAX_FILE_LOCKS = 64
"""The most files that get a lock of their own, since each lock takes a file descriptor."""


class ExistingOutputError(InputError):
    """An output exists, and overwriting was not requested."""


class Output(NamedTuple):
    """A file, or a sequence of numbered files, that a command will write."""

    path: Path
    origin: object = None
    """The input file or the option that produces it, for error messages."""
    is_sequence: bool = False
    """Whether `path` is frame 0 of an unknown number of files: `000000.png`, `000001.png` and so on."""

    def list_existing_files(self) -> list[Path]:
        """Return the paths that already exist and would be replaced."""
        if not self.is_sequence:
            return [self.path] if _exists(self.path) else []
        siblings = self.path.parent.iterdir() if _exists(self.path.parent) and self.path.parent.is_dir() else ()
        return sorted(path for path in siblings if _get_first_frame(path) == self.path)


@contextmanager
def reserve_outputs(
    outputs: Iterable[Path | Output], overwrite: bool, inputs: Iterable[object] = (), directory: Path | None = None
) -> Iterator[list[Path]]:
    """Run `check_output_paths`, and keep other processes from writing the same outputs during the block.

    Args:
        outputs: See `check_output_paths`.
        overwrite: Whether existing files may be replaced.
        inputs: See `check_output_paths`.
        directory: A directory that receives many of the outputs. One lock covers all of them.

    Yields:
        The files among `outputs` that already exist.
    """
    declared = _as_outputs(outputs)
    resolve = _make_resolver()
    _check_structure(declared, resolve)
    locked_directory = None
    if directory:
        _check_directory(directory, directory)
        locked_directory = resolve_path(directory)
    paths = [resolve(output.path) for output in declared]
    ancestors = {ancestor for parent in {path.parent for path in paths} for ancestor in (parent, *parent.parents)}
    nested_directories = {ancestor for ancestor in ancestors if locked_directory in ancestor.parents}
    covered_directories = {locked_directory, *nested_directories}
    # A file other than an image gets its own lock anywhere, because another command may name it without `directory`.
    locked_files = [path for path in paths if path.parent not in covered_directories or path.suffix != ".png"]
    with lock_outputs(locked_files[:MAX_FILE_LOCKS], locked_directory, nested_directories):
        # Existing files are listed under the lock, so that those of a process that just finished are included.
        existing_files = _check_existing_files(declared, overwrite, inputs, resolve)
        _remove_abandoned_files(declared)
        yield existing_files


def check_output_paths(outputs: Iterable[Path | Output], overwrite: bool, inputs: Iterable[object] = ()) -> None:
    """Raise `InputError` unless each of `outputs` can be written without replacing another output or an input.

    Paths are compared after resolving symbolic links. Outputs that differ only in case or Unicode normalization
    collide, as they do on many file systems.

    Args:
        outputs: The files that the command will write.
        overwrite: Whether existing files may be replaced.
        inputs: The files that the command reads, which are never replaced. A directory stands for everything under
            it. Entries that are not path objects, such as the records of a prepared dataset, are ignored.
    """
    declared = _as_outputs(outputs)
    resolve = _make_resolver()
    _check_structure(declared, resolve)
    _check_existing_files(declared, overwrite, inputs, resolve)


def _as_outputs(outputs: Iterable[Path | Output]) -> list[Output]:
    return [output if isinstance(output, Output) else Output(output) for output in outputs]


def _make_resolver() -> Callable[[Path], Path]:
    """Return a function that resolves a file's directory, with a cache. An atomic write replaces a link itself."""
    resolve_directory = functools.cache(resolve_path)
    return lambda path: resolve_directory(path.parent) / path.name


def _check_structure(outputs: Sequence[Output], resolve: Callable[[Path], Path]) -> None:
    """Raise `InputError` if two outputs collide, or if an output's directory cannot be created."""
    files: dict[str, Output] = {}
    first_output_by_directory: dict[Path, Output] = {}
    for output in outputs:
        key = _normalize_path(resolve(output.path))
        if key in files:
            raise _make_collision_error(files[key], output, output.path)
        files[key] = output
        first_output_by_directory.setdefault(output.path.parent, output)

    def find_writer(path: Path) -> Output | None:
        """Return the sequence that includes the resolved `path`, or else the output at exactly that path."""
        if first_frame := _get_first_frame(path):
            sequence = files.get(_normalize_path(first_frame))
            if sequence and sequence.is_sequence:
                return sequence
        return files.get(_normalize_path(path))

    for output in outputs:
        if (writer := find_writer(resolve(output.path))) and writer is not output:
            raise _make_collision_error(writer, output, output.path)
    for directory, output in first_output_by_directory.items():
        for ancestor in resolve(output.path).parents:
            if writer := find_writer(ancestor):
                raise _make_collision_error(writer, output, writer.path)
        _check_directory(directory, output.path)


def _check_directory(directory: Path, output_path: Path) -> None:
    """Raise `InputError` unless `directory` exists or can be created."""
    nearest = next(filter(_exists, [directory, *list_parents(make_absolute(directory))]), None)
    if nearest is None:
        raise InputError(f"{output_path} cannot be written: there is no such bucket. Check the bucket name.")
    if not nearest.is_dir():
        raise InputError(f"{output_path} cannot be written: {nearest} is a file. Choose another output path.")


def _check_existing_files(
    outputs: Sequence[Output], overwrite: bool, inputs: Iterable[object], resolve: Callable[[Path], Path]
) -> list[Path]:
    """Return the outputs that exist. Raise `InputError` if one may not be replaced, or is inside an input."""
    if not outputs:
        return []
    existing_files = [path for output in outputs for path in output.list_existing_files()]
    input_ids = {_get_file_id(as_path(path)) for path in set(inputs) if isinstance(path, os.PathLike)}

    @functools.cache
    def is_within_input(directory: Path) -> bool:
        return any(_get_file_id(ancestor) in input_ids for ancestor in (directory, *directory.parents))

    for path in dict.fromkeys([*existing_files, *(output.path for output in outputs)]):
        if _get_file_id(path) in input_ids:
            raise InputError(f"{path} is an input and would be overwritten. Choose another output path.")
        if is_within_input(resolve(path).parent):
            raise InputError(f"{path} is inside a directory that is an input. Choose another output path.")
    for path in existing_files:
        if path.is_dir():
            raise InputError(f"{path} cannot be written: it is a directory. Choose another output path.")
    if existing_files and not overwrite:
        raise ExistingOutputError(
            f"These files already exist. Pass --overwrite to replace them.{format_list(existing_files)}"
        )
    return existing_files


def _remove_abandoned_files(outputs: Sequence[Output]) -> None:
    """Delete the temporary files that a killed process left while it wrote one of `outputs`."""
    keys = {(output.path, output.is_sequence) for output in outputs}
    for directory in {output.path.parent for output in outputs}:
        for temporary_path, name in list_temporary_files(directory):
            if (directory / name, False) in keys or (_get_first_frame(directory / name), True) in keys:
                temporary_path.unlink(missing_ok=True)


def _get_first_frame(path: Path) -> Path | None:
    """Return frame 0 of the sequence that `path` would belong to, or None if `path` is not named like a frame."""
    return path.with_name(f"{0:06}{path.suffix}") if FRAME_STEM.fullmatch(path.stem) else None


def _get_file_id(path: Path) -> Hashable:
    """Return a value that is equal for all the names of one file, whether or not the file exists."""
    if is_remote(path):
        return str(path)
    try:
        status = path.stat()
    except OSError:
        return resolve_path(path)
    # Some network and FUSE file systems have no inode numbers.
    return (status.st_dev, status.st_ino) if status.st_ino else resolve_path(path)


def _exists(path: Path) -> bool:
    # `os.path.exists` returns False for a name that is too long, where `Path.exists` raises.
    return path.exists() if is_remote(path) else os.path.exists(path)


def _normalize_path(path: Path) -> str:
    return unicodedata.normalize("NFC", str(path)).casefold()


def _make_collision_error(first: Output, second: Output, path: Path) -> InputError:
    if first.origin and second.origin:
        return InputError(
            f"The outputs for {first.origin} and {second.origin} would both be written to {path}. "
            "Rename one, or choose separate directories."
        )
    return InputError(f"Two outputs would both be written to {path}. Choose another path for one of them.")
