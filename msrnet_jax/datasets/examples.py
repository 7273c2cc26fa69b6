"""Dataset validation. Every file is decoded once at startup, so that none can fail hours into a run."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from msrnet_jax.datasets.annotations.masks import AnnotationMask
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.datasets.pairs import DatasetFiles, Pair
from msrnet_jax.errors import InputError, format_list
from msrnet_jax.images.decode import (
    TRANSPOSING_ORIENTATIONS,
    ImageFile,
    InMemoryFile,
    read_image,
    read_orientation,
    read_plain_jpeg,
    verify_image,
)
from msrnet_jax.images.mask_rules import describe_mask_rule
from msrnet_jax.images.masks import MaskStatistics, inspect_mask, read_mask, resolve_mask_rule
from msrnet_jax.images.pixel_formats import EXIF_TRANSFORMS
from msrnet_jax.parallel import parallel_map

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    """A validated image and mask. Reading either raises `InputError` if its file changed after validation."""

    dataset_name: str
    pair: Pair
    mask_rule: str
    image_digest: str
    mask_digest: str
    is_frame: bool = False
    """Whether the image is a frame of a video clip."""
    plain_jpeg_shape: tuple[int, int] | None = None
    """The image's (height, width) if `read_plain_jpeg` can decode it."""

    def __str__(self) -> str:
        return f"{self.dataset_name}/{self.pair.name}"

    def read_image(self) -> np.ndarray:
        """Return the image as uint8 RGB of shape (height, width, 3)."""
        file = _read_and_check_digest(self.pair.image, self.image_digest)
        return read_plain_jpeg(file, self.plain_jpeg_shape) if self.plain_jpeg_shape else read_image(file)

    def read_mask(self) -> np.ndarray:
        """Return the mask as a boolean array of shape (height, width), which can differ from the image's size."""
        return read_mask(_read_and_check_digest(self.pair.mask, self.mask_digest), self.mask_rule)


class PairInspection(NamedTuple):
    """The result of decoding a valid pair."""

    mask_statistics: MaskStatistics
    has_same_size: bool
    image_digest: str
    mask_digest: str
    has_orientation_mismatch: bool
    """Whether the image has an EXIF orientation that the mask lacks and that their sizes cannot reveal."""
    is_animated: bool
    plain_jpeg_shape: tuple[int, int] | None


InspectionResult = PairInspection | InputError
PairInspector = Callable[[Sequence[Pair]], Iterable[InspectionResult]]
InspectedPair = tuple[Pair, PairInspection]


def inspect_pairs(pairs: Sequence[Pair]) -> Iterable[InspectionResult]:
    """Decode `pairs` in parallel, and return for each one, in order, its inspection or its error."""
    return parallel_map(_inspect_pair, pairs)


def validate_datasets(
    datasets: Sequence[DatasetFiles], mask_rule: str, inspect: PairInspector = inspect_pairs
) -> dict[str, list[Example]]:
    """Decode every pair of `datasets`, and return the examples by dataset name.

    Args:
        datasets: The datasets' files. Duplicate names get a numeric suffix.
        mask_rule: The rule for reading masks, or "auto" to infer one per dataset.
        inspect: Decodes the pairs. A multi-host run passes a function that shards them across hosts.

    Raises:
        InputError: A pair is invalid, or a dataset's mask rule is ambiguous.
    """
    examples_by_dataset = {}
    for name, dataset in zip(deduplicate_names([dataset.name for dataset in datasets]), datasets, strict=True):
        results = list(inspect(dataset.pairs))
        if errors := [result for result in results if isinstance(result, InputError)]:
            raise InputError(f"{len(errors)} of the {len(results)} pairs in {name} are invalid:{format_list(errors)}")
        inspected = list(zip(dataset.pairs, cast(list[PairInspection], results), strict=True))
        examples = build_examples(dataset._replace(name=name), inspected, mask_rule)
        examples_by_dataset[name] = examples
        log.info(f"{name}: {len(examples)} pairs; {describe_masks(dataset.pairs[0].mask, examples[0].mask_rule)}.")
        for warning in collect_warnings(inspected):
            log.warning(warning)
    return examples_by_dataset


def build_examples(dataset: DatasetFiles, inspected: Sequence[InspectedPair], mask_rule: str) -> list[Example]:
    """Resolve the mask rule of `dataset`, and return one example per inspected pair."""
    masks = ((pair.mask, inspection.mask_statistics) for pair, inspection in inspected)
    rule = resolve_mask_rule(masks, select_mask_rule(dataset.pairs[0].mask, dataset.mask_rule, mask_rule))
    return [
        Example(
            dataset.name,
            pair,
            rule,
            inspection.image_digest,
            inspection.mask_digest,
            dataset.has_clips,
            inspection.plain_jpeg_shape,
        )
        for pair, inspection in inspected
    ]


