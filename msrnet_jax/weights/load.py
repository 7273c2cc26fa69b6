"""Loading of a model from any weights source: a name, a run directory, a native file or a PyTorch file."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from msrnet_jax.config import PRESETS, Config, ConfigSource, Overrides, resolve_config
from msrnet_jax.config.build import get_abstract_model, get_trainable_model
from msrnet_jax.config.resolve import validate_config
from msrnet_jax.config.serialization import diff_configs, get_config_fields, get_model_fields
from msrnet_jax.errors import InputError, format_list
from msrnet_jax.files import Location
from msrnet_jax.fingerprint import is_external
from msrnet_jax.models.abstract import Weights, get_weights
from msrnet_jax.models.family import ModelConfig
from msrnet_jax.models.layout import Mismatch, get_shapes
from msrnet_jax.models.lora import LORA_SUFFIXES
from msrnet_jax.runs.directory import RunDirectory
from msrnet_jax.weights.from_pytorch import (
    MismatchError,
    check_finite,
    import_checkpoint,
    import_partial_checkpoint,
    make_missing_config_error,
)
from msrnet_jax.weights.hub import find_weights
from msrnet_jax.weights.pretrained import apply_weight_delta
from msrnet_jax.weights.stored import TrainedModel, read_header, read_pth_header, read_weights_file
from msrnet_jax.weights.tensor_files import read_tensors

log = logging.getLogger(__name__)


def load_trained_model(
    source: Location, config: ConfigSource | None = None, overrides: Overrides | None = None
) -> TrainedModel:
    """Load the config and the weights of a model.

    Args:
        source: A weights file, a run directory, a packaged model's name or a Hugging Face Hub name.
        config: Required for a PyTorch file that stores no config. For all other weights it only supplies custom code,
            and the stored values take precedence over its own.
        overrides: Config fields to change, by dotted name.

    Raises:
        InputError: If `source` cannot be read, or does not match `config`.
    """
    path = find_weights(source)
    stored_fields = read_stored_config(path)
    resolved_config = _resolve_config(path, stored_fields, config, overrides or {})
    weights = read_weights(path, resolved_config)
    if stored_fields is None and "image_size" not in (overrides or {}):
        log.warning(
            f"{source} does not record its training image size. Assuming {resolved_config.image_size}; "
            "set --config.image_size to use another size."
        )
    return TrainedModel(resolved_config, weights)


def resolve_trained_config(
    source: Location, config: ConfigSource | None = None, overrides: Overrides | None = None
) -> Config:
    """Return the config that `load_trained_model` returns for the same arguments, without loading the weights."""
    path = find_weights(source)
    return _resolve_config(path, read_stored_config(path), config, overrides or {})


def infer_stored_config(file: Path, model: ModelConfig) -> dict[str, Any]:
    """Return the argument of `Config.pin_shapes` for a PyTorch `file`, which stores no config."""
    return {"model": model.infer_stored_fields(lambda: read_tensors(file))}


def read_stored_config(source: Path) -> dict[str, Any] | None:
    """Return the config fields stored in a run directory or a weights file, or None if it stores none."""
    if source.is_dir():
        return RunDirectory(source).read_config()
    header = read_header(source) or read_pth_header(source)
    if header is not None and "config" not in header:
        raise InputError(
            f"{source} contains only the backbone {header['backbone']}. Pass it with --backbone-weights instead."
        )
    return None if header is None else header["config"]


def read_weights(source: Path, config: Config) -> Weights:
    """Return all weights of the model that `config` describes, including any stored LoRA factors.

    Args:
        source: A run directory, a native file or a PyTorch file.
        config: The config that the weights must match.

    Raises:
        MismatchError: If a name or shape does not match `config`.
        InputError: If `source` cannot be read, or a value is not finite.
    """
    weights, is_pytorch = _read_source(source, config, config)
    if is_pytorch:
        return import_checkpoint(weights, config, source)
    mismatch = _find_mismatch(weights, config)
    if mismatch.size:
        raise MismatchError(f"{source} does not match the config ({config.name}).{mismatch}")
    return check_finite(weights, source)


def read_partial_weights(source: Path, config: Config) -> tuple[Weights, Mismatch]:
    """Return the weights in `source` whose names and shapes the model of `config` has, and the differences.

    LoRA factors are returned with their kernels. The arguments are those of `read_weights`.
    """
    weights, is_pytorch = _read_source(source, config, None)
    if is_pytorch:
        return import_partial_checkpoint(weights, config, source)
    shapes = get_abstract_model(config.model).shapes
    matching = {name: array for name, array in weights.items() if shapes.get(name) == array.shape}
    lora_names = (name for name in weights if name.endswith(LORA_SUFFIXES))
    matching |= {name: weights[name] for name in lora_names if f"{name.rpartition('.')[0]}.kernel" in matching}
    return check_finite(matching, source), _find_mismatch(weights, config)


def _read_source(source: Path, config: Config, checkpoint_config: Config | None) -> tuple[Weights, bool]:
    """Return the tensors in `source`, and whether they have PyTorch's layout. See `_read_run_weights` for a run."""
    if source.is_dir():
        return _read_run_weights(RunDirectory(source), checkpoint_config), False
    weights, header = read_weights_file(source)
    if header is not None and "base_checksum" in header:
        weights = _restore_backbone(weights, header, config)
    return weights, header is None


