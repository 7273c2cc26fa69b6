"""Conversion of native weights files to PyTorch state dicts."""

import json
import re

import jax
import numpy as np
import pytest
import torch

from msrnet_jax.weights.load import load_trained_model
from reference import AUTHORS_PRESETS, get_reference_path
from seeded_models import write_seeded_model


@pytest.mark.parametrize(
    "preset",
    [
        pytest.param(
            name, marks=pytest.mark.slow if name.endswith(("b0", "net_b1", "res2net50")) else pytest.mark.sweep
        )
        for name in AUTHORS_PRESETS
    ],
)
def test_pth_has_authors_keys_and_shapes(preset, run_cli, tmp_path):
    recorded_keys = json.loads(get_reference_path(f"reference/keys/{preset}.json").read_text())
    assert run_cli("convert", write_seeded_model(tmp_path, preset), tmp_path / "out.pth").code == 0
    actual_shapes = {key: list(tensor.shape) for key, tensor in torch.load(tmp_path / "out.pth").items()}
    assert actual_shapes == {key: entry["shape"] for key, entry in recorded_keys.items()}


@pytest.mark.parametrize(
    ("preset", "release"),
    [
        ("msrnet_pvt_v2_nano", "MSRNet's"),
        ("zoomnext_pvt_v2_nano", "ZoomNeXt's"),
        ("atdmnet_released_pvt_v2_nano", "ATDMNet's"),
    ],
)
def test_pth_round_trip_is_exact(preset, release, run_cli, tmp_path):
    file = write_seeded_model(tmp_path, preset)
    assert release in run_cli("convert", file, tmp_path / "out.pth").out
    assert run_cli("convert", tmp_path / "out.pth", tmp_path / "restored.safetensors", "--config", preset).code == 0
    expected = load_trained_model(file).weights
    actual = load_trained_model(tmp_path / "restored.safetensors").weights
    assert jax.tree.map(np.ndarray.tobytes, actual) == jax.tree.map(np.ndarray.tobytes, expected)


@pytest.mark.slow
def test_authors_checkpoint_round_trip_is_exact(run_cli, tmp_path):
    original_file = get_reference_path("reference/trained/state_final.pth")
    run_cli("convert", original_file, tmp_path / "converted.safetensors", "--config=msrnet_pvt_v2_b0")
    run_cli("convert", tmp_path / "converted.safetensors", tmp_path / "restored.pth")
    expected = torch.load(original_file)
    actual = torch.load(tmp_path / "restored.pth")
    assert {key: x.dtype for key, x in actual.items()} == {key: x.dtype for key, x in expected.items()}
    for key, tensor in expected.items():
        if not re.search("temperal|num_batches", key):  # Unused tensors; the first spelling is the authors'.
            assert torch.equal(actual[key], tensor), key


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("msrnet_pvt_v2_nano", {"model.decoding": "dense_progressive"}),
        ("msrnet_pvt_v2_nano", {"model.scales": (1.7, 1, 1.5)}),
        ("atdmnet_released_pvt_v2_nano", {"model.residuals": True}),
        ("atdmnet_pvt_v2_nano", {}),
    ],
)
def test_model_without_matching_release_requires_force(preset, overrides, run_failing_cli, run_cli, tmp_path):
    arguments = ["convert", write_seeded_model(tmp_path, preset, overrides), tmp_path / "out.pth"]
    assert "--force" in run_failing_cli(*arguments)
    assert not (tmp_path / "out.pth").exists()
    assert run_cli(*arguments, "--force").code == 0
