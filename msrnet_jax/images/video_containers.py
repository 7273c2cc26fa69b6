"""Checks of the packet structure of ASF (WMV) files and MPEG streams.

These containers have no table of frames, and FFmpeg's demuxers skip corrupt bytes in them without an error. The
timestamps then have a gap, as they do at a variable frame rate. Only the structure distinguishes the two.
"""

import struct
import uuid
from pathlib import Path
from typing import BinaryIO, NamedTuple

CHUNK_SIZE = 2**20
ASF_FILE_PROPERTIES_ID = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
ASF_DATA_HEADER_SIZE = 50
ASF_BROADCAST_FLAG = 1
TRANSPORT_SYNC_BYTE = b"\x47"
TRANSPORT_SYNC_OFFSETS = {188: 0, 192: 4, 204: 0}
"""The offset of the sync byte in a packet, by packet size."""
START_CODE_PREFIX = b"\0\0\1"
PROGRAM_END_ID, PACK_ID = 0xB9, 0xBA
PACK_START_CODE = START_CODE_PREFIX + bytes([PACK_ID])
VIDEO_CD_SECTOR_SIZE = 2324
VIDEO_CD_AUDIO_PADDING_SIZE = 20


class ContainerDamage(NamedTuple):
    """The result of `scan_container`."""

    first_offset: int | None = None
    """The first byte offset at which a packet should start but does not."""
    is_truncated: bool = False


def scan_container(path: Path, format_name: str) -> ContainerDamage:
    """Check the file `path`, whose FFmpeg demuxer is `format_name`. Any other container gives an empty result."""
    scan = {"asf": _scan_asf, "mpeg": _scan_program_stream, "mpegts": _scan_transport_stream}.get(format_name)
    if scan is None:
        return ContainerDamage()
    with path.open("rb") as file:
        return scan(file, path.stat().st_size)


def _scan_asf(file: BinaryIO, file_size: int) -> ContainerDamage:
    """The header gives the number of packets and their size. Each starts with the same byte of flags."""
    header_size = int.from_bytes(_read_at(file, 16, 8), "little")
    _, _, properties = _read_at(file, 0, min(header_size, file_size)).partition(ASF_FILE_PROPERTIES_ID)
    packet_count, flags, packet_size = struct.unpack_from("<40xQ24xII", properties.ljust(80, b"\0"))
    if not packet_size or flags & ASF_BROADCAST_FLAG:  # The header of a live stream has no valid count.
        return ContainerDamage()
    start = min(header_size + ASF_DATA_HEADER_SIZE, file_size)
    stop = start + packet_count * packet_size
    offsets = range(start, min(stop, file_size), packet_size)
    return ContainerDamage(_find_bad_packet(file, offsets, _read_at(file, start, 1)), stop > file_size)


def _scan_transport_stream(file: BinaryIO, file_size: int) -> ContainerDamage:
    """The packets have one of three sizes, and each has a sync byte."""
    head = file.read(CHUNK_SIZE)
    packet_size, start = max(
        TRANSPORT_SYNC_OFFSETS.items(), key=lambda x: head[x[1] :: x[0]].count(TRANSPORT_SYNC_BYTE)
    )
    offsets = range(start, file_size, packet_size)
    return ContainerDamage(_find_bad_packet(file, offsets, TRANSPORT_SYNC_BYTE), file_size % packet_size != 0)


def _scan_program_stream(file: BinaryIO, file_size: int) -> ContainerDamage:
    """Each packet has a start code and a length, and the next one follows it directly."""
    head = file.read(CHUNK_SIZE)
    if head.startswith(b"RIFF") or PACK_START_CODE not in head:  # Raw CD sectors have other data between the packets.
        return ContainerDamage()
    offset = head.index(PACK_START_CODE)
    while offset < file_size:
        if not (size := _read_program_packet_size(file, offset)):
            return ContainerDamage(offset)
        offset += size
    return ContainerDamage(is_truncated=offset > file_size)


def _read_program_packet_size(file: BinaryIO, offset: int) -> int:
    """Return the size of the packet or the padding at `offset`, or 0 if there is neither."""
    header = _read_at(file, offset, 14).ljust(14, b"\0")
    if not header.startswith(START_CODE_PREFIX) or header[3] < PROGRAM_END_ID:
        return _read_padding_size(file, offset)
    if header[3] == PROGRAM_END_ID:
        return 4
    if header[3] == PACK_ID:  # MPEG-2 marks its longer header with the bits 01, and may add stuffing bytes.
        return 14 + (header[13] & 7) if header[4] >> 6 == 1 else 12
    return 6 + int.from_bytes(header[4:6])


def _read_padding_size(file: BinaryIO, offset: int) -> int:
    """Return the size of the Video CD padding at `offset`, or 0: an empty sector, or the end of an audio sector."""
    data = _read_at(file, offset, VIDEO_CD_SECTOR_SIZE)
    if offset % VIDEO_CD_SECTOR_SIZE == 0 and data == bytes(VIDEO_CD_SECTOR_SIZE):
        return VIDEO_CD_SECTOR_SIZE
    stop = offset + VIDEO_CD_AUDIO_PADDING_SIZE
    is_sector_end = stop % VIDEO_CD_SECTOR_SIZE == 0 or _read_at(file, stop, 4) in (PACK_START_CODE, b"")
    return VIDEO_CD_AUDIO_PADDING_SIZE if is_sector_end and data.startswith(bytes(VIDEO_CD_AUDIO_PADDING_SIZE)) else 0


def _find_bad_packet(file: BinaryIO, offsets: range, expected_byte: bytes) -> int | None:
    """Return the first of `offsets` at which `file` does not have `expected_byte`, or None."""
    return next((offset for offset in offsets if _read_at(file, offset, 1) != expected_byte), None)


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)
