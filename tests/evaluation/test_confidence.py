"""Confidence intervals and significance tests, on simulated scores."""

import cv2
import numpy as np
import pytest

from msrnet_jax.datasets.pairs import Pair
from msrnet_jax.evaluation.report.confidence import estimate_metrics
from msrnet_jax.evaluation.scored_run import ScoredRun
from msrnet_jax.metrics import score_image


def make_image_names(count):
    return [str(index) for index in range(count)]


def make_run(packed_scores):
    pairs = [Pair(name, None, None) for name in make_image_names(len(packed_scores))]
    return ScoredRun("", "", "", "", pairs, "", {}, packed_scores=packed_scores)


def test_margin_matches_standard_error():
    packed_scores = np.random.default_rng(1).random((400, 1031), np.float32)
    margin = estimate_metrics([make_run(packed_scores)], make_image_names(400)).margin[0]
    assert margin == pytest.approx(1.96 * packed_scores[:, 0].std() / 20, rel=0.1)


@pytest.mark.parametrize(
    ("seed_counts", "seed_noise", "effect_size", "trial_count"),
    [
        ((3, 3), 1, 0, 40),
        ((3, 3), 1, 6, 10),
        *(
            pytest.param(seed_counts, seed_noise, 0, 200, marks=pytest.mark.sweep)
            for seed_counts, seed_noise in [((2, 2), 1), ((3, 3), 1), ((5, 5), 1), ((2, 5), 1), ((3, 3), 0)]
        ),
    ],
)
def test_false_positive_rate_and_power(seed_counts, seed_noise, effect_size, trial_count):
    """The predictions are blurred masks. The blur depends on the image, on the seed, and on their interaction."""
    rng = np.random.default_rng(0)
    mask = np.pad(np.ones((10, 10), bool), 11)
    predictions = (cv2.GaussianBlur(mask * np.uint8(255), (0, 0), sigma) for sigma in np.linspace(0.5, 6, 200))
    scores_by_blur = np.stack([score_image(prediction, mask).to_array() for prediction in predictions])

    def simulate_run(image_difficulty, improvement):
        blur = image_difficulty + 8 * (seed_noise * rng.normal() - improvement) + rng.normal(0, 10, 30)
        return make_run(scores_by_blur[blur.astype(int).clip(0, 199)])

    def run_trial():
        image_difficulty = rng.normal(100, 20, 30)
        runs = [simulate_run(image_difficulty, effect_size) for _ in range(seed_counts[0])]
        baseline_runs = [simulate_run(image_difficulty, 0) for _ in range(seed_counts[1])]
        estimate = estimate_metrics(runs, make_image_names(30), baseline_runs)
        return estimate.is_significant.any(), abs(estimate.value[0]) > estimate.margin[0]

    significance_rate, exclusion_rate = np.mean([run_trial() for _ in range(trial_count)], axis=0)
    print(f"Any metric is significant: {significance_rate:.1%}. The interval of S excludes 0: {exclusion_rate:.1%}.")
    if effect_size:
        assert significance_rate >= 0.8
    else:
        assert significance_rate <= 0.05
