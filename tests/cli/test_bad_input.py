"""Invalid input produces one error message before any compilation, and creates no files."""

import shutil
import sys

import pytest

from helpers import TINY_ARGUMENTS, list_imported_modules


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data=nowhere"], "There is no directory nowhere"),
        (["--data=."], "No pairs in ."),
        (["--val-dta=x"], "Did you mean --val-data?"),
        (["--config=msrnet_pvt_v2_b9"], "There is no preset msrnet_pvt_v2_b9. Did you mean"),
        (["--config=missing.py:a"], "no config file missing.py"),
        (["--config.train.batchsize=2"], "Did you mean train.batch_size?"),
        (["--config.seed"], "needs a value"),
        (["--config.train.batch_size=1"], "BatchNorm"),
        (["--config.train.batch_size=16"], "14 training pairs, fewer than one batch"),
        (["--workdir=s3://bucket/run"], "unsupported URL scheme"),
        (["--val-fraction=1.5"], "1.5 is not between 0"),
        (["--init=nothing.safetensors"], "no file or run directory nothing.safetensors"),
        (["--backbone-weights=some/where.pth"], "There is no file some/where.pth"),
    ],
)
def test_train_rejects_invalid_argument(run_failing_cli, train_dataset, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in run_failing_cli("train", *TINY_ARGUMENTS, "--data", train_dataset, "--workdir", "run", *arguments)
    assert not any(tmp_path.iterdir())


def test_corrupt_images_are_all_reported_before_training(run_failing_cli, train_dataset, tmp_path):
    dataset = shutil.copytree(train_dataset, tmp_path / "data")
    for path in (dataset / "images/scene_0003.png", dataset / "masks/scene_0009.png"):
        path.write_bytes(path.read_bytes()[:60])
    message = run_failing_cli("train", *TINY_ARGUMENTS, "--data", dataset, "--workdir", tmp_path / "run")
    for fragment in ("2 of the 14", "images/scene_0003.png", "masks/scene_0009.png"):
        assert fragment in message


def test_directory_with_unrelated_files_is_not_used_as_run(run_failing_cli, train_dataset, tmp_path):
    (tmp_path / "log.jsonl").write_text("unrelated content")
    assert "would overwrite" in run_failing_cli(
        "train", *TINY_ARGUMENTS, "--data", train_dataset, "--workdir", tmp_path
    )
    assert "not a run directory" in run_failing_cli("evaluate", "--weights", tmp_path, "--data", train_dataset)


@pytest.mark.parametrize(("module", "extra"), [("torch", "torch"), ("tensorflow_datasets", "tfds")])
def test_missing_library_error_names_its_extra(
    run_failing_cli, weights, train_dataset, tmp_path, monkeypatch, module, extra
):
    monkeypatch.setitem(sys.modules, module, None)
    commands = {
        "torch": ["convert", weights, tmp_path / "model.pth", "--force"],
        "tfds": ["data", "prepare", train_dataset, "--out", tmp_path],
    }
    assert f"requires {module}. Install msrnet_jax with its `{extra}` extra" in run_failing_cli(*commands[extra])
    assert not any(tmp_path.iterdir())


def test_score_lists_masks_without_predictions(run_failing_cli, run_cli, train_dataset, val_dataset):
    arguments = ["score", "--pred", val_dataset / "masks", "--masks", train_dataset / "masks"]
    assert "scene_0005.png has no prediction" in run_failing_cli(*arguments)
    result = run_cli(*arguments, "--allow-unpaired")
    assert result.out.splitlines()[-1].split()[:2] == ["masks", "5"]
    assert "image/s" not in result.err  # A short task writes no progress bar to a log file.


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["train", "--config=nope", "--data=.", "--workdir=y"],
        ["predict", "--weights=x", ".", "--out=y"],
        ["predict", "--weights=.", ".", "--out=y", "--config=nope"],
        ["evaluate", "--weights=.", "--data=.", "--config.imagesize=64"],
        ["score", "--pred=x", "--masks=y"],
    ],
)
def test_help_invalid_arguments_and_score_do_not_import_jax(arguments):
    imported_modules = list_imported_modules("-m", "msrnet_jax", *arguments)
    assert "msrnet_jax.cli.main" in imported_modules
    assert "jax" not in imported_modules
