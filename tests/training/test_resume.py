"""Tests that a run survives signals, changed inputs and corrupt files, and resumes to the same weights."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

import msrnet_jax
from helpers import ROOT, count_logged_steps, have_same_weights, read_log, read_losses
from msrnet_jax.runs.checkpoints import list_checkpoint_steps

CONFIG_FILE = ROOT / "tests/support/third_family.py"
STEP_COUNT = 60


def train_model(data, workdir, **options):
    overrides = {"train.steps": STEP_COUNT, "run.checkpoint_every": 20, "run.validate_every": 30}
    return msrnet_jax.train(CONFIG_FILE, data, workdir, overrides=overrides, **options)


@pytest.fixture(scope="module")
def complete_run(train_dataset, val_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("complete")
    train_model(train_dataset, directory, val_data=val_dataset)
    return directory


@pytest.fixture
def incomplete_run(complete_run, tmp_path):
    """A copy of `complete_run` without its final weights and last checkpoint."""
    directory = shutil.copytree(complete_run, tmp_path / "run")
    (directory / "weights.safetensors").unlink()
    shutil.rmtree(directory / f"checkpoints/{STEP_COUNT}")
    return directory


@pytest.fixture
def resume_run(incomplete_run, complete_run, train_dataset, val_dataset):
    """A function that resumes `incomplete_run` and checks that it ends with the weights of `complete_run`."""

    def resume_and_compare():
        train_model(train_dataset, incomplete_run, val_data=val_dataset)
        assert have_same_weights(incomplete_run, complete_run)

    return resume_and_compare


def test_sighup_saves_checkpoint_unless_ignored_by_nohup(complete_run, train_dataset, val_dataset, tmp_path):
    options = {"val_data": val_dataset, "callback": lambda step, metrics: signal.raise_signal(signal.SIGHUP)}
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(msrnet_jax.Interrupted):
            train_model(train_dataset, tmp_path, **options)
        assert list_checkpoint_steps(tmp_path / "checkpoints") == [count_logged_steps(tmp_path)]
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        train_model(train_dataset, tmp_path, **options)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert have_same_weights(tmp_path, complete_run)


@pytest.mark.slow
def test_run_continues_after_output_pipe_closes(complete_run, train_dataset, val_dataset, tmp_path):
    command = [sys.executable, "-m", "msrnet_jax", "train", "--config", CONFIG_FILE, "--workdir", tmp_path]
    command += [f"--config.train.steps={STEP_COUNT}", "--data", train_dataset, "--val-data", val_dataset]
    read_fd, write_fd = os.pipe()
    process = subprocess.Popen(command, stdout=write_fd, stderr=write_fd)
    os.close(write_fd)
    os.read(read_fd, 1)
    os.close(read_fd)
    assert process.wait(300) == 0
    assert have_same_weights(tmp_path, complete_run)


@pytest.mark.parametrize("split", ["training", "validation"])
@pytest.mark.parametrize("fault", ["removed", "changed"])
def test_removed_or_changed_input_file_saves_checkpoint_and_is_reported(
    fault, split, complete_run, train_dataset, val_dataset, tmp_path
):
    train_copy = shutil.copytree(train_dataset, tmp_path / train_dataset.name)
    val_copy = shutil.copytree(val_dataset, tmp_path / val_dataset.name)
    mask_file = (train_copy if split == "training" else val_copy) / "masks/scene_0003.png"
    original_content = mask_file.read_bytes()
    run = tmp_path / "run"

    def inject_fault(step, metrics):
        if step == 2 and fault == "removed":
            mask_file.unlink()
        elif step == 2:
            shutil.copy(train_copy / "masks/scene_0004.png", mask_file)

    with pytest.raises(msrnet_jax.InputError, match=r"(?s)masks/scene_0003\.png.*Saved a checkpoint at step"):
        train_model(train_copy, run, val_data=val_copy, callback=inject_fault)
    assert list_checkpoint_steps(run / "checkpoints")[-1] == count_logged_steps(run) < STEP_COUNT

    mask_file.write_bytes(original_content)
    train_model(train_copy, run, val_data=val_copy)
    assert have_same_weights(run, complete_run)
    assert read_log(run, "validation") == read_log(complete_run, "validation")


@pytest.mark.parametrize(
    "corrupt_content",
    [
        pytest.param(lambda content: content.replace(b"\n", b"\r\n"), id="crlf"),
        pytest.param(lambda content: b"\xef\xbb\xbf" + content, id="byte_order_mark"),
        pytest.param(lambda content: content[:-900] + bytes(900), id="nul_at_end"),
        pytest.param(lambda content: content.replace(b'{"step": 7,', bytes(99) + b'{"step": 7,'), id="nul_in_middle"),
    ],
)
def test_corrupt_log_keeps_valid_lines(corrupt_content, incomplete_run, complete_run, resume_run):
    log_file = incomplete_run / "log.jsonl"
    log_file.write_bytes(corrupt_content(log_file.read_bytes()))
    resume_run()
    assert read_losses(incomplete_run) == read_losses(complete_run)


def test_log_with_invalid_lines_is_quarantined_unchanged(incomplete_run, resume_run):
    log_file = incomplete_run / "log.jsonl"
    text = "my note\n" + log_file.read_text()
    log_file.write_text(text)
    resume_run()
    assert (incomplete_run / "damaged/1-log.jsonl").read_text() == text


def test_truncated_best_weights_are_quarantined(incomplete_run, resume_run, caplog):
    best_file = incomplete_run / "best.safetensors"
    best_file.write_bytes(best_file.read_bytes()[:-10])
    with pytest.raises(msrnet_jax.InputError, match=r"best\.safetensors.*Move"):
        msrnet_jax.load(incomplete_run, CONFIG_FILE)
    resume_run()
    assert "damaged/1-best.safetensors" in caplog.text
    assert msrnet_jax.load(best_file, CONFIG_FILE).config.name == "stack"


def test_missing_manifest_is_rebuilt_only_from_same_data(incomplete_run, complete_run, train_dataset, resume_run):
    (incomplete_run / "data.json").unlink()
    with pytest.raises(msrnet_jax.InputError, match=r"data\.json is missing.*Restore the file"):
        train_model(train_dataset, incomplete_run)
    resume_run()
    assert (incomplete_run / "data.json").read_bytes() == (complete_run / "data.json").read_bytes()


def test_temporary_files_of_killed_run_are_removed(incomplete_run, resume_run):
    for name in (".123.best.safetensors", ".4.run.json", ".user.run.json"):
        (incomplete_run / name).touch()
    resume_run()
    assert sorted(file.name for file in incomplete_run.glob(".*")) == [".lock", ".owner", ".user.run.json"]


def test_nothing_is_quarantined_without_valid_checkpoint(incomplete_run, resume_run):
    for file in incomplete_run.glob("checkpoints/*/weights/manifest.ocdbt"):
        file.write_text("corrupt")
    with pytest.raises(msrnet_jax.TrainingError, match="No checkpoint"):
        resume_run()
    assert list_checkpoint_steps(incomplete_run / "checkpoints") == [20, 40]
