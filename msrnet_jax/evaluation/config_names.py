"""Parsing of `[NAME=]FILE.py[:VARIANT]`. The command line uses it before JAX is imported."""

import re

from msrnet_jax.files import split_name


def remove_config_variant(source: str) -> str:
    """Return `source` without the `:VARIANT` that may follow a `.py` file."""
    return re.sub(r"(?<=\.py):.*", "", source)


def split_config_name(text: str) -> tuple[str, str]:
    """Return `(method name, config)`. The name is empty if `=` occurs only in a variant or in an existing path."""
    name, _ = split_name(remove_config_variant(text))
    return name, text.removeprefix(f"{name}=")
