"""Loading of weights files that are wrapped, corrupt or not weights at all."""

import argparse

import numpy as np
import pytest
import safetensors.numpy
import torch

from msrnet_jax import InputError
from msrnet_jax.weights.load import load_trained_model
from msrnet_jax.weights.tensor_files import read_tensors


@pytest.mark.parametrize(("key", "prefix"), [("model_state_dict", ""), ("net", "module."), ("state_dict", "model.")])
def test_state_dict_is_extracted_from_training_checkpoint(key, prefix, tmp_path):
    other_entries = {"best": np.float64(0.5), "epoch": np.int64(3), "args": argparse.Namespace(lr=1)}
    torch.save({key: {f"{prefix}head.weight": torch.ones(2)}, **other_entries}, tmp_path / "a.pth")
    assert list(read_tensors(tmp_path / "a.pth")) == ["head.weight"]


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize(
    ("text", "cause"), [("version https://git-lfs.github.com/spec/v1", "Git LFS"), ("\n<!DOCTYPE html>", "web page")]
)
def test_error_identifies_lfs_pointer_or_html(suffix, text, cause, tmp_path):
    (tmp_path / f"a{suffix}").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_trained_model(tmp_path / f"a{suffix}")


def test_weights_with_nan_are_rejected(weights, tmp_path):
    tensors = safetensors.numpy.load_file(weights) | {"head.classify.bias": np.float32([np.nan])}
    metadata = safetensors.safe_open(weights, "numpy").metadata()
    safetensors.numpy.save_file(tensors, tmp_path / "a.safetensors", metadata)
    with pytest.raises(InputError, match="NaN"):
        load_trained_model(tmp_path / "a.safetensors")


@pytest.mark.parametrize("text", ["{", "[1]", '{"format_version": 1}', '{"format_version": 1, "config": {"seed": 0}}'])
def test_corrupt_header_is_rejected(text, weights, tmp_path):
    safetensors.numpy.save_file(safetensors.numpy.load_file(weights), tmp_path / "a.safetensors", {"msrnet_jax": text})
    with pytest.raises(InputError, match="metadata"):
        load_trained_model(tmp_path / "a.safetensors")
