"""The plan of `msrnet predict`: which files it reads, and which files it writes for each."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msrnet_jax.datasets.inventory import FileInventory
from msrnet_jax.errors import InputError, format_list
from msrnet_jax.files import ExistingOutputError, Output, is_remote, make_absolute, reserve_outputs, resolve_path
from msrnet_jax.images.decode import IMAGE_SUFFIXES
from msrnet_jax.images.video import MULTI_PAGE_SUFFIXES, VIDEO_SUFFIXES, has_multiple_frames
from msrnet_jax.inference.objects import FrameSource, ObjectExporter
from msrnet_jax.inference.prompts import Boxes
from msrnet_jax.inference.provenance import compute_json_digest, read_provenance
from msrnet_jax.parallel import parallel_map


class Job(NamedTuple):
    """One input file."""

    source: Path
    relative_path: Path
    """The path of `source` relative to the input directory, or its name if the file was passed directly."""
    is_video: bool
    """Whether the file is a video, an animation or a multi-page image."""

    def get_frame_source(self, frame_index: int = 0, timestamp: float | None = None) -> FrameSource:
        """Return the description of one frame for an `ObjectExporter`."""
        return FrameSource(self.source, self.relative_path, frame_index if self.is_video else None, timestamp)


@dataclass(frozen=True)
class OutputOptions:
    """Which files to write, and where."""

    directory: Path
    extras: Sequence[str] = ()
    """Any of "overlay", "binary" and "cutout". Each is written to a subdirectory of that name."""
    threshold: float = 0.5
    """The minimum probability of a foreground pixel, for "binary", "cutout" and `exporter`."""
    exporter: ObjectExporter | None = None
    """Writes the detected objects, if they are requested."""
    overwrite: bool = False
    """Whether any existing output may be replaced."""
    resume: bool = False
    """Whether to skip the frames whose outputs are complete and up to date."""
    min_area: int | None = None
    """The argument of `find_objects`."""
    boxes: Boxes | None = None
    """The regions to segment in every image, or None for the whole image."""

    def get_png_paths(self, job: Job, frame_index: int = 0) -> dict[str, Path]:
        """Return the paths of one frame's images, under the key "prediction" and under each of `extras`.

        They end in `<stem>.png` for a still image, and in `<stem>/<frame_index>.png` for a video.
        """
        stem = job.relative_path.with_suffix("").as_posix()
        name = f"{stem}/{frame_index:06}.png" if job.is_video else f"{stem}.png"
        return {"prediction": self.directory / name} | {extra: self.directory / extra / name for extra in self.extras}

    def get_export_paths(self, job: Job, frame_index: int = 0) -> list[Path]:
        """Return the paths that `exporter` writes for one frame."""
        return self.exporter.get_frame_paths(job.get_frame_source(frame_index)) if self.exporter else []

    def get_overlay_video_path(self, job: Job) -> Path | None:
        """Return `overlay/<stem>.mp4`, or None if no overlay is requested or the frames of `job` have no timing."""
        if "overlay" in self.extras and job.is_video and job.source.suffix.lower() not in MULTI_PAGE_SUFFIXES:
            return self.directory / "overlay" / job.relative_path.with_suffix(".mp4").as_posix()
        return None

    def get_journal_path(self) -> Path | None:
        """Return the hidden file that records the progress of `exporter`. Its name depends on the export's path."""
        if self.exporter is None:
            return None
        export_path, directory = resolve_path(self.exporter.path), resolve_path(self.directory)
        has_remote_path = is_remote(export_path) or is_remote(directory)
        location = str(export_path) if has_remote_path else os.path.relpath(export_path, directory)
        return self.directory / f".msrnet_jax.{compute_json_digest([location, type(self.exporter).__name__])}.journal"

    def list_frame_outputs(self, job: Job) -> list[Output]:
        """Return the outputs that are written for each frame of `job`."""
        paths = [*self.get_png_paths(job).values(), *self.get_export_paths(job)]
        return [Output(path, job.source, is_sequence=job.is_video) for path in paths]


def find_jobs(inputs: Sequence[Path], options: OutputOptions) -> list[Job]:
    """Return one job per image or video file in `inputs`, except the outputs of an earlier run inside a directory.

    Raises:
        InputError: An input is missing or has no images, or `options.exporter` cannot export one of them.
    """
    jobs_by_path: dict[Path, Job] = {}
    for source in inputs:
        for file, relative_path in _find_media_files(source, options.directory):
            jobs_by_path.setdefault(make_absolute(file), Job(file, relative_path, has_multiple_frames(file)))
    jobs = list(jobs_by_path.values())
    if options.exporter:
        if _has_journal(options):
            jobs = _drop_exported_images(jobs, options)
        options.exporter.check_frames([job.get_frame_source() for job in jobs])
    return jobs


