"""Pretrained backbone weights, from a file or the Hugging Face Hub, and models stored as updates to them."""

import zlib

import numpy as np
from msgspec.structs import replace

from msrnet_jax.config.build import get_abstract_model, get_backbone
from msrnet_jax.config.schema import Config
from msrnet_jax.errors import InputError
from msrnet_jax.models.abstract import Weights
from msrnet_jax.models.catalog import PRETRAINED_WEIGHTS
from msrnet_jax.models.layout import BACKBONE_PREFIX
from msrnet_jax.weights.from_pytorch import FULL_MODEL_HINT, import_backbone
from msrnet_jax.weights.hub import fetch_weights_file, get_hub_url
from msrnet_jax.weights.stored import read_weights_file

OFFLINE_HINT = "Pass a file with --backbone-weights FILE, or use random initialization with --backbone-weights none."


def load_pretrained_backbone(config: Config, hint: str = OFFLINE_HINT) -> Weights:
    """Load the weights that `config.backbone_weights` selects.

    Args:
        config: The config of the full model.
        hint: Appended to the error message if the file cannot be found or downloaded.

    Returns:
        The backbone's weights, named as in the full model. Empty if `config.backbone_weights` is "none".
    """
    name = config.model.backbone_name
    source = config.backbone_weights
    if source == "none":
        return {}
    backbone = get_backbone(get_abstract_model(config.model).module)
    if source == "imagenet":
        source = PRETRAINED_WEIGHTS.get(name) or ""
        if not source:
            raise InputError(f"No ImageNet weights are known for the backbone {name}. {OFFLINE_HINT}")
    try:
        file = fetch_weights_file(source)
    except InputError as error:
        raise InputError(f"{error}\n{hint}") from None

    weights, header = read_weights_file(file)
    if header is None:
        weights = import_backbone(weights, name, backbone, source)
    elif "backbone" not in header:
        raise InputError(f"{source} contains a full model, but --backbone-weights takes a backbone. {FULL_MODEL_HINT}")
    elif header["backbone"] != name:
        raise InputError(
            f"{source} contains the backbone {header['backbone']}, but model.backbone is {name}. "
            "Change --backbone-weights or --config."
        )
    return {BACKBONE_PREFIX + key: array for key, array in weights.items()}


def compute_base_checksum(base: Weights) -> int:
    """Return the CRC-32 of the CRC-32s of the arrays in `base`, sorted by name."""
    array_checksums = np.array([zlib.crc32(base[name].data) for name in sorted(base)], "<u4")
    return zlib.crc32(array_checksums.data)


def apply_weight_delta(updates: Weights, checksum: int, config: Config) -> Weights:
    """Return the weights of a full model: the pretrained backbone's, overwritten and extended by `updates`.

    Args:
        updates: The arrays that `write_weight_delta` stored.
        checksum: The expected `compute_base_checksum` of the pretrained backbone.
        config: The model's config. Its `backbone_weights` may name a local copy of the backbone.
    """
    hub_name = PRETRAINED_WEIGHTS.get(config.model.backbone_name) or ""
    hint = (
        "This model requires a one-time download of its pretrained backbone. Without network access, download "
        f"{get_hub_url(hub_name)} on another machine and pass it with --backbone-weights FILE, or in Python with "
        "backbone_weights=FILE."
    )
    source = "imagenet" if config.backbone_weights == "none" else config.backbone_weights
    base = load_pretrained_backbone(replace(config, backbone_weights=source), hint)
    if compute_base_checksum(base) != checksum:
        raise InputError(
            f"Checksum mismatch: backbone_weights={source} has other values than the backbone that this model was "
            f"trained on. {hint}"
        )
    return base | {name: np.asarray(array, np.float32) for name, array in updates.items()}
