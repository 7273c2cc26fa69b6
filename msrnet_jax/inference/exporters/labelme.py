"""Export of objects as a directory that LabelMe opens."""

import json
from collections.abc import Sequence
from pathlib import Path

from msrnet_jax.files import write_text
from msrnet_jax.images.objects import DetectedObject
from msrnet_jax.inference.exporters.base import (
    CATEGORY_NAME,
    FrameSource,
    ObjectExporter,
    PixelReader,
    Record,
    get_image_copy_paths,
    trace_object,
    write_image_copy,
)

LABELME_VERSION = "5.0.1"


class LabelMeExporter(ObjectExporter):
    """Writes each image with `<stem>.json` next to it. The parts of one object share a `group_id`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.output_paths = []

    def get_frame_paths(self, frame: FrameSource) -> list[Path]:
        return [self._get_label_path(frame), *get_image_copy_paths(frame, self.path)]

    def export_frame(
        self, frame: FrameSource, objects: Sequence[DetectedObject], shape: Sequence[int], read_pixels: PixelReader
    ) -> Record:
        write_image_copy(frame, self.path, read_pixels)
        shapes = [
            {
                "label": CATEGORY_NAME,
                "points": polygon.astype(float).tolist(),
                "group_id": group_id,
                "description": f"score {detected.score:.4f}",
                "shape_type": "polygon",
                "flags": {},
            }
            for group_id, detected in enumerate(objects, 1)
            for polygon in trace_object(detected)
        ]
        content: Record = {
            "version": LABELME_VERSION,
            "flags": {},
            "shapes": shapes,
            "imagePath": frame.image_name.name,
            "imageData": None,
            "imageHeight": shape[0],
            "imageWidth": shape[1],
        }
        write_text(self._get_label_path(frame), json.dumps(content))
        return {}

    def _get_label_path(self, frame: FrameSource) -> Path:
        return self.path / frame.image_name.with_suffix(".json")
