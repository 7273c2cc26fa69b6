"""Image decoding. Every image file is opened here, so that orientation, bit depth and errors are handled once."""

import functools
import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image, TiffImagePlugin

from msrnet_jax.errors import InputError
from msrnet_jax.images.frames import DECODING_ERRORS, is_animated, is_auxiliary_page, iter_frames
from msrnet_jax.images.pillow_arrays import copy_pixels
from msrnet_jax.images.pixel_formats import (
    EXIF_TRANSFORMS,
    composite_on_white,
    decode_to_8_bits,
    get_orientation,
    split_alpha,
)
from msrnet_jax.parallel import reserve_pixels

MAX_PIXELS = 128_000_000
SUFFIXES_BY_FORMAT = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png .apng",
    "WEBP": ".webp",
    "BMP": ".bmp",
    "TIFF": ".tif .tiff",
    "GIF": ".gif",
    "AVIF": ".avif",
    "HEIF": ".heic .heif .hif",
    "JPEG2000": ".jp2",
    "PPM": ".ppm .pgm .pbm .pnm",
}
IMAGE_SUFFIXES = set(" ".join(SUFFIXES_BY_FORMAT.values()).split())
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
"""The EXIF orientations that swap height and width."""


class ImageFile(Protocol):
    """A source of encoded image bytes, such as a path. `str(file)` identifies it in messages."""

    def read_bytes(self) -> bytes: ...


class InMemoryFile(NamedTuple):
    """An `ImageFile` whose bytes were already read."""

    content: bytes
    label: str

    @classmethod
    def from_file(cls, file: ImageFile) -> "InMemoryFile":
        """Read `file` into memory."""
        with wrap_read_errors(file):
            return cls(file.read_bytes(), str(file))

    def read_bytes(self) -> bytes:
        return self.content

    def compute_digest(self) -> str:
        """Return the first 16 hexadecimal digits of the content's SHA-256."""
        return hashlib.sha256(self.content).hexdigest()[:16]

    def __str__(self) -> str:
        return self.label


class ImageHeader(NamedTuple):
    """The metadata of an image file."""

    shape: tuple[int, int]
    """(height, width) after the EXIF orientation is applied."""
    orientation: int
    """The EXIF orientation, or 1 if the file has none."""
    is_animated: bool
    is_plain_jpeg: bool = False
    """Whether the file is an RGB JPEG that needs no rotation or mirroring, as `read_plain_jpeg` requires."""


@contextmanager
def open_image(file: ImageFile) -> Iterator[Image.Image]:
    """Yield `file` as a Pillow image of which only the header is decoded.

    Raises:
        InputError: The file is unreadable, exceeds `MAX_PIXELS`, or fails to decode inside the `with` block.
    """
    with wrap_read_errors(file):
        content = file.read_bytes()
        try:
            image = Image.open(io.BytesIO(content), formats=get_readable_formats())
        except Image.UnidentifiedImageError:
            raise InputError(f"{file} {_describe_unidentified_format(content)}.") from None
        if is_auxiliary_page(image):
            image.seek(next((frame.tell() for frame in iter_frames(image)), 0))
        _reserve_image_pixels(image)
        yield image


