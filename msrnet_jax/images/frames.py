"""The frames of an animated or multi-page Pillow image. A TIFF's overviews and mask pages are not frames."""

import struct
from collections.abc import Iterator
from itertools import islice
from typing import Any

from PIL import ExifTags, Image, ImageSequence

AUXILIARY_PAGE_FLAGS = 0b101
"""The bits of a TIFF's NewSubfileType that mark a reduced-resolution copy or a transparency mask of another page."""
DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, IndexError, TypeError, struct.error)
"""The exceptions that Pillow raises for a corrupt file. The last three come from seeking in a truncated one."""


def iter_frames(image: Image.Image) -> Iterator[Image.Image]:
    """Seek `image` to each of its frames or pages and yield it. A TIFF's overviews and mask pages are skipped."""
    return (frame for frame in ImageSequence.Iterator(image) if not is_auxiliary_page(frame))


def is_animated(image: Image.Image) -> bool:
    """Return whether `iter_frames` yields several frames. The extra images of an MPO file do not count."""
    has_several_images = image.format != "MPO" and getattr(image, "is_animated", False)
    if not has_several_images or image.format != "TIFF":
        return has_several_images
    page_index = image.tell()
    try:
        return len(list(islice(iter_frames(image), 2))) == 2
    except DECODING_ERRORS:  # A later page is corrupt, which is an error only if that page is decoded.
        return True
    finally:
        image.seek(page_index)


def is_auxiliary_page(image: Any) -> bool:
    """Return whether the current page of `image` is a TIFF's overview or transparency mask."""
    return image.format == "TIFF" and bool(image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & AUXILIARY_PAGE_FLAGS)
