"""Export of objects as a COCO dataset or a COCO results list. Both are streamed, so memory use stays constant."""

import itertools
import json
import logging
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from msrnet_jax.datasets.annotations.coco import CocoImage, read_coco_file
from msrnet_jax.datasets.annotations.paths import get_stem
from msrnet_jax.errors import InputError, format_list
from msrnet_jax.files import make_absolute
from msrnet_jax.images.objects import DetectedObject
from msrnet_jax.images.run_lengths import encode_rle
from msrnet_jax.inference.exporters.base import (
    CATEGORY_NAME,
    FrameSource,
    ObjectExporter,
    PixelReader,
    Record,
    RecordSink,
    format_relative_path,
    get_coco_box,
    get_image_copy_paths,
    open_text_atomically,
    trace_object,
    write_image_copy,
)

log = logging.getLogger(__name__)


class CocoExporter(ObjectExporter):
    """Writes a COCO dataset with compressed RLE masks."""

    def export_frame(
        self, frame: FrameSource, objects: Sequence[DetectedObject], shape: Sequence[int], read_pixels: PixelReader
    ) -> Record:
        return {
            "image": self._describe_image(frame, shape),
            "annotations": [_describe_object(x, encode_rle(x.mask, x.box, shape)) for x in objects],
        }

    @contextmanager
    def open(self) -> Iterator[RecordSink]:
        image_ids, annotation_ids = itertools.count(1), itertools.count(1)
        with open_text_atomically(self.path) as stream, TemporaryFile("w+") as image_stream:
            write_annotation, write_image = _make_item_writer(stream), _make_item_writer(image_stream)

            def add_record(record: Record) -> None:
                image_id = next(image_ids)
                write_image({"id": image_id, **record["image"]})
                for annotation in record["annotations"]:
                    ids = {"id": next(annotation_ids), "image_id": image_id, "category_id": 1, "iscrowd": 0}
                    write_annotation(ids | annotation)

            categories = json.dumps([{"id": 1, "name": CATEGORY_NAME, "supercategory": ""}])
            stream.write(f'{{"info": {{}}, "licenses": [], "categories": {categories}, "annotations": [')
            yield add_record
            stream.write('], "images": [')
            image_stream.seek(0)
            shutil.copyfileobj(image_stream, stream)
            stream.write("]}\n")

    def _describe_image(self, frame: FrameSource, shape: Sequence[int]) -> dict[str, Any]:
        """Return the image entry. Its `path` locates the image when the file is read as a dataset."""
        entry = {
            "file_name": frame.relative_path.as_posix(),
            "path": format_relative_path(frame.source, self.path.parent),
            "height": shape[0],
            "width": shape[1],
        }
        if frame.frame_index is not None:
            entry |= {"frame": frame.frame_index, "timestamp": frame.timestamp}
        return entry


