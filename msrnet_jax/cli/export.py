"""Export a model's complete prediction to ONNX or StableHLO, with a dynamic batch size."""

import argparse
from pathlib import Path

from msrnet_jax.cli.arguments import add_overwrite_option, add_weights_options, list_model_files
from msrnet_jax.errors import InputError
from msrnet_jax.files import as_path, get_existing_path, reserve_outputs
from msrnet_jax.weights.hub import EXPORT_SUFFIXES

MAX_CHECK_IMAGE_COUNT = 64
"""The check holds all of its images and their predictions in memory."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights_options(parser)
    parser.add_argument(
        "--out", type=as_path, required=True, metavar="FILE", help="the output file, ending in .onnx or .stablehlo"
    )
    parser.add_argument(
        "--precision",
        choices=("float32", "int8"),
        default="float32",
        help="int8 quantizes the linear layers of an ONNX file, for speed on a CPU (default: %(default)s)",
    )
    parser.add_argument(
        "--check-images",
        nargs="+",
        type=lambda text: get_existing_path(text, "file"),
        default=[],
        metavar="FILE",
        help=f"up to {MAX_CHECK_IMAGE_COUNT} images on which the export must match predict (default: synthetic scenes)",
    )
    add_overwrite_option(parser)


def run(arguments: argparse.Namespace) -> None:
    _check_arguments(arguments)
    input_files = [*list_model_files(arguments, arguments.weights), *arguments.check_images]
    with reserve_outputs([arguments.out], arguments.overwrite, input_files):
        _export_model(arguments, arguments.out)


def _check_arguments(arguments: argparse.Namespace) -> None:
    from msrnet_jax.inference.export_format import is_exported_file

    if arguments.out.suffix not in EXPORT_SUFFIXES:
        raise InputError(f"--out must end in .onnx or .stablehlo, but is {arguments.out}.")
    if arguments.precision == "int8" and arguments.out.suffix != ".onnx":
        raise InputError(f"--precision int8 requires an .onnx file, but --out is {arguments.out}.")
    if is_exported_file(arguments.weights):
        raise InputError(f"{arguments.weights} is already an export. Pass the original weights as --weights.")
    if (count := len(arguments.check_images)) > MAX_CHECK_IMAGE_COUNT:
        raise InputError(f"--check-images takes at most {MAX_CHECK_IMAGE_COUNT} files, but got {count}.")


def _export_model(arguments: argparse.Namespace, output_path: Path) -> None:
    if output_path.suffix == ".onnx":
        from msrnet_jax.export.onnx import serialize_onnx as serialize
    else:
        from msrnet_jax.export.stablehlo import serialize_stablehlo as serialize
    from msrnet_jax.export.api import export_model
    from msrnet_jax.images.decode import read_image
    from msrnet_jax.weights.load import load_trained_model

    model = load_trained_model(arguments.weights, arguments.config, arguments.overrides)
    check_images = map(read_image, arguments.check_images) if arguments.check_images else None
    header, accuracy = export_model(serialize, model, output_path, arguments.precision, check_images)
    input_shapes = ", ".join(f"(batch, {height}, {width}, 3)" for height, width in header.input_shapes)
    zoom_passes = f" (zoom passes: {accuracy.zoom_pass_count})" if model.config.zoom else ""
    print(
        f"Wrote {output_path}: {model.config}, in {header.precision}. Inputs: uint8 RGB, {input_shapes}. "
        "Outputs: logits and probabilities."
    )
    print(
        f"On {accuracy.image_count} images{zoom_passes}, its probabilities differ from those of `predict` by "
        f"{accuracy.relative_error:.2%} of the predicted area, and by at most {accuracy.max_error:.1e} in a pixel."
    )
