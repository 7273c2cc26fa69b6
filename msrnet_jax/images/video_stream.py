"""Decoding of a video stream with PyAV, in which a frame keeps its index when earlier frames are lost.

A valid stream is numbered in display order, whatever its timestamps. They are used to count lost frames only near
evidence of damage, because a gap alone may be a variable frame rate.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import av.container
import av.logging

from msrnet_jax.errors import InputError
from msrnet_jax.images.video_containers import scan_container

LOOKAHEAD_FRAMES = 3
"""Reordering can put a corrupt frame this many frames after the gap that the same damage caused."""
MAX_REORDERED_FRAMES = 16
"""The limit of H.264 and HEVC."""
SUSPECT_FRAME_COUNT = 32
"""For this many frames after evidence of damage, a gap in the timestamps counts as lost frames."""
INDEXED_FORMATS = ("mov", "avi", "matroska")
"""The containers that yield a packet for each frame, even if its content is corrupt."""
ZERO_RUN = bytes(512)
INCOMPLETE_ASF_FRAME = "freeing incomplete packet"
"""The one loss that FFmpeg logs as information, and not as an error."""
TRUNCATION_MESSAGES = ("File ended prematurely", "Truncating packet")
MAX_LISTED_RANGES = 20
DEFAULT_FRAME_RATE = Fraction(25)


class IndexedFrame(NamedTuple):
    """A decoded frame, and its position in the video."""

    frame: av.VideoFrame
    frame_index: int
    timestamp: Fraction
    """The seconds since the first frame. It increases strictly."""
    duration: Fraction


class VideoStreamReader:
    """Iterates over the valid frames of a video, and then raises `InputError` if any are corrupt or missing."""

    def __init__(self, path: Path, label: object) -> None:
        """Open the local file `path`. `label` identifies it in errors."""
        self._label = label
        self._is_truncated = False
        self._has_lost_packets = False
        self._remaining_suspect_frames = 0
        self._packet_times: list[int] = []
        """A heap of the timestamps of the packets that no frame has passed yet."""
        self._lost_ranges: list[range] = []
        self._affected_ranges: list[range] = []
        with self._watch_log():
            # `sortdts` makes the AVI demuxer follow the index. Otherwise it skips corrupt chunks without counting them.
            # The whitelist keeps a playlist that is named like a video from opening URLs.
            options = {"fflags": "+sortdts", "protocol_whitelist": "file"}
            self._container = av.open(f"file:{path}", "r", container_options=options)
        self._remaining_suspect_frames = 0  # Probing reads ahead, so its errors do not concern the first frames.
        self._format = self._container.format.name.partition(",")[0]
        self._damage_offset, is_truncated = scan_container(path, self._format)
        self._is_truncated |= is_truncated
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.cctx is None:
            self.close()
            raise InputError(f"{label} cannot be read as a video: it has no video stream in a supported codec.")
        self.stream = stream
        self._time_base = _as_fraction(stream.time_base)
        self._nominal_duration = 1 / (_as_fraction(stream.average_rate or stream.guessed_rate) or DEFAULT_FRAME_RATE)

    def close(self) -> None:
        """Close the file."""
        self._container.close()

    def __iter__(self) -> Iterator[IndexedFrame]:
        previous: IndexedFrame | None = None
        previous_time = origin = Fraction(0)
        is_affected = False
        for frame, is_after_cut in _read_ahead(self._decode_frames(), LOOKAHEAD_FRAMES):
            # AVI stores no presentation times. The decoding times follow them at a constant delay.
            ticks = frame.dts if self._format == "avi" else frame.best_effort_timestamp
            expected_time = previous_time + (previous.duration if previous else 0)
            time = expected_time if ticks is None else ticks * self._time_base
            step_count = (time - previous_time) / self._nominal_duration
            if is_affected and not frame.key_frame and -MAX_REORDERED_FRAMES <= step_count <= 0:
                continue  # Damage has disturbed the display order, and this frame was already counted as lost.
            skipped_times = self._pop_packet_times(time)
            lost_count = 0
            if self._remaining_suspect_frames or self._has_lost_packets or is_after_cut:
                lost_count = self._count_lost_frames(previous, frame, len(skipped_times), step_count, is_after_cut)
            self._remaining_suspect_frames = max(self._remaining_suspect_frames - 1, 0)

            next_index = previous.frame_index + 1 if previous else 0
            frame_index = next_index + lost_count
            _extend_ranges(self._lost_ranges, next_index, frame_index)
            is_affected = (is_affected or (lost_count > 0 and not is_after_cut)) and not frame.key_frame
            _extend_ranges(self._affected_ranges, frame_index, frame_index + is_affected)

            if previous is None:
                origin = skipped_times[0] if lost_count else time
            elif time <= previous_time:  # The timestamps restart where two recordings were joined.
                origin = time - previous.timestamp - previous.duration
            duration = frame.duration * self._time_base if frame.duration > 0 else self._nominal_duration
            previous = IndexedFrame(frame, frame_index, time - origin, duration)
            previous_time = time
            yield previous
        if previous is None:
            raise InputError(f"{self._label} cannot be read as a video: none of its frames can be decoded.")
        if self._remaining_suspect_frames:
            next_index = previous.frame_index + 1
            _extend_ranges(self._lost_ranges, next_index, next_index + len(self._packet_times))
        self._raise_if_damaged(previous.frame_index)

    def _count_lost_frames(
        self,
        previous: IndexedFrame | None,
        frame: av.VideoFrame,
        packet_count: int,
        step_count: Fraction,
        is_after_cut: bool,
    ) -> int:
        """Return the number of frames that damage removed between `previous` and `frame`.

        Args:
            previous: The last valid frame, if any.
            frame: The next valid frame.
            packet_count: The number of packets between them that gave no frame. It is exact if no packet is missing.
            step_count: The time between them, in nominal frame durations.
            is_after_cut: See `_decode_frames`.
        """
        if previous is None:
            return max(packet_count - (self.stream.video_delay if self._format == "avi" else 0), 0)
        if self._format in INDEXED_FORMATS and not (self._has_lost_packets or is_after_cut):
            return packet_count
        if (frame.width, frame.height) != (previous.frame.width, previous.frame.height):
            return 0  # A new segment begins, with its own timestamps.
        lost_count = max(round(step_count) - 1, 0)
        if lost_count and not (is_after_cut or self.stream.cctx.codec.intra_only):
            # The damage may begin inside the previous frame, which not every decoder notices.
            _extend_ranges(self._affected_ranges, previous.frame_index, previous.frame_index + 1)
        return lost_count

    def _decode_frames(self) -> Iterator[tuple[av.VideoFrame, bool]]:
        """Decode the stream, and record the evidence of damage.

        Yields:
            Each valid frame, and whether the decoder still held it at the end of a truncated file. Such a frame may be
            displayed after frames that were cut off.
        """
        decoder = self.stream.cctx
        if decoder.codec.intra_only:  # These decoders do not flag a partly decoded frame, but can reject it.
            decoder.options = {"err_detect": "explode"}
        has_output = False
        for packet in self._read_packets():
            if packet is not None:
                time = packet.dts if packet.pts is None or self._format == "avi" else packet.pts
                if time is not None and not packet.is_discard:
                    heapq.heappush(self._packet_times, time)
                if packet.is_corrupt:
                    self._mark_damage()
                    if self._format in INDEXED_FORMATS:  # Elsewhere, the flag may belong to an adjacent frame.
                        continue
            try:
                with self._watch_log():
                    frames = decoder.decode(packet)
            except av.FFmpegError:
                self._mark_damage()
                continue
            # A decoder skips zeros, and the frames whose reference is missing, without an error.
            is_suspect = packet is not None and (ZERO_RUN in bytes(packet) or (has_output and not frames))
            if is_suspect and self._format not in INDEXED_FORMATS:
                self._mark_damage()
            has_output |= bool(frames)
            for frame in frames:
                if frame.is_corrupt:
                    self._mark_damage()
                else:
                    yield frame, packet is None and self._is_truncated

    def _read_packets(self) -> Iterator["av.Packet[av.VideoStream] | None"]:
        """Yield the stream's packets and then None, which flushes the decoder."""
        packets = self._container.demux(self.stream)
        last_dts, max_dts_step = -1, 1
        while True:
            try:
                with self._watch_log():
                    packet = next(packets, None)
            except av.FFmpegError:
                self._is_truncated = True
                break
            if packet is None:
                break
            self._has_lost_packets |= self._damage_offset is not None and self._damage_offset <= (packet.pos or 0)
            if packet.size:
                if packet.dts is not None:
                    last_dts, max_dts_step = packet.dts, max(max_dts_step, packet.dts - last_dts)
                yield packet
        if self._format == "avi":  # Its header counts time steps, including those in which a frame is repeated.
            self._is_truncated |= last_dts + max_dts_step < self.stream.frames
        self._is_truncated |= self._is_file_too_short()
        self._has_lost_packets |= self._damage_offset is not None
        yield None

    @contextmanager
    def _watch_log(self) -> Iterator[None]:
        """Record FFmpeg's errors as evidence of damage. Data that a demuxer or decoder skips leaves no other trace."""
        level, skips_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
        with av.logging.Capture(local=False) as records:
            av.logging.set_level(av.logging.INFO)
            av.logging.set_skip_repeated(False)
            try:
                yield
            finally:
                av.logging.set_level(level)
                av.logging.set_skip_repeated(skips_repeated)
        for severity, source, message in records:
            if severity > av.logging.ERROR and not message.startswith(INCOMPLETE_ASF_FRAME):
                continue
            if message.startswith(TRUNCATION_MESSAGES):
                self._is_truncated = True
            elif source.startswith(("matroska", "asf")):
                self._has_lost_packets = True
            else:
                self._mark_damage()

    def _is_file_too_short(self) -> bool:
        """Return whether the container's structure requires more bytes than the file has."""
        file_size = self._container.size or 0
        if self._format == "avi":  # FFmpeg scales the duration by the fraction of the declared bytes that exist.
            return (self.stream.duration or 0) < self.stream.frames
        if self._format == "mov":
            return any(entry.pos + entry.size > file_size for entry in self.stream.index_entries)
        return False

    def _mark_damage(self) -> None:
        self._remaining_suspect_frames = SUSPECT_FRAME_COUNT

    def _pop_packet_times(self, frame_time: Fraction) -> list[Fraction]:
        """Remove the packets up to `frame_time`, and return the times of those before it, which gave no frame."""
        times = []
        while self._packet_times and self._packet_times[0] * self._time_base <= frame_time:
            times.append(heapq.heappop(self._packet_times) * self._time_base)
        return [time for time in times if time < frame_time]

    def _raise_if_damaged(self, last_index: int) -> None:
        problems = []
        if self._lost_ranges:
            problems.append(f"has corrupt or missing frames, which were skipped: {_format_ranges(self._lost_ranges)}")
        elif self._has_lost_packets:
            problems.append("has corrupt data, which may have held frames")
        if self._affected_ranges:
            problems.append(f"has frames that may show artifacts as a result: {_format_ranges(self._affected_ranges)}")
        if self._is_truncated:
            problems.append(f"is truncated after frame {last_index}")
        if problems:
            raise InputError(f"{self._label} {'. It '.join(problems)}. Copy it again from its source.")


def _as_fraction(value: av.AVRational) -> Fraction:
    return Fraction(value.numerator, value.denominator) if value else Fraction(0)


def _read_ahead[Item](items: Iterable[Item], count: int) -> Iterator[Item]:
    """Yield each item after the next `count` items have been produced."""
    queue: deque[Item] = deque()
    for item in items:
        queue.append(item)
        if len(queue) > count:
            yield queue.popleft()
    yield from queue


def _extend_ranges(ranges: list[range], start: int, stop: int) -> None:
    """Append `range(start, stop)` unless it is empty, and merge it with a last range that it touches."""
    if start < stop:
        ranges.append(range(ranges.pop().start if ranges and ranges[-1].stop >= start else start, stop))


def _format_ranges(ranges: list[range]) -> str:
    texts = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in ranges[:MAX_LISTED_RANGES]]
    omitted_count = sum(map(len, ranges[MAX_LISTED_RANGES:]))
    return ", ".join(texts) + (f" and {omitted_count} more" if omitted_count else "")
