"""Resolution of a preset name or a config file, with overrides, to a validated `Config`."""

import functools
import inspect
import re
import runpy
import sys
from collections.abc import Collection, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
from ml_collections import ConfigDict

from msrnet_jax.config.presets import AUGMENTATIONS, FAMILIES, PRESETS, apply_fine_tuning_recipe
from msrnet_jax.config.schema import BUILT_IN_CHOICES, Config
from msrnet_jax.config.serialization import flatten_fields, get_config_fields, get_model_fields, serialize_config
from msrnet_jax.config.sources import ConfigFile, record_config_file
from msrnet_jax.errors import InputError, check_choice, format_list, suggest_closest
from msrnet_jax.fingerprint import is_external
from msrnet_jax.models.catalog import PRETRAINED_WEIGHTS
from msrnet_jax.models.family import ModelConfig, make_missing_code_error

Overrides = Mapping[str, Any]
"""New values by dotted field name, such as `{"train.lr": 3e-4}`."""
type ConfigSource = str | Path | ConfigDict | Config
"""A string is a preset name, `file.py` or `file.py:variant`."""

CUSTOM_FUNCTION_PARAMETERS = {
    "optimizer": ("learning_rate",),
    "schedule": ("step", "total_steps"),
    "loss": ("outputs", "batch", "progress"),
    "augmentation": ("image", "mask", "random"),
}
"""The positional parameters that a custom function in each of these `train` fields must accept."""


def get_preset(name: str, fine_tune: bool = False) -> ConfigDict:
    """Return a preset for a config file to modify.

    Args:
        name: A preset name, as listed by `msrnet presets`.
        fine_tune: Whether to shorten the training recipe for a small dataset.

    Returns:
        A locked `ConfigDict`, so that setting a misspelled field raises an error.

    Raises:
        InputError: If there is no such preset.
    """
    if name not in PRESETS:
        raise InputError(
            f"There is no preset {name}.{suggest_closest(name, PRESETS)} Run `msrnet presets` to list the presets."
        )
    return make_config_dict(apply_fine_tuning_recipe(PRESETS[name]) if fine_tune else PRESETS[name])


def make_config_dict(config: Config) -> ConfigDict:
    """Return `config` as a locked `ConfigDict`, for a config file to modify."""
    # Some fields accept several types, so type checking is left to `validate_config`.
    return ConfigDict(get_config_fields(config), type_safe=False).lock()


def choose_variant[Variant](variants: Mapping[str, Variant], name: str) -> Variant:
    """Return `variants[name]`, for a config file that defines several experiments.

    Raises:
        InputError: If there is no such variant. The message lists the available ones.
    """
    if name not in variants:
        raise InputError(f"The config file has no variant {name}. Choose one of:{format_list(variants, limit=99)}")
    return variants[name]


def resolve_config(source: ConfigSource, overrides: Overrides | None = None) -> Config:
    """Load the config that `source` specifies, apply `overrides`, and validate the result.

    Raises:
        InputError: If the preset or file does not exist, or a field is unknown or has an invalid value.
    """
    overrides = overrides or {}
    file = None
    if not isinstance(source, Config | ConfigDict):
        file = _parse_config_file(str(source))
        source = _load_config_file(file) if file else get_preset(str(source))
    fields = get_config_fields(source) if isinstance(source, Config) else source.to_dict()
    if isinstance(fields.get("model"), ModelConfig):
        fields["model"] = get_model_fields(fields["model"])
    check_field_names(overrides, flatten_fields(fields))
    for name, value in overrides.items():
        section_name, _, field_name = name.rpartition(".")
        section = fields[section_name] if section_name else fields
        section[field_name] = value
    config = validate_config(fields)
    if file:
        record_config_file(config.model, file._replace(path=file.path.absolute()))
    return config


def check_field_names(names: Iterable[str], known: Collection[str] = ()) -> None:
    """Raise an `InputError` for a dotted field name that is not in `known`, which defaults to all presets' fields."""
    known = known or {name for preset in PRESETS.values() for name in flatten_fields(serialize_config(preset))}
    for name in names:
        if name not in known:
            raise InputError(f"The config has no field {name}.{suggest_closest(name, known)}")


def validate_config(raw_fields: Mapping[str, Any]) -> Config:
    """Convert nested dictionaries of fields to a `Config`.

    Raises:
        InputError: If a field is unknown, or has an invalid type or value.
    """
    fields = _make_callables_hashable(raw_fields)
    for name in ("plain_forms", "fast_forms"):
        if isinstance(op_names := fields.get("run", {}).get(name), str):  # Comma-separated, from the command line.
            fields["run"][name] = op_names.split(",")
    model = _parse_model_config(fields.get("model"))
    config = msgspec.structs.replace(_convert_fields({**fields, "model": {}}, Config, "config"), model=model)
    model.check_size(config.image_size)
    for name, choices in {**BUILT_IN_CHOICES, "augmentation": AUGMENTATIONS}.items():
        value = getattr(config.train, name)
        if callable(value):
            _check_signature(name, value)
        elif not is_external(value):
            check_choice(f"config.train.{name}", value, choices, ", or a function")
    if config.train.loss in BUILT_IN_CHOICES["loss"]:
        _check_head_weights(config.train.head_weights, model.heads)
    return config


