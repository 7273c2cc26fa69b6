"""Lookup of the published results that an evaluation can be compared with."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from msrnet_jax.datasets.benchmarks import identify_benchmark

if TYPE_CHECKING:
    from msrnet_jax.config import Config


class PaperRow(NamedTuple):
    """A row of a paper's results table, or the reason why none is comparable."""

    note: str
    """A sentence that cites the row or gives the reason. It starts in lower case, to follow a dataset's name."""
    metrics: dict[str, float]
    """The published value of each metric, by key. It is empty if no row is comparable."""


def get_paper_row(config: "Config", dataset_name: str, stems: Sequence[str], stretched: bool = True) -> PaperRow | None:
    """Return the published results of the model in `config`, or None if the dataset is not a standard benchmark.

    Args:
        config: The config of the evaluated model.
        dataset_name: The name of the evaluated dataset.
        stems: The file names of its images, without suffixes.
        stretched: Whether predictions were min-max normalized before scoring, as they are in the papers.
    """
    benchmark = identify_benchmark(dataset_name, stems)
    if benchmark is None:
        return None
    if not benchmark.is_complete(dataset_name, stems):
        test_set = f"the complete {benchmark.name} test set of {benchmark.size} images"
        return PaperRow(f"these {len(stems)} images are not {test_set}, so published results are not comparable.", {})
    if not stretched:
        return PaperRow("published results use min-max normalization, so they are not comparable to --no-stretch.", {})
    row = config.model.published(config.name, config.image_size, benchmark.name)
    if row is None:
        return PaperRow(f"this is the complete {benchmark.name} test set, but the papers have no row for {config}.", {})
    citation, metrics = row
    return PaperRow(f"compared with {citation}.", metrics)
