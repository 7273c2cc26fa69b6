"""Validate a dataset of images and masks, or convert it to TFDS for multi-host training."""

import argparse
import itertools
from pathlib import Path

from msrnet_jax.cli.arguments import add_data_options, add_overwrite_option, get_data_options
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.errors import InputError, check_choice
from msrnet_jax.files import as_path, check_output_paths, reserve_outputs
from msrnet_jax.models import FAMILIES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    check_parser = actions.add_parser("check", help="report the dataset's contents, how it is read, and any problems")
    check_parser.add_argument(
        "--sheet", type=as_path, metavar="FILE", help="write a grid of augmented samples (default: data-check-N.png)"
    )
    check_parser.add_argument(
        "--augmentation", default=FAMILIES[0], help=f"the augmentation for --sheet: {', '.join(FAMILIES)} or none"
    )
    add_overwrite_option(check_parser)
    prepare_parser = actions.add_parser("prepare", help="write the dataset in TFDS format, as ArrayRecord files")
    prepare_parser.add_argument(
        "--out", type=as_path, required=True, metavar="TFDS_DIR", help="a new or empty directory"
    )
    for action_parser, run_action in ((check_parser, _run_check), (prepare_parser, _run_prepare)):
        action_parser.add_argument(
            "source", metavar="DATA", help="a dataset directory, or a COCO .json or YOLO .yaml file"
        )
        add_data_options(action_parser)
        action_parser.set_defaults(run_action=run_action)


def run(arguments: argparse.Namespace) -> int:
    return arguments.run_action(arguments)


def _find_unused_sheet_path() -> Path:
    candidates = (Path(f"data-check-{index}.png") for index in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def _run_check(arguments: argparse.Namespace) -> int:
    from msrnet_jax.config.presets import AUGMENTATIONS
    from msrnet_jax.data.check import check_data, draw_augmented_samples
    from msrnet_jax.images.drawing import write_png

    check_choice("--augmentation", arguments.augmentation, AUGMENTATIONS)
    sheet_path = arguments.sheet or _find_unused_sheet_path()
    check_output_paths([sheet_path], arguments.overwrite)
    report = check_data(arguments.source, DataOptions(**get_data_options(arguments)))
    print(*report.lines, sep="\n")
    if report.examples:
        with reserve_outputs([sheet_path], arguments.overwrite, report.input_paths):
            write_png(sheet_path, draw_augmented_samples(report.examples, AUGMENTATIONS[arguments.augmentation]()))
        print(f"{sheet_path} shows augmented samples, with their masks overlaid.")
    print("Fix the problems above, or pass the options that they name." if report.has_problems else "Ready to use.")
    return int(report.has_problems)


def _run_prepare(arguments: argparse.Namespace) -> int:
    from msrnet_jax.datasets.layouts import open_datasets
    from msrnet_jax.datasets.prepared import prepare_datasets

    output_directory = arguments.out
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise InputError(f"{output_directory} is not empty. Pass a new or empty --out directory.")
    with reserve_outputs([], False, directory=output_directory):
        datasets = open_datasets([arguments.source], DataOptions(**get_data_options(arguments)))
        prepare_datasets(datasets, output_directory)
    pair_count = sum(map(len, datasets.values()))
    print(f"Wrote {pair_count} pairs. Read them with --data {output_directory}.")
    return 0