def _restore_backbone(updates: Weights, header: dict[str, Any], config: Config) -> Weights:
    """Apply a weight delta to the backbone that it was stored for, which may not be that of `config`."""
    name = header["config"]["model"]["backbone"]
    if name != config.model.backbone_name:
        config = next((preset for preset in PRESETS.values() if preset.model.backbone == name), config)
    return apply_weight_delta(updates, header["base_checksum"], config)


def _find_mismatch(weights: Weights, config: Config) -> Mismatch:
    without_lora = {name: array for name, array in weights.items() if not name.endswith(LORA_SUFFIXES)}
    return Mismatch.from_shapes(get_abstract_model(config.model).shapes, get_shapes(without_lora))


def _resolve_config(
    path: Path, stored_fields: dict[str, Any] | None, config: ConfigSource | None, overrides: Overrides
) -> Config:
    requested_config = None if config is None else resolve_config(config, overrides)
    if stored_fields is None:
        if requested_config is None:
            raise make_missing_config_error(read_tensors(path), path)
        return requested_config.pin_shapes(infer_stored_config(path, requested_config.model))
    if requested_config is not None:
        stored_fields["model"] = _add_custom_code(stored_fields, requested_config, overrides, path)
    # The choice of op implementations applied only to the machine that trained the model.
    stored_fields["run"] |= {"plain_forms": (), "fast_forms": ()}
    return resolve_config(validate_config(stored_fields), overrides)


def _add_custom_code(
    stored_fields: dict[str, Any], config: Config, overridden_names: Collection[str], source: Location
) -> dict[str, Any]:
    """Return the stored `model` section, with each name of custom code replaced by that code from `config`.

    A field that the model's class gained after training is omitted, so that it has its default value.

    Raises:
        InputError: If `config` has another architecture, or lacks a stored field or the code that one names.
    """
    config = config.pin_shapes(stored_fields)
    stored, requested = stored_fields["model"], get_model_fields(config.model)
    differences = {
        name.split(".")[1]: difference
        for name, difference in diff_configs(stored_fields, config).items()
        if name.startswith("model.") and name not in overridden_names
    }
    conflicts = [
        difference
        for name, difference in differences.items()
        if name == "architecture" or name not in requested or is_external(stored.get(name))
    ]
    if conflicts:
        raise InputError(
            f"{source} contains a different model than --config describes. Pass the config that it was trained "
            f"with. These fields differ:{format_list(conflicts)}"
        )
    if differences:
        log.info(f"Using the values that {source} stores for {', '.join(f'model.{name}' for name in differences)}.")
    # JSON has no tuples, and a config must be hashable.
    restored = {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
    return restored | {name: value for name, value in requested.items() if name not in differences}


def _read_run_weights(run: RunDirectory, config: Config | None) -> Weights:
    """Return the run's best weights, or else its final weights, or else those of its latest checkpoint.

    A checkpoint is checked against the model of `config`. If that is None, it is restored with its stored shapes.
    """
    candidates = ((run.best_weights, "best weights on the validation data"), (run.final_weights, "final weights"))
    for file, description in candidates:
        if file.exists():
            try:
                weights, header = read_weights_file(file)
            except InputError as error:
                raise InputError(
                    f"{error} Move the file out of the run directory to load the run's next best weights."
                ) from None
            log.info(f"Using the run's {description}, from step {(header or {}).get('step')}.")
            return weights
    from msrnet_jax.runs import checkpoints  # Orbax is slow to import.

    if not checkpoints.list_checkpoint_steps(run.checkpoints):
        raise InputError(f"The run in {run} has not saved any weights yet. Wait for its first checkpoint.")
    stored_fields = run.read_config()
    target: dict[str, Any] = {"weights": None}
    if config:
        training_config = validate_config(stored_fields | {"model": get_config_fields(config)["model"]})
        target["weights"] = get_weights(get_trainable_model(training_config).module)
    if stored_fields["train"]["ema"]:
        target["ema"] = None
    parts = checkpoints.restore_latest_checkpoint(run.checkpoints, target)
    log.info("The run has not finished. Using its last checkpoint.")
    return parts["weights"] | parts.get("ema", {})
