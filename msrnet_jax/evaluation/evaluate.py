"""The `evaluate` entry point, which runs models on datasets and computes the metrics."""

import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msrnet_jax import distributed
from msrnet_jax.config import ConfigSource
from msrnet_jax.datasets.examples import (
    Example,
    check_label_options,
    deduplicate_names,
    inspect_pairs,
    validate_datasets,
)
from msrnet_jax.datasets.layouts import find_datasets
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.datasets.pairs import Pair, list_input_paths
from msrnet_jax.errors import InputError, check_choice
from msrnet_jax.evaluation.inputs import list_model_files, pair_saved_predictions, resolve_model_configs
from msrnet_jax.evaluation.methods import MethodEntry, parse_method_entries
from msrnet_jax.evaluation.model import score_model
from msrnet_jax.evaluation.paper import get_paper_row
from msrnet_jax.evaluation.results import Results, ResultWriter
from msrnet_jax.evaluation.score import PredictionSources, score_predictions
from msrnet_jax.evaluation.scored_run import ScoredRun, Throughput
from msrnet_jax.evaluation.throughput import measure_throughput
from msrnet_jax.files import Location, as_list, as_path
from msrnet_jax.inference.base_predictor import BasePredictor
from msrnet_jax.inference.predictor import load
from msrnet_jax.metrics import Stretch
from msrnet_jax.metrics.scores import check_stretch
from msrnet_jax.progress import show_log_messages

ModelSource = BasePredictor | Location
PredictionDirectories = Mapping[tuple[str, str], Path]
"""The directory of the predictions for each (entry label, dataset name)."""


