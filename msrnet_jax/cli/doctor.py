"""Check this hardware and benchmark the training step and its input. Launch it the same way as train."""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from msrnet_jax.cli.arguments import (
    add_config_option,
    add_data_options,
    add_host_options,
    add_overwrite_option,
    check_data_source,
    get_data_options,
    get_launch,
    list_model_files,
    parse_positive_int,
)
from msrnet_jax.errors import InputError
from msrnet_jax.files import as_path, reserve_outputs, write_text
from msrnet_jax.models import DEFAULT_PRESET

if TYPE_CHECKING:
    from msrnet_jax.datasets.examples import Example

DEFAULT_IMAGE_COUNT = 4040
"""The size of the paper's training dataset."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser, " (default: %(default)s)")
    parser.set_defaults(config=DEFAULT_PRESET)
    parser.add_argument(
        "--data",
        type=check_data_source,
        action="append",
        default=[],
        metavar="DIR",
        help="also benchmark the input pipeline on this training dataset; may be repeated",
    )
    parser.add_argument(
        "--workdir", type=as_path, metavar="DIR", help="also save and restore a checkpoint in this directory"
    )
    parser.add_argument(
        "--images",
        type=parse_positive_int,
        metavar="N",
        help="the number of training images, to estimate the run's duration "
        f"(default: the size of --data, or {DEFAULT_IMAGE_COUNT})",
    )
    parser.add_argument("--json", type=as_path, metavar="FILE", help="write the results to this file")
    add_overwrite_option(parser)
    add_data_options(parser)
    add_host_options(parser)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.data and (names := [name for name, value in get_data_options(arguments).items() if value]):
        raise InputError(f"--{names[0].replace('_', '-')} requires --data.")

    from msrnet_jax import distributed

    distributed.initialize_cluster(get_launch(arguments))
    with ExitStack() as locks:

        def reserve_json_file() -> None:
            locks.enter_context(reserve_outputs([arguments.json], arguments.overwrite, _list_inputs(arguments)))

        if arguments.json:
            distributed.run_on_main_host(reserve_json_file)
        return _run_checks(arguments)


def _list_inputs(arguments: argparse.Namespace) -> list[Path]:
    from msrnet_jax.datasets.layouts import find_datasets
    from msrnet_jax.datasets.options import DataOptions
    from msrnet_jax.datasets.pairs import list_input_paths

    # Listing a dataset takes time and logs its skipped files, and only an existing file can be one of its inputs.
    sources = arguments.data if arguments.json.exists() else []
    options = DataOptions.from_keywords(get_data_options(arguments), split="both")
    datasets = [dataset for source in sources for dataset in find_datasets(source, options)]
    return [*list_model_files(arguments), *list_input_paths(datasets)]


def _run_checks(arguments: argparse.Namespace) -> int:
    from msrnet_jax import distributed

    examples = _open_examples(arguments) if arguments.data else []
    image_count = arguments.images or len(examples) or DEFAULT_IMAGE_COUNT

    from msrnet_jax.doctor.checks import run_checks

    def print_line(line: str) -> None:
        if distributed.is_main_host():
            print(line, flush=True)

    report = run_checks(arguments.config, arguments.workdir, image_count, print_line, examples)
    if arguments.json:
        distributed.run_on_main_host(lambda: write_text(arguments.json, json.dumps(report, indent=2) + "\n"))
    return int(not report["passed"])


def _open_examples(arguments: argparse.Namespace) -> "list[Example]":
    """Validate `--data` as `train` does, so that invalid data is reported before the slow checks."""
    from msrnet_jax import distributed
    from msrnet_jax.data.splits import open_splits
    from msrnet_jax.datasets.examples import inspect_pairs
    from msrnet_jax.datasets.options import DataOptions
    from msrnet_jax.training.recipe import make_hyperparams

    options = DataOptions.from_keywords(get_data_options(arguments))
    splits = open_splits(
        arguments.data, options, inspect=lambda pairs: distributed.map_across_hosts(inspect_pairs, pairs)
    )
    make_hyperparams(arguments.config, len(splits.training))  # Rejects a dataset that is smaller than a batch.
    return splits.training
