"""Scout's weights keep their decoder, also in files from before `model.decoder` existed."""

import json

import pytest
from safetensors.numpy import save_file

from msrnet_jax.config import resolve_config
from msrnet_jax.config.build import get_model_layout
from msrnet_jax.config.serialization import serialize_config
from msrnet_jax.runs.directory import RunDirectory
from msrnet_jax.training.initialization import resolve_run_config
from msrnet_jax.weights.load import load_trained_model
from reference import make_seeded_weights

PRESET = "scout_dinov2_nano"


def check_decoder(file, expected_decoder, run_path):
    assert load_trained_model(file, PRESET).config.model.decoder == expected_decoder
    assert resolve_run_config(PRESET, {"init": str(file)}, RunDirectory(run_path)).model.decoder == expected_decoder


def test_new_run_has_pyramid_decoder(tmp_path):
    assert resolve_run_config(PRESET, {}, RunDirectory(tmp_path)).model.decoder == "pyramid"


def test_file_without_decoder_field_has_shallow_decoder(tmp_path):
    config = resolve_config(PRESET, {"model.decoder": "shallow"})
    fields = serialize_config(config)
    del fields["model"]["decoder"], fields["zoom_scale"], fields["train"]["mosaic"]
    file = tmp_path / "weights.safetensors"
    save_file(make_seeded_weights(config), file, {"msrnet_jax": json.dumps({"format_version": 2, "config": fields})})
    check_decoder(file, "shallow", tmp_path / "run")


@pytest.mark.parametrize("decoder", ["shallow", "pyramid"])
def test_decoder_is_inferred_from_pytorch_keys(decoder, tmp_path):
    config = resolve_config(PRESET, {"model.decoder": decoder})
    file = tmp_path / "state_dict.safetensors"
    tensors = get_model_layout(config.model).to_pytorch(make_seeded_weights(config))
    save_file({key: tensor.copy() for key, tensor in tensors.items()}, file)
    check_decoder(file, decoder, tmp_path / "run")
