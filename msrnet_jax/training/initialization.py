"""Resolution of a run's config, and creation of its initial weights."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

from msgspec.structs import replace

from msrnet_jax import distributed
from msrnet_jax.config import Config, ConfigSource, Overrides, resolve_config
from msrnet_jax.config.build import get_trainable_model
from msrnet_jax.config.presets import make_fine_tuning_config
from msrnet_jax.config.resolve import validate_config
from msrnet_jax.config.serialization import diff_configs, flatten_fields, get_config_fields
from msrnet_jax.errors import InputError, format_list
from msrnet_jax.fingerprint import is_external
from msrnet_jax.models.abstract import Weights
from msrnet_jax.models.family import make_missing_code_error
from msrnet_jax.models.lora import LORA_SUFFIXES, merge_lora
from msrnet_jax.runs.directory import RunDirectory
from msrnet_jax.training.recipe import get_recipe, get_trainable_names
from msrnet_jax.weights.from_pytorch import MismatchError
from msrnet_jax.weights.hub import find_weights
from msrnet_jax.weights.lineage import resolve_lineage
from msrnet_jax.weights.load import infer_stored_config, read_partial_weights, read_stored_config, read_weights
from msrnet_jax.weights.pretrained import load_pretrained_backbone

log = logging.getLogger(__name__)

LINEAGE_FIELDS = ("license", "base_model")
MAX_LISTED_MODULES = 40


def resolve_run_config(source: ConfigSource | None, overrides: Overrides, directory: RunDirectory) -> Config:
    """Return the complete config of a run. Every host must call this.

    Fields that `source` leaves unspecified come from the run in `directory` if it has started, and otherwise from the
    config stored with the `init` weights. If `source` is None, the result is a fine-tuning config for that model.

    Raises:
        InputError: No config can be derived, or the config refers to custom code that was not supplied.
    """
    config = None if source is None else resolve_config(source, overrides)
    init = config.init if config else overrides.get("init")

    def read_stored_configs() -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        if directory.metadata_file.exists() and directory.has_started():
            return directory.read_config(), None
        return None, read_stored_config(find_weights(init)) if init else None

    run_fields, init_fields = distributed.run_on_main_host(read_stored_configs)
    stored_fields = run_fields or init_fields
    if config is None:
        if not init:
            raise InputError("Training requires --config, or --init with weights to fine-tune.")
        if not stored_fields:
            raise InputError(
                f"--init {init} is a PyTorch file, which does not record its model or image size. It needs --config."
            )
        config = resolve_config(make_fine_tuning_config(validate_config(stored_fields)), overrides)
    if config.init_partial and not init:
        raise InputError("--init-partial requires --init, the weights to load in part.")
    if run_fields:
        lineage = {name: getattr(config, name) or run_fields[name] for name in LINEAGE_FIELDS}
    else:  # Only the main host can tell a local path from a Hub name.
        lineage = distributed.run_on_main_host(partial(resolve_lineage, config, init_fields))
    config = replace(config, **lineage)
    if init and not stored_fields:
        model_config = config.model
        stored_fields = distributed.run_on_main_host(lambda: infer_stored_config(find_weights(init), model_config))
    config = config.pin_shapes(stored=stored_fields)
    if init_fields:
        _warn_about_model_changes(init_fields, config)
    for name, value in flatten_fields(get_config_fields(config)).items():
        if is_external(value):
            raise make_missing_code_error(f"{name}, {value},")
    if config.train.split_seed is None:
        split_seed = run_fields["train"]["split_seed"] if run_fields else 0
        config = replace(config, train=replace(config.train, split_seed=split_seed))
    return config


def make_initial_weights(config: Config) -> Weights:
    """Return all weights of the model: those of `config.init` or the pretrained backbone, and random ones otherwise."""
    model = get_trainable_model(config)
    if config.init is None:
        loaded = load_pretrained_backbone(config)  # Before the random initialization, because loading can fail.
    else:
        loaded = _load_partial(config.init, config) if config.init_partial else _load_complete(config.init, config)
        # Stored LoRA factors continue to train if the model has all of them in the same shapes. If not, merge them.
        if any(model.shapes.get(name) != x.shape for name, x in loaded.items() if name.endswith(LORA_SUFFIXES)):
            loaded = merge_lora(loaded)
    return loaded if loaded.keys() == model.shapes.keys() else model.initialize(config.seed) | loaded


def _load_complete(source: str, config: Config) -> Weights:
    try:
        return read_weights(find_weights(source), config)
    except MismatchError as error:
        raise InputError(
            f"{error}\nTo load the tensors that match and initialize the others, pass --init-partial."
        ) from None


def _load_partial(source: str, config: Config) -> Weights:
    """Return the weights in `source` that match the model, and log those that are new or unused."""
    loaded, mismatch = read_partial_weights(find_weights(source), config)
    if not loaded:
        raise InputError(f"No tensor of {source} matches the config ({config.name}). Check --init.{mismatch}")
    model = get_trainable_model(config)
    if frozen_names := set(model.parameters) - set(get_trainable_names(get_recipe(config), model)) - loaded.keys():
        raise InputError(
            f"These tensors are not in {source}, and would keep their random values because they are frozen:"
            f"{format_list(_group_by_module(sorted(frozen_names)))}\nMove them out of the backbone, or train it with "
            "--config.train.lora_rank=None --config.train.freeze=never --config.train.frozen_layers=0."
        )
    sections = {
        "new": _group_by_module(mismatch.missing),
        "unused": _group_by_module(mismatch.unexpected),
        "of another shape, and are initialized like new ones": mismatch.wrong_shape,
    }
    details = "".join(
        f"\n{len(names)} are {label}:{format_list(lines, MAX_LISTED_MODULES)}"
        for names, (label, lines) in zip(mismatch, sections.items(), strict=True)
        if names
    )
    log.info(f"Loaded {len(loaded)} tensors from {source}.{details}")
    return loaded


def _group_by_module(names: Iterable[str]) -> list[str]:
    """Return one line per module, such as `head: bias, kernel`, for the dotted `names` of tensors."""
    leaves = defaultdict(list)
    for name in names:
        module, _, leaf = name.rpartition(".")
        leaves[module or "(model)"].append(leaf)
    return [f"{module}: {', '.join(module_leaves)}" for module, module_leaves in leaves.items()]


def _warn_about_model_changes(stored_fields: dict[str, Any], config: Config) -> None:
    """Log the fields that make `config` compute different outputs from the same weights."""
    ignored_names = [f"model.{name}" for name in config.model.training_only_fields]
    if config.init_partial:  # Another class and its new fields are then expected.
        new_fields = set(config.model.__struct_fields__) - stored_fields["model"].keys()
        ignored_names += [f"model.{name}" for name in ("architecture", *new_fields)]
    changes = [
        line
        for name, line in diff_configs(stored_fields, config).items()
        if name.startswith(("model.", "image_size")) and name not in ignored_names
    ]
    if changes:
        log.warning(
            f"This config differs from the one stored with {config.init}, so the same weights will give "
            f"different outputs:{format_list(changes, 20)}"
        )
