"""Decoding and encoding of videos: indices, timestamps, geometry and damage."""

import os
import re
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from msrnet_jax.errors import InputError
from msrnet_jax.images.video import read_frames
from msrnet_jax.images.video_writer import write_video
from video_files import FRAME_RATE, HEIGHT, WIDTH, encode_video, make_frame, read_frame_index, zero_packet

VARIABLE_TIMESTAMPS = [*range(10), *range(12, 40, 3)]
CONTAINERS = [
    ("a.mp4", "libx264"),
    ("a.mkv", "libx264"),
    ("a.webm", "libvpx"),
    ("a.avi", "mjpeg"),
    ("a.avi", "mpeg4"),
    ("a.mts", "libx264"),
    ("a.mpg", "mpeg1video"),
]


def read_damaged_video(path):
    """Return the frames by index, and the message of the error that must follow them."""
    frames = {}
    with pytest.raises(InputError, match=path.name) as error:
        frames.update((frame.frame_index, frame) for frame in read_frames(path))
    return frames, str(error.value)


def parse_ranges(message, label):
    match = re.search(rf"{label}: ([\d, -]+)", message)
    bounds = [text.split("-") for text in match[1].split(", ")] if match else []
    return {index for span in bounds for index in range(int(span[0]), int(span[-1]) + 1)}


@pytest.mark.parametrize(("name", "codec"), [*CONTAINERS, ("a.wmv", "wmv2")])
def test_variable_frame_rate_gives_consecutive_indices_and_true_timestamps(name, codec, tmp_path):
    options = {"g": "1"} if codec == "wmv2" else {}  # This encoder does not update the index cells in P-frames.
    frames = list(read_frames(encode_video(tmp_path / name, VARIABLE_TIMESTAMPS, codec, options)))
    assert [frame.frame_index for frame in frames] == [read_frame_index(x.pixels) for x in frames] == list(range(20))
    if name != "a.mpg":  # A program stream stores only some of the timestamps.
        assert [frame.timestamp * FRAME_RATE for frame in frames] == VARIABLE_TIMESTAMPS


def test_avi_with_reordered_frames_has_true_timestamps(tmp_path):
    frames = read_frames(encode_video(tmp_path / "a.avi", range(12)))
    assert [(frame.timestamp * FRAME_RATE, read_frame_index(frame.pixels)) for frame in frames] == [
        (index, index) for index in range(12)
    ]


def test_trimmed_video_starts_at_its_first_visible_frame(tmp_path):
    frames = list(read_frames(encode_video(tmp_path / "a.mp4", range(-12, 28), options={"g": "50", "bf": "0"})))
    assert [(frame.frame_index, read_frame_index(frame.pixels)) for frame in frames] == [(i, i + 12) for i in range(28)]
    assert frames[0].timestamp == 0


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.mts"])
def test_longer_audio_track_is_not_truncation(name, tmp_path):
    assert len(list(read_frames(encode_video(tmp_path / name, range(10), audio_seconds=2)))) == 10


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("a.mts", "libx264", {"flags": "+ildct+ilme", "x264-params": "tff=1"}), ("a.mp4", "libsvtav1", {"preset": "10"})],
)
def test_interlaced_and_av1_frames_show_their_content(name, codec, options, tmp_path):
    frames = read_frames(encode_video(tmp_path / name, range(5), codec, options, shape=(64, 64)))
    assert [read_frame_index(frame.pixels) for frame in frames] == list(range(5))


@pytest.mark.parametrize("bad_index", [0, 8, 36, 39])
@pytest.mark.parametrize("timestamps", [range(40), [*range(8), *range(10, 106, 3)]], ids=["constant", "variable"])
def test_bad_packet_is_named_and_other_frames_keep_their_indices(bad_index, timestamps, tmp_path):
    path = encode_video(tmp_path / "a.avi", timestamps, "mjpeg")
    zero_packet(path, bad_index)
    frames, message = read_damaged_video(path)
    assert parse_ranges(message, "skipped") == {bad_index}
    assert list(frames) == [index for index in range(40) if index != bad_index]
    for index, frame in frames.items():
        assert read_frame_index(frame.pixels) == index
        assert frame.timestamp * FRAME_RATE == timestamps[index]


