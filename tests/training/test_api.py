"""Tests of the Python API and of training with custom code, on a tiny custom model family."""

import asyncio
import json
import signal
from dataclasses import dataclass
from functools import partial

import numpy as np
import optax
import pytest

import msrnet_jax
import third_family
from helpers import ROOT, have_same_weights, read_log, read_losses
from msrnet_jax.config import resolve_config
from msrnet_jax.weights.load import load_trained_model

CONFIG_FILE = ROOT / "tests/support/third_family.py"


def stop_after_first_step(step, metrics):
    if step == 1:
        signal.raise_signal(signal.SIGTERM)


def test_custom_family_trains_resumes_evaluates_and_predicts(
    run_cli, run_failing_cli, train_dataset, val_dataset, tmp_path
):
    command = ["train", "--config", CONFIG_FILE, "--data", train_dataset, "--workdir"]
    run, reference_run = tmp_path / "run", tmp_path / "reference"
    assert run_cli(*command, reference_run).code == 0
    with pytest.raises(msrnet_jax.Interrupted):
        msrnet_jax.train(CONFIG_FILE, train_dataset, run, callback=stop_after_first_step)
    assert "model.depth was 2, and is now 1" in run_failing_cli(*command, run, "--config.model.depth=1")
    assert "Resuming" in run_cli(*command, run).err
    assert have_same_weights(run, reference_run)
    assert read_log(run)[-1]["bce"] < read_log(run)[0]["bce"]

    assert "is not part of msrnet_jax" in run_failing_cli("evaluate", "--weights", run, "--data", val_dataset)
    model_arguments = ["--weights", run, "--config", CONFIG_FILE]
    assert "unseen" in run_cli("evaluate", *model_arguments, "--data", val_dataset).out
    assert "Wrote 5" in run_cli("predict", *model_arguments, val_dataset / "images", "--out", tmp_path).out
    assert run_cli("convert", run, tmp_path / "stack.pth", "--config", CONFIG_FILE).code == 0
    assert run_cli("export", *model_arguments, "--out", tmp_path / "stack.stablehlo").code == 0


def test_python_api_matches_cli_inside_event_loop(run_cli, train_dataset, val_dataset, tmp_path):
    """Notebook cells run inside an event loop."""
    config = third_family.get_config()
    run = tmp_path / "run"
    records = []

    async def run_cell():
        return msrnet_jax.train(
            config, train_dataset, run, val_data=val_dataset, callback=lambda *record: records.append(record)
        )

    model = asyncio.run(run_cell())
    assert [(step, metrics["train/loss"]) for step, metrics in records if "train/loss" in metrics] == read_losses(run)
    assert [step for step, metrics in records if "validation/mae" in metrics] == [3, 6]

    prediction_directory, scores_file = tmp_path / "predictions", tmp_path / "scores.json"
    scores = msrnet_jax.evaluate(model, val_dataset, save_pred=prediction_directory)
    run_cli("evaluate", "--weights", run, "--config", CONFIG_FILE, "--data", val_dataset, "--json", scores_file)
    assert scores == json.loads(scores_file.read_text())
    assert msrnet_jax.score({"custom": prediction_directory}, val_dataset)["custom"]["mae"] == scores["unseen"]["mae"]

    weights_file = tmp_path / "model.safetensors"
    model.save(weights_file)
    image = val_dataset / "images/scene_0000.png"
    assert np.array_equal(msrnet_jax.load(weights_file, config).predict(image), model.predict(image))
    with pytest.raises(msrnet_jax.InputError, match="already exist"):
        model.save(weights_file)
    with pytest.raises(msrnet_jax.InputError, match=r"splitt.*split, image_folder"):
        msrnet_jax.evaluate(model, val_dataset, splitt="test")


def test_ema_weights_are_validated_saved_and_used_for_inference(train_dataset, val_dataset, tmp_path):
    def train_model(run, ema, **options):
        overrides = {"train.ema": ema, "run.validate_every": 99}
        return msrnet_jax.train(CONFIG_FILE, train_dataset, run, val_data=val_dataset, overrides=overrides, **options)

    baseline_run, ema_run, interrupted_run = (tmp_path / name for name in ("baseline", "ema", "interrupted"))
    train_model(baseline_run, None)
    mae = msrnet_jax.evaluate(train_model(ema_run, 0.9), val_dataset)["unseen"]["mae"]
    assert mae == read_log(ema_run, "validation")[-1]["mae"]
    assert read_losses(ema_run) == read_losses(baseline_run)
    assert not have_same_weights(ema_run, baseline_run)

    with pytest.raises(msrnet_jax.Interrupted):
        train_model(interrupted_run, 0.9, callback=stop_after_first_step)
    averaged_call_count = load_trained_model(interrupted_run, CONFIG_FILE).weights["calls"][0, 0]
    assert 1 < averaged_call_count < len(read_losses(interrupted_run))
    train_model(interrupted_run, 0.9)
    assert have_same_weights(interrupted_run, ema_run)


def test_resume_detects_changed_code(train_dataset, tmp_path):
    def train_model(momentum, **overrides):
        overrides = {"train.optimizer": partial(optax.sgd, momentum=momentum), **overrides}
        return msrnet_jax.train(CONFIG_FILE, train_dataset, tmp_path, overrides=overrides)

    train_model(0.9)
    train_model(0.9)
    with pytest.raises(msrnet_jax.InputError, match=r"the code of train\.optimizer has changed"):
        train_model(0.5)
    train_model(0.5, **{"run.allow_changed_code": True})


def test_callable_dataclass_is_accepted_as_schedule(train_dataset, tmp_path):
    @dataclass
    class PolynomialDecay:
        exponent: float

        def __call__(self, step, total_steps):
            return (1 - step / total_steps) ** self.exponent

    msrnet_jax.train(CONFIG_FILE, train_dataset, tmp_path, overrides={"train.schedule": PolynomialDecay(1)})
    assert [record["lr"] for record in read_log(tmp_path)] == pytest.approx(np.arange(6, 0, -1) / 600)


@pytest.mark.parametrize("example", ["loss", "optimizer", "schedule", "augmentation"])
def test_custom_code_example_changes_trained_weights(example, train_dataset, tmp_path):
    field = f"train.{example}"
    function = getattr(resolve_config(ROOT / f"configs/own_{example}.py").train, example)
    custom_run, baseline_run = tmp_path / "custom", tmp_path / "baseline"
    msrnet_jax.train(CONFIG_FILE, train_dataset, custom_run, overrides={field: function})
    msrnet_jax.train(CONFIG_FILE, train_dataset, baseline_run)
    assert not have_same_weights(custom_run, baseline_run)
    assert read_log(custom_run)[-1]["skipped"] == 0
    stored_name = "external:" + getattr(function, "func", function).__name__
    expected = resolve_config(CONFIG_FILE, {field: stored_name, "train.split_seed": 0})
    assert msrnet_jax.load(custom_run, CONFIG_FILE).config.train == expected.train


def test_validation_split_depends_only_on_split_seed(train_dataset, tmp_path):
    def get_validation_split(name, overrides):
        msrnet_jax.train(CONFIG_FILE, train_dataset, tmp_path / name, val_fraction=0.3, overrides=overrides)
        return json.loads((tmp_path / name / "data.json").read_text())["validation"]

    default_split = get_validation_split("default", {})
    assert get_validation_split("seed", {"seed": 1}) == default_split
    assert get_validation_split("split_seed", {"train.split_seed": 1}) != default_split