def _check_signature(field_name: str, function: Any) -> None:
    parameters = CUSTOM_FUNCTION_PARAMETERS[field_name]
    signature = inspect.signature(function)
    try:
        signature.bind(*parameters)
    except TypeError:
        raise InputError(
            f"config.train.{field_name} must be a function of ({', '.join(parameters)}), "
            f"but its parameters are ({', '.join(signature.parameters)})."
        ) from None


def _check_head_weights(head_weights: tuple[float, ...], num_heads: int) -> None:
    if len(head_weights) > num_heads or not any(head_weights):
        raise InputError(
            f"train.head_weights={head_weights} must have at least one weight above 0, and at most one weight per "
            f"prediction head. This model has {num_heads}."
        )


def _parse_model_config(fields: Any) -> ModelConfig:
    family = fields.get("architecture") if isinstance(fields, dict) else None
    if is_external(family):
        raise make_missing_code_error(f"The model {family}")
    if isinstance(family, str):
        check_choice("config.model.architecture", family, FAMILIES)
        family = FAMILIES[family]
    if not (isinstance(family, type) and issubclass(family, ModelConfig)):
        raise InputError(
            "config.model must be the model section of a preset, or an instance of a subclass of "
            f"msrnet_jax.models.ModelConfig; got {fields!r}."
        )
    model_fields = {name: value for name, value in fields.items() if name != "architecture"}
    model = _convert_fields(model_fields, family, "config.model")
    if model.backbone is None and family not in FAMILIES.values():
        return model  # A custom family may have no backbone.
    if not (callable(model.backbone) or is_external(model.backbone) or str(model.backbone) in PRETRAINED_WEIGHTS):
        raise InputError(
            f"There is no backbone {model.backbone}. Set config.model.backbone to one of:"
            f"{format_list(PRETRAINED_WEIGHTS, limit=99)}"
        )
    return model


def _convert_fields[Struct: msgspec.Struct](fields: Mapping[str, Any], struct_type: type[Struct], path: str) -> Struct:
    """Convert `fields` to `struct_type`. An error names the field under the prefix `path`, and lists its choices."""
    try:
        return msgspec.convert(fields, struct_type, strict=False)
    except msgspec.ValidationError as error:
        # msgspec ends its message with the location of the field, as in "at `$.train.lr`".
        annotation: Any = struct_type
        for name in re.findall(r"\.(\w+)", str(error).partition("at `$")[2]):
            annotation = next(field.type for field in msgspec.structs.fields(annotation) if field.name == name)
        choices = _list_choices(annotation)
        hint = f" Valid values: {', '.join(choices)}." if choices else ""
        raise InputError(f"The config is not valid: {str(error).replace('`$', f'`{path}')}.{hint}") from None


def _list_choices(annotation: Any) -> list[str]:
    """Return the literal and boolean values that a type annotation allows."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if annotation is bool:
        return ["True", "False"]
    return [choice for argument in get_args(annotation) for choice in _list_choices(argument)]


def _make_callables_hashable(value: Any) -> Any:
    """Wrap each unhashable callable, such as a dataclass instance, because compiled steps are cached by config."""
    if isinstance(value, Mapping):
        return {name: _make_callables_hashable(item) for name, item in value.items()}
    return functools.partial(value) if callable(value) and not isinstance(value, Hashable) else value


def _parse_config_file(source: str) -> ConfigFile | None:
    """Parse `file.py` or `file.py:variant`. Return None for any other `source`, which is a preset name."""
    if not (source.endswith(".py") or ".py:" in source):
        return None
    stem, _, variant = source.rpartition(".py:") if ".py:" in source else (source.removesuffix(".py"), "", "")
    return ConfigFile(Path(f"{stem}.py").expanduser(), variant)


def _load_config_file(file: ConfigFile) -> ConfigDict:
    """Run `file`, and return the result of its `get_config`."""
    path, variant = file
    source = f"{path}:{variant}" if variant else path
    if not path.is_file():
        raise InputError(f"There is no config file {path}. Pass an existing .py file or a preset name as --config.")
    # Like a script, the file can import modules from its own directory.
    sys.path.insert(0, str(path.parent))
    try:
        namespace = runpy.run_path(str(path), run_name=path.stem)
        arguments = [variant] if variant else []
        config = namespace["get_config"](*arguments) if "get_config" in namespace else None
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{source} raised {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))
    if not isinstance(config, ConfigDict):
        raise InputError(f"{path} must define get_config(), and it must return a ConfigDict, as get_preset() does.")
    return config
