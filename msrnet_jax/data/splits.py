"""The training and validation examples of a run."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msrnet_jax.data.holdout import select_independent_images, select_whole_clips
from msrnet_jax.datasets.dataset_yaml import YamlSelection
from msrnet_jax.datasets.examples import Example, PairInspector, check_label_options, inspect_pairs, validate_datasets
from msrnet_jax.datasets.layouts import find_datasets
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.errors import InputError, format_list

log = logging.getLogger(__name__)


class Splits(NamedTuple):
    """The examples of a run. The field names are keys of `data.json`."""

    training: list[Example]
    validation: list[Example]

    def build_manifest(self) -> dict[str, list[list[str]]]:
        """Return the description of the data that a resumed run must match. It has no paths, so the data can move."""
        return {
            split: [
                [example.pair.name, example.image_digest, example.mask_digest, example.mask_rule, example.dataset_name]
                for example in examples
            ]
            for split, examples in self._asdict().items()
        }


def open_splits(
    sources: Sequence[str | Path],
    options: DataOptions,
    validation_sources: Sequence[str | Path] = (),
    allow_overlap: bool = False,
    inspect: PairInspector = inspect_pairs,
) -> Splits:
    """Find and validate the training and validation examples.

    Args:
        sources: The training data. Each source is one dataset, or names entries of a `dataset.yaml`.
        options: Controls how the datasets are read. `split` defaults to `train`, and applies only to `sources`.
        validation_sources: The validation data.
        allow_overlap: Whether an image in `validation_sources` may also be a training image.
        inspect: Decodes the pairs; see `validate_datasets`.

    Raises:
        InputError: A source contains several datasets, a pair is invalid, or the splits overlap.
    """
    datasets = []
    for source in sources:
        source_datasets = find_datasets(source, replace(options, split=options.split or "train"))
        # A directory or dataset.yaml with several datasets probably includes test sets.
        selection = YamlSelection.from_source(source)
        if len(source_datasets) > 1 and not (selection and selection.names):
            raise InputError(
                f"{source} contains several datasets. Pass each one to train on as a separate --data DIRECTORY, "
                f"--data FILE.json or --data FILE.yaml:NAME.{format_list(dataset.name for dataset in source_datasets)}"
            )
        datasets += source_datasets
    validation_options = replace(options, split=None)
    validation_datasets = [item for source in validation_sources for item in find_datasets(source, validation_options)]
    check_label_options([dataset.pairs[0].mask for dataset in (*datasets, *validation_datasets)], options)
    training = _concatenate_examples(validate_datasets(datasets, options.rule, inspect))
    if duplicates := find_duplicates(training):
        log.warning(f"{len(duplicates)} images occur more than once in the training data:{format_list(duplicates)}")
    validation = _concatenate_examples(validate_datasets(validation_datasets, options.rule, inspect))
    training_by_digest = {example.image_digest: example for example in training}
    overlap = [
        f"{example} = {training_by_digest[example.image_digest]}"
        for example in validation
        if example.image_digest in training_by_digest
    ]
    if overlap and not allow_overlap:
        raise InputError(
            f"{len(overlap)} validation images are also training images:{format_list(overlap)}\n"
            "Remove them, or pass --allow-overlap."
        )
    return Splits(training, validation)


def hold_out_validation(
    examples: Sequence[Example],
    fraction: float,
    seed: int,
    is_stored: Callable[[Splits], bool] = lambda splits: False,
) -> Splits:
    """Hold out about `fraction` of the distinct images for validation, without splitting a video clip.

    Args:
        examples: The training data.
        fraction: A value between 0 and 1.
        seed: Selects the held-out images.
        is_stored: Returns whether a run that is being resumed has these splits. A run that began with the images
            split individually keeps that split.
    """
    splits = _split_by_digest(examples, select_independent_images(examples, fraction, seed))
    return splits if is_stored(splits) else _split_by_digest(examples, select_whole_clips(examples, fraction, seed))


def find_duplicates(examples: Sequence[Example]) -> list[str]:
    """Return one line, such as `a/1 = b/7`, per group of examples whose image files are byte-identical."""
    names_by_digest = defaultdict(list)
    for example in examples:
        names_by_digest[example.image_digest].append(str(example))
    return [" = ".join(names) for names in names_by_digest.values() if len(names) > 1]


def _concatenate_examples(datasets: dict[str, list[Example]]) -> list[Example]:
    return [example for examples in datasets.values() for example in examples]


def _split_by_digest(examples: Sequence[Example], held_out: set[str]) -> Splits:
    return Splits(
        training=[example for example in examples if example.image_digest not in held_out],
        validation=[example for example in examples if example.image_digest in held_out],
    )
