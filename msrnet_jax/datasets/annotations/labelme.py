"""Reading of LabelMe files, which annotate one image each."""

import base64
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from msrnet_jax.datasets.annotations.dataset import BOX, AnnotatedImage, Annotation, AnnotationSet, read_json_file
from msrnet_jax.datasets.annotations.masks import MissingImage, Region
from msrnet_jax.datasets.annotations.paths import get_relative_stems, is_existing_path, join_path, split_path
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.datasets.pairs import is_image_file
from msrnet_jax.errors import InputError
from msrnet_jax.files import list_files

BACKGROUND_LABELS = ("_background_", "__ignore__")
"""LabelMe's labels for regions that are not objects, such as holes."""
CIRCLE_VERTEX_COUNT = 128


class Shape(msgspec.Struct):
    """An item of `shapes`."""

    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    mask: str | None = None


class LabelMeFile(msgspec.Struct, rename="camel"):
    """The fields of a LabelMe file that define a mask and its image."""

    shapes: list[Shape]
    image_path: str | None = None
    image_data: str | None = None
    image_height: int | None = None
    image_width: int | None = None


class EmbeddedImage(NamedTuple):
    """An `ImageFile` stored in the `imageData` of a LabelMe file."""

    file: Path

    def __str__(self) -> str:
        return f"the imageData of {self.file}"

    def read_bytes(self) -> bytes:
        try:
            return base64.b64decode(read_json_file(self.file, LabelMeFile, "LabelMe").image_data or "")
        except ValueError:
            raise InputError(f"{self} is not valid Base64. Save the file again in LabelMe.") from None


def read_labelme_annotations(files: Sequence[Path], image_files: Sequence[Path], options: DataOptions) -> AnnotationSet:
    """Return the annotations in the LabelMe `files`.

    Args:
        files: The JSON files of one dataset.
        image_files: The images that a file can annotate if its `imagePath` is out of date.
        options: Provides `image_folder`.
    """
    if options.image_folder:
        roots = (files[0].parent, files[0].parent.parent, Path())
        directories = (path for root in roots if (path := join_path(root, options.image_folder)).is_dir())
        image_files = next((list(filter(is_image_file, list_files(path))) for path in directories), image_files)
    images_by_stem = defaultdict(list)
    for image_file in image_files:
        images_by_stem[image_file.stem].append(image_file)

    images = []
    for file, stem in zip(files, get_relative_stems(files), strict=True):
        content = read_json_file(file, LabelMeFile, "LabelMe")
        image = _locate_image(file, content, images_by_stem[file.stem])
        if (
            not isinstance(image, EmbeddedImage | MissingImage) and image.stem != file.stem
        ):  # A prediction is named after its image.
            stem = "/".join([*stem.split("/")[:-1], image.stem])
        shape = (content.image_height, content.image_width) if content.image_height and content.image_width else None
        images.append(AnnotatedImage(stem, image, file, [_convert_shape(item, file) for item in content.shapes], shape))

    annotated = {image.image for image in images}
    directories_in_use = {path.parent for path in image_files if path in annotated}
    labels = sorted({item.category for image in images for item in image.annotations if item.category is not None})
    return AnnotationSet(
        "LabelMe",
        images,
        {label: label for label in labels},
        files,
        {path: "LabelMe file" for path in image_files if path.parent in directories_in_use and path not in annotated},
        declares_categories=False,
    )


def _locate_image(
    file: Path, content: LabelMeFile, same_stem_images: Sequence[Path]
) -> Path | EmbeddedImage | MissingImage:
    """Return the image of `file`. One next to it with its stem comes first, because renaming outdates `imagePath`."""
    image_path = content.image_path or ""
    siblings = [path for path in same_stem_images if path.parent == file.parent]
    if siblings:
        return next((path for path in siblings if [path.name] == split_path(image_path)[-1:]), siblings[0])
    if image_path and is_existing_path(path := join_path(file.parent, image_path)):
        return path
    if len(same_stem_images) == 1:
        return same_stem_images[0]
    return EmbeddedImage(file) if content.image_data else MissingImage(image_path or file.stem)


def _convert_shape(shape: Shape, file: Path) -> Annotation:
    is_background = shape.label in BACKGROUND_LABELS
    category = None if is_background else str(shape.label)
    shape_type = shape.shape_type or "polygon"
    points = np.array(shape.points).reshape(-1, 2)
    if shape_type in ("circle", "mask", "rectangle") and (len(points) < 2 or not np.isfinite(points).all()):
        raise InputError(f"A {shape_type} in {file} has the points {shape.points}, but requires two. Draw it again.")
    if shape_type == "mask":
        left, top = map(int, points.min(0))
        return Annotation(category, Region(bitmap=(left, top, shape.mask or ""), is_background=is_background))
    if shape_type == "circle":
        angles = np.linspace(0, math.tau, CIRCLE_VERTEX_COUNT, endpoint=False)
        points = points[0] + math.dist(*points[:2]) * np.column_stack([np.cos(angles), np.sin(angles)])
    elif shape_type == "rectangle":
        (left, top), (right, bottom) = points.min(0), points.max(0)
        points = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    elif shape_type not in ("polygon", "oriented_rectangle", "rotation"):
        return Annotation(category, None, f"a shape of type {shape_type}")
    # As in LabelMe's own export, a rectangle is filled. A dataset of nothing but rectangles is rejected as boxes.
    kind = "" if shape_type in ("polygon", "circle") else BOX
    return Annotation(category, Region(points.ravel().tolist(), is_background=is_background), kind)
