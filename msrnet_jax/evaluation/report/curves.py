"""The precision-recall curves and the F-measure curves of all methods."""

import math

import numpy as np
from matplotlib.figure import Figure

from msrnet_jax.evaluation.report.charts import Panel, Range, draw_line_chart
from msrnet_jax.evaluation.scored_run import RunsByDataset, RunsByMethod, find_common_images
from msrnet_jax.metrics.scores import unpack_scores

TICK_STEP = 0.05
"""The axis limits are multiples of this value."""


def draw_curves(datasets: RunsByDataset) -> tuple[Figure, Figure]:
    """Return the precision-recall figure and the F-measure figure, each with one panel per dataset.

    Every curve falls steeply at the extreme thresholds. The axes omit those ends, so that close methods are distinct.
    """
    precision_recall_panels, f_panels = [], []
    for name, methods in datasets.items():
        curves = _average_curves(methods)
        precision, recall, f_measure = curves["precision"], curves["recall"], curves["f"]
        at_max_f = np.arange(len(methods)), f_measure.argmax(1)
        precision_recall_panels.append(
            Panel(
                name,
                dict(zip(methods, zip(recall, precision, strict=True), strict=True)),
                _round_range(max(recall[at_max_f].min() - 0.3, recall.min()), 1),
                _round_range(precision[at_max_f].min() - 0.2, precision.max()),
            )
        )
        f_lines = {method: (np.arange(len(values)), values) for method, values in zip(methods, f_measure, strict=True)}
        f_range = _round_range(np.median(f_measure, axis=1).min() - 0.08, f_measure.max())
        f_panels.append(Panel(name, f_lines, (0, 255), f_range))
    return (
        draw_line_chart(precision_recall_panels, "Recall", "Precision"),
        draw_line_chart(f_panels, "Threshold", "F-measure"),
    )


def _average_curves(methods: RunsByMethod) -> dict[str, np.ndarray]:
    """Return each curve's mean over seeds and common images, with shape (num_methods, 256)."""
    image_names = find_common_images(methods)
    means = [np.mean([run.average_scores(image_names) for run in runs], axis=0) for runs in methods.values()]
    return unpack_scores(np.stack(means))


def _round_range(low: float, high: float) -> Range:
    """Return a nonempty range around `low` and `high`, which exceeds 1 only to keep a curve at 1 visible."""
    low_step = min(math.floor(max(low, 0) / TICK_STEP), round(1 / TICK_STEP) - 1)
    return low_step * TICK_STEP, min((math.floor(high / TICK_STEP + 0.1) + 1) * TICK_STEP, 1.005)
