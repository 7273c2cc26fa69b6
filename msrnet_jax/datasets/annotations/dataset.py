"""The annotations of a dataset in a form that all formats share, and their conversion to pairs."""

import codecs
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from msrnet_jax.datasets.annotations.masks import ANNOTATION_MASK_RULE, AnnotationMask, MissingImage
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.datasets.pairs import NONCAM_PREFIX, DatasetFiles, Pair, check_unpaired
from msrnet_jax.errors import InputError, format_list, suggest_closest
from msrnet_jax.images.decode import ImageFile

log = logging.getLogger(__name__)

BOX = "a bounding box"


class Annotation(NamedTuple):
    """One labeled shape."""

    category: str | None
    """A key of `AnnotationSet.categories`, or None for a shape that applies whatever categories are selected."""
    region: object
    """A value that encodes as the JSON of a `Region`, or None if the shape does not outline an area."""
    kind: str = ""
    """The shape's description if it is not an outline, such as `BOX`."""


class AnnotatedImage(NamedTuple):
    """An image and all of its annotations."""

    name: str
    image: ImageFile
    annotation_file: Path
    annotations: Sequence[Annotation]
    shape: tuple[int, int] | None = None


class AnnotationSet(NamedTuple):
    """The content of the annotation files of one dataset."""

    format_name: str
    images: Sequence[AnnotatedImage]
    categories: Mapping[str, str]
    """The name of each category, by ID."""
    files: Sequence[Path]
    """The files that were read."""
    unpaired: Mapping[Path, str] = {}
    """For each file without a counterpart, what it lacks."""
    declares_categories: bool = True
    """Whether `categories` is a complete list, as opposed to those that occur in this split."""
    has_clips: bool = False


def build_dataset(name: str, content: AnnotationSet, options: DataOptions, requires_images: bool) -> DatasetFiles:
    """Return one pair per image, whose mask is the union of the annotations in `options.categories`.

    Raises:
        InputError: A category is unknown, the labels are boxes, there are no pairs, or an image is unusable and
            `options.allow_unpaired` is false.
    """
    category_ids = {None, *_select_categories(name, content, options.category_names)}
    images = [
        image._replace(annotations=[item for item in image.annotations if item.category in category_ids])
        for image in content.images
    ]
    _check_has_outlines(name, content.format_name, images, options)
    unpaired = [f"{file} has no {kind}" for file, kind in content.unpaired.items()]
    pairs: dict[str, Pair] = {}
    noncam_count = 0
    for image in images:
        if not options.keep_noncam and image.name.rpartition("/")[2].startswith(NONCAM_PREFIX):
            noncam_count += 1
        elif requires_images and isinstance(image.image, MissingImage):
            unpaired.append(f"{image.annotation_file} refers to {image.image}, which was not found")
        elif kinds := [item.kind for item in image.annotations if item.region is None]:
            # Without that object, the mask would label it as background.
            unpaired.append(f"{image.image} has {kinds[0]} without a segmentation in {image.annotation_file}")
        elif image.name in pairs:
            raise InputError(
                f"{pairs[image.name].image} and {image.image} have the same stem in the annotations of {name}. "
                "Remove or rename one of them."
            )
        else:
            regions = msgspec.json.encode([item.region for item in image.annotations])
            label = f"the mask of {image.name} in {image.annotation_file}"
            mask = AnnotationMask(label, regions, image.image, image.shape, content.format_name != "COCO")
            pairs[image.name] = Pair(image.name, image.image, mask)
    if noncam_count:
        log.info(f"Skipped {noncam_count} {NONCAM_PREFIX}* images, as the papers do. Pass --keep-noncam to keep them.")
    if not pairs:
        raise InputError(
            f"No pairs in the {content.format_name} annotations of {name}. "
            f"If the images are in another directory, pass it with --image-folder.{format_list(unpaired)}"
        )
    check_unpaired(unpaired, len(pairs), options)
    selected_names = [content.categories[key] for key in content.categories if key in category_ids]
    log.info(
        f"{name}: {sum(len(image.annotations) for image in images)} {content.format_name} annotations. The objects are "
        f"{len(selected_names)} of {len(content.categories)} categories (--categories):{format_list(selected_names)}"
    )
    return DatasetFiles(
        name,
        [pairs[stem] for stem in sorted(pairs)],
        ANNOTATION_MASK_RULE,
        unpaired,
        reported_files=[*content.unpaired, *(image.image for image in images if image.name not in pairs)],
        has_clips=content.has_clips,
        source_files=content.files,
    )


def read_text_file(file: Path) -> bytes:
    """Return the content of `file` as UTF-8 without a byte order mark, which Windows programs write."""
    try:
        content = file.read_bytes()
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}. Check the path.") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace").encode()
    return content.removeprefix(codecs.BOM_UTF8)


def read_json_file[T](file: Path, schema: type[T], format_name: str) -> T:
    """Return the JSON `file` as an instance of `schema`. Numbers may be stored as strings."""
    content = read_text_file(file)
    try:
        return msgspec.json.decode(content, type=schema, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not a valid {format_name} file: {error}. Export it again.") from None


def _select_categories(name: str, content: AnnotationSet, requested_names: Sequence[str]) -> set[str]:
    """Return the IDs of the categories with the requested names or IDs, or all IDs if none is requested."""
    categories = content.categories
    if not requested_names:
        return set(categories)
    ids_by_request = {
        request: {key for key in categories if categories[key] == request} or {request} & categories.keys()
        for request in requested_names
    }
    selected_ids = set[str]().union(*ids_by_request.values())
    for request in (request for request, ids in ids_by_request.items() if not ids):
        suggestion = suggest_closest(request, categories.values())
        message = f"--categories has {request!r}, which is not a category of {name}."
        if content.declares_categories or suggestion or not selected_ids:
            lines = (value if key == value else f"{key}: {value}" for key, value in categories.items())
            raise InputError(f"{message}{suggestion} Its categories are:{format_list(lines, 100)}")
        log.warning(message)
    return selected_ids


def _check_has_outlines(name: str, format_name: str, images: Sequence[AnnotatedImage], options: DataOptions) -> None:
    kinds = {item.kind for image in images for item in image.annotations if item.category is not None}
    if kinds and "" not in kinds:
        file = next(image.annotation_file for image in images if image.annotations)
        description = "bounding boxes" if BOX in kinds else "points or lines"
        raise InputError(
            f"The {format_name} labels of {name}, such as those in {file}, are {description} only, which do not "
            "define masks. Export the dataset for segmentation, with polygons or masks."
        )
    if options.category_names and not kinds:
        raise InputError(
            f"No annotation of {name} is in --categories {','.join(options.category_names)}, so every mask would be "
            "empty. Select other categories."
        )
