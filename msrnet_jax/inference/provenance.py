"""The tag in each PNG file of `predict`, which tells it from a user's image and shows whether it is up to date."""

import hashlib
import json
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL.PngImagePlugin import PngImageFile, PngInfo

from msrnet_jax.config.serialization import serialize_config
from msrnet_jax.images.drawing import write_png

if TYPE_CHECKING:
    from msrnet_jax.weights.stored import TrainedModel

TEXT_KEY = "msrnet_jax"
IGNORED_CONFIG_FIELDS = (
    "name",
    "train",
    "run",
    "precision",
    "backbone_weights",
    "init",
    "init_partial",
    "license",
    "base_model",
)
"""These do not affect predictions, or only their rounding, so a job may resume on other hardware."""


class Provenance(NamedTuple):
    """What an output was computed from. It depends on no path or time, so equal inputs give identical files."""

    settings_digest: str
    """The digest of the model and the options."""
    pixel_digest: str


def compute_json_digest(value: object) -> str:
    """Return 16 hexadecimal digits that identify the JSON-serializable `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def compute_array_digest(array: np.ndarray) -> str:
    """Return the CRC-32 of the shape and the bytes of `array`, which takes far less time than decoding it."""
    return f"{zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, zlib.crc32(str(array.shape).encode())):08x}"


def compute_model_digest(model: "TrainedModel") -> str:
    """Return a digest of the weights of `model`, and of the config fields that affect its predictions."""
    fields = {name: x for name, x in serialize_config(model.config).items() if name not in IGNORED_CONFIG_FIELDS}
    return compute_json_digest(
        [fields, {name: compute_array_digest(np.asarray(x)) for name, x in model.weights.items()}]
    )


def write_tagged_png(path: Path, pixels: np.ndarray, provenance: Provenance, icc_profile: bytes | None = None) -> None:
    """Write a grayscale, RGB or RGBA array to `path` atomically, with `provenance` in a text chunk."""
    text = PngInfo()
    text.add_text(TEXT_KEY, " ".join(provenance))
    write_png(path, pixels, icc_profile=icc_profile, pnginfo=text)


def read_provenance(path: Path) -> Provenance | None:
    """Return the tag of the file `path` from its header, or None unless `write_tagged_png` wrote the file."""
    try:
        with path.open("rb") as stream:
            return Provenance(*PngImageFile(stream).info[TEXT_KEY].split())
    except (OSError, SyntaxError, ValueError, KeyError, TypeError):
        return None
