"""Conversion of configs to dictionaries and JSON data, and comparison with stored configs."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import asdict

from msrnet_jax.config.schema import Config
from msrnet_jax.fingerprint import compute_code_digest, get_external_name
from msrnet_jax.models.family import ModelConfig


def get_model_fields(model: ModelConfig) -> dict[str, Any]:
    """Return the fields of `model`, and `architecture`: the name of a built-in family, or the class of a custom one."""
    is_custom = model.architecture == get_external_name(type(model))
    return {"architecture": type(model) if is_custom else model.architecture, **asdict(model)}


def get_config_fields(config: Config) -> dict[str, Any]:
    """Return `config` as nested dictionaries. Custom functions and classes are kept as objects."""
    sections = {"model": get_model_fields(config.model), "train": asdict(config.train), "run": asdict(config.run)}
    return asdict(config) | sections


def serialize_config(config: Config) -> dict[str, Any]:
    """Return `config` as JSON-compatible data. Custom code is replaced by its name, which is never imported."""

    def to_json_data(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: to_json_data(item) for name, item in value.items()}
        return get_external_name(value) if callable(value) else msgspec.to_builtins(value)

    return to_json_data(get_config_fields(config))


def compute_code_digests(config: Config) -> dict[str, str]:
    """Return the digest of each custom function or class in `config`, keyed by dotted field name."""
    fields = flatten_fields(get_config_fields(config))
    return {name: compute_code_digest(value) for name, value in fields.items() if callable(value)}


def flatten_fields(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested dictionaries into one with dotted keys, such as `train.lr`."""
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        flat |= flatten_fields(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def diff_configs(stored: Mapping[str, Any], config: Config) -> dict[str, str]:
    """Describe each field in which `config` differs from the serialized config `stored`, keyed by dotted name."""
    # The JSON round trip makes tuples and lists compare equal.
    old, new = (
        flatten_fields(msgspec.json.decode(msgspec.json.encode(data))) for data in (stored, serialize_config(config))
    )
    return {
        name: f"{name} was {old.get(name)!r}, and is now {new.get(name)!r}"
        for name in old | new
        if old.get(name) != new.get(name)
    }
