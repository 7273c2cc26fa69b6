"""The trained models that ship in the package. Tests that need a backbone are skipped if the Hub is unreachable."""

import json

import huggingface_hub
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import msrnet_jax
from msrnet_jax.weights.hub import list_packaged_models
from msrnet_jax.weights.load import read_stored_config
from reference import fetch_hub_weights, get_reference_path

MAX_FILE_BYTES = 10**7


def raise_connection_error(*args, revision):
    raise ConnectionError("no route")


def read_binary_mask(file):
    return np.asarray(Image.open(file).convert("L")) > 127


@pytest.mark.parametrize("name", ["camo_small", "camo_base"])
def test_model_is_small_and_names_its_backbone_url_when_offline(
    name, run_failing_cli, val_dataset, tmp_path, monkeypatch
):
    file = list_packaged_models()[name]
    assert file.stat().st_size < MAX_FILE_BYTES
    assert read_stored_config(file)["init"] is None
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    message = run_failing_cli("predict", "--weights", name, val_dataset / "images", "--out", tmp_path)
    for fragment in ("dinov2-base/resolve/", "model.safetensors", "--backbone-weights FILE"):
        assert fragment in message


@pytest.mark.slow
def test_default_model_predicts_accurately_with_local_backbone(run_cli, tmp_path, monkeypatch):
    backbone_file = fetch_hub_weights("dinov2_base")
    dataset = get_reference_path("data/CAMO/Train")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    image_file = min((dataset / "Image").iterdir())
    assert run_cli("predict", image_file, "--out", tmp_path, "--backbone-weights", backbone_file).code == 0
    actual = read_binary_mask(tmp_path / f"{image_file.stem}.png")
    expected = read_binary_mask(dataset / "Mask" / f"{image_file.stem}.png")
    assert (actual & expected).sum() > 0.7 * (actual | expected).sum()


@pytest.mark.sweep
def test_modified_backbone_is_rejected(tmp_path):
    tensors = load_file(fetch_hub_weights("dinov2_base"))
    modified_file = tmp_path / "modified.safetensors"
    save_file(tensors | {"layernorm.bias": 0 * tensors["layernorm.bias"]}, modified_file)
    with pytest.raises(msrnet_jax.InputError, match="other values"):
        msrnet_jax.load(backbone_weights=modified_file)


@pytest.mark.sweep
def test_fine_tuned_model_converts_to_weight_delta(run_cli, train_dataset, tmp_path):
    fetch_hub_weights("dinov2_base")
    run_directory = tmp_path / "run"
    arguments = [
        "--config.train.steps=2",
        "--config.image_size=56",
        "--data",
        train_dataset,
        "--workdir",
        run_directory,
    ]
    assert run_cli("train", "--init=camo_small", *arguments).code == 0
    assert json.loads((run_directory / "run.json").read_text())["config"]["zoom"]
    delta_file = tmp_path / "delta.safetensors"
    assert run_cli("convert", run_directory, delta_file, "--updates-only").code == 0
    assert delta_file.stat().st_size < MAX_FILE_BYTES
    image_file = train_dataset / "images/scene_0000.png"
    expected = msrnet_jax.load(run_directory, precision="float32").predict(image_file)
    actual = msrnet_jax.load(delta_file, precision="float32").predict(image_file)
    np.testing.assert_allclose(actual, expected, atol=0.02)
