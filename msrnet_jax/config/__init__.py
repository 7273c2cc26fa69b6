"""Presets, overrides and validation. Importing this package does not import JAX, so a mistyped option fails fast."""

from msrnet_jax.config.presets import PRESETS
from msrnet_jax.config.resolve import ConfigSource, Overrides, choose_variant, get_preset, resolve_config
from msrnet_jax.config.schema import Config

__all__ = ["PRESETS", "Config", "ConfigSource", "Overrides", "choose_variant", "get_preset", "resolve_config"]
