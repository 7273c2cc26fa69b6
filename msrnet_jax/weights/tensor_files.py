"""Readers for `.safetensors` and `.pth` files that never execute code from the file."""

import argparse
import json
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Registers the bfloat16 dtype with NumPy; some checkpoints use it.
import numpy as np
import safetensors

from msrnet_jax.errors import InputError, check_extra_installed
from msrnet_jax.files import open_local_copy
from msrnet_jax.models.layout import Tensors
from msrnet_jax.weights.hub import EXPORT_SUFFIXES
from msrnet_jax.weights.hub_cache import check_hub_digest

SAFETENSORS_SUFFIX = ".safetensors"
MAX_HEADER_BYTES = 100_000_000
STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net", "network")
"""The keys under which training scripts nest a state dict."""
WRAPPER_SEGMENTS = re.compile(r"(?<![^.])(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.|(?<=\.)module\.")
"""The key segments that `torch.compile`, FSDP, activation checkpointing and `DataParallel` add around a submodule."""
WRAPPER_NAMES = ("model", "net", "module")
"""The usual names of the attribute that holds the network in a wrapper, such as Lightning's or `DataParallel`."""
NON_WEIGHTS_SIGNATURES = {
    b"version https://git-lfs": "is a Git LFS pointer, not a weights file. Run `git lfs pull` to download the weights",
    b"<!doctype": "is a web page, not a weights file. Download it again",
    b"<html": "is a web page, not a weights file. Download it again",
}
"""The lowercase first bytes of common failed downloads, each with its error message."""


def read_metadata(file: Path) -> dict[str, str]:
    """Return the metadata of a safetensors file, or an empty dict for another format.

    Only the header is read, so a file in a bucket is not downloaded in full.
    """
    if file.suffix != SAFETENSORS_SUFFIX:
        return {}
    _check_signature(file)
    with file.open("rb") as stream:
        try:
            header_bytes = min(int.from_bytes(stream.read(8), "little"), MAX_HEADER_BYTES)
            return json.loads(stream.read(header_bytes)).get("__metadata__") or {}
        except (ValueError, AttributeError):
            raise InputError(f"{file} is truncated, or is not a valid safetensors file.") from None


def read_pth_metadata(file: Path) -> Mapping[str, Any]:
    """Return the root module's metadata in the state dict of a `.pth` file, or an empty dict for another format."""
    if file.suffix == SAFETENSORS_SUFFIX or not file.is_file():
        return {}
    check_hub_digest(file)
    _check_signature(file)
    return (getattr(_load_state_dict(file, "meta"), "_metadata", None) or {}).get("", {})


def read_tensors(file: Path, keep_keys: bool = False) -> Tensors:
    """Return the state dict in `file` as NumPy arrays.

    The nesting that wrappers add is removed, and so are their key segments unless `keep_keys` is true.
    """
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    check_hub_digest(file)
    _check_signature(file)
    tensors = _read_safetensors(file) if file.suffix == SAFETENSORS_SUFFIX else _read_pth(file)
    if keep_keys:
        return tensors
    tensors = {WRAPPER_SEGMENTS.sub("", key): tensor for key, tensor in tensors.items()}
    while any(tensors and all(key.startswith(f"{name}.") for key in tensors) for name in WRAPPER_NAMES):
        tensors = {key.partition(".")[2]: tensor for key, tensor in tensors.items()}
    return tensors


def _check_signature(file: Path) -> None:
    if file.suffix in EXPORT_SUFFIXES:
        raise InputError(f"{file} is an exported graph, which has no trainable weights. Pass the original weights.")
    with file.open("rb") as stream:
        first_bytes = stream.read(64).lstrip().lower()
    for signature, message in NON_WEIGHTS_SIGNATURES.items():
        if first_bytes.startswith(signature):
            raise InputError(f"{file} {message}.")


def _read_safetensors(file: Path) -> Tensors:
    try:
        with open_local_copy(file) as local_file, safetensors.safe_open(local_file, "numpy") as reader:
            return {key: reader.get_tensor(key) for key in reader.offset_keys()}
    except safetensors.SafetensorError as error:
        raise InputError(f"{file} is truncated, or is not a valid safetensors file: {error}.") from None


def _read_pth(file: Path) -> Tensors:
    return {str(key): tensor.detach().float().numpy() for key, tensor in _load_state_dict(file, "cpu").items()}


def _load_state_dict(file: Path, device: str) -> Mapping[Any, Any]:
    check_extra_installed("torch", f"Reading {file}", "torch")
    import torch

    try:
        with open_local_copy(file) as local_file, torch.serialization.safe_globals(_get_safe_globals()):
            content = torch.load(local_file, map_location=device, weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{file} cannot be loaded with weights_only=True. If it contains Python objects, unpickling it could run "
            "code. If you trust the file, load it in PyTorch and save only its state dict."
        ) from None
    except Exception as error:  # The exception type depends on which bytes are corrupt.
        raise InputError(f"{file} is corrupt, or is not a PyTorch file: {error!r}.") from None
    for key in STATE_DICT_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping) or not all(map(torch.is_tensor, content.values())):
        raise InputError(
            f"{file} contains no state dict, either at the top level or under one of the keys "
            f"{', '.join(STATE_DICT_KEYS)}. Save it with torch.save(model.state_dict(), FILE)."
        )
    return content


def _get_safe_globals() -> list[Any]:
    """Return the harmless types that training scripts pickle with weights: NumPy scalars and parsed arguments."""
    scalar_constructor = np.float64(0).__reduce__()[0]
    numpy_1_alias = (scalar_constructor, "numpy.core.multiarray.scalar")
    dtype_classes = [type(np.dtype(code)) for code in "?bBhHiIlLefd"]
    return [scalar_constructor, numpy_1_alias, np.dtype, *dtype_classes, argparse.Namespace]
