"""The results of `evaluate` and `score`: rows of metrics, the JSON file and the report."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from msrnet_jax.errors import check_choice
from msrnet_jax.evaluation.paper import PaperRow
from msrnet_jax.evaluation.report import REPORT_FILES
from msrnet_jax.evaluation.scored_run import ScoredRun, Throughput
from msrnet_jax.files import Location, as_path, check_output_paths, reserve_outputs, write_text
from msrnet_jax.metric_table import DEFAULT_METRICS, METRIC_TABLE
from msrnet_jax.metrics import ImageScores, SetScores, Stretch
from msrnet_jax.metrics.scores import CURVE_NAMES, check_stretch
from msrnet_jax.progress import make_progress_bar

STRETCH_DESCRIPTIONS = {
    True: "after min-max normalization of each prediction whose mask is not empty",
    "always": "after min-max normalization of each prediction",
    False: "without min-max normalization",
}


class Results(dict[str, dict[str, Any]]):
    """One row per dataset or method, with `count`, every metric, the settings used for scoring, and `curves`."""

    description: str
    """A sentence that describes how the predictions were produced and scored."""
    paper_rows: dict[str, PaperRow | None]
    """The comparable published results, by row name."""
    throughputs: dict[str, Throughput]
    """The speed of each model, by row name. It is not in the rows, so that they are reproducible."""


class ResultWriter:
    """Collects the scores of several runs into `Results`, and writes the JSON file and the report."""

    def __init__(
        self,
        json_file: Location | None,
        report_directory: Location | None,
        metric_names: Sequence[str] | None,
        stretch: Stretch,
        overwrite: bool,
    ) -> None:
        """Check the metric names and the output paths now, so that an error does not waste an evaluation."""
        check_stretch(stretch)
        self._json_file = as_path(json_file) if json_file else None
        self._report_directory = as_path(report_directory) if report_directory else None
        self._metric_names = metric_names or DEFAULT_METRICS
        self._stretch = stretch
        for name in self._metric_names:
            check_choice("--measures", name, METRIC_TABLE)
        self._overwrite = overwrite
        self._output_paths = [self._json_file] if self._json_file else []
        if self._report_directory:
            self._output_paths += [self._report_directory / name for name in REPORT_FILES]
        check_output_paths(self._output_paths, overwrite)
        self._runs: list[ScoredRun] = []
        self.results = Results()
        self.results.paper_rows = {}
        self.results.throughputs = {}

    def reserve_outputs(
        self, inputs: Iterable[object], prediction_paths: Iterable[Path] = (), prediction_directory: Path | None = None
    ) -> AbstractContextManager[object]:
        """Return the context in which to score and to call `finish`; see `files.reserve_outputs`.

        Args:
            inputs: The files that are read: datasets, saved predictions and weights.
            prediction_paths: The predictions that are saved in addition to the results.
            prediction_directory: The directory that contains `prediction_paths`.
        """
        return reserve_outputs([*self._output_paths, *prediction_paths], self._overwrite, inputs, prediction_directory)

    def add_run(
        self, row_name: str, run: ScoredRun, scores: Iterable[ImageScores], per_clip: bool, **metadata: Any
    ) -> None:
        """Add a row with the metrics of one run. Per-image scores are kept only if a report was requested.

        Args:
            row_name: The row's key in the results.
            run: The run, without its `packed_scores`.
            scores: One entry for each of `run.pairs`.
            per_clip: Whether to add a row `<row_name>/<clip>` for each video clip, before the dataset's row.
            **metadata: Further fields of each row.
        """
        dataset_totals = SetScores()
        clip_totals = defaultdict[str, SetScores](SetScores)
        packed_scores = []
        progress_bar = make_progress_bar(scores, desc=row_name, total=len(run.pairs), unit="image", leave=False)
        for image_scores, pair in zip(progress_bar, run.pairs, strict=True):
            dataset_totals.add(image_scores)
            if per_clip:
                clip_name = pair.name.partition("/")[0]
                clip_totals[f"{row_name}/{clip_name}"].add(image_scores)
            if self._report_directory:
                packed_scores.append(image_scores.to_array())
        settings = {"stretched": self._stretch, **metadata, "mask_rule": run.mask_rule}
        for name, totals in (clip_totals | {row_name: dataset_totals}).items():
            curves = {curve: (totals.sums[curve] / totals.count).tolist() for curve in CURVE_NAMES}
            self.results[name] = {**totals.summary(), **settings, "curves": curves}
        if run.throughput:
            self.results.throughputs[row_name] = run.throughput
        if self._report_directory:
            self._runs.append(dataclasses.replace(run, packed_scores=np.stack(packed_scores)))

    def finish(self, description: str, write_files: bool = True) -> Results:
        """Write the requested files and return the results.

        Args:
            description: How the predictions were produced and scored, without a final period.
            write_files: False on every host except the main one.
        """
        self.results.description = f"{description}, {STRETCH_DESCRIPTIONS[self._stretch]}."
        if self._json_file and write_files:
            write_text(self._json_file, json.dumps(self.results, indent=2) + "\n")
        if self._report_directory and write_files:
            from msrnet_jax.evaluation.report.page import write_report  # Only a report needs Matplotlib.

            write_report(self._report_directory, self._runs, self.results.description, self._metric_names)
        return self.results
