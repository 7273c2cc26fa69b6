"""Argument parsing, and the options that several commands share."""

import argparse
import ast
import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.errors import InputError, suggest_closest
from msrnet_jax.files import as_path, get_existing_path, split_name
from msrnet_jax.images.mask_rules import MASK_RULES
from msrnet_jax.weights.hub import check_weights_source, list_packaged_models

if TYPE_CHECKING:
    from msrnet_jax.distributed import Launch

OVERRIDE_PREFIX = "--config."


class StrictParser(argparse.ArgumentParser):
    """An argument parser that rejects abbreviated options and repeated single-value options.

    It reports an unknown option before a missing required one, because a typo often causes both errors.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self._subparsers:
            self._check_option_names(args)
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")

    def _check_option_names(self, argv: Sequence[str]) -> None:
        actions = self._option_string_actions
        seen_options = set()
        for argument in argv:
            if argument == "--":
                break
            option = argument.partition("=")[0]
            if option.startswith("--") and option not in actions:
                self.error(f"unknown option {option}.{suggest_closest(option, actions)}")
            if option in seen_options and isinstance(actions.get(option), argparse._StoreAction):
                self.error(f"{option} is given twice, but takes one value.")
            seen_options.add(option)


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Separate the config overrides, `--config.a.b=VALUE` or `--config.a.b VALUE`, from the other arguments.

    Returns:
        The other arguments, and the overrides by dotted field name. A value is parsed as a Python literal if
        possible, and is a string otherwise.
    """
    other_arguments = []
    overrides = {}
    remaining = iter(argv)
    for argument in remaining:
        if not argument.startswith(OVERRIDE_PREFIX):
            other_arguments.append(argument)
            continue
        name, separator, text = argument.removeprefix(OVERRIDE_PREFIX).partition("=")
        if not separator:
            text = next(remaining, "--")
            if text.startswith("--"):
                raise InputError(f"{argument} needs a value: {argument}=VALUE.")
        if name in overrides:
            raise InputError(f"{OVERRIDE_PREFIX}{name} is given twice, but takes one value.")
        try:
            overrides[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            overrides[name] = text
    return other_arguments, overrides


def resolve_config_argument(arguments: argparse.Namespace, overrides: dict[str, Any]) -> None:
    """Set `arguments.overrides`, and replace `arguments.config` with the resolved `Config` if one is named.

    `arguments.config_source` keeps the name.
    This runs before the command imports JAX, so that a typo is reported immediately.
    """
    if getattr(arguments, "base_weights", None):
        overrides["backbone_weights"] = arguments.base_weights
    arguments.overrides = overrides
    arguments.config_source = getattr(arguments, "config", None)
    if overrides and "config" not in arguments:
        raise InputError(f"This command takes no config. Remove {OVERRIDE_PREFIX}{next(iter(overrides))}.")
    if not overrides and getattr(arguments, "config", None) is None:
        return
    from msrnet_jax.config.resolve import check_field_names, resolve_config

    if arguments.config is not None:
        arguments.config = resolve_config(os.path.expanduser(arguments.config), overrides)
    elif not getattr(arguments, "configs", None):  # `evaluate` checks the fields of its named configs itself.
        check_field_names(overrides)


def parse_positive_int(text: str) -> int:
    """Parse an argument that must be an integer of at least 1."""
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def parse_float(text: str) -> float:
    """Parse a numeric argument. On a plain `ValueError`, argparse would print the parsing function's name."""
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is not a number") from None


def check_data_source(text: str) -> str:
    """Return a dataset argument unchanged, and raise `InputError` if it is a local path that does not exist."""
    if ":" not in text:  # A colon may introduce entries of a dataset.yaml, so the text may not be a path.
        get_existing_path(text, "directory")
    return text


def _check_named_weights(text: str) -> str:
    _, source = split_name(text)
    check_weights_source(source)
    return text


def add_config_option(parser: argparse.ArgumentParser, help_suffix: str) -> None:
    """Add `--config`. `help_suffix` continues the first sentence of its help text."""
    parser.add_argument(
        "--config",
        help=f"a preset name, FILE.py or FILE.py:VARIANT{help_suffix}. --config.a.b=VALUE overrides one field",
    )


def add_weights_options(
    parser: argparse.ArgumentParser, default: str | None = None, repeatable: bool = False, accepts_exports: bool = False
) -> None:
    """Add `--weights`, `--backbone-weights` and `--config`, which select a trained model.

    Args:
        parser: The command's parser.
        default: The default of `--weights`. Without one, the option is required.
        repeatable: Whether `--weights` may be repeated, each time as `[NAME=]W`.
        accepts_exports: Whether the command can run a file from `msrnet export`.
    """
    sources = [
        *list_packaged_models(),
        "a run directory",
        "a .safetensors file from this package",
        *(["an exported .onnx or .stablehlo file"] if accepts_exports else []),
        "a Hugging Face Hub name",
        "or a .pth file with --config",
    ]
    help_text = ", ".join(sources)
    if default:
        help_text += " (default: %(default)s)"
    if repeatable:
        help_text += ". Repeat it to compare methods; entries with the same NAME are seeds of one method"
    parser.add_argument(
        "--weights",
        type=_check_named_weights if repeatable else check_weights_source,  # Report a typo before importing JAX.
        action="append" if repeatable else "store",
        required=not default,
        default=default,
        metavar="[NAME=]W" if repeatable else "W",
        help=help_text,
    )
    parser.add_argument(
        "--backbone-weights",
        dest="base_weights",
        metavar="FILE",
        help="a local copy of a packaged model's pretrained backbone, for offline use",
    )
    add_config_option(parser, ", for a PyTorch file or custom code")


def add_predictor_options(parser: argparse.ArgumentParser, default_precision: str, **weights_options: Any) -> None:
    """Add `--precision`, `--batch-size` and the options of `add_weights_options`, which receives `weights_options`."""
    add_weights_options(parser, accepts_exports=True, **weights_options)
    parser.add_argument(
        "--precision",
        choices=("auto", "float32", "bfloat16"),
        default=default_precision,
        help="auto selects bfloat16 if the device and the model support it (default: %(default)s)",
    )
    parser.add_argument(
        "--batch-size",
        type=parse_positive_int,
        metavar="N",
        help="default: 8 per accelerator, 1 per CPU device, or 2 per core for an ONNX file",
    )


def get_load_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments for `msrnet_jax.load`."""
    return {
        "config": arguments.config,
        "overrides": arguments.overrides,
        "batch_size": arguments.batch_size,
        "precision": arguments.overrides.get("precision", arguments.precision),
    }


def list_model_files(arguments: argparse.Namespace, *weights_sources: str) -> list[Path]:
    """Return the inputs that define a command's model: its weights, its `--config` file and its backbone file."""
    from msrnet_jax.weights.input_files import list_weight_files

    files = [file for source in weights_sources for file in list_weight_files(source)]
    if backbone_source := arguments.overrides.get("backbone_weights"):
        files.append(as_path(str(backbone_source)))
    if config_file := re.match(r"(.*\.py)(:|$)", arguments.config_source or ""):
        files.append(as_path(config_file[1]))
    return files


def add_overwrite_option(parser: argparse.ArgumentParser) -> None:
    """Add `--overwrite`."""
    parser.add_argument("--overwrite", action="store_true", help="replace existing output files")


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that correspond to the fields of `DataOptions`."""
    group = parser.add_argument_group("dataset options")
    group.add_argument(
        "--split", choices=("train", "val", "test"), help="the split to read, if the directory contains several"
    )
    group.add_argument("--image-folder", metavar="NAME", help="the subdirectory that contains the images")
    group.add_argument("--mask-folder", metavar="NAME", help="the subdirectory that contains the masks")
    rule_help = "; ".join(f"{name}: {description}" for name, description in MASK_RULES.items())
    group.add_argument("--mask-rule", choices=("auto", *MASK_RULES), default="auto", help=rule_help)
    group.add_argument(
        "--object-values",
        metavar="LIST",
        help="the foreground mask values, instead of --mask-rule: for example 1,3 or 0-127 or '#b46e1e'",
    )
    group.add_argument(
        "--categories",
        metavar="NAMES",
        help="the categories of COCO, LabelMe or YOLO labels that are objects, as comma-separated names or IDs "
        "(default: all)",
    )
    group.add_argument("--keep-noncam", action="store_true", help="keep COD10K's images without camouflaged objects")
    group.add_argument("--allow-unpaired", action="store_true", help="skip files that have no matching file")


def get_data_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of `DataOptions` as keyword arguments, without those that are None or "auto"."""
    options = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(DataOptions)}
    return {name: value for name, value in options.items() if value not in (None, "auto")}


