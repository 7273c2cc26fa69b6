"""The input of a report: the per-image scores of each run, and the statistics of the objects in each mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from msrnet_jax.datasets.pairs import Pair
from msrnet_jax.evaluation.paper import PaperRow
from msrnet_jax.images.decode import ImageFile
from msrnet_jax.images.objects import find_objects
from msrnet_jax.metric_table import METRIC_TABLE
from msrnet_jax.metrics.scores import compute_metrics_from_means, unpack_scores

SIZE_GROUPS = {"tiny (under 1%)": 0.01, "small (1 to 10%)": 0.1, "large (10% or more)": np.inf}
"""The exclusive upper bound of `ObjectStatistics.mean_area_fraction` in each group."""
COUNT_GROUPS = {"no object": 0, "1 object": 1, "2 objects": 2, "3 or more": np.inf}
"""The inclusive upper bound of `ObjectStatistics.count` in each group."""


class Throughput(NamedTuple):
    """The speed of a model on one dataset."""

    images_per_second: float
    device_name: str


@dataclass(frozen=True)
class ScoredRun:
    """The predictions of one seed of one method, scored on one dataset."""

    method: str
    seed: str
    source: str
    """The weights, or the directory of the saved predictions."""
    dataset_name: str
    pairs: Sequence[Pair]
    """The scored files. The `image` of each pair is the prediction."""
    mask_rule: str
    images: Mapping[str, ImageFile]
    """The input images by name. It is empty if only masks were given."""
    paper_row: PaperRow | None = None
    cost: tuple[int, float | None] | None = None
    """The model's parameter count and its GFLOP per image."""
    throughput: Throughput | None = None
    packed_scores: np.ndarray = field(default_factory=lambda: np.empty(0))
    """One row from `ImageScores.to_array` for each of `pairs`."""

    def get_indices(self, image_names: Sequence[str]) -> list[int]:
        """Return the index of each named image in `pairs` and `packed_scores`."""
        index_by_name = {pair.name: index for index, pair in enumerate(self.pairs)}
        return [index_by_name[name] for name in image_names]

    def select_scores(self, image_names: Sequence[str]) -> np.ndarray:
        """Return the rows of `packed_scores` for the named images."""
        return self.packed_scores[self.get_indices(image_names)]

    def average_scores(self, image_names: Sequence[str]) -> np.ndarray:
        """Return the float64 mean of the packed scores of the named images."""
        return self.select_scores(image_names).mean(0, np.float64)

    def compute_metrics(self, image_names: Sequence[str]) -> np.ndarray:
        """Return every metric over the named images, with shape (num_metrics,)."""
        return unpack_metrics(self.average_scores(image_names))


RunsByMethod = Mapping[str, Sequence[ScoredRun]]
"""The runs on one dataset: one per seed, by method name."""
RunsByDataset = Mapping[str, RunsByMethod]


def unpack_metrics(packed_scores: np.ndarray) -> np.ndarray:
    """Convert packed scores, or means of them, to shape (..., num_metrics), in the order of `METRIC_TABLE`."""
    metrics = compute_metrics_from_means(unpack_scores(packed_scores))
    return np.stack([metrics[name] for name in METRIC_TABLE], axis=-1)


def find_common_images(methods: RunsByMethod) -> list[str]:
    """Return the sorted names of the images that every run of every method has scored."""
    return sorted(set.intersection(*({pair.name for pair in run.pairs} for runs in methods.values() for run in runs)))


@dataclass(frozen=True)
class ObjectStatistics:
    """The number and the mean size of the objects in one mask."""

    count: int
    mean_area_fraction: float
    """The mean area of an object, as a fraction of the image."""

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> "ObjectStatistics":
        """Measure the objects of a bool mask of shape (height, width), by the rule that `predict` uses."""
        areas = [detected.area for detected in find_objects(mask.view(np.uint8))]
        return cls(len(areas), float(np.mean(areas)) / mask.size if areas else 0.0)

    @property
    def size_group(self) -> str | None:
        """The key in `SIZE_GROUPS`, or None for an empty mask."""
        if not self.count:
            return None
        return next(name for name, limit in SIZE_GROUPS.items() if self.mean_area_fraction < limit)

    @property
    def count_group(self) -> str:
        """The key in `COUNT_GROUPS`."""
        return next(name for name, limit in COUNT_GROUPS.items() if self.count <= limit)
