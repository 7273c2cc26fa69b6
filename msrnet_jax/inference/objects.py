"""Selection of the exporter for `predict --objects`."""

from pathlib import Path

from msrnet_jax.errors import InputError, check_choice
from msrnet_jax.inference.exporters.base import FrameSource, ObjectExporter
from msrnet_jax.inference.exporters.coco import CocoExporter, CocoPolygonExporter, CocoResultsExporter
from msrnet_jax.inference.exporters.labelme import LabelMeExporter
from msrnet_jax.inference.exporters.table import CsvExporter
from msrnet_jax.inference.exporters.yolo import YoloExporter
from msrnet_jax.inference.object_formats import OBJECT_FORMATS

__all__ = ["FrameSource", "ObjectExporter", "make_exporter"]

EXPORTERS: dict[str, type[ObjectExporter]] = {
    "coco": CocoExporter,
    "coco-polygons": CocoPolygonExporter,
    "csv": CsvExporter,
    "labelme": LabelMeExporter,
    "yolo": YoloExporter,
}
FORMATS_BY_SUFFIX = {".json": ("coco", "coco-polygons", "coco-results"), ".csv": ("csv",)}


def make_exporter(
    path: Path, object_format: str | None = None, ground_truth_file: Path | None = None
) -> ObjectExporter:
    """Return the exporter that writes objects to `path`.

    Args:
        path: The output file, or the output directory for "labelme" and "yolo".
        object_format: A key of `OBJECT_FORMATS`. None selects it from `ground_truth_file` and the suffix of `path`.
        ground_truth_file: The COCO file that provides the IDs for "coco-results".

    Raises:
        InputError: The arguments contradict each other, or `ground_truth_file` is invalid.
    """
    suffix = path.suffix.lower()
    if object_format is None:
        object_format = "coco-results" if ground_truth_file else "csv" if suffix == ".csv" else "coco"
        if suffix not in FORMATS_BY_SUFFIX:
            raise InputError(f"--objects {path} must end in .json or .csv, unless --objects-format is given.")
    check_choice("--objects-format", object_format, OBJECT_FORMATS)
    if (object_format == "coco-results") != (ground_truth_file is not None):
        raise InputError("--objects-format coco-results requires --image-ids, and no other format accepts it.")
    if object_format not in FORMATS_BY_SUFFIX.get(suffix, OBJECT_FORMATS):
        raise InputError(
            f"--objects {path} has the suffix {suffix}, but the format {object_format} is "
            f"{OBJECT_FORMATS[object_format]}. Change the path or --objects-format."
        )
    return CocoResultsExporter(path, ground_truth_file) if ground_truth_file else EXPORTERS[object_format](path)
