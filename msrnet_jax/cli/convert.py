"""Convert the weights of a model or a backbone from or to PyTorch."""

import argparse

from msrnet_jax.cli.arguments import add_config_option, add_overwrite_option, list_model_files
from msrnet_jax.errors import InputError
from msrnet_jax.files import as_path, reserve_outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a .pth or .safetensors file, a run directory, or a Hugging Face Hub name"
    )
    parser.add_argument(
        "destination", type=as_path, metavar="DEST", help="a .safetensors file for JAX, or a .pth file for PyTorch"
    )
    add_config_option(parser, ", required for custom code and for a complete model's checkpoint from PyTorch")
    parser.add_argument(
        "--force", action="store_true", help="write a .pth file even if the authors' code would load it incorrectly"
    )
    parser.add_argument(
        "--updates-only", action="store_true", help="omit the pretrained weights that were frozen during training"
    )
    add_overwrite_option(parser)


def run(arguments: argparse.Namespace) -> None:
    destination = arguments.destination
    with reserve_outputs([destination], arguments.overwrite, list_model_files(arguments, arguments.source)):
        from msrnet_jax.weights.convert import check_output_suffix, convert_weights

        check_output_suffix(destination)
        if arguments.updates_only and destination.suffix == ".pth":
            raise InputError(f"--updates-only requires a .safetensors destination, but DEST is {destination}.")
        description = convert_weights(
            arguments.source,
            destination,
            arguments.config,
            arguments.overrides,
            arguments.force,
            arguments.updates_only,
        )
    print(f"Wrote {destination}: {description}.")
