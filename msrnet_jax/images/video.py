"""Frame-by-frame decoding of videos and animated images, as a player shows them."""

import struct
from collections.abc import Iterator
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from msrnet_jax.errors import InputError
from msrnet_jax.files import open_local_copy
from msrnet_jax.images.decode import (
    MAX_PIXELS,
    convert_pillow_image,
    get_readable_formats,
    open_image,
    split_color_and_alpha,
)
from msrnet_jax.images.frames import is_animated, iter_frames

if TYPE_CHECKING:
    import av

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".wmv"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
}
ANIMATION_SUFFIXES = {".gif", ".png", ".apng", ".webp", ".avif"}
MULTI_PAGE_SUFFIXES = {".tif", ".tiff"}
DEFAULT_FRAME_MILLISECONDS = 100
"""How long browsers show a frame of an animation that specifies no duration."""


class DecodedFrame(NamedTuple):
    """One frame of a video or an animation, or one page of a TIFF."""

    frame_index: int
    pixels: np.ndarray
    """uint8 RGB of shape (height, width, 3), with any transparency composited on white."""
    timestamp: Fraction | None = None
    """The seconds since the first frame, or None for a page."""
    duration: Fraction | None = None
    color_and_alpha: tuple[np.ndarray, np.ndarray] | None = None
    """The colors before compositing and the alpha channel, if the frame has transparency."""


def has_multiple_frames(file: Path) -> bool:
    """Return whether `file` is a video, an animation or a multi-page image."""
    if file.suffix.lower() in ANIMATION_SUFFIXES | MULTI_PAGE_SUFFIXES:
        with suppress(Exception), file.open("rb") as stream:  # Errors are reported when the file is decoded.
            return is_animated(Image.open(stream, formats=get_readable_formats()))
    return file.suffix.lower() in VIDEO_SUFFIXES


def read_frames(file: Path) -> Iterator[DecodedFrame]:
    """Yield each valid frame of `file`, with its orientation and its sample aspect ratio applied.

    Raises:
        InputError: The file is unreadable or exceeds `MAX_PIXELS`. If it is truncated or has corrupt frames, the error
            names them, and is raised after all valid frames.
    """
    return _read_video_frames(file) if file.suffix.lower() in VIDEO_SUFFIXES else _read_image_frames(file)


def _read_image_frames(file: Path) -> Iterator[DecodedFrame]:
    timestamp = Fraction(0)
    with open_image(file) as image:
        for frame_index, frame in enumerate(iter_frames(image)):
            decoded = _convert_image_frame(frame_index, frame, file)
            if image.format != "TIFF":  # Pillow sets a frame's duration when it decodes the frame.
                duration = Fraction(frame.info.get("duration") or DEFAULT_FRAME_MILLISECONDS) / 1000
                decoded = decoded._replace(timestamp=timestamp, duration=duration)
                timestamp += duration
            yield decoded


def _convert_image_frame(frame_index: int, image: Image.Image, file: Path) -> DecodedFrame:
    colors, alpha = split_color_and_alpha(image, file)
    if alpha is None or alpha.min() == 255:
        return DecodedFrame(frame_index, np.ascontiguousarray(colors))
    return DecodedFrame(frame_index, convert_pillow_image(image, file), color_and_alpha=(colors, alpha))


def _read_video_frames(file: Path) -> Iterator[DecodedFrame]:
    import av
    from av.video.reformatter import VideoReformatter

    from msrnet_jax.images.video_stream import VideoStreamReader

    reformatter = VideoReformatter()  # Sharing one saves the setup of the conversion for each frame.
    try:
        with open_local_copy(file) as local_path, closing(VideoStreamReader(local_path, file)) as reader:
            declared_size = reader.stream.cctx.width, reader.stream.cctx.height
            _check_frame_size(*declared_size, file)
            display_width = max(round(declared_size[0] * float(reader.stream.sample_aspect_ratio or 1)), 1)
            for frame, frame_index, timestamp, duration in reader:
                # The stream's sample aspect ratio does not describe a later segment of another size.
                width = display_width if (frame.width, frame.height) == declared_size else frame.width
                _check_frame_size(max(width, frame.width), frame.height, file)
                has_alpha = any(component.is_alpha for component in frame.format.components)
                converted = reformatter.reformat(frame, width, format="rgba" if has_alpha else "rgb24", threads=1)
                pixels = np.ascontiguousarray(_apply_display_matrix(converted.to_ndarray(), frame))
                if has_alpha:
                    decoded = _convert_image_frame(frame_index, Image.fromarray(pixels), file)
                else:
                    decoded = DecodedFrame(frame_index, pixels)
                yield decoded._replace(timestamp=timestamp, duration=duration)
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{file} cannot be read as a video: {error.strerror or error}.") from None


def _check_frame_size(width: int, height: int, file: Path) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(
            f"{file} has frames of {width} x {height} pixels, which exceeds the limit of {MAX_PIXELS // 10**6} "
            "megapixels. Downscale it."
        )


def _apply_display_matrix(pixels: np.ndarray, frame: "av.VideoFrame") -> np.ndarray:
    """Return a view of `pixels`, rotated to the nearest quarter turn and mirrored as the matrix of `frame` says."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return pixels
    # The matrix moves the pixel (x, y) to (a * x + c * y, b * x + d * y).
    a, b, _, c, d = struct.unpack_from("=5i", bytes(side_data))
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
