"""Compute the metrics of any method's saved predictions against ground-truth masks."""

import argparse

from msrnet_jax.cli.arguments import add_data_options, add_result_options, get_data_options, get_result_options
from msrnet_jax.cli.console import print_results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pred",
        action="append",
        required=True,
        metavar="[NAME=]DIR",
        help="a directory of 8-bit predictions, or with one subdirectory per dataset. Repeat it to compare methods; "
        "entries with the same NAME are seeds of one method",
    )
    parser.add_argument(
        "--masks",
        action="append",
        required=True,
        metavar="DIR",
        help="a directory of masks, or any dataset that evaluate accepts as --data; may be repeated",
    )
    add_result_options(parser)
    add_data_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from msrnet_jax import score

    results = score(arguments.pred, arguments.masks, **get_result_options(arguments), **get_data_options(arguments))
    print_results(results, arguments.report)
