"""Tests of `msrnet train`, most of which share the compiled step of one tiny model."""

import json
import shutil
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

import msrnet_jax
from helpers import (
    ROOT,
    TINY_ARGUMENTS,
    assert_same_loss_curve,
    have_same_weights,
    read_log,
    read_losses,
    start_cli,
    wait_for_exit,
)
from msrnet_jax.runs.checkpoints import list_checkpoint_steps
from msrnet_jax.runs.directory import RunDirectory
from msrnet_jax.training.monitor import Monitor

pytestmark = pytest.mark.slow


@pytest.fixture
def crashed_run(run, tmp_path):
    """A copy of `run` as a kill would leave it: with a truncated log and an incomplete checkpoint of step 8."""
    directory = shutil.copytree(run, tmp_path / "run")
    (directory / "weights.safetensors").unlink()
    (directory / "checkpoints/8").rename(directory / "checkpoints/8.orbax-checkpoint-tmp")
    (directory / "log.jsonl").write_text((directory / "log.jsonl").read_text()[:-400])
    return directory


def test_run_directory_contains_metadata_logs_and_checkpoints(run):
    metadata = json.loads((run / "run.json").read_text())
    assert metadata["format_version"] == 2
    assert metadata["config"]["train"]["lr"] == 1e-3
    assert {"jax", "flax", "msrnet_jax"} <= metadata["versions"].keys()
    assert [step for step, _ in read_losses(run)] == list(range(1, 9))
    assert [record["lr"] for record in read_log(run)] == pytest.approx([1e-3] * 4 + [1e-4] * 4)
    assert read_log(run)[-1]["bce"] < read_log(run)[0]["bce"]
    assert [record["step"] for record in read_log(run, "validation")] == [3, 6, 8]
    assert list_checkpoint_steps(run / "checkpoints") == [4, 6, 8]
    events = next((run / "tensorboard").iterdir()).read_bytes()
    assert all(fragment in events for fragment in (b"train/loss", b"validation/dice", b"PNG"))


def test_evaluating_run_directory_uses_best_weights(run, val_dataset, run_cli, tmp_path):
    result = run_cli("evaluate", "--weights", run, "--data", val_dataset, "--json", tmp_path / "scores.json")
    best_score = max(record["s_measure"] for record in read_log(run, "validation"))
    assert "best weights" in result.err
    assert json.loads((tmp_path / "scores.json").read_text())["unseen"]["s_measure"] == best_score


def test_crashed_run_resumes_bit_exactly(run, crashed_run, train_command, run_cli):
    result = run_cli(*train_command, "--workdir", crashed_run, "--config.run.checkpoint_every=5")
    assert result.code == 0
    assert "Resuming from step 6" in result.err
    assert "images/s" in result.err
    assert have_same_weights(crashed_run, run)
    assert read_losses(crashed_run) == read_losses(run)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_checkpoint_and_same_command_resumes(
    run, train_command, run_cli, tmp_path, monkeypatch, signal_number
):
    command = [*train_command, "--workdir", tmp_path]
    add_step = Monitor.add_step

    def add_step_and_signal(*arguments):
        add_step(*arguments)
        signal.raise_signal(signal_number)

    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "add_step", add_step_and_signal)
        assert run_cli(*command).code == 75
    assert list_checkpoint_steps(tmp_path / "checkpoints") == [1]
    assert msrnet_jax.load(tmp_path).predict(np.zeros((5, 7, 3), np.uint8)).shape == (5, 7)
    assert run_cli(*command).code == 0
    assert have_same_weights(tmp_path, run)


def test_finished_run_is_reported(run, train_command, run_cli):
    result = run_cli(*train_command, "--workdir", run)
    assert result.code == 0
    assert "is finished" in result.err


def test_changed_config_is_rejected(crashed_run, train_command, run_failing_cli):
    original_log = (crashed_run / "log.jsonl").read_bytes()
    message = run_failing_cli(*train_command, "--workdir", crashed_run, "--config.train.lr=0.5")
    assert "train.lr was 0.001, and is now 0.5" in message
    assert (crashed_run / "log.jsonl").read_bytes() == original_log


