"""The `data check` report: every error and warning of `train` and `evaluate` for a dataset, collected in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from msrnet_jax.data.pipeline import make_training_sample
from msrnet_jax.data.splits import find_duplicates
from msrnet_jax.datasets.benchmarks import identify_benchmark
from msrnet_jax.datasets.examples import (
    Example,
    PairInspection,
    build_examples,
    check_label_options,
    collect_warnings,
    describe_masks,
    inspect_pairs,
)
from msrnet_jax.datasets.layouts import find_datasets
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.datasets.pairs import DatasetFiles, list_input_paths
from msrnet_jax.errors import InputError, format_list
from msrnet_jax.images.drawing import draw_image_grid, draw_overlay
from msrnet_jax.images.views import Augmentation, Views

MAX_LISTED_FILES = 50
GRID_ROWS = 4
GRID_COLUMNS = 8
GRID_CELL_SIZE = 160


@dataclass
class DataReport:
    """The lines to print and the valid examples."""

    lines: list[str] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    input_paths: list[Path] = field(default_factory=list)
    has_problems: bool = False

    def add_problem(self, message: str) -> None:
        """Record an error that would stop `train` or `evaluate`."""
        self.lines.append(f"PROBLEM: {message}")
        self.has_problems = True


def check_data(source: str, options: DataOptions) -> DataReport:
    """Validate every dataset in `source`, continuing after invalid files. All splits are checked by default."""
    datasets = find_datasets(source, replace(options, split=options.split or "both", allow_unpaired=True))
    check_label_options([dataset.pairs[0].mask for dataset in datasets], options)
    report = DataReport(input_paths=list_input_paths(datasets))
    for dataset in datasets:
        first = dataset.pairs[0]
        report.lines.append(f"{dataset.name}: {len(dataset.pairs)} pairs, such as {first.image} with {first.mask}")
        if dataset.unpaired and not options.allow_unpaired:
            report.add_problem(
                f"unpaired files (--allow-unpaired skips them):{format_list(dataset.unpaired, MAX_LISTED_FILES)}"
            )
        _check_dataset(dataset, options.rule, report)
        report.lines += [_describe_benchmark_match(dataset), ""]
    duplicates = find_duplicates(report.examples)
    report.lines.append(f"{len(duplicates)} images occur more than once.{format_list(duplicates, MAX_LISTED_FILES)}")
    return report


def draw_augmented_samples(examples: Sequence[Example], augmentation: Augmentation) -> np.ndarray:
    """Return a uint8 RGB grid of augmented training samples with their masks overlaid. The seed is fixed."""
    rng = np.random.default_rng(0)
    views = Views(((GRID_CELL_SIZE, GRID_CELL_SIZE),))
    cells = []
    for index in np.resize(rng.permutation(len(examples)), GRID_ROWS * GRID_COLUMNS).tolist():
        (image,), target = make_training_sample(examples[index], views, augmentation, rng)
        cells.append(draw_overlay(image, (255 * target[..., 0]).astype(np.uint8)))
    return draw_image_grid([cells[row::GRID_ROWS] for row in range(GRID_ROWS)], GRID_CELL_SIZE)


def _check_dataset(dataset: DatasetFiles, mask_rule: str, report: DataReport) -> None:
    results = list(inspect_pairs(dataset.pairs))
    valid = [
        (pair, result)
        for pair, result in zip(dataset.pairs, results, strict=True)
        if isinstance(result, PairInspection)
    ]
    if errors := [result for result in results if isinstance(result, InputError)]:
        report.add_problem(f"{len(errors)} pairs are invalid:{format_list(errors, MAX_LISTED_FILES)}")
    try:
        examples = build_examples(dataset, valid, mask_rule)
    except InputError as error:
        report.add_problem(str(error))
        return
    report.examples += examples
    report.lines += collect_warnings(valid)
    if examples:
        report.lines.append(f"In the masks, {describe_masks(examples[0].pair.mask, examples[0].mask_rule)}.")
    empty = [pair.name for pair, inspection in valid if inspection.mask_statistics.is_empty]
    resized = [pair.name for pair, inspection in valid if not inspection.has_same_size]
    report.lines.append(f"{len(empty)} masks are empty, which is valid.{format_list(empty)}")
    report.lines.append(
        f"{len(resized)} masks differ in size from their image; the mask's size is used.{format_list(resized)}"
    )


def _describe_benchmark_match(dataset: DatasetFiles) -> str:
    stems = [pair.name for pair in dataset.pairs]
    benchmark = identify_benchmark(dataset.name, stems)
    if benchmark is None:
        return "This dataset is not one of the standard benchmarks."
    verb = "is" if benchmark.is_complete(dataset.name, stems) else "is not"
    return f"This dataset {verb} the complete {benchmark.name} test set of {benchmark.size} images."
