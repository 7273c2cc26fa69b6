"""Export of objects as a YOLO segmentation dataset, in the layout of Ultralytics."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msrnet_jax.files import write_text
from msrnet_jax.images.objects import DetectedObject
from msrnet_jax.images.polygons import join_rings
from msrnet_jax.inference.exporters.base import (
    CATEGORY_NAME,
    FrameSource,
    ObjectExporter,
    PixelReader,
    Record,
    RecordSink,
    get_image_copy_paths,
    trace_object,
    write_image_copy,
)

DATA_YAML = f"""\
train: images
val: images  # Ultralytics requires this key. Point it to other images before you validate with it.
names:
  0: {CATEGORY_NAME}
"""


class YoloExporter(ObjectExporter):
    """Writes `images/`, `labels/` and `data.yaml`. An object is one line, so its parts are joined into one polygon."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.output_paths = [path / "data.yaml"]

    def get_frame_paths(self, frame: FrameSource) -> list[Path]:
        return [self._get_label_path(frame), *get_image_copy_paths(frame, self.path / "images")]

    def export_frame(
        self, frame: FrameSource, objects: Sequence[DetectedObject], shape: Sequence[int], read_pixels: PixelReader
    ) -> Record:
        write_image_copy(frame, self.path / "images", read_pixels)
        polygons = [join_rings(trace_object(detected)) / (shape[1], shape[0]) for detected in objects]
        lines = [f"0 {' '.join(f'{coordinate:.6f}' for coordinate in polygon.flat)}\n" for polygon in polygons]
        write_text(self._get_label_path(frame), "".join(lines))
        return {}

    @contextmanager
    def open(self) -> Iterator[RecordSink]:
        with super().open() as add_record:
            yield add_record
        write_text(self.output_paths[0], DATA_YAML)

    def _get_label_path(self, frame: FrameSource) -> Path:
        return self.path / "labels" / frame.image_name.with_suffix(".txt")
