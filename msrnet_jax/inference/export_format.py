"""The header of an exported file, which lets `load` run the file without the model's code."""

import os
from typing import Any, Literal

import msgspec

from msrnet_jax.errors import InputError, check_format_version
from msrnet_jax.files import Location, as_path
from msrnet_jax.weights.hub import EXPORT_SUFFIXES

FORMAT_VERSION = 1
HEADER_KEY = "msrnet_jax.export"
"""The key of the header in an ONNX file's metadata."""
HEADER_SEPARATOR = f"\n{HEADER_KEY}=".encode()
"""Precedes the header at the end of a StableHLO file. `jax.export` has no metadata, and ignores trailing bytes."""


class ExportHeader(msgspec.Struct, frozen=True, kw_only=True):
    """What an exported file computes."""

    format_version: int = FORMAT_VERSION
    config: dict[str, Any]
    """The serialized config of the model."""
    precision: Literal["float32", "int8"]
    input_shapes: tuple[tuple[int, int], ...]
    """The (height, width) of each input."""
    antialias: bool
    """Whether an image is resized to `input_shapes` with antialiasing."""
    resizes_probabilities: bool
    """Whether the output is resized to the image's size after the sigmoid."""
    parameter_count: int
    gigaflops: float | None
    """Per image. None if it is unknown, or depends on the number of zoom passes."""

    def encode(self) -> bytes:
        """Return the header as one line of JSON."""
        return msgspec.json.encode(self)

    @classmethod
    def decode(cls, text: str | bytes | None, source: object) -> "ExportHeader":
        """Parse the header `text` of the file `source`. None means that the file has no header."""
        if text is None:
            raise InputError(
                f"{source} has no export header: it is truncated, or was not written by this version of "
                "`msrnet export`. Export the model again."
            )
        try:
            fields = msgspec.json.decode(text, type=dict)
            check_format_version(fields.get("format_version"), FORMAT_VERSION, source)
            return msgspec.convert(fields, cls)
        except msgspec.DecodeError as error:
            raise InputError(f"The export header of {source} is corrupt ({error}). Export the model again.") from None


def is_exported_file(source: Location) -> bool:
    """Return whether the weights `source` is named like a file from `msrnet export`."""
    return os.fspath(source).endswith(EXPORT_SUFFIXES) and not as_path(source).is_dir()