def select_mask_rule(mask: ImageFile, dataset_rule: str, requested_rule: str) -> str:
    """Return the rule for the dataset that `mask` belongs to. Annotations have no gray levels to choose from."""
    return dataset_rule if requested_rule == "auto" or isinstance(mask, AnnotationMask) else requested_rule


def describe_masks(mask: ImageFile, mask_rule: str) -> str:
    """Return which pixels are the object in the dataset that `mask` belongs to, for messages."""
    return (
        "object is the union of the annotations" if isinstance(mask, AnnotationMask) else describe_mask_rule(mask_rule)
    )


def check_label_options(masks: Sequence[ImageFile], options: DataOptions) -> None:
    """Raise `InputError` if an option that selects the objects applies to no dataset, given one mask of each."""
    are_annotations = {isinstance(mask, AnnotationMask) for mask in masks}
    if options.categories is not None and are_annotations == {False}:
        raise InputError(
            "--categories applies to COCO, LabelMe and YOLO annotations, but these masks are images. "
            "Select their values with --object-values."
        )
    if options.rule != "auto" and are_annotations == {True}:
        raise InputError(
            "--object-values and --mask-rule apply to mask images, but these masks are annotations. "
            "Select their objects with --categories."
        )


def collect_warnings(inspected: Sequence[InspectedPair]) -> Iterator[str]:
    """Yield a message for each kind of pair that is valid but may not be read as the user intends."""
    if rotated := [pair.image for pair, inspection in inspected if inspection.has_orientation_mismatch]:
        yield (
            f"{len(rotated)} images are rotated or mirrored by an EXIF tag that their masks lack. This is correct "
            f"only if the masks were drawn on the images as a viewer displays them:{format_list(rotated)}"
        )
    if animated := [pair.image for pair, inspection in inspected if inspection.is_animated]:
        yield f"{len(animated)} images have several frames or pages; only the first is read:{format_list(animated)}"


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return `names` with a number appended to each repeat: `a`, `a (2)`, `a (3)`."""
    counts: Counter[str] = Counter()
    unique_names = []
    for name in names:
        counts[name] += 1
        unique_names.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    return unique_names


def check_same_orientation(pair: Pair, image_shape: Sequence[int], mask_shape: Sequence[int]) -> None:
    """Raise `InputError` if the (height, width) of the mask is the transpose of the image's, at any scale."""
    image_log_aspect = math.log(image_shape[0] / image_shape[1])
    mask_log_aspect = math.log(mask_shape[0] / mask_shape[1])
    is_transposed = image_shape[0] != image_shape[1] and tuple(image_shape) == tuple(mask_shape)[::-1]
    has_inverse_aspect = abs(image_log_aspect) > 0.1 and abs(image_log_aspect + mask_log_aspect) < 0.02
    if is_transposed or has_inverse_aspect:
        raise InputError(
            f"{pair.image} is {image_shape[1]}x{image_shape[0]} but {pair.mask} is {mask_shape[1]}x{mask_shape[0]}: "
            "one has a rotation, possibly from an EXIF tag, that the other lacks. Save both in the same orientation."
        )


def _inspect_pair(pair: Pair) -> InspectionResult:
    try:
        image_file = InMemoryFile.from_file(pair.image)
        mask_file = InMemoryFile.from_file(pair.mask)
        header = verify_image(image_file)
        mask_statistics, mask_shape = inspect_mask(mask_file)
        check_same_orientation(pair, header.shape, mask_shape)
        # A flip, a 180-degree rotation and any rotation of a square all pass the check of the shapes.
        preserves_shape = header.orientation not in TRANSPOSING_ORIENTATIONS or mask_shape[0] == mask_shape[1]
        has_orientation_mismatch = (
            header.orientation in EXIF_TRANSFORMS
            and preserves_shape
            and not (isinstance(pair.mask, AnnotationMask) and pair.mask.is_as_displayed)
            and read_orientation(mask_file) != header.orientation
        )
    except InputError as error:
        return error.with_traceback(None)
    return PairInspection(
        mask_statistics=mask_statistics,
        has_same_size=header.shape == mask_shape,
        image_digest=image_file.compute_digest(),
        mask_digest=mask_file.compute_digest(),
        has_orientation_mismatch=has_orientation_mismatch,
        is_animated=header.is_animated,
        plain_jpeg_shape=header.shape if header.is_plain_jpeg else None,
    )


def _read_and_check_digest(file: ImageFile, digest: str) -> InMemoryFile:
    in_memory = InMemoryFile.from_file(file)
    if in_memory.compute_digest() != digest:
        raise InputError(f"{file} has changed since it was first read. Restore the original file.")
    return in_memory
