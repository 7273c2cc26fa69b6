"""The work of `msrnet predict`: running inference on the frames of each job, and writing their outputs."""

import itertools
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from msrnet_jax.errors import InputError, is_disk_full
from msrnet_jax.images.cutouts import make_cutout
from msrnet_jax.images.decode import read_color_and_alpha, read_image
from msrnet_jax.images.drawing import draw_overlay
from msrnet_jax.images.objects import find_objects
from msrnet_jax.images.video import DecodedFrame, read_frames
from msrnet_jax.inference.job_plan import Job, OutputOptions
from msrnet_jax.inference.journal import Journal, open_journal
from msrnet_jax.inference.pipeline import Pipeline, Prediction
from msrnet_jax.inference.prompts import BoxPrompts
from msrnet_jax.inference.provenance import (
    Provenance,
    compute_array_digest,
    compute_json_digest,
    read_provenance,
    write_tagged_png,
)
from msrnet_jax.parallel import parallel_map


class Outcome(Enum):
    """What happened to the outputs of one frame."""

    WRITTEN = auto()
    KEPT = auto()
    """An earlier run wrote them."""
    FAILED = auto()


@dataclass(slots=True, eq=False)
class Frame:
    """A still image or one frame of a video, and its progress."""

    job: Job
    frame_index: int = 0
    timestamp: float | None = None
    end_time: float | None = None
    decoded: DecodedFrame | None = None
    """A video's pixels, until they are no longer needed. A still image is read from its file on demand."""
    pixel_digest: str = ""
    outcome: Outcome = Outcome.FAILED
    record: Any = None
    """The result of `ObjectExporter.export_frame`."""

    def read_pixels(self) -> np.ndarray:
        """Return the frame as a uint8 RGB array of shape (height, width, 3)."""
        return read_image(self.job.source) if self.decoded is None else self.decoded.pixels

    def read_color_and_alpha(self) -> tuple[np.ndarray, np.ndarray | None, bytes | None]:
        """Return the result of `images.decode.read_color_and_alpha` for this frame."""
        if self.decoded is None:
            # A still image is read again, because keeping every queued image at full size could take gigabytes.
            return read_color_and_alpha(self.job.source)
        colors, alpha = self.decoded.color_and_alpha or (self.decoded.pixels, None)
        return colors, alpha, None

    def count_pixels(self) -> int:
        """Return the number of decoded pixels that this object holds."""
        decoded = self.decoded  # Another thread may release it.
        return 0 if decoded is None else decoded.pixels.size // 3 * (2 if decoded.color_and_alpha else 1)


def compute_settings_digest(model_digest: str, options: OutputOptions, tile: int | None) -> str:
    """Return a digest of everything besides the input that determines the content of a frame's outputs."""
    return compute_json_digest([model_digest, options.threshold, options.min_area, options.boxes, tile])


def run_jobs(
    model: Pipeline, jobs: Sequence[Job], options: OutputOptions, tile: int | None, settings_digest: str = "none"
) -> Generator[Outcome | InputError]:
    """Run `model` on every job and write the outputs. A file or frame that fails does not stop the others.

    Args:
        model: The inference pipeline.
        jobs: The result of `find_jobs`, whose outputs `reserve_job_outputs` has checked.
        options: Which files to write.
        tile: The tile size in pixels, or None to process each image as a whole.
        settings_digest: The result of `compute_settings_digest`, which is stored in each PNG file.

    Yields:
        The outcome of each frame in order, and at the end the errors.
    """
    with ExitStack() as stack:
        journal = add_record = None
        if options.exporter and (journal_path := options.get_journal_path()):
            journal = stack.enter_context(open_journal(journal_path, options.resume))
            add_record = stack.enter_context(options.exporter.open())
        runner = _JobRunner(options, settings_digest, journal)
        for job, frames in itertools.groupby(runner.process_frames(model, jobs, tile), lambda frame: frame.job):
            timeline = _Timeline()
            for frame in frames:
                if add_record and frame.outcome is not Outcome.FAILED:
                    add_record(runner.exchange_record(frame))
                if frame.outcome is Outcome.WRITTEN and Outcome.WRITTEN not in timeline.outcomes:
                    runner.remove_overlay_video(job)
                timeline.add_frame(frame)
                yield frame.outcome
            if job.is_video:
                runner.finish_video(job, timeline)
    yield from map(InputError, sorted(runner.error_messages))


