"""The standard test sets of camouflaged object detection."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class Benchmark(NamedTuple):
    """A published test set."""

    name: str
    size: int
    """The number of test images."""
    stem_pattern: str
    """A regular expression for the file stems, or "" if the stems are not distinctive."""

    def is_complete(self, dataset_name: str, stems: Sequence[str]) -> bool:
        """Return whether a dataset is the complete test set, judged by its size: this package has no file lists."""
        return len(stems) == self.size and "train" not in dataset_name.lower()


BENCHMARKS = (
    Benchmark("CAMO", 250, r"camourflage_\d+"),
    Benchmark("CHAMELEON", 76, ""),
    Benchmark("COD10K", 2026, r"COD10K-(Non)?CAM-.*"),
    Benchmark("NC4K", 4121, ""),
)


def identify_benchmark(dataset_name: str, stems: Sequence[str]) -> Benchmark | None:
    """Return the benchmark that a dataset equals or is a subset of, or None.

    A benchmark with a `stem_pattern` is matched by the file `stems`, and any other by `dataset_name`.
    """
    for benchmark in BENCHMARKS:
        if benchmark.stem_pattern:
            if all(re.fullmatch(benchmark.stem_pattern, stem) for stem in stems):
                return benchmark
        elif benchmark.name in dataset_name.upper():
            return benchmark
    return None
