"""Tests that weights and runs stored in each format version still load and resume."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import msrnet_jax
from helpers import ROOT, SMALL_CONFIG, read_losses

FORMAT_1 = ROOT / "tests/stored/v1"
FORMAT_2 = ROOT / "tests/stored/v2"


def assert_stored_losses(run, stored_directory):
    expected = json.loads((stored_directory / "losses.json").read_text())
    assert [loss for _, loss in read_losses(run)] == pytest.approx(expected, rel=1e-3)


def test_format_1_weights_reproduce_stored_prediction():
    probabilities = msrnet_jax.load(FORMAT_1 / "weights.safetensors").predict(FORMAT_1 / "scene.png")
    np.testing.assert_allclose(255 * probabilities, Image.open(FORMAT_1 / "prediction.png"), atol=1.01)


@pytest.mark.slow
def test_format_1_run_resumes_on_stored_data(run_cli, tmp_path):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    result = run_cli("train", "--config", SMALL_CONFIG, "--data", FORMAT_1 / "prepared", "--workdir", run)
    assert "Resuming from step 4" in result.err
    assert_stored_losses(run, FORMAT_1)


def test_format_2_lora_weights_reproduce_stored_prediction():
    predictor = msrnet_jax.load(FORMAT_2 / "weights.safetensors", precision="float32")
    probabilities = predictor.predict(FORMAT_1 / "scene.png")
    np.testing.assert_allclose(255 * probabilities, Image.open(FORMAT_2 / "prediction.png"), atol=1.01)


def test_format_2_run_with_ema_and_custom_model_resumes(tmp_path):
    run = shutil.copytree(FORMAT_2 / "run", tmp_path / "run")
    overrides = {"train.ema": 0.9, "train.optimizer": "adamw", "run.allow_changed_code": True}
    msrnet_jax.train(ROOT / "tests/support/third_family.py", FORMAT_1 / "prepared", run, overrides=overrides)
    assert_stored_losses(run, FORMAT_2)
    actual, expected = load_file(run / "weights.safetensors"), load_file(FORMAT_2 / "average.safetensors")
    np.testing.assert_allclose(actual["head.kernel"], expected["head.kernel"], atol=1e-3)