class _Timeline:
    """The indices and timestamps of one video's frames that have outputs, at 16 bytes per frame."""

    def __init__(self) -> None:
        self.frame_indices = array("q")
        self.timestamps = array("d")
        self.end_time = 0.0
        self.outcomes: set[Outcome] = set()

    def add_frame(self, frame: Frame) -> None:
        self.outcomes.add(frame.outcome)
        if frame.outcome is not Outcome.FAILED:
            self.frame_indices.append(frame.frame_index)
            self.timestamps.append(frame.timestamp or 0.0)
            self.end_time = frame.end_time or 0.0

    def has_frame(self, frame_index: int) -> bool:
        position = bisect_left(self.frame_indices, frame_index)
        return frame_index in self.frame_indices[position : position + 1]


class _JobRunner:
    """The stages that each frame passes through. They collect errors instead of raising them."""

    def __init__(self, options: OutputOptions, settings_digest: str, journal: Journal | None) -> None:
        self._options = options
        self._settings_digest = settings_digest
        self._journal = journal
        self._export_digests = [
            compute_array_digest(np.frombuffer(path.read_bytes(), np.uint8))
            for path in (options.exporter.input_paths if options.exporter else ())
        ]
        self.error_messages: set[str] = set()

    def process_frames(self, model: Pipeline, jobs: Iterable[Job], tile: int | None) -> Iterator[Frame]:
        """Yield every frame in order once it is finished, including those that skip the model."""
        pending: deque[Frame] = deque()

        def iter_frames() -> Iterator[Frame]:
            for job in jobs:
                for frame in self._decode_frames(job):
                    pending.append(frame)
                    yield frame

        def count_pixels(item: tuple[Prediction, Frame]) -> int:
            return item[0].pixels_in_memory + item[1].count_pixels()

        predictions = model.run(
            iter_frames(), self._read_frame, tile=tile, count_pixels=Frame.count_pixels, boxes=self._options.boxes
        )
        for frame in parallel_map(self._write_frame, predictions, count_pixels):
            while pending[0] is not frame:
                yield pending.popleft()
            yield pending.popleft()
        yield from pending

    def exchange_record(self, frame: Frame) -> Any:
        """Return the exported objects of `frame`. New ones are added to the journal, and kept ones come from it."""
        assert self._journal is not None
        if frame.outcome is Outcome.KEPT:
            return self._journal.read_record(self._get_journal_key(frame))
        self._journal.append_record(self._get_journal_key(frame), frame.record)
        return frame.record

    def remove_overlay_video(self, job: Job) -> None:
        """Delete the outdated overlay video of `job`, so that a resumed run can trust one that exists."""
        if video_path := self._options.get_overlay_video_path(job):
            with self._collect_errors(job):
                video_path.unlink(missing_ok=True)

    def finish_video(self, job: Job, timeline: _Timeline) -> None:
        """Delete the frames that remain from another video of the same name, and write the overlay video."""
        options = self._options
        if not timeline.frame_indices or (Outcome.FAILED in timeline.outcomes and not options.overwrite):
            return
        with self._collect_errors(job):
            if options.overwrite or options.resume:
                self._remove_stale_frames(job, timeline)
            if (video_path := options.get_overlay_video_path(job)) and not video_path.exists():
                from msrnet_jax.images.video_writer import write_video

                # The overlays are read back from their files, because an earlier run may have written some of them.
                overlays = (read_image(options.get_png_paths(job, x)["overlay"]) for x in timeline.frame_indices)
                write_video(video_path, zip(overlays, timeline.timestamps, strict=True), timeline.end_time)

    def _remove_stale_frames(self, job: Job, timeline: _Timeline) -> None:
        files = (file for output in self._options.list_frame_outputs(job) for file in output.list_existing_files())
        if stale_files := [file for file in files if not timeline.has_frame(int(file.stem))]:
            if not self._options.overwrite:
                raise InputError(f"{job.source} has no frame for {stale_files[0]}. Add --overwrite to delete it.")
            self.remove_overlay_video(job)
            for file in stale_files:
                file.unlink()

    @contextmanager
    def _collect_errors(self, job: Job) -> Iterator[None]:
        """Record an error that concerns only `job`. A full disk is raised, because it would fail every job."""
        try:
            yield
        except InputError as error:
            self.error_messages.add(str(error))
        except OSError as error:
            if is_disk_full(error):
                raise
            self.error_messages.add(f"An output for {job.source} cannot be written: {error.strerror}.")

    def _decode_frames(self, job: Job) -> Iterator[Frame]:
        if not job.is_video:
            yield Frame(job)
            return
        with self._collect_errors(job):
            for decoded in read_frames(job.source):
                frame = Frame(job, decoded.frame_index, decoded=decoded)
                if decoded.timestamp is not None and decoded.duration is not None:
                    frame.timestamp = round(float(decoded.timestamp), 6)
                    frame.end_time = float(decoded.timestamp + decoded.duration)
                yield frame

    def _read_frame(self, frame: Frame) -> np.ndarray | None:
        """Return the pixels of `frame`, or None if it is unreadable or its outputs are kept."""
        with self._collect_errors(frame.job):
            pixels = frame.read_pixels()
            if self._options.boxes:
                BoxPrompts(self._options.boxes).find_regions(pixels.shape, str(frame.job.source))
            frame.pixel_digest = compute_array_digest(pixels)
            if not (self._options.resume and self._check_earlier_outputs(frame)):
                return pixels
            frame.outcome = Outcome.KEPT
        frame.decoded = None
        return None

    def _check_earlier_outputs(self, frame: Frame) -> bool:
        """Return whether all outputs of `frame` are up to date. Raise `InputError` if one may not be replaced."""
        expected_tag = Provenance(self._settings_digest, frame.pixel_digest)
        tags = list(map(read_provenance, self._options.get_png_paths(frame.job, frame.frame_index).values()))
        have_exports = [path.exists() for path in self._options.get_export_paths(frame.job, frame.frame_index)]
        # Exports are written after the prediction, so a label file without one is the user's.
        has_other_outputs = set(tags) - {expected_tag, None} or (any(have_exports) and tags[0] is None)
        if has_other_outputs and not self._options.overwrite:
            raise InputError(
                f"The existing outputs for {frame.job.source} are not from this image or video. "
                "Add --overwrite to replace them."
            )
        has_record = self._journal is None or self._get_journal_key(frame) in self._journal
        return set(tags) == {expected_tag} and all(have_exports) and has_record

    def _write_frame(self, item: tuple[Prediction, Frame]) -> Frame:
        prediction, frame = item
        with self._collect_errors(frame.job):
            _write_outputs(prediction, frame, self._options, Provenance(self._settings_digest, frame.pixel_digest))
            frame.outcome = Outcome.WRITTEN
        frame.decoded = None
        return frame

    def _get_journal_key(self, frame: Frame) -> str:
        position = [frame.job.relative_path.as_posix(), frame.frame_index, frame.timestamp]
        return compute_json_digest([self._settings_digest, self._export_digests, position, frame.pixel_digest])


