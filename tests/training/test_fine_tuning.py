"""Tests of training from `--init` weights, with and without LoRA."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import msrnet_jax
from helpers import ROOT, have_same_weights, read_log
from msrnet_jax.runs.directory import RunDirectory
from msrnet_jax.training.initialization import resolve_run_config

MODEL_CHANGE_WARNING = "will give different outputs"


@pytest.mark.slow
def test_fine_tuning_needs_no_config(run, train_dataset, run_cli, tmp_path):
    init_file = shutil.copy(run / "weights.safetensors", tmp_path / "private.safetensors")
    workdir = tmp_path / "run"
    command = ["train", "--init", init_file, "--data", train_dataset, "--workdir", workdir, "--config.train.steps=2"]
    stderr = run_cli(*command).err
    config = json.loads((workdir / "run.json").read_text())["config"]
    assert config["image_size"] == 32
    assert config["model"]["width"] == 8
    assert config["train"]["lr"] == 1e-4
    assert config["train"]["best_by"] == "dice"
    assert config["run"]["validate_every"] == 100
    assert [record["step"] for record in read_log(workdir, "validation")] == [0, 2]
    assert [record["count"] for record in read_log(workdir, "validation")] == [3, 3]
    assert MODEL_CHANGE_WARNING not in stderr
    assert str(tmp_path).encode() not in (workdir / "weights.safetensors").read_bytes()
    init_file.unlink()
    assert "is finished" in run_cli(*command).err


def test_config_that_differs_from_init_weights_is_reported(weights, tmp_path, caplog):
    resolve_run_config("zoomnext_pvt_v2_nano", {"model.width": 8, "init": str(weights)}, RunDirectory(tmp_path))
    for fragment in (MODEL_CHANGE_WARNING, "model.scales was", "model.decoding was", "image_size was 32"):
        assert fragment in caplog.text


def test_training_requires_config_or_init(run_failing_cli, train_dataset, tmp_path):
    assert "--config, or --init" in run_failing_cli("train", "--data", train_dataset, "--workdir", tmp_path)


@pytest.mark.slow
def test_lora_factors_train_reload_and_merge(run_cli, train_dataset, tmp_path):
    config_source = ROOT / "configs/own_model.py:pvt_v2_nano"
    command = ["train", "--config", config_source, "--data", train_dataset, "--config.image_size=32"]
    command += ["--config.train.lora_rank=2", "--config.train.steps=2", "--config.train.freeze=never"]
    first_run, second_run = tmp_path / "first", tmp_path / "second"
    assert run_cli(*command, "--workdir", first_run).code == 0
    assert run_cli(*command, "--init", first_run, "--config.train.lr=0", "--workdir", second_run).code == 0
    assert have_same_weights(first_run, second_run)

    base_kernel = load_file(first_run / "weights.safetensors")["backbone.stages.0.blocks.0.mlp.expand.kernel"]
    module = msrnet_jax.load(first_run, config_source).module
    merged_kernel = module.backbone.stages[0].blocks[0].mlp.expand.kernel[...]
    assert np.linalg.matrix_rank(merged_kernel - base_kernel, tol=1e-6) == 2
