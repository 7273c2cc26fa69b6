"""The packet structure of ASF files and MPEG streams, as FFmpeg's muxers write them."""

import av
import numpy as np
import pytest

from msrnet_jax.images.video_containers import ContainerDamage, scan_container
from video_files import make_frame

MUXERS = [
    ("asf", "asf", {}),
    ("mpeg", "mpeg", {}),
    ("vcd", "mpeg", {}),
    ("svcd", "mpeg", {}),
    ("dvd", "mpeg", {}),
    ("mpegts", "mpegts", {}),
    ("mpegts", "mpegts", {"mpegts_m2ts_mode": "1"}),
]


@pytest.fixture(params=MUXERS, ids=lambda muxer: muxer[0])
def video(request, tmp_path):
    """The path of a valid file with a video and an audio stream, and the name of its demuxer."""
    muxer, demuxer, options = request.param
    path = tmp_path / "video"
    with av.open(str(path), "w", format=muxer, container_options=options) as container:
        stream = container.add_stream("wmv1" if muxer == "asf" else "mpeg1video", rate=25, width=64, height=48)
        audio = container.add_stream("mp2", rate=44100, layout="mono")
        for index in range(30):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(make_frame(index), "rgb24")))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 44100), np.int16), "s16", "mono")
        silence.sample_rate, silence.pts = 44100, 0
        container.mux(stream.encode() + audio.encode(silence) + audio.encode())
    return path, demuxer


def test_valid_file_has_no_damage(video):
    assert scan_container(*video) == ContainerDamage()


def test_zeroed_block_is_located(video):
    path, _ = video
    content = bytearray(path.read_bytes())
    content[8000:12000] = bytes(4000)
    path.write_bytes(content)
    assert 8000 <= scan_container(*video).first_offset < 12000


def test_truncation_is_not_corruption(video):
    path, _ = video
    path.write_bytes(path.read_bytes()[:12345])
    assert scan_container(*video) == ContainerDamage(is_truncated=True)
