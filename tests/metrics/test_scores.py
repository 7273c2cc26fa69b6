"""The metrics, with PySODMetrics as the reference."""

import json

import cv2
import numpy as np
import py_sod_metrics
import pytest

from msrnet_jax import InputError
from msrnet_jax.metrics import SetScores, score_image
from msrnet_jax.metrics.histogram import compute_joint_histogram
from reference import get_reference_path

pytestmark = pytest.mark.filterwarnings("ignore:This class will be removed")


def compute_metrics(pairs, stretch=True):
    return SetScores.of(score_image(*pair, "always" if stretch else False) for pair in pairs).summary()


def compute_reference_metrics(pairs, stretch=True):
    results = {}
    for meter in (
        py_sod_metrics.Smeasure(),
        py_sod_metrics.WeightedFmeasure(),
        py_sod_metrics.MAE(),
        py_sod_metrics.Fmeasure(),
        py_sod_metrics.Emeasure(),
    ):
        for prediction, mask in pairs:
            inputs = (prediction, mask * np.uint8(255)) if stretch else (prediction / 255, mask)
            meter.step(*inputs, stretch)
        results |= meter.get_results()
    metrics = {"s_measure": results["sm"], "weighted_f": results["wfm"], "mae": results["mae"]}
    for name in ("f", "e"):
        curve, adaptive = results[f"{name}m"]["curve"], results[f"{name}m"]["adp"]
        metrics |= {f"max_{name}": curve.max(), f"mean_{name}": curve.mean(), f"adaptive_{name}": adaptive}
    return metrics


def assert_matches_reference(pairs, stretch=True):
    actual = compute_metrics(pairs, stretch)
    expected = compute_reference_metrics(pairs, stretch)
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def make_random_pair(rng):
    shape = tuple(rng.integers(8, 70, 2)) if rng.random() < 0.8 else (40, 400)
    smooth_noise = cv2.GaussianBlur(rng.standard_normal(shape), (0, 0), rng.choice([0.3, 1, 4]))
    mask = smooth_noise > np.quantile(smooth_noise, rng.uniform(0.3, 0.97))
    mask[:, 100:] = False
    mask[2, 2] = True
    low, high = sorted(rng.choice(256, 2, replace=False))
    probabilities = np.clip(0.6 * mask + rng.normal(0.2, 0.3, shape), 0, 1)
    return (low + probabilities * (high - low)).astype(np.uint8), mask


@pytest.mark.parametrize("seed", range(30))
def test_random_datasets_match_reference(seed):
    rng = np.random.default_rng(seed)
    assert_matches_reference([make_random_pair(rng) for _ in range(rng.integers(1, 4))], stretch=seed % 3 > 0)


@pytest.mark.parametrize("mask_type", ["empty", "full", "one pixel", "block"])
@pytest.mark.parametrize("prediction_type", ["black", "white", "noise", "exact"])
def test_edge_cases_match_reference(mask_type, prediction_type):
    mask = np.zeros((12, 16), bool)
    mask[{"empty": np.s_[:0], "full": np.s_[:], "one pixel": np.s_[3, 4], "block": np.s_[:5, :7]}[mask_type]] = True
    predictions = {
        "black": np.zeros(mask.shape),
        "white": np.full(mask.shape, 255),
        "noise": np.random.default_rng(0).integers(256, size=mask.shape),
        "exact": 255 * mask,
    }
    assert_matches_reference([(predictions[prediction_type].astype(np.uint8), mask)])


@pytest.mark.parametrize("index", [np.s_[-1, 3:9], np.s_[2:6, -1], np.s_[-1, -1]])
def test_s_measure_handles_object_in_last_row_or_column(index):
    mask = np.zeros((12, 16), bool)
    mask[index] = True
    assert compute_metrics([(mask * np.uint8(255), mask)])["s_measure"] == pytest.approx(1)


def test_dice_and_iou():
    mask = np.zeros((4, 4), bool)
    prediction = np.zeros((4, 4), np.uint8)
    assert compute_metrics([(prediction, mask)])["dice"] == 1
    mask[:2] = True
    prediction[1:3] = 128
    prediction[3] = 127
    metrics = compute_metrics([(prediction, mask)], stretch=False)
    assert metrics["dice"] == pytest.approx(1 / 2)
    assert metrics["iou"] == pytest.approx(1 / 3)


def test_histogram_is_exact_beyond_float32_precision():
    mask = np.zeros((4913, 7361), bool)
    assert compute_joint_histogram(mask.view(np.uint8), mask)[0, 0] == mask.size


def test_float_prediction_is_rejected():
    with pytest.raises(InputError, match="prediction must be uint8 and mask must be bool"):
        score_image(np.zeros((4, 4)), np.zeros((4, 4), bool))


@pytest.mark.parametrize(
    ("predictions", "masks"),
    [("CAMO/predictions_ainet", "CAMO/Test/Mask"), ("pysodmetrics/preds", "pysodmetrics/masks")],
)
def test_score_reproduces_metrics_of_published_predictions(predictions, masks, run_cli, tmp_path):
    data = get_reference_path("data")
    json_file = tmp_path / "scores.json"
    result = run_cli(
        "score", "--pred", data / predictions, "--masks", data / masks, "--stretch-empty", "--json", json_file
    )
    assert result.code == 0
    (actual,) = json.loads(json_file.read_text()).values()
    expected = json.loads((data / "expected_scores.json").read_text())[predictions]
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-6)
