"""Tests of overrides, config files and validation errors."""

import pytest

from helpers import ROOT
from msrnet_jax import InputError
from msrnet_jax.config import PRESETS, resolve_config
from msrnet_jax.config.resolve import validate_config
from msrnet_jax.config.serialization import serialize_config
from msrnet_jax.models.backbones import BACKBONES
from msrnet_jax.models.catalog import PRETRAINED_WEIGHTS


def test_catalog_lists_every_backbone():
    assert PRETRAINED_WEIGHTS.keys() == BACKBONES.keys()


def test_presets_round_trip_through_serialization():
    for name, config in PRESETS.items():
        assert resolve_config(name) == config
        assert validate_config(serialize_config(config)) == config


def test_command_line_overrides_are_applied(run_cli):
    overrides = ["--config.train.lr=3e-4", "--config.image_size", "(64,96)", "--config.model.topk=false"]
    stdout = run_cli("presets", "--config", "atdmnet_resnet50", *overrides).out
    assert "train.lr = 0.0003" in stdout
    assert "image_size = (64, 96)" in stdout
    assert "model.topk = False" in stdout


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.lrr": 1}, "Did you mean train.lr"),
        ({"model.agents": 8}, "no field model.agents"),
        ({"train.lr": "fast"}, "config.train.lr"),
        ({"train.lr": float("nan")}, "config.train.lr"),
        ({"train.epochs": 0}, "config.train.epochs"),
        ({"train.head_weights": (1, 1)}, r"head_weights=\(1.0, 1.0\).*This model has 1\."),
        ({"image_size": 100}, "multiple of 32"),
        ({"image_size": 32, "model.scales": (1.5, 1, 0.5)}, "smallest view"),
        ({"train.schedule": "linear"}, "Valid values: step, cosine_decay, cosine, constant, or a function"),
        ({"train.augmentation": "all"}, "Valid values: msrnet, atdmnet"),
        ({"model.decoding": "dense"}, "config.model.decoding.*Valid values: recursive_feedback, progressive"),
        ({"precision": "float16"}, "Valid values: auto, float32, bfloat16"),
        ({"run.recompute": "maybe"}, "Valid values: True, False, auto"),
        ({"run.plain_forms": "norms"}, "Valid values: attention, mlp, layer_norm"),
        ({"model.backbone": "os.system"}, "no backbone os.system"),
    ],
)
def test_invalid_override_error_names_the_problem(overrides, message):
    with pytest.raises(InputError, match=message):
        resolve_config("msrnet_pvt_v2_b0", overrides)


@pytest.mark.parametrize(
    ("variant", "message"),
    [("unknown_field", "epoch"), ("wrong_type", "config.seed"), ("not_a_config", "must define get_config")],
)
def test_invalid_config_file_error_names_the_problem(variant, message):
    with pytest.raises(InputError, match=message):
        resolve_config(f"{ROOT}/tests/support/invalid_configs.py:{variant}")
