"""Run the same weights in JAX and PyTorch, and report the numerical differences."""

import argparse
import os
from typing import TYPE_CHECKING

from msrnet_jax.cli.arguments import (
    add_data_options,
    add_weights_options,
    check_data_source,
    get_data_options,
    parse_positive_int,
)
from msrnet_jax.cli.console import print_metrics, print_table
from msrnet_jax.weights.hub import find_weights

if TYPE_CHECKING:
    from msrnet_jax.pytorch.compare import StageErrors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `msrnet compare` to `parser`."""
    add_weights_options(parser)
    parser.add_argument(
        "--data",
        type=check_data_source,
        metavar="DIR",
        help="use images from this dataset, and compute the metrics of both frameworks on it",
    )
    parser.add_argument(
        "--against", type=find_weights, metavar="W", help="different weights for PyTorch, such as a converted copy"
    )
    parser.add_argument(
        "--bfloat16", action="store_true", help="also report the error of JAX in bfloat16; the default on accelerators"
    )
    parser.add_argument(
        "--gradient-size",
        type=parse_positive_int,
        default=96,
        metavar="N",
        help="the maximum image size for comparing gradients, which limits float64 memory use (default: %(default)s)",
    )
    add_data_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Print the comparison, and return the exit code: 1 if any stage exceeds its tolerance."""
    # By default JAX preallocates most of the GPU's memory, which would leave too little for PyTorch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from msrnet_jax.pytorch.compare import Comparison
    from msrnet_jax.weights.load import load_trained_model

    model = load_trained_model(arguments.weights, arguments.config, arguments.overrides)
    comparison = Comparison(
        model,
        arguments.against,
        arguments.data,
        get_data_options(arguments),
        arguments.gradient_size,
        arguments.bfloat16,
    )
    print(
        f"{comparison.config}; PyTorch on {comparison.pytorch_device}. "
        "Errors are relative to PyTorch in float64, with TF32 disabled."
    )
    rows = comparison.compare_submodules() + comparison.compare_stages() + comparison.compare_gradients()
    _print_errors(rows)

    latencies = [f"{1000 * seconds:.1f} ms in {name}" for name, seconds in comparison.measure_latencies().items()]
    print(f"\nLatency per image: {', '.join(latencies)}.\n")
    if metrics := comparison.score_datasets():
        print_metrics(metrics)

    if first_failure := next((row for row in rows if not row.passed), None):
        print(f"FAILED: the first stage that exceeds its tolerance is {first_failure.name}.")
        return 1
    print("JAX and PyTorch agree.")
    return 0


def _print_errors(rows: list["StageErrors"]) -> None:
    bfloat16_header = [] if rows[0].bfloat16_error is None else ["JAX in bfloat16"]
    table = [["", "JAX", "PyTorch", "tolerance", *bfloat16_header, ""]]
    for row in rows:
        values = (row.jax_error, row.pytorch_error, row.tolerance, row.bfloat16_error)
        cells = [f"{value:.1e}" for value in values if value is not None]
        table.append([row.name, *cells, "ok" if row.passed else "FAILED"])
    print_table(table)