@contextmanager
def reserve_job_outputs(
    jobs: Sequence[Job], options: OutputOptions, model_files: Iterable[Path] = ()
) -> Iterator[dict[Path, str]]:
    """Check and lock the outputs of `jobs` with `files.reserve_outputs`. `model_files` are further inputs.

    Yields:
        The settings digest of each existing PNG file that may not be replaced, for `check_same_settings`.
    """
    inputs = [*(job.source for job in jobs), *model_files]
    outputs = [output for job in jobs for output in options.list_frame_outputs(job)]
    outputs += [Output(path, job.source) for job in jobs if (path := options.get_overlay_video_path(job))]
    if options.exporter:
        inputs += options.exporter.input_paths
        outputs[:0] = [Output(path, "--objects") for path in options.exporter.output_paths]
    may_exist = options.overwrite or options.resume
    try:
        with reserve_outputs(outputs, may_exist, inputs, options.directory) as existing_files:
            yield {} if options.overwrite else _check_resumable_files(existing_files, jobs, options)
    except ExistingOutputError as error:
        raise InputError(f"{error}\nTo continue an interrupted run instead, pass --resume.") from None


def check_same_settings(stored_digests: dict[Path, str], settings_digest: str) -> None:
    """Raise `InputError` if resuming would mix the outputs of different models or options."""
    if files := [path for path, digest in stored_digests.items() if digest != settings_digest]:
        raise InputError(
            "These files were written with other weights or options. Resume with the original ones, or add "
            f"--overwrite to replace the files.{format_list(files)}"
        )


def _check_resumable_files(files: Sequence[Path], jobs: Sequence[Job], options: OutputOptions) -> dict[Path, str]:
    """Raise `InputError` unless an earlier run wrote all of `files`, and return the PNG files' settings digests."""
    if not files:
        return {}
    tags = dict(zip(files, parallel_map(read_provenance, files), strict=True))
    settings_digests = {path: tag.settings_digest for path, tag in tags.items() if tag}
    tagged_directories = {path.parent for path in settings_digests}
    known_files = {path for path in map(options.get_overlay_video_path, jobs) if path}
    known_files = {path for path in known_files if path.with_suffix("") in tagged_directories}
    if options.exporter and _has_journal(options):
        known_files.update(options.exporter.output_paths)
        for job in jobs:
            for path in options.get_export_paths(job):
                known_files.update(Output(path, is_sequence=job.is_video).list_existing_files())
    if unknown_files := [path for path in files if path not in settings_digests and path not in known_files]:
        raise InputError(
            "These files exist, but are not from a run that can be resumed. Choose another output path, or add "
            f"--overwrite to replace them.{format_list(unknown_files)}"
        )
    return settings_digests


def _has_journal(options: OutputOptions) -> bool:
    journal_path = options.get_journal_path()
    return journal_path is not None and journal_path.exists()


def _drop_exported_images(jobs: Sequence[Job], options: OutputOptions) -> list[Job]:
    """Return `jobs` without the image copies that an earlier export wrote inside an input directory."""
    exported_files = {
        resolve_path(file)
        for job in jobs
        for path in options.get_export_paths(job)
        for file in Output(path, is_sequence=job.is_video).list_existing_files()
    }
    return [job for job in jobs if not exported_files or resolve_path(job.source) not in exported_files]


def _find_media_files(source: Path, output_directory: Path) -> list[tuple[Path, Path]]:
    """Return the path and the relative path of each image or video in the file or directory `source`."""
    if not source.is_dir():
        if not (source.exists() or os.path.islink(source)):
            raise InputError(f"There is no file or directory {source}. Check the input path.")
        return [(source, Path(source.name))]
    inventory = FileInventory(source)
    resolved_source, resolved_output = resolve_path(source), resolve_path(output_directory)
    if resolved_source in (resolved_output, *resolved_output.parents):
        inventory.exclude("an output of an earlier run", lambda file: _is_earlier_output(file, resolved_output))
    files = inventory.select_by_suffix(IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    inventory.log_skipped()
    if not files:
        raise InputError(f"There are no images or videos in {source}. Check the input path.")
    return [(file, Path(file.relative_to(source).as_posix())) for file in files]


def _is_earlier_output(file: Path, resolved_output_directory: Path) -> bool:
    """Return whether `predict` wrote `file`. Any other file in the output directory is an input, and is protected."""
    if resolved_output_directory not in resolve_path(file).parents:
        return False
    if file.suffix == ".mp4" and "overlay" in file.parts:
        frames = Output(file.with_suffix("") / f"{0:06}.png", is_sequence=True).list_existing_files()
        return any(map(read_provenance, frames[:1]))
    return file.suffix == ".png" and read_provenance(file) is not None
