"""Resolution of the models and saved predictions of `evaluate`, so that an error precedes the first forward pass."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msrnet_jax.config import Config, ConfigSource, resolve_config
from msrnet_jax.config.build import get_abstract_model
from msrnet_jax.datasets.ground_truth import GroundTruth
from msrnet_jax.datasets.layouts import log_unused_files
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.datasets.pairs import DatasetFiles
from msrnet_jax.errors import InputError, suggest_closest
from msrnet_jax.evaluation.config_names import remove_config_variant
from msrnet_jax.evaluation.methods import MethodEntry
from msrnet_jax.files import as_path
from msrnet_jax.inference.export_format import is_exported_file
from msrnet_jax.weights.input_files import list_weight_files
from msrnet_jax.weights.load import resolve_trained_config


def resolve_model_configs(
    entries: Sequence[MethodEntry], configs: Mapping[str, ConfigSource], load_options: Mapping[str, Any]
) -> dict[str, Config]:
    """Return the config of each entry by label, except for loaded models and exported files, which need none.

    Args:
        entries: The models.
        configs: The configs by method name. Each file runs once, so a method's seeds share one compilation.
        load_options: The keyword arguments for `load`. Its config applies to the methods that `configs` lacks.
    """
    if not isinstance(configs, Mapping):
        raise InputError(f"configs must be a mapping from method names to configs; got {configs!r:.200}.")
    unloaded_entries = [entry for entry in entries if isinstance(entry.source, str | os.PathLike)]
    methods = [entry.method for entry in unloaded_entries]
    for method in configs:
        if method not in methods:
            raise InputError(
                f"A config is given for the method {method}, but no weights to load have that name."
                f"{suggest_closest(str(method), methods)} Name them with --weights {method}=W."
            )
    overrides = load_options.get("overrides")
    method_configs = {method: resolve_config(source, overrides) for method, source in configs.items()}
    default_source = load_options.get("config")
    default_config = None if default_source is None else resolve_config(default_source, overrides)

    def resolve_entry_config(entry: MethodEntry) -> Config:
        try:
            config = resolve_trained_config(entry.source, method_configs.get(entry.method, default_config), overrides)
            get_abstract_model(config.model)  # This fails without a custom backbone's code. `load` reuses the result.
        except InputError as error:
            if len(set(methods)) == 1:
                raise
            hint = f"--config {entry.method}=FILE applies to that method only."
            raise InputError(f"The method {entry.method} cannot be loaded. {error}\n{hint}") from None
        return config

    return {
        entry.label: resolve_entry_config(entry) for entry in unloaded_entries if not is_exported_file(entry.source)
    }


def pair_saved_predictions(
    entries: Sequence[MethodEntry], datasets: Mapping[str, DatasetFiles], options: DataOptions
) -> dict[tuple[str, str], DatasetFiles]:
    """Return the pairs of a saved prediction and a mask, for each (entry label, dataset name)."""
    saved_files = {}
    for entry in entries:
        if not entry.is_model:
            directory = as_path(entry.source)
            for name, dataset in datasets.items():
                ground_truth = GroundTruth(name, {pair.name: pair.mask for pair in dataset.pairs}, images={})
                saved_files[entry.label, name] = ground_truth.pair_with_predictions(
                    directory, options, is_only_dataset=len(datasets) == 1
                )
            log_unused_files(directory, [saved_files[entry.label, name] for name in datasets])
    return saved_files


def list_model_files(
    entries: Sequence[MethodEntry], load_options: Mapping[str, Any], configs: Iterable[ConfigSource]
) -> list[Path]:
    """Return the files that define the models: their weights, their config files, and a backbone in `load_options`."""
    sources = [
        entry.source if isinstance(entry.source, str | os.PathLike) else entry.source.source for entry in entries
    ]
    backbone = load_options.get("backbone_weights") or (load_options.get("overrides") or {}).get("backbone_weights")
    sources += [x for x in (load_options.get("config"), *configs, backbone) if isinstance(x, str | os.PathLike)]
    return [file for source in sources for file in list_weight_files(remove_config_variant(os.fspath(source)))]
