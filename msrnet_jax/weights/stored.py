"""The native weights format: safetensors, with a JSON header in the metadata that identifies the model or backbone."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from msrnet_jax.config.schema import Config
from msrnet_jax.config.serialization import serialize_config
from msrnet_jax.errors import InputError, check_format_version
from msrnet_jax.files import write_atomically
from msrnet_jax.models.abstract import Weights
from msrnet_jax.models.layout import Tensors
from msrnet_jax.runs.migrations import migrate_config
from msrnet_jax.weights.hub import is_hub_name
from msrnet_jax.weights.tensor_files import read_metadata, read_pth_metadata, read_tensors

FORMAT_VERSION = 2
METADATA_KEY = "msrnet_jax"


class TrainedModel(NamedTuple):
    """A model's config and weights."""

    config: Config
    weights: Weights
    """Includes the LoRA factors if the model was trained with LoRA."""


class WeightsFile(NamedTuple):
    """The contents of a native or PyTorch weights file."""

    tensors: Tensors
    header: dict[str, Any] | None
    """The header that `write_model` or `write_backbone` wrote, or None for a PyTorch file."""


def serialize_public_config(config: Config) -> dict[str, Any]:
    """Serialize `config` for a file that may be shared, reducing each local path to its last component."""
    sources = {"init": config.init, "backbone_weights": config.backbone_weights}
    file_names = {field: Path(source).name for field, source in sources.items() if source and not is_hub_name(source)}
    return serialize_config(config) | file_names


def write_model(file: Path, model: TrainedModel, **header_fields: Any) -> None:
    """Write a full model atomically, with its config and any JSON-serializable `header_fields` in the header."""
    _write_safetensors(file, model.weights, {"config": serialize_public_config(model.config), **header_fields})


def write_backbone(file: Path, name: str, weights: Weights) -> None:
    """Write a backbone's weights atomically, with its `name` in the header."""
    _write_safetensors(file, weights, {"backbone": name})


def read_weights_file(file: Path) -> WeightsFile:
    """Return the tensors of a native or PyTorch weights file, and its header if it has one."""
    header = read_header(file) if file.is_file() else None
    return WeightsFile(read_tensors(file, keep_keys=header is not None), header)


def read_header(file: Path) -> dict[str, Any] | None:
    """Return the header of a native file, with its config migrated to the current format; None for other files."""
    return _parse_header(read_metadata(file).get(METADATA_KEY), file)


def read_pth_header(file: Path) -> dict[str, Any] | None:
    """Return the header of a `.pth` file that this package wrote for a full model; None for other files."""
    return _parse_header(read_pth_metadata(file).get(METADATA_KEY), file)


def encode_header(header: dict[str, Any]) -> dict[str, str]:
    """Return the metadata that stores `header` and the format version in a weights file."""
    return {METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, **header})}


def _parse_header(text: str | None, file: Path) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        header = dict(json.loads(text))
        check_format_version(header.get("format_version"), FORMAT_VERSION, file)
        return header if "backbone" in header else header | {"config": migrate_config(header["config"])}
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"The metadata of {file} is corrupt ({error!r}). Copy or download the file again.") from None


def _write_safetensors(file: Path, weights: Weights, header: dict[str, Any]) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in weights.items()}
    with write_atomically(file) as temporary_file:
        # `save_file` would ignore the umask and make the file readable only by its owner.
        temporary_file.write_bytes(safetensors.numpy.save(arrays, encode_header(header)))
