"""The measurements of `scripts/check_trained.py`, with a network that detects bright pixels."""

from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest

from helpers import ROOT
from msrnet_jax.config import resolve_config
from msrnet_jax.inference.base_predictor import BasePredictor


class BrightnessModel(BasePredictor):
    def predict_logits(self, views):
        return iter([(view[..., 0] - np.float32(128)) / 8 for (view,) in views])


def make_example(bright_boxes, mask_boxes):
    image, mask = np.zeros((120, 160, 3), np.uint8), np.zeros((120, 160), bool)
    for array, boxes in ((image, bright_boxes), (mask, mask_boxes)):
        for box in boxes:
            array[box] = 255
    return SimpleNamespace(read_image=lambda: image, read_mask=lambda: mask)


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    measurements = import_module("model_checks.measurements")
    center, corner = np.s_[45:75, 60:100], np.s_[5:30, 5:40]
    examples = [
        make_example([center, corner], [center]),  # A false positive in the first corner.
        make_example([center], [center]),
        make_example([center], [center, corner]),  # One of two objects is missed.
        make_example([], [center]),
    ]
    subject = measurements.Subject(BrightnessModel(resolve_config("scout_dinov2_nano")), examples)
    return lambda name: list(measurements.MEASUREMENTS[name](subject).values())


def test_measurements_count_known_errors(measure):
    assert measure("counts")[:2] == [3, 1 / 3]
    assert measure("multiple") == [2, 1]
    assert measure("mosaics")[:2] == [4, 3]
    assert measure("background") == [4, 1 / 4]
    without_box, with_box = measure("boxes")
    assert with_box > without_box + 0.05
