"""Conversion of a full model or a backbone between native files and PyTorch state dicts.

A converted state dict loads in PyTorch with `strict=True`.
"""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from msrnet_jax.config import Config, Overrides
from msrnet_jax.config.build import get_abstract_backbone, get_abstract_model, get_model_layout
from msrnet_jax.config.presets import find_preset_name
from msrnet_jax.config.sources import list_custom_code
from msrnet_jax.errors import InputError, check_extra_installed
from msrnet_jax.files import write_atomically
from msrnet_jax.models.abstract import Weights
from msrnet_jax.models.layout import Layout, Tensors
from msrnet_jax.models.lora import merge_lora
from msrnet_jax.weights.from_pytorch import describe_checkpoint, detect_models, find_closest_backbone, import_backbone
from msrnet_jax.weights.hub import find_weights
from msrnet_jax.weights.load import load_trained_model
from msrnet_jax.weights.matching import match_layout
from msrnet_jax.weights.sharing import write_weight_delta
from msrnet_jax.weights.stored import (
    TrainedModel,
    encode_header,
    read_pth_header,
    read_weights_file,
    serialize_public_config,
    write_backbone,
    write_model,
)

OUTPUT_SUFFIXES = (".safetensors", ".pth")


def convert_weights(
    source: str, destination: Path, config: Config | None, overrides: Overrides, force: bool, updates_only: bool
) -> str:
    """Convert the model or backbone in `source` to the format that the suffix of `destination` selects.

    Args:
        source: A weights file, a run directory, a packaged model's name or a Hugging Face Hub name.
        destination: The output file, with one of `OUTPUT_SUFFIXES`.
        config: The model's config. Required for custom code, and for a PyTorch checkpoint that stores no config.
        overrides: Config fields to change, by dotted name.
        force: Whether to write a `.pth` file that matches none of the authors' releases.
        updates_only: Whether to write only the weights that differ from the pretrained backbone.

    Returns:
        A description of the converted weights, for display.
    """
    path = find_weights(source)
    tensors, header = ({}, {"config": None}) if path.is_dir() else read_weights_file(path)
    header = header or read_pth_header(path)
    if overrides and not config and not header:
        raise InputError(
            f"--config.{next(iter(overrides))} requires --config, because {source} does not store a config."
        )
    is_full_model = "config" in header if header else bool(detect_models(tensors)) or _is_custom_model(tensors, config)
    if is_full_model:
        model = load_trained_model(path, config, overrides)
        if not updates_only:
            return save_model(destination, model, force)
        write_weight_delta(destination, model)
        return f"{model.config}, as updates to its backbone"

    if header:
        name, weights = header["backbone"], tensors
    else:
        name = _identify_backbone(tensors, config, source)
        weights = import_backbone(tensors, name, get_abstract_backbone(name).module, source)
    if destination.suffix != ".pth":
        write_backbone(destination, name, weights)
        return f"the backbone {name}"
    layout = get_abstract_backbone(name).module.pytorch_layouts()[0]
    _write_pth(destination, layout, weights, {})
    return f"the backbone {name}, in the {layout.name} layout"


def check_output_suffix(file: Path) -> Path:
    """Return `file`, or raise `InputError` if its suffix is not in `OUTPUT_SUFFIXES`."""
    if file.suffix not in OUTPUT_SUFFIXES:
        raise InputError(f"The output file {file} must end in .safetensors (for JAX) or .pth (for PyTorch).")
    return file


def save_model(file: Path, model: TrainedModel, force: bool = False) -> str:
    """Write a full model as a PyTorch state dict if `file` ends in `.pth`, otherwise in the native format.

    Returns:
        A description of the model, for display.

    Raises:
        InputError: If the `.pth` file would match none of the authors' releases and `force` is false.
    """
    config = model.config
    if file.suffix != ".pth":
        write_model(file, model)
        return str(config)
    preset_name = find_preset_name(config.model) or ""
    release = config.model.releases.get(preset_name.removesuffix(f"_{config.model.backbone}"))
    if release is None and config.model.releases and not (force or config.model.has_custom_pytorch_module):
        raise InputError(
            f"This {config.name} matches none of the authors' releases: their code would either reject these "
            "weights or load them and compute different outputs. Pass --force to write the file anyway."
        )
    metadata = encode_header({"config": serialize_public_config(config)})
    _write_pth(file, get_model_layout(config.model), merge_lora(model.weights), metadata)
    return f"{config}, for {release}" if release else str(config)


def _is_custom_model(tensors: Tensors, config: Config | None) -> bool:
    """Return whether `config` describes a custom model, and `tensors` has more than half of that model's keys."""
    if not (config and list_custom_code(config.model)):
        return False
    shapes = get_abstract_model(config.model).shapes
    return len(match_layout(get_model_layout(config.model), shapes, tensors).mismatch.missing) < len(shapes) / 2


def _identify_backbone(tensors: Tensors, config: Config | None, source: str) -> str:
    if config and isinstance(config.model.backbone, str):
        return config.model.backbone
    if match := find_closest_backbone(tensors):
        return match.backbone
    raise InputError(f"Cannot convert {source}. {describe_checkpoint(tensors)}")


def _write_pth(file: Path, layout: Layout, weights: Weights, metadata: dict[str, str]) -> None:
    """Write a state dict, with placeholders for the tensors that only the PyTorch model has.

    `metadata` is stored where PyTorch keeps the root module's, so it adds no key that strict loading would reject.
    """
    check_extra_installed("torch", f"Writing {file}", "torch")
    import torch

    tensors = layout.to_pytorch({name: np.asarray(array) for name, array in weights.items()})
    for key, shape in layout.get_unused_shapes().items():
        default_value = 1 if key.endswith("running_var") else 0
        tensors[key] = np.full(shape, layout.spare_values.get(key, default_value), np.float32)
    norm_prefixes = [key.removesuffix("running_var") for key in tensors if key.endswith("running_var")]
    tensors |= {f"{prefix}num_batches_tracked": np.zeros((), np.int64) for prefix in norm_prefixes}
    state_dict: Any = OrderedDict((key, torch.from_numpy(np.array(array, order="C"))) for key, array in tensors.items())
    state_dict._metadata = {"": metadata}
    with write_atomically(file) as temporary_file, temporary_file.open("wb") as stream:
        torch.save(state_dict, stream)
