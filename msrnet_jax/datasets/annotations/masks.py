"""Masks that are rasterized from annotations on demand."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import msgspec
import numpy as np

from msrnet_jax.errors import InputError
from msrnet_jax.images.decode import MAX_PIXELS, ImageFile, InMemoryFile, read_image, verify_image
from msrnet_jax.images.polygons import encode_polygons
from msrnet_jax.images.run_lengths import Rle, decode_union, encode_rle, parse_rle
from msrnet_jax.parallel import reserve_pixels

ANNOTATION_MASK_RULE = "threshold"


class RunLengths(msgspec.Struct):
    """COCO's compressed or uncompressed RLE."""

    counts: str | list[int]
    size: tuple[int, int]


class Region(msgspec.Struct, array_like=True, gc=False):
    """The geometry of one annotation."""

    segmentation: list[list[float] | float] | RunLengths = []
    """As in COCO: polygons of the form [x, y, x, y, ...], one such polygon, or RLE."""
    is_normalized: bool = False
    """Whether the coordinates are fractions of the image's width and height."""
    bitmap: tuple[int, int, str] | None = None
    """Instead of `segmentation`: the left, the top and the Base64 image file of a mask that covers a box."""
    is_background: bool = False
    """Whether the region erases the regions before it."""


@dataclass(eq=False)
class AnnotationMask:
    """An `ImageFile` of the union of an image's annotations, so that all readers of mask files accept it.

    It holds the annotations themselves: an input worker never parses the annotation file, and editing that file does
    not affect a run in progress. The mask's digest covers its pixels, so a resumed run detects the edit.
    """

    label: str
    packed_regions: bytes
    """A JSON list of `Region`, which takes a fraction of the memory of the Python objects."""
    image: ImageFile
    shape: tuple[int, int] | None
    """The (height, width) that the coordinates refer to, or None to take it from `image`."""
    is_as_displayed: bool
    """Whether the format defines its coordinates after the image's EXIF orientation. COCO does not specify it."""

    def __str__(self) -> str:
        return self.label

    def read_bytes(self) -> bytes:
        """Return the mask as a PBM file. It is uncompressed, so its digest does not depend on a library version."""
        height, width = self.shape = self.shape or verify_image(InMemoryFile.from_file(self.image)).shape
        try:
            if min(height, width) < 1 or height * width > MAX_PIXELS:
                raise ValueError(f"its size of {width}x{height} is not between 1 and {MAX_PIXELS:,} pixels")
            reserve_pixels(height * width)
            mask = _rasterize(msgspec.json.decode(self.packed_regions, type=list[Region]), self.shape)
        except (ValueError, OverflowError) as error:
            raise InputError(f"{self} is invalid: {error}. Correct or remove the annotation.") from None
        return b"P4 %d %d\n" % (width, height) + np.packbits(~mask, axis=1).tobytes()


class MissingImage(NamedTuple):
    """An `ImageFile` for an annotated image that was not found. Scoring saved predictions does not need it."""

    label: str

    def __str__(self) -> str:
        return self.label

    def read_bytes(self) -> bytes:
        raise InputError(f"The image {self} was not found. Pass its directory with --image-folder.")


def _rasterize(regions: Sequence[Region], shape: tuple[int, int]) -> np.ndarray:
    mask = np.zeros(shape, bool, order="F")  # The memory order of pycocotools.
    for is_background, group in groupby(regions, lambda region: region.is_background):
        union = decode_union([rle for region in group for rle in _encode_region(region, shape)], shape)
        mask = mask & ~union if is_background else mask | union
    return mask


def _encode_region(region: Region, shape: tuple[int, int]) -> list[Rle]:
    segmentation = region.segmentation
    if region.bitmap:
        return [_encode_bitmap(*region.bitmap, shape)]
    if isinstance(segmentation, RunLengths):
        if segmentation.size != shape:
            raise ValueError(f"an RLE has the size {list(segmentation.size)}, but the image has {list(shape)}")
        return [parse_rle(segmentation.counts, shape)]
    is_nested = all(isinstance(item, list) for item in segmentation)
    coordinates = [np.array(item, float) for item in (segmentation if is_nested else [segmentation])]
    if any(len(item) % 2 for item in coordinates):
        raise ValueError("a polygon has an odd number of coordinates")
    scale = shape[::-1] if region.is_normalized else 1
    return encode_polygons([item.reshape(-1, 2) * scale for item in coordinates], shape)


def _encode_bitmap(left: int, top: int, content: str, shape: tuple[int, int]) -> Rle:
    bitmap = read_image(InMemoryFile(base64.b64decode(content), "the bitmap of a mask shape")).any(-1)
    bitmap = bitmap[max(-top, 0) : max(shape[0] - top, 0), max(-left, 0) : max(shape[1] - left, 0)]
    top, left = max(top, 0), max(left, 0)
    return encode_rle(bitmap, (slice(top, top + bitmap.shape[0]), slice(left, left + bitmap.shape[1])), shape)