def test_resume_accepts_moved_data_and_rejects_changed_data(
    crashed_run, train_dataset, val_dataset, run_cli, run_failing_cli, tmp_path
):
    moved_dataset = shutil.copytree(train_dataset, tmp_path / "moved")
    command = ["train", *TINY_ARGUMENTS, "--data", moved_dataset, "--val-data", val_dataset, "--workdir", crashed_run]
    assert run_cli(*command).code == 0
    shutil.copy(moved_dataset / "masks/scene_0000.png", moved_dataset / "masks/scene_0001.png")
    for directory in (moved_dataset / "images", moved_dataset / "masks"):
        (directory / "scene_0002.png").rename(directory / "renamed.png")
    message = run_failing_cli(*command)
    assert "scene_0001 has changed" in message
    assert "scene_0002 was removed" in message
    assert "renamed was added" in message


def test_locked_run_directory_is_rejected(crashed_run, train_command, run_failing_cli):
    with RunDirectory(crashed_run).acquire_lock():
        assert "Another run" in run_failing_cli(*train_command, "--workdir", crashed_run)


def test_newer_run_format_is_rejected(crashed_run, train_command, run_failing_cli):
    (crashed_run / "run.json").write_text('{"format_version": 3}')
    assert "format version 3" in run_failing_cli(*train_command, "--workdir", crashed_run)


def test_init_loads_weights_but_not_step(run, train_command, run_cli, tmp_path):
    arguments = ["--init", run / "weights.safetensors", "--config.train.freeze=never", "--config.train.lr=0"]
    assert run_cli(*train_command, "--workdir", tmp_path, *arguments).code == 0
    initial_weights, final_weights = (load_file(directory / "weights.safetensors") for directory in (run, tmp_path))
    assert len(read_losses(tmp_path)) == 8
    assert np.array_equal(initial_weights["head.classify.kernel"], final_weights["head.classify.kernel"])


@pytest.mark.sweep
def test_four_devices_match_one_device(stable_run, stable_command, val_dataset, tmp_path):
    wait_for_exit(start_cli(*stable_command, "--val-data", val_dataset, "--workdir", tmp_path, devices=4))
    assert_same_loss_curve(tmp_path, stable_run)
    assert json.loads((tmp_path / "run.json").read_text())["devices"] == {"cpu": 4}
    assert read_log(tmp_path, "validation")[0]["count"] == 5


def test_batch_size_must_be_divisible_by_device_count(train_command, tmp_path):
    output = wait_for_exit(start_cli(*train_command, "--workdir", tmp_path / "run", devices=3), code=1)
    assert "3 devices" in output
    assert "--config.train.batch_size to a multiple of 3" in output
    assert "Traceback" not in output


def test_custom_backbone_trains_reloads_and_predicts(run_cli, run_failing_cli, train_dataset, tmp_path):
    """This uses ATDMNet, which compiles faster and whose weights also work at another image size."""
    config_file = tmp_path / "custom.py"
    source = (ROOT / "configs/own_backbone.py").read_text()
    config_file.write_text(source.replace("msrnet_pvt_v2_b0", "atdmnet_resnet50"))
    model_arguments = ["--config", config_file, "--config.model.width=8"]
    train_arguments = ["--config.image_size=32", "--config.train.steps=2", "--data", train_dataset]
    assert run_cli("train", *model_arguments, *train_arguments, "--workdir", tmp_path / "run").code == 0
    weights_file = tmp_path / "run/weights.safetensors"
    assert load_file(weights_file)["backbone.stages.0.layers.1.mean"].any()

    output_directory = tmp_path / "predictions"
    predict_command = ["predict", "--weights", weights_file, train_dataset / "images", "--out", output_directory]
    assert "is not part of msrnet_jax" in run_failing_cli(*predict_command)
    assert "different model" in run_failing_cli(*predict_command, "--config=atdmnet_resnet50")
    assert run_cli(*predict_command, *model_arguments, "--config.image_size=(64,96)").code == 0
    assert len(list(output_directory.iterdir())) == 14


def test_demo_model_learns_at_default_xla_optimization_level(run_failing_cli, tmp_path, monkeypatch):
    """This runs a third of the demo's steps. Predicting an empty mask or the mean mask gives a max F below 0.3."""
    monkeypatch.delenv("XLA_FLAGS")
    output = wait_for_exit(start_cli("demo", "--out", tmp_path / "demo", "--config.train.steps=200"))
    row = next(line for line in output.splitlines() if line.startswith("unseen scenes"))
    print(row)
    max_f = float(row.split()[6])
    assert max_f > 0.6
    assert ", bce 0." in output
    assert (tmp_path / "demo/predictions.png").exists()
    assert "not an earlier demo" in run_failing_cli("demo", "--out", tmp_path)
