"""Files for sharing a model: updates to a pretrained backbone, and a directory for the Hugging Face Hub."""

import logging
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from msrnet_jax.config.sources import find_config_file, list_custom_code
from msrnet_jax.errors import InputError
from msrnet_jax.files import reserve_outputs, write_atomically, write_text
from msrnet_jax.weights.model_card import render_model_card
from msrnet_jax.weights.pretrained import compute_base_checksum, load_pretrained_backbone
from msrnet_jax.weights.stored import TrainedModel, write_model

log = logging.getLogger(__name__)

HUB_FILES = ("model.safetensors", "README.md")
CODE_DIRECTORY = "code"


def write_weight_delta(file: Path, model: TrainedModel) -> None:
    """Write only the weights that differ from the default pretrained backbone, with matrices in float16.

    The file of a model trained with LoRA takes a few megabytes. `apply_weight_delta` restores the full model.
    """
    config = replace(model.config, backbone_weights="imagenet", init=None, init_partial=False)
    base = load_pretrained_backbone(config)
    updates = {
        name: array
        for name, array in model.weights.items()
        if name not in base or not np.array_equal(array, base[name])
    }
    if updates.keys() >= base.keys():
        raise InputError(
            "--updates-only has nothing to omit: every backbone weight differs from its pretrained value. "
            "Convert the model without --updates-only."
        )
    # Vectors stay in float32: they are small, and a variance may be outside the range of float16.
    updates = {name: array.astype(np.float16) if array.ndim > 1 else array for name, array in updates.items()}
    write_model(file, TrainedModel(config, updates), base_checksum=compute_base_checksum(base))


def write_hub_directory(directory: Path, model: TrainedModel, overwrite: bool = False) -> None:
    """Write `HUB_FILES`, the weights and a model card, to `directory` for upload to the Hugging Face Hub.

    The config file of a custom model is copied to `CODE_DIRECTORY`, with the modules that it imports from its own
    directory. `overwrite` allows replacing different files there. The caller must reserve `HUB_FILES`.
    """
    config_source, copies = None, {}
    if file := find_config_file(model.config.model):
        config_source = f"{CODE_DIRECTORY}/{file.path.name}" + (f":{file.variant}" if file.variant else "")
        for source in file.list_source_files():
            destination = directory / CODE_DIRECTORY / source.relative_to(file.path.parent)
            if not destination.is_file() or destination.read_bytes() != source.read_bytes():
                copies[destination] = source
    elif list_custom_code(model.config.model):
        log.warning(
            "The model's custom code does not come from a config file, so it is not saved. Add a config file that "
            f"defines it as {directory / CODE_DIRECTORY / 'config.py'}."
        )
    weights_name, model_card_name = HUB_FILES
    model_card = render_model_card(model, directory.absolute().name, config_source)
    with reserve_outputs(list(copies), overwrite):
        write_model(directory / weights_name, model)
        for destination, source in copies.items():
            with write_atomically(destination) as temporary_file:
                temporary_file.write_bytes(source.read_bytes())
        write_text(directory / model_card_name, model_card)
