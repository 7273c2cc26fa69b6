"""Train, evaluate and predict on synthetic scenes, without any download."""

import argparse

from msrnet_jax.cli.console import print_metrics
from msrnet_jax.files import as_local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=as_local_path,
        default="msrnet-demo",
        metavar="DIR",
        help="the output directory (default: %(default)s)",
    )
    # Accept --config.a.b=VALUE, although this command has no --config option.
    parser.set_defaults(config=None)


def run(arguments: argparse.Namespace) -> None:
    from msrnet_jax.demo import PREDICTIONS_FILE, run_demo

    print_metrics({"unseen scenes": run_demo(arguments.out, arguments.overrides)})
    print(f"{arguments.out / PREDICTIONS_FILE} shows unseen scenes, their masks and the predictions, one row each.")
