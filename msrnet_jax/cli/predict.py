"""Run inference, and write a probability map for each image and each video frame."""

import argparse
from collections import Counter
from contextlib import closing
from typing import TYPE_CHECKING

from msrnet_jax.cli.arguments import (
    add_overwrite_option,
    add_predictor_options,
    get_load_options,
    list_model_files,
    parse_float,
    parse_positive_int,
)
from msrnet_jax.errors import InputError, format_list, is_disk_full
from msrnet_jax.files import as_path, get_existing_path
from msrnet_jax.inference.object_formats import OBJECT_FORMATS
from msrnet_jax.progress import STDERR, make_progress_bar
from msrnet_jax.weights.hub import DEFAULT_WEIGHTS

if TYPE_CHECKING:
    from msrnet_jax.inference.job_plan import OutputOptions
    from msrnet_jax.inference.pipeline import Pipeline

EXTRA_OUTPUTS = {
    "overlay": "the image with its objects highlighted; for a video, also overlay/<stem>.mp4",
    "binary": "a binary mask, thresholded at --threshold",
    "cutout": "the objects on a transparent background",
}
RESUME_HINT = "Rerun the command with --resume added, which keeps the finished predictions."


def _parse_probability(text: str) -> float:
    value = parse_float(text)
    if not 0 < value < 1:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1 (both exclusive)")
    return value


def _parse_box(text: str) -> list[float]:
    if text.count(",") != 3:
        raise argparse.ArgumentTypeError(f"{text} is not four numbers separated by commas, such as 10,20,300,200")
    return [parse_float(number) for number in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", type=as_path, metavar="FILE_OR_DIR")
    parser.add_argument(
        "--out",
        type=as_path,
        required=True,
        metavar="DIR",
        help="the output directory for <stem>.png, or <stem>/<frame>.png for a video",
    )
    add_predictor_options(parser, default_precision="auto", default=DEFAULT_WEIGHTS)
    for extra, description in EXTRA_OUTPUTS.items():
        parser.add_argument(f"--{extra}", action="store_true", help=f"also write {extra}/<stem>.png: {description}")
    parser.add_argument(
        "--objects",
        type=as_path,
        metavar="PATH",
        help="also write each object: to a .json or .csv file, or to a directory for --objects-format labelme and yolo",
    )
    parser.add_argument(
        "--objects-format",
        choices=OBJECT_FORMATS,
        help="; ".join(f"{name}: {description}" for name, description in OBJECT_FORMATS.items())
        + " (default: csv for a .csv file, coco-results with --image-ids, otherwise coco)",
    )
    parser.add_argument(
        "--image-ids",
        type=lambda text: get_existing_path(text, "file"),
        metavar="FILE",
        help="a COCO ground-truth file: write --objects as a results list with its image IDs, for COCOeval",
    )
    parser.add_argument(
        "--threshold",
        type=_parse_probability,
        metavar="P",
        help="the foreground probability threshold (default: 0.5); without --objects, it implies --binary",
    )
    parser.add_argument(
        "--min-area",
        type=parse_positive_int,
        metavar="PIXELS",
        help="the minimum size of an object, for --objects and --cutout (default: relative to the largest object)",
    )
    regions = parser.add_mutually_exclusive_group()
    regions.add_argument(
        "--box",
        type=_parse_box,
        action="append",
        metavar="LEFT,TOP,RIGHT,BOTTOM",
        help="segment only what is in this box, in pixels; can be repeated",
    )
    regions.add_argument(
        "--tile",
        type=parse_positive_int,
        metavar="PIXELS",
        help="run on square tiles of this size, to find small objects in large images",
    )
    parser.add_argument(
        "--resume", action="store_true", help="continue an interrupted run: keep the outputs that are up to date"
    )
    add_overwrite_option(parser)


def run(arguments: argparse.Namespace) -> None:
    from msrnet_jax.inference.job_plan import check_same_settings, find_jobs, reserve_job_outputs
    from msrnet_jax.inference.jobs import Outcome, compute_settings_digest, run_jobs

    options = _get_output_options(arguments)
    jobs = find_jobs(arguments.inputs, options)
    image_count = None if any(job.is_video for job in jobs) else len(jobs)
    with reserve_job_outputs(jobs, options, list_model_files(arguments, arguments.weights)) as stored_digests:
        model, model_digest = load_model(arguments)
        settings_digest = compute_settings_digest(model_digest, options, arguments.tile)
        check_same_settings(stored_digests, settings_digest)
        try:
            with closing(run_jobs(model, jobs, options, arguments.tile, settings_digest)) as outcomes:
                counts = Counter(make_progress_bar(outcomes, total=image_count, unit="image"))
        except KeyboardInterrupt:
            print(f"Interrupted. {RESUME_HINT}", file=STDERR)
            raise
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise InputError(f"The disk is full ({error.strerror}). Free some space. {RESUME_HINT}") from None
    kept_count = counts[Outcome.KEPT]
    suffix = f", {kept_count} of them in an earlier run" if kept_count else ""
    print(f"Wrote {counts[Outcome.WRITTEN] + kept_count} predictions to {arguments.out}{suffix}.")
    if errors := [outcome for outcome in counts if isinstance(outcome, InputError)]:
        raise InputError(f"{len(errors)} files could not be processed completely:{format_list(errors, len(errors))}")


def load_model(arguments: argparse.Namespace) -> "tuple[Pipeline, str]":
    """Return the predictor that `arguments` select, and the digest of its config and weights."""
    from msrnet_jax.inference.export_format import is_exported_file
    from msrnet_jax.inference.exported import load_exported

    options = get_load_options(arguments)
    config = options.pop("config")
    if is_exported_file(arguments.weights):
        return load_exported(arguments.weights, **options)
    # These modules import JAX, which an ONNX file does not need.
    from msrnet_jax.inference.predictor import Predictor
    from msrnet_jax.inference.provenance import compute_model_digest
    from msrnet_jax.weights.load import load_trained_model

    model = load_trained_model(arguments.weights, config, options.pop("overrides"))
    return Predictor(*model, **options, source=arguments.weights), compute_model_digest(model)


def _get_output_options(arguments: argparse.Namespace) -> "OutputOptions":
    from msrnet_jax.inference.job_plan import OutputOptions
    from msrnet_jax.inference.objects import make_exporter
    from msrnet_jax.inference.prompts import BoxPrompts

    exporter = None
    if arguments.objects:
        exporter = make_exporter(arguments.objects, arguments.objects_format, arguments.image_ids)
    elif arguments.objects_format or arguments.image_ids:
        raise InputError(f"{'--image-ids' if arguments.image_ids else '--objects-format'} requires --objects.")
    if arguments.min_area and not (arguments.objects or arguments.cutout):
        raise InputError("--min-area requires --objects or --cutout.")
    boxes = BoxPrompts(arguments.box).boxes if arguments.box else None
    arguments.binary |= bool(arguments.threshold and not arguments.objects)
    extras = [extra for extra in EXTRA_OUTPUTS if getattr(arguments, extra)]
    threshold = arguments.threshold or 0.5
    return OutputOptions(
        arguments.out, extras, threshold, exporter, arguments.overwrite, arguments.resume, arguments.min_area, boxes
    )