@show_log_messages()
def evaluate(
    model: ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource | Sequence[ModelSource]],
    data: Location | Sequence[Location],
    *,
    configs: Mapping[str, ConfigSource] | None = None,
    pred: PredictionSources | None = None,
    protocol: str = "standard",
    stretch: Stretch = True,
    save_pred: Location | None = None,
    json: Location | None = None,
    report: Location | None = None,
    measures: Sequence[str] | None = None,
    overwrite: bool = False,
    load_options: Mapping[str, Any] | None = None,
    **data_options: Any,
) -> Results:
    """Evaluate each model on each dataset.

    Args:
        model: A result of `load` or weights that `load` accepts, a sequence of them, or a mapping from method names
            to them. Models under the same name are treated as seeds of one method.
        data: One or more datasets.
        configs: The config of each method that needs one, by method name. It takes precedence over a config in
            `load_options`, which applies to the other methods.
        pred: Saved predictions of other methods, in any form that `score` accepts. Their rows follow the models'.
        protocol: "standard", or "release" to postprocess predictions and read masks like the authors' script.
        stretch: Whether to min-max normalize each prediction before scoring; see `metrics.score_image`.
        save_pred: A directory for the predictions, with subdirectories if there are several models or datasets.
        json: A file for the results.
        report: A directory for the HTML report, its tables and its figures.
        measures: The keys of the metrics in `table.md` and `table.tex`.
        overwrite: Whether existing output files may be replaced.
        load_options: Keyword arguments for `load`. Weights are loaded one at a time, in float32 by default.
        **data_options: How to read the datasets; see `DataOptions.from_keywords`.

    Returns:
        One row per dataset, keyed by its name, or by `<method>/<dataset>` if there are several models or `pred`.
    """
    check_choice("protocol", protocol, ("standard", "release"))
    check_stretch(stretch)
    load_options = {"precision": "float32", **(load_options or {})}
    for name in load_options:
        check_choice("A name in load_options", name, list(inspect.signature(load).parameters)[1:])
    as_released = protocol == "release"
    entries = parse_method_entries(model=model, **({"pred": pred} if pred else {}))
    model_entries = [entry for entry in entries if entry.is_model]
    configs = configs or {}
    options = DataOptions.from_keywords(data_options, split="test")
    if stretch and as_released:
        stretch = "always"
    with distributed.synchronize_errors():
        writer = ResultWriter(json, report, measures, stretch, overwrite)
    _, host_count = distributed.get_host_shard()
    if report and not save_pred and host_count > 1:
        raise InputError(
            f"With {host_count} hosts, --report requires --save-pred. Pass a directory that all hosts share."
        )
    datasets = [dataset for source in as_list(data) for dataset in find_datasets(source, options)]
    if not datasets:
        raise InputError(f"data must name at least one dataset; got {data!r}.")
    check_label_options([dataset.pairs[0].mask for dataset in datasets], options)
    dataset_names = deduplicate_names([dataset.name for dataset in datasets])
    inspect_on_all_hosts = functools.partial(distributed.map_across_hosts, inspect_pairs)
    # Validation reads every file, so it runs once per mask rule, not once per model.
    get_examples = functools.cache(lambda mask_rule: validate_datasets(datasets, mask_rule, inspect_on_all_hosts))

    with distributed.synchronize_errors():
        saved_files = pair_saved_predictions(entries, dict(zip(dataset_names, datasets, strict=True)), options)

    with TemporaryDirectory() as temporary_directory, ExitStack() as reservations:
        prediction_root = as_path(save_pred) if save_pred else None
        directories = _plan_directories(prediction_root or Path(temporary_directory), model_entries, dataset_names)

        def reserve_outputs() -> None:
            pairs_by_name = {name: dataset.pairs for name, dataset in zip(dataset_names, datasets, strict=True)}
            prediction_paths = [
                directory / f"{pair.name}.png"
                for (_, name), directory in (directories.items() if save_pred else ())
                for pair in pairs_by_name[name]
            ]
            input_paths = list_input_paths([*datasets, *saved_files.values()])
            input_paths += list_model_files(model_entries, load_options, configs.values())
            reservations.enter_context(writer.reserve_outputs(input_paths, prediction_paths, prediction_root))

        def get_row_name(entry: MethodEntry, dataset_name: str) -> str:
            return f"{entry.label}/{dataset_name}" if len(entries) > 1 else dataset_name

        def evaluate_model(entry: MethodEntry) -> tuple[str, str]:
            """Add the rows of one model, and return its description and its mask rule. Returning frees its weights."""
            predictor = entry.source
            if isinstance(predictor, str | os.PathLike):
                predictor = load(predictor, **{**load_options, "config": resolved_configs.get(entry.label)})
            config = predictor.config
            mask_rule = config.model.postprocessor(as_released).mask_rule if options.rule == "auto" else options.rule
            metadata = {"weights": predictor.source, "protocol": protocol, "precision": predictor.dtype.name}
            for dataset_name, examples in get_examples(mask_rule).items():
                directory = directories[entry.label, dataset_name]
                pairs = [example.pair._replace(image=directory / f"{example.pair.name}.png") for example in examples]
                predictor.pass_counts.clear()
                output_directory = directory if save_pred or report else None
                scores = list(score_model(predictor, examples, as_released, stretch, output_directory))
                run = dataclasses.replace(
                    _make_run(entry, predictor.source, pairs, examples),
                    paper_row=get_paper_row(config, dataset_name, [pair.name for pair in pairs], bool(stretch)),
                    cost=predictor.compute_cost() if report else None,  # The timed passes must not be counted.
                    throughput=Throughput(measure_throughput(predictor, examples, as_released), predictor.device_name),
                )
                row_name = get_row_name(entry, dataset_name)
                writer.add_run(row_name, run, scores, examples[0].is_frame, **metadata)
                writer.results.paper_rows[row_name] = run.paper_row
            return f"{predictor.source} ({config}, in {predictor.dtype})", mask_rule

        distributed.run_on_main_host(reserve_outputs)
        with distributed.synchronize_errors():
            resolved_configs = resolve_model_configs(model_entries, configs, load_options)
        descriptions, mask_rules = zip(*map(evaluate_model, model_entries), strict=True)
        saved_entries = entries[len(model_entries) :]
        for entry in saved_entries:
            # The masks are read as for the first model, which is the baseline of the comparisons.
            for dataset_name, examples in get_examples(mask_rules[0]).items():
                run = _make_run(entry, str(entry.source), saved_files[entry.label, dataset_name].pairs, examples)
                with distributed.synchronize_errors():
                    scores = score_predictions(run.pairs, run.mask_rule, stretch)
                    writer.add_run(
                        get_row_name(entry, dataset_name), run, scores, examples[0].is_frame, maps=run.source
                    )
        description = f"Predictions of {', '.join(descriptions)}, scored under the {protocol} protocol"
        if saved_entries:
            description += f", and saved predictions in {', '.join(str(entry.source) for entry in saved_entries)}"
        return writer.finish(description, write_files=distributed.is_main_host())


def _make_run(entry: MethodEntry, source: str, pairs: Sequence[Pair], examples: Sequence[Example]) -> ScoredRun:
    """Return the record of `entry` on the dataset of `examples`. `pairs` holds its predictions and their masks."""
    return ScoredRun(
        method=entry.method,
        seed=entry.seed,
        source=source,
        dataset_name=examples[0].dataset_name,
        pairs=pairs,
        mask_rule=examples[0].mask_rule,
        images={example.pair.name: example.pair.image for example in examples},
    )


def _plan_directories(
    root: Path, entries: Sequence[MethodEntry], dataset_names: Sequence[str]
) -> PredictionDirectories:
    """Return `root/<model>/<dataset>`, the layout that `score` reads, omitting any level with a single member."""
    directories = {}
    for entry in entries:
        model_directory = root / re.sub(r"[/\\]|^\.", "_", entry.label) if len(entries) > 1 else root
        for name in dataset_names:
            directories[entry.label, name] = model_directory / name if len(dataset_names) > 1 else model_directory
    return directories
