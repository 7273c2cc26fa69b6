"""List the presets, or print every field of one config."""

import argparse

from msrnet_jax.cli.arguments import add_config_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser, ", to print in full")


def run(arguments: argparse.Namespace) -> None:
    from msrnet_jax.config import PRESETS
    from msrnet_jax.config.serialization import flatten_fields, serialize_config

    if arguments.config is None:
        print(*sorted(PRESETS), sep="\n")
        return
    for name, value in flatten_fields(serialize_config(arguments.config)).items():
        print(f"{name} = {value!r}")
