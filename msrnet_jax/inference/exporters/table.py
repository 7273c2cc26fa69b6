"""Export of objects as a CSV table."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msrnet_jax.images.objects import DetectedObject
from msrnet_jax.inference.exporters.base import (
    FrameSource,
    ObjectExporter,
    PixelReader,
    Record,
    RecordSink,
    get_coco_box,
    open_text_atomically,
)

COLUMNS = ("file", "frame", "timestamp", "left", "top", "width", "height", "area", "score")


class CsvExporter(ObjectExporter):
    """Writes one row per object. A frame without objects has one row, whose object columns are empty."""

    def export_frame(
        self, frame: FrameSource, objects: Sequence[DetectedObject], shape: Sequence[int], read_pixels: PixelReader
    ) -> Record:
        timestamp = None if frame.timestamp is None else f"{frame.timestamp:.6f}"
        frame_cells = [escape_csv_formula(frame.relative_path.as_posix()), frame.frame_index, timestamp]
        rows = [[*frame_cells, *get_coco_box(x), int(x.area), f"{x.score:.4f}"] for x in objects]
        return {"rows": rows or [frame_cells + [None] * (len(COLUMNS) - len(frame_cells))]}

    @contextmanager
    def open(self) -> Iterator[RecordSink]:
        # Excel detects UTF-8 only by its byte order mark.
        with open_text_atomically(self.path, "utf-8-sig") as stream:
            writer = csv.writer(stream)
            writer.writerow(COLUMNS)
            yield lambda record: writer.writerows(record["rows"])


def escape_csv_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
