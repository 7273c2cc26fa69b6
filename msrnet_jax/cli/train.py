"""Train a model. Rerun the same command to resume from the latest checkpoint."""

import argparse

from msrnet_jax.cli.arguments import (
    add_config_option,
    add_data_options,
    add_host_options,
    check_data_source,
    get_data_options,
    get_launch,
    parse_float,
)
from msrnet_jax.files import as_path


def _parse_fraction(text: str) -> float:
    value = parse_float(text)
    if not 0 <= value < 1:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 (inclusive) and 1 (exclusive)")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser, "; without it, the weights in --init are fine-tuned")
    parser.add_argument(
        "--data",
        type=check_data_source,
        action="append",
        required=True,
        metavar="DIR",
        help="a training dataset: a directory, or a COCO .json or YOLO .yaml file; may be repeated",
    )
    parser.add_argument("--workdir", type=as_path, required=True, metavar="DIR", help="the run directory")
    validation_group = parser.add_mutually_exclusive_group()
    validation_group.add_argument(
        "--val-data",
        type=check_data_source,
        action="append",
        default=[],
        metavar="DIR",
        help="a validation dataset, used to select the best weights; may be repeated",
    )
    validation_group.add_argument(
        "--val-fraction",
        type=_parse_fraction,
        metavar="F",
        help="hold out this fraction of --data for validation (default: 0.2 without --config)",
    )
    parser.add_argument(
        "--allow-overlap", action="store_true", help="accept validation images that are also in the training data"
    )
    parser.add_argument(
        "--backbone-weights",
        metavar="FILE|HUB_NAME|none",
        help="the pretrained backbone (default: the backbone's standard weights from the Hugging Face Hub)",
    )
    parser.add_argument(
        "--init", metavar="W", help="initialize from the weights of a complete model, and start at step 0"
    )
    parser.add_argument(
        "--init-partial",
        action="store_true",
        help="load only the tensors of --init that match the model, and list the new and the unused ones",
    )
    add_data_options(parser)
    add_host_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from msrnet_jax import train

    option_names = (
        "val_data",
        "val_fraction",
        "allow_overlap",
        "init",
        "init_partial",
        "backbone_weights",
        "overrides",
    )
    options = {name: getattr(arguments, name) for name in option_names} | get_data_options(arguments)
    train(arguments.config, arguments.data, arguments.workdir, launch=get_launch(arguments), **options)
