"""Discovery of the masks that saved predictions are scored against, and of their images if available."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msrnet_jax.datasets.annotations.masks import MissingImage
from msrnet_jax.datasets.directory_names import get_dataset_name
from msrnet_jax.datasets.layouts import (
    find_datasets,
    find_sibling_images,
    is_mask_directory,
    log_unused_files,
)
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.datasets.pairs import (
    MASK_STEM_SUFFIX,
    DatasetFiles,
    FileSource,
    index_files_by_stem,
    list_input_paths,
    pair_files,
)
from msrnet_jax.errors import InputError
from msrnet_jax.files import make_absolute
from msrnet_jax.images.decode import ImageFile
from msrnet_jax.images.predictions import PREDICTION_SUFFIXES


class GroundTruth(NamedTuple):
    """The masks of one dataset and the images that were found for them, both by stem."""

    name: str
    masks: dict[str, ImageFile]
    images: dict[str, ImageFile]
    mask_rule: str = "auto"
    has_clips: bool = False
    input_paths: Sequence[Path] = ()
    """Every file that belongs to the dataset."""

    def pair_with_predictions(self, directory: Path, options: DataOptions, is_only_dataset: bool) -> DatasetFiles:
        """Return the pairs of a prediction and a mask.

        Args:
            directory: Contains the predictions, in a subdirectory named after this dataset.
            options: Controls how files are paired.
            is_only_dataset: Whether the predictions may also be directly in `directory`.
        """
        candidates = [directory / self.name, directory / self.name.partition("/")[0]]
        if is_only_dataset:
            candidates.append(directory)
        path = next((candidate for candidate in candidates if candidate.is_dir()), None)
        if path is None:
            raise InputError(f"There is no directory {candidates[-1]}. Check --pred.")
        predictions = index_files_by_stem(FileSource(path), PREDICTION_SUFFIXES)
        return pair_files(self.name, predictions, self.masks, options, "prediction", f"{path} and {self.name}")


def find_ground_truth(directory: Path, options: DataOptions) -> list[GroundTruth]:
    """Return the ground truth of each dataset in a directory of masks, or in any source that `--data` accepts."""
    if directory.is_dir() and is_mask_directory(directory, options):
        return [_read_mask_directory(directory)]
    return [
        GroundTruth(
            dataset.name,
            {pair.name: pair.mask for pair in dataset.pairs},
            {pair.name: pair.image for pair in dataset.pairs if not isinstance(pair.image, MissingImage)},
            dataset.mask_rule,
            dataset.has_clips,
            list_input_paths([dataset]),
        )
        for dataset in find_datasets(directory, options, requires_images=False)
    ]


def _read_mask_directory(directory: Path) -> GroundTruth:
    masks = index_files_by_stem(FileSource(directory))
    sibling_images = find_sibling_images(directory)
    log_unused_files(directory, [DatasetFiles("", [], reported_files=list(masks.values()))])
    images = {
        stem: image
        for stem in masks
        if (image := sibling_images.get(stem) or sibling_images.get(MASK_STEM_SUFFIX.sub("", stem)))
    }
    name = get_dataset_name(make_absolute(directory).parent if sibling_images else directory)
    return GroundTruth(name, dict(masks), dict(images), input_paths=[*masks.values(), *sibling_images.values()])
