"""Confidence intervals that cover the sampling variance of the test images and, if known, the variance across seeds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from msrnet_jax.evaluation.scored_run import ScoredRun, unpack_metrics

BOOTSTRAP_SAMPLE_COUNT = 1000
BOOTSTRAP_BATCH_SIZE = 100
CONFIDENCE_LEVEL = 0.95


class Estimate(NamedTuple):
    """Estimates of all metrics. Each array has shape (num_metrics,), in the order of `METRIC_TABLE`."""

    value: np.ndarray
    margin: np.ndarray
    """The half-width of the 95% confidence interval."""
    is_significant: np.ndarray
    """Whether `value` differs from 0, corrected for testing all metrics at once."""


def estimate_metrics(
    runs: Sequence[ScoredRun], image_names: Sequence[str], baseline_runs: Sequence[ScoredRun] = ()
) -> Estimate:
    """Estimate a method's mean over its seeds, or the difference between its mean and that of a baseline.

    The variance is the bootstrap variance over images plus the variance across seeds. A few seeds estimate the latter
    poorly, so the margin uses Student's t distribution.

    Args:
        runs: One run per seed of the method.
        image_names: The images to average over. Every run must have scored them.
        baseline_runs: One run per seed of the method to subtract, if any.
    """
    image_count = len(image_names)
    methods = [(1, runs), (-1, baseline_runs)] if baseline_runs else [(1, runs)]
    seed_metrics = [np.array([run.compute_metrics(image_names) for run in seeds]) for _, seeds in methods]
    value = np.sum([sign * metrics.mean(0) for (sign, _), metrics in zip(methods, seed_metrics, strict=True)], axis=0)
    samples = np.sum(
        [sign * _bootstrap_metrics(run, image_names) / len(seeds) for sign, seeds in methods for run in seeds], axis=0
    )
    image_variance = samples.var(0) * image_count / max(image_count - 1, 1)
    seed_variance, seed_degrees_of_freedom = _estimate_seed_variance(seed_metrics)

    def compute_margin(tail_probability: float) -> np.ndarray:
        image_quantile = special.stdtrit(max(image_count - 1, 1), 1 - tail_probability)
        seed_quantile = special.stdtrit(max(seed_degrees_of_freedom, 1), 1 - tail_probability)
        return np.sqrt(image_quantile**2 * image_variance + seed_quantile**2 * seed_variance)

    # Correct for multiple comparisons with the bootstrap distribution of the largest z-score among the metrics.
    tail_probability = (1 - CONFIDENCE_LEVEL) / 2
    max_z_scores = (np.abs(samples - samples.mean(0)) / (samples.std(0) + 1e-12)).max(1)
    corrected_probability = min(special.ndtr(-np.quantile(max_z_scores, CONFIDENCE_LEVEL)), tail_probability)
    is_significant = (np.abs(value) > compute_margin(corrected_probability) + 1e-6) & (image_count > 1)
    return Estimate(value, compute_margin(tail_probability), is_significant)


def _estimate_seed_variance(seed_metrics: Sequence[np.ndarray]) -> tuple[np.ndarray, int]:
    """Return the summed variance of the methods' means over seeds, and its degrees of freedom."""
    variance = np.zeros(seed_metrics[0].shape[1])
    multi_seed = [metrics for metrics in seed_metrics if len(metrics) > 1]
    if not multi_seed:
        return variance, 0
    for metrics in seed_metrics:
        # A method with one seed is assumed to have the other method's variance.
        variance += (metrics if len(metrics) > 1 else multi_seed[0]).var(0, ddof=1) / len(metrics)
    # The degrees of freedom are pooled if the seed counts are equal. Otherwise the smaller number is used.
    degrees_of_freedom = [len(metrics) - 1 for metrics in multi_seed]
    has_equal_seed_counts = len(set(map(len, seed_metrics))) == 1
    return variance, sum(degrees_of_freedom) if has_equal_seed_counts else min(degrees_of_freedom)


def _bootstrap_metrics(run: ScoredRun, image_names: Sequence[str]) -> np.ndarray:
    """Return the metrics of each bootstrap sample, with shape (BOOTSTRAP_SAMPLE_COUNT, num_metrics)."""
    scores = run.select_scores(image_names)
    batches = [unpack_metrics(weights @ scores) for weights in _iter_bootstrap_weights(len(image_names))]
    return np.concatenate(batches, dtype=np.float64)


def _iter_bootstrap_weights(image_count: int) -> Iterator[np.ndarray]:
    """Yield batches of image weights for sampling with replacement."""
    rng = np.random.default_rng(0)  # All runs get the same samples, which makes their differences paired.
    probabilities = np.full(image_count, 1 / image_count)
    for _ in range(BOOTSTRAP_SAMPLE_COUNT // BOOTSTRAP_BATCH_SIZE):
        yield rng.multinomial(image_count, probabilities, BOOTSTRAP_BATCH_SIZE).astype(np.float32) / image_count