@pytest.mark.parametrize(("name", "codec"), CONTAINERS)
def test_zeroed_bytes_do_not_renumber_later_frames(name, codec, tmp_path):
    path = encode_video(tmp_path / name, range(60), codec)
    content = bytearray(path.read_bytes())
    start, length = len(content) // 2, len(content) // 12
    content[start : start + length] = bytes(length)
    path.write_bytes(content)
    frames, message = read_damaged_video(path)
    assert parse_ranges(message, "skipped") == set(range(60)) - set(frames) != set()
    assert len(frames) >= 40
    for index in set(frames) - parse_ranges(message, "as a result"):
        assert read_frame_index(frames[index].pixels) == index


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.wmv", "wmv1"), ("a.wmv", "wmv2"), ("a.mpg", "mpeg2video"), ("a.mts", "libx264"), ("a.webm", "libvpx")],
)
def test_frames_are_never_lost_or_renumbered_without_an_error(name, codec, tmp_path):
    path = encode_video(tmp_path / name, range(60), codec)
    content, random = path.read_bytes(), np.random.default_rng(0)
    true_indices = {frame.pixels.tobytes(): frame.frame_index for frame in read_frames(path)}
    for trial in range(30):
        start, length = random.integers(len(content) // 8, len(content) * 9 // 10), random.integers(1000, 5000)
        replacement = [bytes(length), random.bytes(length), b""][trial % 3]
        path.write_bytes(content[:start] + replacement + content[start + length :])
        frames, is_reported = [], False
        try:
            frames.extend(read_frames(path))
        except InputError:
            is_reported = True
        assert is_reported or len(frames) == 60
        assert all(true_indices.get(x.pixels.tobytes(), x.frame_index) == x.frame_index for x in frames)


def test_missing_wmv_packet_does_not_renumber_later_frames(tmp_path):
    path = encode_video(tmp_path / "a.wmv", range(60), "wmv1")
    with av.open(str(path)) as container:
        start, stop = sorted({packet.pos for packet in container.demux() if packet.size})[5:7]
    path.write_bytes(path.read_bytes()[:start] + path.read_bytes()[stop:])
    frames, message = read_damaged_video(path)
    assert parse_ranges(message, "skipped") == set(range(60)) - set(frames) != set()


@pytest.mark.parametrize("name", ["a.mp4", "a.mts", "a.avi"])
def test_random_bytes_do_not_renumber_the_last_frame(name, tmp_path):
    """Such damage also makes the decoder return frames out of order."""
    path = encode_video(tmp_path / name, range(60))
    content, random = path.read_bytes(), np.random.default_rng(0)
    length = len(content) // 12
    for start in random.integers(len(content) // 6, len(content) // 2, 6):
        path.write_bytes(content[:start] + random.bytes(length) + content[start + length :])
        frames, _ = read_damaged_video(path)
        assert max(frames) == read_frame_index(frames[max(frames)].pixels) == 59


@pytest.mark.parametrize(("name", "codec"), CONTAINERS)
def test_truncation_is_reported_after_the_valid_frames(name, codec, tmp_path):
    path = encode_video(tmp_path / name, range(60), codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 93 // 100])
    frames, _ = read_damaged_video(path)
    assert 45 <= len(frames) < 60
    assert all(read_frame_index(frame.pixels) == index for index, frame in frames.items())


@pytest.mark.parametrize("content", [b"", b"not a video", b"ffconcat version 1.0\nfile missing.mp4\n"])
def test_file_that_is_not_a_video_is_rejected(content, tmp_path):
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.mp4 cannot be read as a video"):
        next(read_frames(tmp_path / "a.mp4"))


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_display_matrix_is_applied(quarter_turns, is_mirrored, tmp_path):
    def set_matrix(stream):  # PyAV rotates counterclockwise, and then mirrors.
        stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored)

    (stored,) = read_frames(encode_video(tmp_path / "plain.mp4", [0]))
    (actual,) = read_frames(encode_video(tmp_path / "turned.mp4", [0], configure=set_matrix))
    assert np.array_equal(actual.pixels, np.rot90(stored.pixels, quarter_turns)[:, :: -1 if is_mirrored else 1])


def test_horizontal_flip_in_track_header_is_not_a_half_turn(tmp_path):
    path = encode_video(tmp_path / "a.mp4", [0])
    (stored,) = read_frames(path)
    content = bytearray(path.read_bytes())
    struct.pack_into(">9i", content, content.index(b"tkhd") + 44, -(2**16), 0, 0, 0, 2**16, 0, 0, 0, 2**30)
    path.write_bytes(content)
    assert np.array_equal(next(read_frames(path)).pixels, stored.pixels[:, ::-1])


@pytest.mark.parametrize("name", ["a.mp4", "a.mts"])
def test_sample_aspect_ratio_scales_the_width(name, tmp_path):
    def set_ratio(stream):
        stream.cctx.sample_aspect_ratio = Fraction(3, 2)

    frame = next(read_frames(encode_video(tmp_path / name, range(3), configure=set_ratio)))
    assert frame.pixels.shape == (HEIGHT, WIDTH * 3 // 2, 3)


@pytest.mark.parametrize("second_start", [0, 12])
def test_joined_segments_keep_their_resolutions(second_start, tmp_path):
    first = encode_video(tmp_path / "first.ts", range(10))
    second = encode_video(tmp_path / "second.ts", range(second_start, second_start + 10), shape=(96, 80))
    (tmp_path / "joined.mts").write_bytes(first.read_bytes() + second.read_bytes())
    frames = list(read_frames(tmp_path / "joined.mts"))
    assert [frame.pixels.shape[:2] for frame in frames] == [(HEIGHT, WIDTH)] * 10 + [(96, 80)] * 10
    assert [frame.frame_index for frame in frames] == list(range(20))
    assert np.all(np.diff([frame.timestamp for frame in frames]) > 0)


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9.mp4"), "concat:a%d.mp4"])
def test_unusual_file_name_is_read_and_written(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = (tmp_path / name).relative_to(tmp_path)
    write_video(path, [(make_frame(5), 0.0)], end_time=1.0)
    assert [read_frame_index(frame.pixels) for frame in read_frames(path)] == [5]


def test_frame_above_pixel_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("msrnet_jax.images.video.MAX_PIXELS", HEIGHT * WIDTH - 1)
    with pytest.raises(InputError, match=r"a\.mp4 has frames of 64 x 48 pixels, which exceeds the limit"):
        next(read_frames(encode_video(tmp_path / "a.mp4", range(2))))


def test_animation_has_timestamps_and_is_named_if_truncated(tmp_path):
    path = tmp_path / "a.gif"
    images = [Image.fromarray(make_frame(index)) for index in range(3)]
    images[0].save(path, save_all=True, append_images=images[1:], duration=[50, 200, 30])
    assert [1000 * frame.timestamp for frame in read_frames(path)] == [0, 50, 250]
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    assert list(read_damaged_video(path)[0]) == [0]


def test_written_video_keeps_timing_and_color(tmp_path):
    color = (200, 40, 90)
    shapes, timestamps = [(31, 45), (31, 45), (90, 20), (31, 45)], [0, 1001 / 30000, 0.5, 2.0]
    images = [np.full((*shape, 3), color, np.uint8) for shape in shapes]
    write_video(tmp_path / "a.mp4", zip(images, timestamps, strict=True), end_time=2.25)

    frames = list(read_frames(tmp_path / "a.mp4"))
    assert [float(frame.timestamp) for frame in frames] == timestamps
    with av.open(str(tmp_path / "a.mp4")) as container:
        assert container.duration == 2.25 * av.time_base
        assert container.streams.video[0].cctx.pix_fmt == "yuv420p"
    assert frames[0].pixels.shape == (32, 46, 3)
    np.testing.assert_allclose(frames[0].pixels[16, 22], color, atol=4)
    assert frames[2].pixels[16, 2].max() < 16 < frames[2].pixels[16, 22].max()  # Letterboxed, not stretched.
