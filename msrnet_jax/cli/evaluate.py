"""Compute the metrics of one model, or of several methods and seeds, on datasets of images and masks."""

import argparse
from typing import Any

from msrnet_jax.cli.arguments import (
    add_data_options,
    add_host_options,
    add_predictor_options,
    add_result_options,
    check_data_source,
    get_data_options,
    get_launch,
    get_load_options,
    get_result_options,
    list_model_files,
)
from msrnet_jax.cli.console import print_results
from msrnet_jax.evaluation.config_names import split_config_name
from msrnet_jax.files import as_path, check_output_paths


class StoreMethodConfig(argparse.Action):
    """Stores `--config NAME=FILE` in `configs`, and `--config FILE` in `config` as the other commands do."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, text: Any, option_string: Any = None) -> None:
        method, source = split_config_name(text)
        if method in namespace.configs:
            parser.error(f"--config is given twice for the method {method}. Its seeds share one config.")
        if method:
            namespace.configs = namespace.configs | {method: source}
        elif namespace.config is None:
            namespace.config = source
        else:
            parser.error("--config is given twice without a name. Use --config NAME=FILE for each method.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_predictor_options(parser, default_precision="float32", repeatable=True)
    parser.add_argument(
        "--data",
        type=check_data_source,
        action="append",
        required=True,
        metavar="DIR",
        help="a dataset directory, or a COCO .json or YOLO .yaml file; may be repeated",
    )
    parser.add_argument(
        "--protocol",
        choices=("standard", "release"),
        default="standard",
        help="release normalizes predictions and reads masks in the same way as the authors' script",
    )
    parser.add_argument(
        "--save-pred",
        metavar="DIR",
        help="save the predictions to this directory, with subdirectories if there are several models or datasets",
    )
    # This group's --config replaces the single-value option of `add_predictor_options`.
    group = parser.add_argument_group("method options", conflict_handler="resolve")
    group.add_argument(
        "--config",
        action=StoreMethodConfig,
        metavar="[NAME=]CONFIG",
        help="a preset name, FILE.py or FILE.py:VARIANT, for a PyTorch file or custom code. With NAME, it applies to "
        "that method of --weights, and may be repeated; without, it applies to all other methods. "
        "--config.a.b=VALUE overrides one field of every model",
    )
    parser.set_defaults(configs={})
    group.add_argument(
        "--pred",
        action="append",
        metavar="[NAME=]DIR",
        help="another method's saved predictions, as for score, to add to the same table; may be repeated",
    )
    add_result_options(parser)
    add_data_options(parser)
    add_host_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from msrnet_jax import distributed, evaluate

    distributed.initialize_cluster(get_launch(arguments))
    if arguments.json:  # `evaluate` receives the resolved config, so it cannot protect the --config file.
        config_files = list_model_files(arguments)
        distributed.run_on_main_host(lambda: check_output_paths([as_path(arguments.json)], True, config_files))
    results = evaluate(
        arguments.weights,
        arguments.data,
        configs=arguments.configs,
        pred=arguments.pred,
        protocol=arguments.protocol,
        save_pred=arguments.save_pred,
        load_options=get_load_options(arguments),
        **get_result_options(arguments),
        **get_data_options(arguments),
    )
    if distributed.is_main_host():
        print_results(results, arguments.report)
