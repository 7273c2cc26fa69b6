"""The built-in model families and their presets, which are configs named `<model>_<backbone>`."""

from importlib import import_module
from typing import Any

from msgspec.structs import replace

from msrnet_jax import models
from msrnet_jax.config.schema import Config, RunConfig, TrainConfig
from msrnet_jax.models.catalog import PRETRAINED_WEIGHTS
from msrnet_jax.models.family import ModelConfig


def _import_config_class(family: str) -> type[ModelConfig]:
    module = import_module(f"{models.__name__}.{family}.config")
    (config_class,) = (cls for cls in ModelConfig.__subclasses__() if cls.__module__ == module.__name__)
    return config_class


def _make_preset(name: str, backbone: str, fields: dict[str, Any]) -> Config:
    fields = {"name": name, "backbone_weights": "imagenet" if PRETRAINED_WEIGHTS[backbone] else "none", **fields}
    fields["train"] = TrainConfig(**fields.get("train", {}))
    return Config(**fields)


FAMILIES = {family: _import_config_class(family) for family in models.FAMILIES}
"""The config class of each built-in family."""
AUGMENTATIONS = {**{name: family.augmentation for name, family in FAMILIES.items()}, "none": ModelConfig.augmentation}
"""For each built-in value of `train.augmentation`, a function that imports and returns the augmentation."""
PRESETS: dict[str, Config] = {
    f"{model}_{backbone}": _make_preset(f"{model}_{backbone}", backbone, fields)
    for backbone in PRETRAINED_WEIGHTS
    for family in FAMILIES.values()
    for model, fields in family.presets(backbone).items()
}


def find_preset_name(model: ModelConfig) -> str | None:
    """Return the name of the preset that computes the same function as `model`, or None, as for an ablation."""
    return next((name for name, preset in PRESETS.items() if not preset.model.get_differing_fields(model)), None)


def apply_fine_tuning_recipe(config: Config) -> Config:
    """Return `config` with a short training recipe for a small dataset.

    Its length is set in steps, because an epoch may have only a few.
    """
    train = replace(config.train, steps=1000, batch_size=4, schedule="step", best_by="dice")
    return replace(config, train=train, run=RunConfig(validate_every=100, checkpoint_every=100))


def make_fine_tuning_config(stored: Config) -> Config:
    """Return the default config for fine-tuning weights that were saved with the config `stored`.

    The model and the image size come from `stored`. The recipe is the fine-tuning version of the closest preset's,
    not of the one that trained the weights, unless the family has no presets.
    """
    family_presets = (preset for preset in PRESETS.values() if type(preset.model) is type(stored.model))
    closest = min(family_presets, key=lambda x: len(x.model.get_differing_fields(stored.model)), default=stored)
    kept_fields = {name: getattr(stored, name) for name in ("name", "model", "image_size", "zoom", "zoom_scale")}
    train = closest.train
    if train.lora_rank and stored.train.lora_rank:  # The stored factors can then continue to train.
        train = replace(train, lora_rank=stored.train.lora_rank, frozen_layers=stored.train.frozen_layers)
    config = Config(**kept_fields, train=train)
    return apply_fine_tuning_recipe(config)