class CocoPolygonExporter(CocoExporter):
    """Writes a COCO dataset with polygons. Labeling tools need image files, so frames go to `<stem>_images/`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._image_directory = path.with_name(f"{path.stem}_images")

    def get_frame_paths(self, frame: FrameSource) -> list[Path]:
        return [] if frame.frame_index is None else get_image_copy_paths(frame, self._image_directory)

    def export_frame(
        self, frame: FrameSource, objects: Sequence[DetectedObject], shape: Sequence[int], read_pixels: PixelReader
    ) -> Record:
        if frame.frame_index is not None:
            write_image_copy(frame, self._image_directory, read_pixels)
            frame = frame._replace(source=self._image_directory / frame.image_name, relative_path=frame.image_name)
        return {
            "image": self._describe_image(frame, shape),
            "annotations": [
                _describe_object(detected, [polygon.ravel().tolist() for polygon in trace_object(detected)])
                for detected in objects
            ],
        }


class CocoResultsExporter(ObjectExporter):
    """Writes the list that `COCO.loadRes` reads, with the image IDs and the category ID of a ground-truth file."""

    def __init__(self, path: Path, ground_truth_file: Path) -> None:
        super().__init__(path)
        self.input_paths = [ground_truth_file]
        ground_truth = read_coco_file(ground_truth_file)
        # Roboflow lists an unused parent category first.
        used_ids = {annotation.category_id for annotation in ground_truth.annotations}
        category_ids = [category.id for category in ground_truth.categories]
        self._category_id = next(itertools.chain(filter(used_ids.__contains__, category_ids), category_ids), 1)
        if len(used_ids) > 1:
            log.warning(
                f"{ground_truth_file} has {len(used_ids)} categories, but the model does not classify objects. Every "
                f"result has category_id {self._category_id}; set params.useCats = 0 in COCOeval to ignore categories."
            )
        self._images_by_suffix: dict[str, list[CocoImage]] = defaultdict(list)
        for image in ground_truth.images:
            for suffix in _list_path_suffixes(image.stem):
                self._images_by_suffix[suffix].append(image)
        self._clip_names = {name for image in ground_truth.images for name in image.stem.split("/")[-2:-1]}

    def check_frames(self, frames: Sequence[FrameSource]) -> None:
        sources_by_id = defaultdict(list)
        for frame in frames:
            if frame.frame_index is None:  # A video's ground truth need not list every frame.
                image = self._find_image(frame)
                sources_by_id[image.id if image else None].append(frame.source)
        if unlisted := sources_by_id.pop(None, None):
            raise InputError(
                f"{len(unlisted)} images match no single file_name in {self.input_paths[0]}, so they have no ID. "
                f"Pass only the images that --image-ids lists.{format_list(unlisted)}"
            )
        for image_id, sources in sources_by_id.items():
            if len(sources) > 1:
                raise InputError(
                    f"Several images match the image with ID {image_id} in {self.input_paths[0]}. "
                    f"Pass only one of them.{format_list(sources)}"
                )
        for frame in frames:
            if frame.frame_index is not None and frame.source.stem not in self._clip_names:
                raise InputError(
                    f"{self.input_paths[0]} lists no frame of {frame.source}. "
                    f"A frame's file_name must have the form {frame.image_name.as_posix()}."
                )

    def export_frame(
        self, frame: FrameSource, objects: Sequence[DetectedObject], shape: Sequence[int], read_pixels: PixelReader
    ) -> Record:
        image = self._find_image(frame)
        if image is None:
            return {"annotations": []}
        if image.shape and image.shape != tuple(shape):
            raise InputError(
                f"{frame.source} is {shape[1]}x{shape[0]}, but {self.input_paths[0]} lists it as "
                f"{image.width}x{image.height}, so COCOeval cannot compare their masks. Pass the annotated image."
            )
        ids = {"image_id": image.id, "category_id": self._category_id}
        return {"annotations": [ids | _describe_object(x, encode_rle(x.mask, x.box, shape)) for x in objects]}

    @contextmanager
    def open(self) -> Iterator[RecordSink]:
        with open_text_atomically(self.path) as stream:
            write_annotation = _make_item_writer(stream)

            def add_record(record: Record) -> None:
                for annotation in record["annotations"]:
                    write_annotation(annotation)

            stream.write("[")
            yield add_record
            stream.write("]\n")

    def _find_image(self, frame: FrameSource) -> CocoImage | None:
        """Return the only entry whose stem shares the most trailing path components with `frame`, or None."""
        name = frame.source.name if frame.frame_index is None else f"{frame.source.stem}/{frame.image_name.name}"
        suffixes = _list_path_suffixes(get_stem(f"{make_absolute(frame.source).parent}/{name}"))
        # A frame's number alone does not identify it.
        for suffix in suffixes if frame.frame_index is None else suffixes[:-1]:
            if images := self._images_by_suffix.get(suffix):
                images = [image for image in images if image.stem == suffix] or images
                return images[0] if len(images) == 1 else None
        return None


def _list_path_suffixes(path: str) -> list[str]:
    """Return `a/b/c`, `b/c` and `c` for `a/b/c`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _describe_object(detected: DetectedObject, segmentation: Any) -> dict[str, Any]:
    return {
        "bbox": get_coco_box(detected),
        "area": int(detected.area),
        "score": round(float(detected.score), 4),
        "segmentation": segmentation,
    }


def _make_item_writer(stream: IO[str]) -> Callable[[Any], object]:
    """Return a function that writes each item of a JSON array on its own line."""
    separators = itertools.chain(["\n"], itertools.repeat(",\n"))
    return lambda item: stream.write(next(separators) + json.dumps(item))
