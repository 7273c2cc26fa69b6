"""All metrics of one prediction, and their means over a dataset."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from msrnet_jax.errors import InputError
from msrnet_jax.metric_table import METRIC_TABLE
from msrnet_jax.metrics.histogram import compute_level_values
from msrnet_jax.metrics.structure import compute_quadrant_histograms, compute_s_measure
from msrnet_jax.metrics.thresholded import ConfusionMatrix
from msrnet_jax.metrics.weighted_f import compute_weighted_f

Stretch = bool | Literal["always"]
"""Whether to min-max normalize a prediction before scoring. True skips empty masks; "always" includes them."""

CURVE_NAMES = ("f", "e", "precision", "recall")
CURVE_METRICS = {f"{reduction}_{curve}": (curve, reduction) for curve in ("f", "e") for reduction in ("max", "mean")}
"""The metrics that reduce a curve over its thresholds, each with the names of the curve and the reduction."""
SCALAR_METRICS = tuple(name for name in METRIC_TABLE if name not in CURVE_METRICS)


@dataclass(frozen=True)
class ImageScores:
    """The scores of one prediction."""

    scalars: dict[str, float]
    """The value of each of `SCALAR_METRICS`."""
    curves: dict[str, np.ndarray]
    """The curves `f`, `e`, `precision` and `recall` at the thresholds 0 to 255, each of shape (256,)."""

    def summary(self) -> dict[str, float]:
        """Return the value of every metric for this image."""
        return compute_metrics_from_means({**self.scalars, **self.curves})

    def to_array(self) -> np.ndarray:
        """Pack the scalars and the curves into one float32 vector of 4 KB, which `unpack_scores` reads."""
        scalars = [self.scalars[name] for name in SCALAR_METRICS]
        return np.hstack([scalars, *(self.curves[name] for name in CURVE_NAMES)], dtype=np.float32)


def unpack_scores(packed: np.ndarray) -> dict[str, np.ndarray]:
    """Split vectors from `ImageScores.to_array`, or means of them, along the last axis.

    Returns:
        Each scalar metric, of shape (...), and each curve, of shape (..., 256), by name.
    """
    scalars = {name: packed[..., index] for index, name in enumerate(SCALAR_METRICS)}
    curves = np.split(packed[..., len(SCALAR_METRICS) :], len(CURVE_NAMES), axis=-1)
    return scalars | dict(zip(CURVE_NAMES, curves, strict=True))


def check_stretch(stretch: object) -> None:
    """Raise `InputError` unless `stretch` is a `Stretch`."""
    if stretch not in (True, False, "always"):
        raise InputError(f"stretch cannot be {stretch!r}. Valid values: True, False, 'always'.")


def score_image(prediction: np.ndarray, mask: np.ndarray, stretch: Stretch = True) -> ImageScores:
    """Score one prediction against its ground-truth mask.

    Args:
        prediction: A uint8 array of shape (height, width).
        mask: A bool array of the same shape.
        stretch: Whether to min-max normalize `prediction` first. True does not normalize if `mask` is empty, because
            that would amplify faint noise into an object. "always" does, like PySODMetrics.

    Raises:
        InputError: If a dtype or a shape is wrong.
    """
    if prediction.dtype != np.uint8 or mask.dtype != bool or prediction.shape != mask.shape or mask.ndim != 2:
        raise InputError(
            "prediction must be uint8 and mask must be bool, both of the same shape (height, width). "
            f"Got prediction {prediction.dtype} {prediction.shape} and mask {mask.dtype} {mask.shape}."
        )
    quadrants = compute_quadrant_histograms(prediction, mask)
    histogram = quadrants.sum(0)
    level_values = compute_level_values(histogram, stretch == "always" or bool(stretch and histogram[1].any()))
    adaptive_threshold = min(2 * histogram.sum(0) @ level_values / mask.size, 1)
    adaptive = ConfusionMatrix(histogram, level_values, np.array([adaptive_threshold]))
    iou = ConfusionMatrix(histogram, level_values, np.array([0.5])).compute_iou()[0]
    # The curves use the normalized prediction truncated to 8 bits again.
    per_threshold = ConfusionMatrix(histogram, (level_values * 255).astype(np.uint8), np.arange(256))
    return ImageScores(
        scalars={
            "s_measure": compute_s_measure(quadrants, level_values),
            "weighted_f": compute_weighted_f(prediction, mask, histogram, level_values),
            "mae": (histogram[0] @ level_values + histogram[1] @ (1 - level_values)) / mask.size,
            "adaptive_f": adaptive.compute_f_measure()[0],
            "adaptive_e": adaptive.compute_e_measure()[0],
            "dice": 2 * iou / (1 + iou),
            "iou": iou,
        },
        curves={
            "f": per_threshold.compute_f_measure(),
            "e": per_threshold.compute_e_measure(),
            "precision": per_threshold.compute_precision(),
            "recall": per_threshold.compute_recall(),
        },
    )


@dataclass
class SetScores:
    """Running sums of the scores of a dataset's images."""

    count: int = 0
    sums: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, scores: Iterable[ImageScores]) -> "SetScores":
        """Return the sums of `scores`, which holds one entry per image."""
        totals = cls()
        for image_scores in scores:
            totals.add(image_scores)
        return totals

    def add(self, scores: ImageScores) -> None:
        """Add the scores of one image to the sums."""
        self.count += 1
        for name, value in {**scores.scalars, **scores.curves}.items():
            self.sums[name] = self.sums.get(name, 0) + np.asarray(value)

    def summary(self) -> dict[str, float]:
        """Return the number of images under `count`, and the dataset's value of every metric under its key."""
        metrics = compute_metrics_from_means({name: total / self.count for name, total in self.sums.items()})
        return {"count": self.count, **{name: float(value) for name, value in metrics.items()}}


def compute_metrics_from_means(means: Mapping[str, Any]) -> dict[str, Any]:
    """Return every metric, given the scalars and the curves averaged over a dataset.

    The max and mean of F and E reduce the averaged curve, not each image's curve.
    """
    values = dict(means)
    for name, (curve, reduction) in CURVE_METRICS.items():
        values[name] = means[curve].max(-1) if reduction == "max" else means[curve].mean(-1)
    return {name: values[name] for name in METRIC_TABLE}
