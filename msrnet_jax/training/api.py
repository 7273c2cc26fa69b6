"""`msrnet_jax.train`, the Python entry point for training."""

import logging
import math
from collections.abc import Sequence
from numbers import Real
from os import fspath
from typing import Any

from msrnet_jax import distributed
from msrnet_jax.config import Config, ConfigSource, Overrides
from msrnet_jax.config.build import get_trainable_model
from msrnet_jax.data.splits import Splits, hold_out_validation, open_splits
from msrnet_jax.datasets.examples import inspect_pairs
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.distributed import sharding
from msrnet_jax.errors import InputError
from msrnet_jax.files import Location, as_list, as_path
from msrnet_jax.inference.predictor import Predictor
from msrnet_jax.models.abstract import get_weights
from msrnet_jax.progress import show_log_messages
from msrnet_jax.runs.directory import RunDirectory
from msrnet_jax.training.initialization import resolve_run_config
from msrnet_jax.training.loop import run_training
from msrnet_jax.training.writer import Callback
from msrnet_jax.weights.load import read_weights

log = logging.getLogger(__name__)

FINE_TUNING_VAL_FRACTION = 0.2


@show_log_messages()
def train(
    config: ConfigSource | None = None,
    data: Location | Sequence[Location] = (),
    workdir: Location = "",
    *,
    val_data: Location | Sequence[Location] = (),
    val_fraction: float | None = None,
    allow_overlap: bool = False,
    init: Location | None = None,
    init_partial: bool = False,
    backbone_weights: Location | None = None,
    overrides: Overrides | None = None,
    callback: Callback | None = None,
    launch: distributed.Launch | None = None,
    **data_options: Any,
) -> Predictor:
    """Train a model in `workdir`, or resume the run that `workdir` contains.

    Args:
        config: A preset name, a config file or a config object. If None, fine-tune the weights in `init`.
        data: One or more training datasets.
        workdir: The run directory, which receives the logs, checkpoints and weights.
        val_data: Validation datasets.
        val_fraction: The fraction of `data` to hold out for validation, as an alternative to `val_data`.
            The default is 0.2 if neither `config` nor `val_data` is given and a batch remains, and otherwise 0.
            The frames of a video clip are not split.
        allow_overlap: Accept images that occur in both the training data and the validation data.
        init: Initial weights for the whole model.
        init_partial: Load only the tensors of `init` whose names and shapes match, and log the new and unused ones.
        backbone_weights: Initial weights for the backbone.
        overrides: Config values by dotted field name, such as `{"train.lr": 1e-4}`.
        callback: Called on the main host with the step number and the metrics of each step and validation.
        launch: The cluster settings for multi-host training.
        **data_options: The fields of `DataOptions`, which control how datasets are read.

    Returns:
        The same predictor as `load(workdir)`.

    Raises:
        InputError: An argument, the config or the data is invalid.
        TrainingError: Training cannot continue, for example because the loss is not finite.
        Interrupted: A signal stopped the run. A checkpoint was saved, and the same call resumes from it.
    """
    training_paths, validation_paths = as_list(data), as_list(val_data)
    if not (training_paths and workdir):
        raise InputError(f"train requires both data and workdir; got data={data!r} and workdir={workdir!r}.")
    if val_fraction and validation_paths:
        raise InputError(f"val_fraction={val_fraction} cannot be combined with val_data. Pass only one of them.")
    if val_fraction is not None and not (isinstance(val_fraction, Real) and 0 <= val_fraction < 1):
        raise InputError(f"val_fraction must be between 0 and 1; got {val_fraction!r}.")
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of the step number and the metrics; got {callback!r}.")
    options = DataOptions.from_keywords(data_options)
    directory = RunDirectory(as_path(workdir))
    weight_sources = {"init": init, "backbone_weights": backbone_weights}
    weight_overrides: dict[str, Any] = {name: fspath(x) for name, x in weight_sources.items() if x is not None}
    if init_partial:
        weight_overrides["init_partial"] = True

    distributed.initialize_cluster(launch or distributed.Launch())
    run_config = resolve_run_config(config, {**(overrides or {}), **weight_overrides}, directory)
    splits = open_splits(
        training_paths,
        options,
        validation_paths,
        allow_overlap,
        lambda pairs: distributed.map_across_hosts(inspect_pairs, pairs),
    )
    if val_fraction or (val_fraction is None and config is None and not validation_paths):
        splits = _hold_out_validation(splits, val_fraction, run_config, directory)
    if run_config.init:
        splits = _fill_batch(splits, run_config.train.batch_size)
    run_training(run_config, splits, directory, callback)
    return _load_predictor(run_config, directory)


def _hold_out_validation(splits: Splits, fraction: float | None, config: Config, directory: RunDirectory) -> Splits:
    """Move `fraction` of the training images to validation. None is the default fraction, unless no batch remains."""

    def is_stored(candidate: Splits) -> bool:
        return distributed.run_on_main_host(lambda: _is_same_run(directory, config, candidate))

    pair_count, batch_size = len(splits.training), config.train.batch_size
    seed = config.train.split_seed or 0
    result = hold_out_validation(splits.training, fraction or FINE_TUNING_VAL_FRACTION, seed, is_stored)
    if fraction is None and len(result.training) < batch_size:
        log.warning(
            f"No images are held out for validation, because fewer than one batch of {batch_size} would remain of the "
            f"{pair_count} pairs. The run keeps its last weights. To validate, pass --val-data or --val-fraction."
        )
        return splits
    if not result.training:
        raise InputError(f"--val-fraction {fraction} holds out all {pair_count} pairs. Lower it, or add data.")
    log.info(f"Held out {len(result.validation)} of {pair_count} images for validation; --val-fraction changes this.")
    return result


def _is_same_run(directory: RunDirectory, config: Config, splits: Splits) -> bool:
    """Return whether `directory` contains a started run with `config` and `splits`."""
    try:
        directory.check_same_run(config, splits.build_manifest())
    except InputError:
        return False
    return directory.has_started()


def _fill_batch(splits: Splits, batch_size: int) -> Splits:
    """Repeat the training examples if they are fewer than a batch. Each copy is augmented differently."""
    repeat_count = math.ceil(batch_size / len(splits.training))
    if repeat_count > 1:
        log.info(f"The {len(splits.training)} pairs are repeated {repeat_count} times to fill a batch of {batch_size}.")
    return splits._replace(training=splits.training * repeat_count)


def _load_predictor(config: Config, directory: RunDirectory) -> Predictor:
    """Read the run's weights on the main host and broadcast them, so that only that host needs `directory`."""
    with distributed.synchronize_errors():
        if distributed.is_main_host():
            weights = read_weights(directory.path, config)
        else:
            weights = sharding.make_host_zeros(get_weights(get_trainable_model(config).module))
    return Predictor(config, distributed.broadcast_from_main_host(weights), source=str(directory))