@functools.cache
def get_readable_formats() -> list[str]:
    """Return the names of the formats that Pillow can decode. The first call configures Pillow."""
    if find_spec("pillow_heif"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    for byte_order in (b"II", b"MM"):
        # Decode TIFFs that have three samples per pixel but are tagged as grayscale (CVC-ClinicDB) as RGB.
        TiffImagePlugin.OPEN_INFO.setdefault((byte_order, 1, (1,), 1, (8, 8, 8), ()), ("RGB", "RGB"))
        # Pillow cannot seek past a page without a mode, such as a transparency mask.
        for bit_count, mode in ((1, "1"), (8, "L")):
            TiffImagePlugin.OPEN_INFO.setdefault((byte_order, 4, (1,), 1, (bit_count,), ()), (mode, mode))
    # Blocks of this size return to the OS when freed. Smaller ones stay in the arena of each decoding thread.
    Image.core.set_block_size(64 * 2**20)
    Image.init()
    return [name for name in SUFFIXES_BY_FORMAT if name in Image.OPEN]


def read_image(file: ImageFile) -> np.ndarray:
    """Return `file` as uint8 RGB of shape (height, width, 3), with EXIF orientation applied and alpha on white."""
    with open_image(file) as image:
        return composite_on_white(decode_to_8_bits(image))


def read_plain_jpeg(file: InMemoryFile, shape: tuple[int, int]) -> np.ndarray:
    """Return the same pixels as `read_image` without parsing the metadata, which takes a fifth of a small file's time.

    Args:
        file: A file whose `ImageHeader.is_plain_jpeg` is true.
        shape: Its `ImageHeader.shape`.
    """
    height, width = shape
    get_readable_formats()  # Configures Pillow.
    reserve_pixels(height * width)
    image = Image.new("RGB", (width, height), None)
    try:
        image.frombytes(file.content, "jpeg", "RGB", "")
    except ValueError:  # The file is truncated, which passes validation under `ImageFile.LOAD_TRUNCATED_IMAGES`.
        return read_image(file)
    return copy_pixels(image)


def read_color_and_alpha(file: ImageFile) -> tuple[np.ndarray, np.ndarray | None, bytes | None]:
    """Decode `file` without compositing its alpha channel.

    Returns:
        uint8 RGB of shape (height, width, 3); uint8 alpha of shape (height, width), or None if there is no
        transparency; and the ICC profile, or None if the file has no RGB profile.
    """
    with open_image(file) as image:
        profile = image.info.get("icc_profile") or b""
        return *split_alpha(decode_to_8_bits(image)), profile if profile[16:20] == b"RGB " else None


def convert_pillow_image(image: Image.Image, label: object = None) -> np.ndarray:
    """Return an open Pillow image as uint8 RGB of shape (height, width, 3), like `read_image`, without modifying it.

    `label` identifies the image in errors. The default is its file name.
    """
    return composite_on_white(_decode_copy(image, label))


def split_color_and_alpha(image: Image.Image, label: object = None) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the color and the alpha of an open Pillow image, like `read_color_and_alpha`, without modifying it."""
    return split_alpha(_decode_copy(image, label))


def convert_array_image(pixels: np.ndarray) -> np.ndarray:
    """Return a uint8 grayscale, RGB or RGBA array as a new RGB array of shape (height, width, 3)."""
    if pixels.dtype != np.uint8 or not pixels.size or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            "An image array must be uint8 with shape (height, width) or (height, width, 3 or 4); "
            f"got {pixels.dtype} {pixels.shape}."
        )
    is_valid_rgb = pixels.shape[2:] == (3,) and pixels.size <= 3 * MAX_PIXELS
    return pixels.copy() if is_valid_rgb else convert_pillow_image(Image.fromarray(pixels))


def verify_image(file: ImageFile) -> ImageHeader:
    """Check that all of `file` decodes, and return its metadata."""
    with open_image(file) as image:
        width, height = image.size
        orientation = get_orientation(image)
        animated = is_animated(image)
        if image.draft(None, (1, 1)) is None:
            return ImageHeader(decode_to_8_bits(image).size[::-1], orientation, animated)
        image.load()  # JPEG draft mode reads all the data but computes only a downscaled image.
        shape = (width, height) if orientation in TRANSPOSING_ORIENTATIONS else (height, width)
        is_plain_jpeg = image.format == "JPEG" and image.mode == "RGB" and orientation not in EXIF_TRANSFORMS
        return ImageHeader(shape, orientation, animated, is_plain_jpeg)


def read_orientation(file: ImageFile) -> int:
    """Return the EXIF orientation of `file`, or 1 if it has none."""
    with open_image(file) as image:
        return get_orientation(image)


@contextmanager
def wrap_read_errors(file: object) -> Iterator[None]:
    """Convert I/O and decoding errors in the `with` block to an `InputError` that names `file`."""
    try:
        yield
    except Image.DecompressionBombError:
        raise InputError(f"{file} exceeds the limit of {MAX_PIXELS // 10**6} megapixels. Downscale it.") from None
    except DECODING_ERRORS as error:
        raise InputError(f"{file} cannot be read: {str(error).strip()}.") from None


def _reserve_image_pixels(image: Image.Image) -> None:
    """Reject an image above `MAX_PIXELS`; otherwise reserve its size in the threads' shared pixel budget."""
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    reserve_pixels(image.width * image.height)


def _decode_copy(image: Image.Image, label: object) -> Image.Image:
    with wrap_read_errors(label or getattr(image, "filename", "") or "The Pillow image"):
        _reserve_image_pixels(image)
        return decode_to_8_bits(image, in_place=False)


def _describe_unidentified_format(content: bytes) -> str:
    if content[4:10] in (b"ftyphe", b"ftypmi") and "HEIF" not in get_readable_formats():
        return "is a HEIC image, which requires pillow_heif. Install msrnet_jax with its `heic` extra"
    if content[:2] in (b"II", b"MM"):
        return "is a corrupt TIFF or an unsupported TIFF variant"
    return f"is corrupt, or is not an image in a supported format ({', '.join(get_readable_formats())})"
