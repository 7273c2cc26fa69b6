"""The interface of an object exporter, and the code that several formats share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from msrnet_jax.files import is_remote, resolve_path, write_atomically
from msrnet_jax.images.drawing import write_png
from msrnet_jax.images.objects import DetectedObject
from msrnet_jax.images.polygons import trace_polygons

CATEGORY_NAME = "object"
PORTABLE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
"""The image formats that labeling tools display. An image in another format is converted to PNG."""

Record = dict[str, Any]
"""The JSON-serializable result of exporting one frame."""
RecordSink = Callable[[Record], None]
PixelReader = Callable[[], np.ndarray]


class FrameSource(NamedTuple):
    """A still image, or one frame of a video."""

    source: Path
    relative_path: Path
    """The path of `source` relative to the input directory."""
    frame_index: int | None = None
    """None for a still image."""
    timestamp: float | None = None
    """The presentation time in seconds."""

    @property
    def is_portable(self) -> bool:
        """Whether labeling tools can display `source` itself."""
        return self.frame_index is None and self.source.suffix.lower() in PORTABLE_SUFFIXES

    @property
    def image_name(self) -> Path:
        """The relative path of the image file for labeling tools: `a.jpg`, or `clip/000001.png` for a frame."""
        if self.frame_index is not None:
            return self.relative_path.with_suffix("") / f"{self.frame_index:06}.png"
        return self.relative_path if self.is_portable else self.relative_path.with_suffix(".png")


class ObjectExporter(ABC):
    """Writes the objects of each frame in one format, to the file or directory `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.input_paths: list[Path] = []
        self.output_paths = [path]
        """The files that are written once, as opposed to those of `get_frame_paths`."""

    def check_frames(self, frames: Sequence[FrameSource]) -> None:  # noqa: B027
        """Raise `InputError` if one of `frames` cannot be exported. A video is represented by its first frame."""

    def get_frame_paths(self, frame: FrameSource) -> list[Path]:
        """Return the files that `export_frame` writes for `frame`."""
        return []

    @abstractmethod
    def export_frame(
        self, frame: FrameSource, objects: Sequence[DetectedObject], shape: Sequence[int], read_pixels: PixelReader
    ) -> Record:
        """Write the files of one frame, and return its record for `open`. Threads may call this concurrently.

        Args:
            frame: The origin of the image.
            objects: The objects that were detected in it.
            shape: Its (height, width).
            read_pixels: Returns it as uint8 RGB, for the formats that include a copy.
        """

    @contextmanager
    def open(self) -> Iterator[RecordSink]:
        """Yield a function that takes each record in order. `output_paths` are replaced if the block succeeds."""
        yield lambda record: None


@contextmanager
def open_text_atomically(path: Path, encoding: str = "utf-8") -> Iterator[IO[str]]:
    """Yield a text stream whose content replaces `path` if the block succeeds."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding=encoding, errors="backslashreplace", newline="") as stream,
    ):
        yield stream


def get_image_copy_paths(frame: FrameSource, directory: Path) -> list[Path]:
    """Return the path of the copy of `frame` in `directory`, or no path if the source is already there."""
    path = directory / frame.image_name
    return [] if resolve_path(path) == resolve_path(frame.source) else [path]


def write_image_copy(frame: FrameSource, directory: Path, read_pixels: PixelReader) -> None:
    """Write `frame` to `directory` in a format that labeling tools display, unless the source is already there."""
    for path in get_image_copy_paths(frame, directory):
        if frame.is_portable:
            with write_atomically(path, durable=False) as temporary_path:
                temporary_path.write_bytes(frame.source.read_bytes())
        else:
            write_png(path, read_pixels())


def format_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, or in full if either is remote."""
    if is_remote(path) or is_remote(directory):
        return str(resolve_path(path))
    return Path(os.path.relpath(resolve_path(path.parent) / path.name, resolve_path(directory))).as_posix()


def get_coco_box(detected: DetectedObject) -> list[int]:
    """Return the bounding box as [left, top, width, height]."""
    rows, columns = detected.box
    return [int(x) for x in (columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start)]


def trace_object(detected: DetectedObject) -> list[np.ndarray]:
    """Return one polygon per part of an object, in image coordinates."""
    return [polygon + get_coco_box(detected)[:2] for polygon in trace_polygons(detected.mask)]
