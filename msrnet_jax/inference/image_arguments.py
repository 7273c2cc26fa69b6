"""The image arguments of `Predictor.predict` and `predict_many`: their types, their validation and their errors."""

import os
import reprlib
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from msrnet_jax.errors import InputError
from msrnet_jax.files import Location, as_path
from msrnet_jax.images.decode import (
    InMemoryFile,
    convert_array_image,
    convert_pillow_image,
    open_image,
    read_image,
    wrap_read_errors,
)
from msrnet_jax.images.frames import is_animated
from msrnet_jax.images.video import has_multiple_frames

EncodedImage = bytes | bytearray | memoryview
ImageLike = Location | EncodedImage | BinaryIO | Image.Image | np.ndarray


def check_integer(name: str, value: Any, minimum: int) -> None:
    """Raise `InputError` unless the parameter `name` is None or an integer of at least `minimum`."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum):
        raise InputError(f"{name} must be an integer of at least {minimum}, or None; got {name}={value!r}.")


class PendingImage:
    """A path, or an eager copy of an in-memory image, whose buffer a frame reader may reuse.

    Attributes:
        index: The image's index in the input.
        pixel_count: The memory that the copy holds, in RGB pixels.
    """

    def __init__(self, image: Any, index: int) -> None:
        self.index, self.pixel_count = index, 0
        self._source: Any
        if isinstance(image, str | os.PathLike):
            self._source = as_path(image)
        elif isinstance(image, EncodedImage) or hasattr(image, "read"):
            self._source = _copy_encoded_image(image, index)
            self.pixel_count = len(self._source.content) // 3
        else:
            self._source = _copy_pixels(image)
            self.pixel_count = self._source.size // 3

    def pop(self) -> np.ndarray:
        """Return the uint8 RGB pixels, and drop the reference to them so that their memory can be freed."""
        source, self._source = self._source, None
        if isinstance(source, np.ndarray):
            return source
        if isinstance(source, InMemoryFile):
            with open_image(source) as image:
                is_multi_frame = is_animated(image)
        else:
            is_multi_frame = has_multiple_frames(source)
        if is_multi_frame:
            raise InputError(f"{source} has multiple frames. Pass each frame separately, or use `msrnet predict`.")
        return read_image(source)


class ImageStream:
    """The `images` of `predict_many`. The pipeline reads ahead, so an error is deferred until its image's position.

    Raises:
        InputError: `images` is a single image, or is not iterable.
    """

    def __init__(self, images: Iterable[ImageLike]) -> None:
        if _is_single_image(images) or not (isinstance(images, Iterable) or hasattr(images, "__getitem__")):
            raise InputError(
                f"images must be an iterable of images, such as a list of paths; got {_describe_value(images)}. "
                "Use `predict` for one image, or `sorted(Path(directory).iterdir())` for a directory."
            )
        self._images = images
        self._errors: dict[int, Exception] = {}

    def __iter__(self) -> Iterator[PendingImage]:
        index = 0
        try:
            for image in self._images:
                yield PendingImage(image, index)
                index += 1
                if self._errors:
                    return
        except Exception as error:  # The caller's own iterator can raise anything.
            self._errors[index] = error

    def read_image(self, image: PendingImage) -> np.ndarray | None:
        """Return the pixels of `image`, or record its error and return None."""
        try:
            return image.pop()
        except InputError as error:
            self._errors[image.index] = error
            return None

    def iter_until_error[Result](self, results: Iterable[tuple[Result, PendingImage]]) -> Iterator[Result]:
        """Yield the results of the images before the first invalid one, and then raise its error."""
        for expected_index, (result, image) in enumerate(results):
            if image.index != expected_index:
                break
            yield result
        if self._errors:
            raise self._errors[min(self._errors)]


def _is_single_image(value: Any) -> bool:
    """Return whether `value` is one image. An array of shape (count, height, width) is a sequence of gray images."""
    shape = tuple(getattr(value, "shape", ()))
    is_image_array = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))
    return is_image_array or isinstance(value, str | os.PathLike | EncodedImage | Image.Image) or hasattr(value, "read")


def _copy_encoded_image(image: Any, index: int) -> InMemoryFile:
    label = str(getattr(image, "name", None) or f"The {type(image).__name__} object at index {index}")
    with wrap_read_errors(label):
        if hasattr(image, "seekable") and image.seekable():
            image.seek(0)  # As Pillow does: a buffer that was just written is positioned at its end.
        if hasattr(image, "encoding"):
            raise ValueError("it is open in text mode; open it with mode 'rb'")
        return InMemoryFile(bytes(image.read() if hasattr(image, "read") else image), label)


def _copy_pixels(image: Any) -> np.ndarray:
    if isinstance(image, Image.Image):
        return convert_pillow_image(image)
    if not hasattr(image, "__array__") and not hasattr(image, "__array_interface__"):
        raise InputError(
            "image must be a path, the bytes of an image file, a binary file object, a Pillow image or a uint8 array; "
            f"got {_describe_value(image)}. For several images, pass one list to `predict_many`."
        )
    return convert_array_image(np.asarray(image))


def _describe_value(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"an array of shape {tuple(value.shape)}"
    return reprlib.Repr(maxstring=200, maxother=200).repr(value)