def _write_outputs(prediction: Prediction, frame: Frame, options: OutputOptions, provenance: Provenance) -> None:
    """Write the files of one frame, and set `frame.record`."""
    paths = options.get_png_paths(frame.job, frame.frame_index)
    probabilities = prediction.compute_probabilities()
    gray_levels = prediction.postprocessor.to_uint8(probabilities)
    write_tagged_png(paths["prediction"], gray_levels, provenance)
    if "binary" in paths:
        write_tagged_png(paths["binary"], (probabilities >= options.threshold) * np.uint8(255), provenance)
    needs_objects = options.exporter or "cutout" in paths
    objects = find_objects(probabilities, options.threshold, options.min_area) if needs_objects else []
    if options.exporter:
        source = frame.job.get_frame_source(frame.frame_index, frame.timestamp)
        frame.record = options.exporter.export_frame(source, objects, gray_levels.shape, frame.read_pixels)
    if "overlay" in paths or "cutout" in paths:
        colors, alpha, icc_profile = frame.read_color_and_alpha()
        if "cutout" in paths:
            cutout = make_cutout(colors, alpha, probabilities, objects, options.threshold)
            write_tagged_png(paths["cutout"], cutout, provenance, icc_profile)
        if "overlay" in paths:
            opaque_image = colors if alpha is None else frame.read_pixels()
            write_tagged_png(paths["overlay"], draw_overlay(opaque_image, gray_levels), provenance, icc_profile)
