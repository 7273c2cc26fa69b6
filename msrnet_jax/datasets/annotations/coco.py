"""Reading of COCO annotation files."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec

from msrnet_jax.datasets.annotations.dataset import BOX, AnnotatedImage, Annotation, AnnotationSet, read_json_file
from msrnet_jax.datasets.annotations.masks import MissingImage
from msrnet_jax.datasets.annotations.paths import get_stem, is_existing_path, iter_candidate_paths, join_path
from msrnet_jax.datasets.directory_names import IMAGE_DIRECTORIES
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.errors import InputError, format_list
from msrnet_jax.files import resolve_path
from msrnet_jax.images.decode import ImageFile

NO_SEGMENTATION = re.compile(rb'(?:null|[\[\]{}"\s,])*')
EXTRA_IMAGE_DIRECTORIES = ("data", "jpegimages")
PROBED_IMAGE_COUNT = 20
"""The number of images that are looked up to select the image directory."""


class CocoImage(msgspec.Struct, gc=False):
    """An item of `images`."""

    id: int | str
    file_name: str
    height: int | None = None
    width: int | None = None
    path: str | None = None
    """The image's path relative to the annotation file, as `predict` writes it."""
    frame: int | None = None
    """The frame index, which `predict` writes for a video."""

    @property
    def shape(self) -> tuple[int, int] | None:
        """(height, width), if the file states it."""
        return (self.height, self.width) if self.height and self.width else None

    @property
    def is_inside_video(self) -> bool:
        """Whether `file_name` is a video, as opposed to an extracted frame."""
        return self.frame is not None and self.path is not None and not self.path.endswith(f"/{self.frame:06}.png")

    @property
    def stem(self) -> str:
        """The name of the image's pair, which is also the stem of its prediction."""
        stem = get_stem(self.file_name)
        return f"{stem}/{self.frame:06}" if self.is_inside_video else stem


class CocoAnnotation(msgspec.Struct, gc=False):
    """An item of `annotations`."""

    image_id: int | str
    category_id: int | str = 1
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    """Parsed only when the mask is read."""


class CocoCategory(msgspec.Struct):
    """An item of `categories`."""

    id: int | str
    name: str | int | None = None


class CocoFile(msgspec.Struct):
    """The fields of a COCO file that define masks."""

    images: list[CocoImage]
    annotations: list[CocoAnnotation] = []
    categories: list[CocoCategory] = []


def read_coco_file(file: Path) -> CocoFile:
    """Parse `file`, and raise `InputError` unless it is a COCO dataset with unique image IDs."""
    content = read_json_file(file, CocoFile | list[msgspec.Raw], "COCO")  # type: ignore[arg-type]
    if isinstance(content, list):
        raise InputError(f"{file} is a list, such as COCO results. Pass a COCO file that has `images`.")
    names_by_id = defaultdict(list)
    for image in content.images:
        names_by_id[str(image.id)].append(image.file_name)
    if duplicates := [f"{key}: {', '.join(names[:3])}" for key, names in names_by_id.items() if len(names) > 1]:
        raise InputError(f"Several images in {file} have the same ID. Give each a unique ID.{format_list(duplicates)}")
    return content


def read_coco_annotations(file: Path, options: DataOptions) -> AnnotationSet:
    """Return the annotations in `file`, with the images that they refer to."""
    content = read_coco_file(file)
    categories = {str(item.id): str(item.id if item.name is None else item.name) for item in content.categories}
    annotations_by_id: dict[str, list[Annotation]] = {str(image.id): [] for image in content.images}
    for annotation in content.annotations:
        annotations = annotations_by_id.get(str(annotation.image_id))
        if annotations is None:
            raise InputError(
                f"An annotation in {file} has image_id {annotation.image_id!r}, which is not in `images`. "
                "Add the image, or remove the annotation."
            )
        category = str(annotation.category_id)
        categories.setdefault(category, category)
        if NO_SEGMENTATION.fullmatch(annotation.segmentation):
            annotations.append(Annotation(category, None, BOX))
        else:
            annotations.append(Annotation(category, (annotation.segmentation,)))
    images = [
        AnnotatedImage(image.stem, image_file, file, annotations_by_id[str(image.id)], image.shape)
        for image, image_file in zip(content.images, _locate_images(file, content.images, options), strict=True)
    ]
    has_clips = bool(images) and all(image.frame is not None for image in content.images)
    return AnnotationSet("COCO", images, categories, [file], has_clips=has_clips)


def _locate_images(file: Path, images: Sequence[CocoImage], options: DataOptions) -> list[ImageFile]:
    """Return the file of each image.

    All images are taken from one directory, because the splits of a dataset often reuse the same file names.
    """
    probed_images = images[:: len(images) // PROBED_IMAGE_COUNT + 1]

    def find_image(image: CocoImage, directory: Path) -> Path | None:
        names = dict.fromkeys([image.file_name, unicodedata.normalize("NFD", image.file_name)])
        candidates = (path for name in names for path in iter_candidate_paths(name, [directory]))
        return next(filter(is_existing_path, candidates), None)

    def count_images(directory: Path) -> int:
        return sum(find_image(image, directory) is not None for image in probed_images)

    directories = _list_image_directories(file, options)
    if not options.image_folder and all(image.path and image.path.startswith("../") for image in probed_images):
        # `predict` wrote this file away from its inputs. Files next to it with their names are probably predictions.
        directories = [directory for directory in directories if directory != file.parent]
    image_directory = max(directories, key=count_images)

    def locate_image(image: CocoImage) -> ImageFile:
        if image.is_inside_video:
            return MissingImage(
                f"frame {image.frame} of {image.file_name} as an image file (--objects-format coco-polygons writes one)"
            )
        if image.path and not options.image_folder and is_existing_path(path := join_path(file.parent, image.path)):
            return path
        return find_image(image, image_directory) or MissingImage(image.file_name)

    image_files = list(map(locate_image, images))
    # Without their directories, the names of different images can be equal.
    match_counts = Counter(path for path, _ in set(zip(image_files, (image.stem for image in images), strict=True)))
    return [
        path if match_counts[path] == 1 else MissingImage(image.file_name)
        for path, image in zip(image_files, images, strict=True)
    ]


def _list_image_directories(file: Path, options: DataOptions) -> list[Path]:
    """Return the directories in which labeling tools put the images of `file`, most specific first."""
    parent = file.parent.parent if file.parent.name not in ("", "..") else resolve_path(file.parent).parent
    roots = [file.parent, parent]
    if options.image_folder:
        directories = [join_path(root, options.image_folder) for root in (*roots, Path())]
    else:
        names = IMAGE_DIRECTORIES + EXTRA_IMAGE_DIRECTORIES
        directories = [
            directory
            for root in roots
            for directory in (*(path for path in sorted(root.iterdir()) if path.name.lower() in names), root)
        ]
    # `instances_val2017.json` describes `val2017/`, and CVAT's `instances_default.json` describes `images/default/`.
    subsets = dict.fromkeys([file.stem, file.stem.partition("_")[2], *re.split(r"[-_.]", file.stem)])
    subset_directories = [directory / subset for directory in directories for subset in subsets if subset]
    return [path for path in subset_directories if path.is_dir()] + directories
