"""Encoding of frames with given timestamps as an H.264 video."""

from collections import deque
from collections.abc import Iterable
from itertools import chain, pairwise
from pathlib import Path

import av
import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from PIL import Image, ImageOps

from msrnet_jax.files import write_atomically

TICKS_PER_SECOND = 120_000
"""Represents milliseconds and the usual frame rates exactly, including 23.976 and 29.97."""
ENCODER_OPTIONS = {"preset": "veryfast", "crf": "20", "bf": "0"}
"""Without B-frames, packets stay in display order, which gives a variable frame rate the right durations."""


def write_video(path: Path, frames: Iterable[tuple[np.ndarray, float]], end_time: float) -> None:
    """Write an MP4 file atomically, in the 4:2:0 format that browsers and phones play.

    Args:
        path: The output file.
        frames: At least one uint8 RGB array of shape (height, width, 3), each with its increasing timestamp in
            seconds. The first sets the video's size, and a frame of another size is letterboxed.
        end_time: The time in seconds at which the last frame ends.

    Raises:
        OSError: The file cannot be written, or the encoder rejects the size.
    """
    frames = iter(frames)
    first_frame = next(frames)
    height, width = first_frame[0].shape[:2]
    reformatter = VideoReformatter()
    try:
        with write_atomically(path, durable=False) as file, av.open(f"file:{file}", "w", format="mp4") as container:
            stream = container.add_stream("libx264", options=dict(ENCODER_OPTIONS))
            encoder = stream.cctx
            encoder.width, encoder.height, encoder.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
            stream.time_base = encoder.time_base = av.AVRational(1, TICKS_PER_SECOND)
            encoder.colorspace, encoder.color_range = Colorspace.ITU709, ColorRange.MPEG
            encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
            durations: deque[int] = deque()

            def encode_frame(frame: av.VideoFrame | None) -> None:
                for packet in stream.encode(frame):
                    packet.duration = durations.popleft()  # The encoder assumes a constant frame rate.
                    container.mux(packet)

            start = 0
            for (pixels, timestamp), (_, next_timestamp) in pairwise(chain([first_frame], frames, [(None, end_time)])):
                assert pixels is not None
                frame = reformatter.reformat(
                    av.VideoFrame.from_ndarray(_fit_frame(pixels, height, width), "rgb24"),
                    format="yuv420p",
                    dst_colorspace=Colorspace.ITU709,
                    dst_color_range=ColorRange.MPEG,
                )
                start = max(round(timestamp * TICKS_PER_SECOND), start)
                end = max(round(next_timestamp * TICKS_PER_SECOND), start + 1)
                frame.pts, frame.time_base = start, encoder.time_base
                durations.append(end - start)
                encode_frame(frame)
                start = end
            encode_frame(None)
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror) from None


def _fit_frame(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Letterbox `pixels` to `height` x `width`, and repeat the last row or column if 4:2:0 needs an even size."""
    if pixels.shape[:2] != (height, width):
        pixels = np.asarray(ImageOps.pad(Image.fromarray(pixels), (width, height)))
    return cv2.copyMakeBorder(pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