def add_result_options(parser: argparse.ArgumentParser) -> None:
    """Add the scoring and output options that `evaluate` and `score` share."""
    parser.add_argument("--json", metavar="FILE", help="write the metrics to this file")
    parser.add_argument(
        "--report", metavar="DIR", help="write an HTML report, a per-image CSV file and tables to this directory"
    )
    parser.add_argument(
        "--measures", type=lambda text: text.split(","), metavar="KEY,KEY", help="the metrics in the report's tables"
    )
    stretch_group = parser.add_mutually_exclusive_group()
    stretch_group.add_argument(
        "--no-stretch",
        dest="stretch",
        action="store_false",
        help="score predictions without min-max normalization",
    )
    stretch_group.add_argument(
        "--stretch-empty",
        dest="stretch",
        action="store_const",
        const="always",
        help="apply min-max normalization even if the mask is empty, which matches PySODMetrics",
    )
    add_overwrite_option(parser)


def get_result_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options of `add_result_options` as keyword arguments for `evaluate` or `score`."""
    return {name: getattr(arguments, name) for name in ("json", "report", "measures", "stretch", "overwrite")}


def add_host_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that correspond to the fields of `Launch`."""
    group = parser.add_argument_group("multi-host options", "Run the same command on every host.")
    group.add_argument(
        "--cluster",
        choices=("auto", "none", "slurm", "tpu"),
        default="auto",
        help="auto reads only the environment variables of srun and GKE; a pod of TPU VMs requires tpu",
    )
    group.add_argument(
        "--coordinator", metavar="HOST:PORT", help="the address of process 0, for a job without a scheduler"
    )
    group.add_argument("--num-processes", type=parse_positive_int, metavar="N", help="the total number of processes")
    group.add_argument("--process-id", type=int, metavar="I", help="this process's rank, starting at 0")
    group.add_argument(
        "--host-timeout",
        type=parse_positive_int,
        default=100,
        metavar="SECONDS",
        help="the time without a heartbeat after which a host is considered failed (default: %(default)s)",
    )


def get_launch(arguments: argparse.Namespace) -> "Launch":
    """Return the options of `add_host_options` as a `Launch`. This imports JAX."""
    from msrnet_jax.distributed import Launch

    return Launch(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Launch)})
