"""Small generated videos, in which each frame shows its own index."""

from fractions import Fraction

import av
import numpy as np

HEIGHT, WIDTH = 48, 64
FRAME_RATE = 25
CELL_SIZE = 8


def make_frame(frame_index, shape=(HEIGHT, WIDTH)):
    """Return RGB noise with the bits of `frame_index` in the top rows, and a red square at the bottom left."""
    frame = np.roll(np.random.default_rng(0).integers(60, 200, (*shape, 3), dtype=np.uint8), frame_index, axis=1)
    for bit in range(8):
        frame[:CELL_SIZE, CELL_SIZE * bit : CELL_SIZE * (bit + 1)] = 255 * (frame_index >> bit & 1)
    frame[-CELL_SIZE:, :CELL_SIZE] = (255, 0, 0)
    return frame


def read_frame_index(pixels):
    """Return the index that `make_frame` drew."""
    cells = pixels[CELL_SIZE // 2, CELL_SIZE // 2 :: CELL_SIZE, 1][:8]
    return sum(int(value > 160) << bit for bit, value in enumerate(cells))


def encode_video(path, timestamps, codec="libx264", options=(), shape=(HEIGHT, WIDTH), audio_seconds=0, configure=None):
    """Write one frame per element of `timestamps`, whose unit is 1 / FRAME_RATE seconds, and return `path`.

    `configure` is called with the stream before the first frame is encoded.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    container_options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", container_options=container_options) as container:
        stream = container.add_stream(codec, rate=FRAME_RATE, options={"g": "10", **dict(options)})
        stream.cctx.height, stream.cctx.width = shape
        stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.cctx.bit_rate = 1_000_000
        audio = container.add_stream("aac", rate=8000, layout="mono") if audio_seconds else None
        if configure:
            configure(stream)
        for frame_index, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_ndarray(make_frame(frame_index, shape), "rgb24")
            frame.pts, frame.time_base = timestamp, Fraction(1, FRAME_RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode())
    return path


def zero_packet(path, packet_index):
    """Fill the payload of one packet of an AVI or MP4 file with zeros."""
    with av.open(str(path)) as container:
        payload = [bytes(packet) for packet in container.demux(video=0)][packet_index]
    path.write_bytes(path.read_bytes().replace(payload, bytes(len(payload))))
