"""The `score` entry point, which computes the metrics of any method's saved predictions. It does not import JAX."""

import functools
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from msrnet_jax.datasets.examples import (
    check_label_options,
    check_same_orientation,
    deduplicate_names,
    describe_masks,
    select_mask_rule,
)
from msrnet_jax.datasets.ground_truth import find_ground_truth
from msrnet_jax.datasets.layouts import log_unused_files
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.datasets.pairs import Pair, list_input_paths
from msrnet_jax.errors import InputError
from msrnet_jax.evaluation.methods import parse_method_entries
from msrnet_jax.evaluation.results import Results, ResultWriter
from msrnet_jax.evaluation.scored_run import ScoredRun
from msrnet_jax.files import Location, as_list, as_path
from msrnet_jax.images.decode import ImageFile
from msrnet_jax.images.mask_rules import MASK_RULES
from msrnet_jax.images.masks import check_has_background, inspect_mask, read_mask, resolve_mask_rule
from msrnet_jax.images.predictions import read_high_bit_depth_max, read_prediction
from msrnet_jax.images.views import resize
from msrnet_jax.metrics import ImageScores, Stretch, score_image
from msrnet_jax.parallel import parallel_map, release_pixels
from msrnet_jax.progress import show_log_messages

log = logging.getLogger(__name__)

PredictionSources = Location | Sequence[Location] | Mapping[str, Location | Sequence[Location]]


@show_log_messages()
def score(
    pred: PredictionSources,
    masks: Location | Sequence[Location],
    *,
    stretch: Stretch = True,
    json: Location | None = None,
    report: Location | None = None,
    measures: Sequence[str] | None = None,
    overwrite: bool = False,
    **data_options: Any,
) -> Results:
    """Score directories of saved predictions against the masks of each dataset.

    Args:
        pred: A directory of predictions, a sequence of them, or a mapping from method names to them. Directories
            under the same name are treated as seeds of one method.
        masks: One or more datasets or directories of masks.
        stretch: Whether to min-max normalize each prediction before scoring; see `metrics.score_image`.
        json: A file for the results.
        report: A directory for the HTML report, its tables and its figures.
        measures: The keys of the metrics in `table.md` and `table.tex`.
        overwrite: Whether existing output files may be replaced.
        **data_options: How to read the datasets; see `DataOptions.from_keywords`.

    Returns:
        One row per directory in `pred`, keyed by its name, or by `<name>/<dataset>` if there are several datasets.
    """
    writer = ResultWriter(json, report, measures, stretch, overwrite)
    options = DataOptions.from_keywords(data_options, split="test")
    datasets = [dataset for source in as_list(masks) for dataset in find_ground_truth(as_path(source), options)]
    if not datasets:
        raise InputError(f"masks must name at least one dataset; got {masks!r}.")
    check_label_options([mask for dataset in datasets for mask in islice(dataset.masks.values(), 1)], options)
    dataset_names = [dataset.name for dataset in datasets]
    if dataset_names != deduplicate_names(dataset_names):
        raise InputError(
            "Two datasets in --masks have the same name, so their predictions are ambiguous: "
            f"{', '.join(dataset_names)}. Rename one, or score them separately."
        )
    is_single_dataset = len(datasets) == 1
    entries = parse_method_entries(pred=pred)
    files_by_label = {}
    for entry in entries:
        directory = as_path(entry.source)
        files = [dataset.pair_with_predictions(directory, options, is_single_dataset) for dataset in datasets]
        log_unused_files(directory, files)
        files_by_label[entry.label] = files

    input_paths = [path for dataset in datasets for path in dataset.input_paths]
    input_paths += list_input_paths(dataset for files in files_by_label.values() for dataset in files)
    with writer.reserve_outputs(input_paths):
        for index, dataset in enumerate(datasets):
            pairs_by_label = {label: files[index].pairs for label, files in files_by_label.items()}
            mask_files = list(dict.fromkeys(pair.mask for pairs in pairs_by_label.values() for pair in pairs))
            mask_rule = select_mask_rule(mask_files[0], dataset.mask_rule, options.rule)
            mask_rule = _resolve_and_log_mask_rule(mask_files, mask_rule)
            for entry in entries:
                run = ScoredRun(
                    method=entry.method,
                    seed=entry.seed,
                    source=str(entry.source),
                    dataset_name=dataset.name,
                    pairs=pairs_by_label[entry.label],
                    mask_rule=mask_rule,
                    images=dataset.images,
                )
                row_name = entry.label if is_single_dataset else f"{entry.label}/{dataset.name}"
                scores = score_predictions(run.pairs, mask_rule, stretch)
                writer.add_run(row_name, run, scores, dataset.has_clips, maps=run.source)
        return writer.finish("Saved predictions, scored at the resolution of their masks")


def score_predictions(pairs: Sequence[Pair], mask_rule: str, stretch: Stretch = True) -> Iterator[ImageScores]:
    """Yield the scores of each saved prediction, resized to its mask, in the order of `pairs`.

    Args:
        pairs: The files of one dataset. The `image` of each pair is the prediction.
        mask_rule: The resolved rule that selects the foreground values of a mask.
        stretch: Whether to min-max normalize each prediction before scoring; see `score_image`.
    """
    lock = threading.Lock()

    @functools.cache
    def read_dataset_max() -> float:
        return max(read_high_bit_depth_max(pair.image) for pair in pairs)

    def get_dataset_max() -> float:
        release_pixels()  # The thread that holds the lock may be waiting for this thread's pixel reservation.
        with lock:
            return read_dataset_max()

    def score_pair(pair: Pair) -> ImageScores:
        prediction = read_prediction(pair.image, get_dataset_max)
        mask = read_mask(pair.mask, mask_rule)
        check_same_orientation(pair, prediction.shape, mask.shape)
        return score_image(resize(prediction, mask.shape), mask, stretch)

    return parallel_map(score_pair, pairs)


def _resolve_and_log_mask_rule(mask_files: Sequence[ImageFile], mask_rule: str) -> str:
    if mask_rule not in MASK_RULES:
        statistics = parallel_map(lambda file: (file, inspect_mask(file)[0]), mask_files)
        mask_rule = resolve_mask_rule(statistics, mask_rule)
    else:
        check_has_background(mask_files, mask_rule)
    log.info(f"In the masks, {describe_masks(mask_files[0], mask_rule)}.")
    return mask_rule
