"""Print the figures of a model card: accuracy, cost, object counts, mosaics, false positives, box prompts and tiles."""

import argparse

import msrnet_jax
from model_checks.measurements import MEASUREMENTS, Subject
from msrnet_jax.cli.huge_pages import restart_with_huge_pages
from msrnet_jax.datasets.layouts import open_datasets
from msrnet_jax.datasets.options import DataOptions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", required=True, help="model to evaluate")
    parser.add_argument("--data", required=True, help="dataset; if it has splits, the test split is used")
    parser.add_argument(
        "--checks", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS), help="measurements (default: all)"
    )
    arguments = parser.parse_args()
    restart_with_huge_pages()
    (examples,) = open_datasets([arguments.data], DataOptions("test")).values()
    subject = Subject(msrnet_jax.load(arguments.weights), examples)
    for name, measure in MEASUREMENTS.items():
        if name in arguments.checks:
            for description, value in measure(subject).items():
                print(f"{description:<58}{'not measured' if value is None else format(value, '.4g')}", flush=True)


if __name__ == "__main__":
    main()
