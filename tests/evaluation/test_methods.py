"""`evaluate` with a config for each method and with saved predictions, on models that need no compilation."""

import importlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import msrnet_jax
from msrnet_jax.cli.main import main
from msrnet_jax.config import resolve_config
from msrnet_jax.evaluation.config_names import split_config_name
from msrnet_jax.inference.pipeline import Pipeline
from msrnet_jax.metric_table import METRIC_TABLE
from msrnet_jax.models.family import make_missing_code_error

CONFIG_SOURCE = """
from msrnet_jax.config import get_preset

def get_config(name):
    config = get_preset("atdmnet_resnet50")
    config.update(name=name, image_size=32)
    return config
"""


class FakePredictor(Pipeline):
    """A model whose logits are the image's red channel."""

    dtype = np.dtype(np.float32)
    device_name = "NVIDIA H100 x 2"

    def __init__(self, source, config):
        super().__init__(config)
        self.source = source

    def predict_logits(self, views):
        return (image_views[0][..., 0] / np.float32(32) - 4 for image_views in views)

    def compute_cost(self):
        return 2_500_000, 7.0


@pytest.fixture
def loaded_models(monkeypatch, tmp_path):
    """The `(weights, config)` of each call of `load`, in a directory with `config.py` and three weights."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.py").write_text(CONFIG_SOURCE)
    for name in ("a0", "a1", "b"):
        (tmp_path / name).touch()
    calls = []

    def load_fake_model(weights, config=None, overrides=None, precision="auto", batch_size=None):
        calls.append((weights, config))
        return FakePredictor(weights, config)

    def resolve_fake_config(weights, config, overrides):
        if weights == "a1" and config is None:
            raise make_missing_code_error("The model")
        return config or resolve_config("atdmnet_resnet50", {"image_size": 32})

    monkeypatch.setattr("msrnet_jax.evaluation.inputs.get_abstract_model", lambda model: None)
    monkeypatch.setattr("msrnet_jax.evaluation.inputs.resolve_trained_config", resolve_fake_config)
    monkeypatch.setattr(importlib.import_module("msrnet_jax.evaluation.evaluate"), "load", load_fake_model)
    return calls


def test_each_model_is_loaded_once_with_its_method_config(loaded_models, train_dataset, val_dataset):
    # `run_cli` would keep only the last --config.
    arguments = ["--weights=new=a0", "--weights=new=a1", "--weights=b", "--data", train_dataset, "--data", val_dataset]
    arguments += ["--config", "new=config.py:lr=3", "--config", "config.py:default", "--config.image_size=64"]
    assert main(["evaluate", *map(str, arguments)]) == 0
    actual = [(weights, config.name, config.image_size) for weights, config in loaded_models]
    assert actual == [("a0", "lr=3", 64), ("a1", "lr=3", 64), ("b", "default", 64)]
    assert loaded_models[0][1] is loaded_models[1][1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--config=mew=config.py:x"], "method mew, but no weights to load have that name. Did you mean new?"),
        (["--weights=custom=a1"], "--config custom=FILE"),
        (["--config=b=missing.py"], "There is no config file missing.py"),
        (["--config=b=config.py:x", "--json=config.py", "--overwrite"], "is an input"),
        (["--pred=other=missing"], "There is no directory missing"),
        (["--pred=saved", "--json=saved/scene_0000.png", "--overwrite"], "is an input"),
    ],
)
def test_invalid_method_options_fail_before_any_model_is_loaded(
    loaded_models, run_failing_cli, val_dataset, options, expected
):
    shutil.copytree(val_dataset / "masks", "saved")
    assert expected in run_failing_cli("evaluate", "--weights=new=a0", "--weights=b", "--data", val_dataset, *options)
    assert not loaded_models


@pytest.mark.parametrize(("name", "expected"), [("b=", "twice for the method b"), ("", "twice without a name")])
def test_repeated_config_is_rejected(loaded_models, capsys, name, expected):
    with pytest.raises(SystemExit):
        main(["evaluate", "--weights=b", "--data=.", f"--config={name}config.py:x", f"--config={name}config.py:y"])
    assert expected in capsys.readouterr().err


def test_config_path_may_contain_equals_sign(tmp_path):
    (file := tmp_path / "lr=3.py").touch()
    assert split_config_name(f"{file}:variant") == ("", f"{file}:variant")
    assert split_config_name(f"new={file}:variant") == ("new", f"{file}:variant")


def test_saved_predictions_share_a_table_with_models(loaded_models, val_dataset, tmp_path):
    msrnet_jax.evaluate("b", val_dataset, save_pred="saved")
    results = msrnet_jax.evaluate(
        {"new": "a0"}, val_dataset, configs={"new": "config.py:x"}, pred={"other": "saved"}, json="s.json", report="r"
    )
    assert json.loads((tmp_path / "s.json").read_text()) == results
    assert list(results) == ["new/unseen", "other/unseen"]
    assert results["other/unseen"] == msrnet_jax.score("saved", val_dataset)["saved"]
    assert all(results["new/unseen"][name] == results["other/unseen"][name] for name in METRIC_TABLE)
    table = (tmp_path / "r/table.md").read_text()
    assert "| new | 2.5 | 7.0 |" in table
    assert "| other |  |  |  |" in table
    assert "| GFLOP | Images/s (NVIDIA H100 x 2) |" in table


def test_speed_excludes_the_first_pass_and_is_blank_for_saved_predictions(
    loaded_models, val_dataset, run_cli, monkeypatch
):
    clock = SimpleNamespace(seconds=0.0)
    predict_logits = FakePredictor.predict_logits

    def advance_clock(model, views):
        clock.seconds += 0.25 if clock.seconds else 100  # The first call includes compilation.
        return predict_logits(model, views)

    monkeypatch.setattr(FakePredictor, "predict_logits", advance_clock)
    monkeypatch.setattr("msrnet_jax.evaluation.throughput.time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    output = run_cli("evaluate", "--weights=b", "--pred", val_dataset / "masks", "--data", val_dataset).out
    _, header, model_row, saved_row, note = output.splitlines()
    assert header.split()[-1] == "images/s"
    assert model_row.split()[-1] == "4.00"
    assert len(saved_row.split()) == len(model_row.split()) - 1
    assert "on NVIDIA H100 x 2" in note
