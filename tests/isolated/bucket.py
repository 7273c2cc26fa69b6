"""Every use of `gs://` paths, with the real clients against an emulator. test_services.py runs this file."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load, load_file

from helpers import (
    ROOT,
    SMALL_CONFIG,
    assert_network_isolated,
    count_logged_steps,
    have_same_weights,
    read_losses,
    start_cli,
    wait_for_exit,
    wait_until,
)
from msrnet_jax.errors import InputError
from msrnet_jax.files import as_path, leases, list_files, reserve_outputs
from msrnet_jax.files.locks import DIRECTORY_LOCK_NAME
from msrnet_jax.runs.checkpoints import list_checkpoint_steps
from msrnet_jax.runs.directory import RunDirectory

assert_network_isolated()

PORT = 9023
ADDRESS = f"http://127.0.0.1:{PORT}"
# These variables redirect, in order: gcsfs and Google's Python client, ArrayRecord, and TensorStore.
os.environ |= dict.fromkeys(
    ("STORAGE_EMULATOR_HOST", "CLOUD_STORAGE_EMULATOR_ENDPOINT", "TENSORSTORE_GCS_HTTP_URL"), ADDRESS
)
os.environ |= {"GOOGLE_AUTH_TOKEN_FOR_TESTING": "none", "FSSPEC_GCS": '{"token": "anon"}'}
os.environ |= {"TENSORSTORE_GCS_HTTP_VERSION": "1.1", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}


@pytest.fixture(scope="module", autouse=True)
def emulator():
    options = ["--host=127.0.0.1", f"--port={PORT}", "--default-bucket=bucket", "--in-memory", "--quiet"]
    server = subprocess.Popen(
        [sys.executable, ROOT / "tests/isolated/emulator.py", "start", *options], stderr=subprocess.DEVNULL
    )
    wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", PORT)) == 0, server)


@pytest.fixture(autouse=True)
def assert_no_local_gs_directory(tmp_path, monkeypatch):
    """Fail if a `gs://` URL was treated as a relative local path."""
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.glob("gs:*"))


@pytest.fixture(scope="module")
def data_arguments(emulator, train_dataset, val_dataset):
    wait_for_exit(start_cli("data", "prepare", train_dataset, "--out", "gs://bucket/prepared"))
    for path in val_dataset.glob("*/*"):
        as_path(f"gs://bucket/unseen/{path.relative_to(val_dataset)}").write_bytes(path.read_bytes())
    return ["--data", "gs://bucket/prepared", "--val-data", "gs://bucket/unseen"]


def test_resumed_bucket_run_is_bit_identical_to_local_run(
    data_arguments, train_dataset, val_dataset, run_cli, tmp_path
):
    command = ["train", "--config", SMALL_CONFIG, "--config.train.steps=60", "--config.run.checkpoint_every=10"]
    command += ["--config.run.validate_every=15"]
    run = as_path("gs://bucket/run")
    local_run = tmp_path / "local"
    process = start_cli(*command, *data_arguments, "--workdir", run, "--config.run.input_workers=2")
    try:
        wait_until(lambda: len(list_checkpoint_steps(run / "checkpoints")) >= 2, process)
    finally:
        process.kill()
    assert "could not start" not in wait_for_exit(process, code=-9)
    assert 0 < count_logged_steps(run) < 60
    latest_checkpoint = run / "checkpoints" / str(list_checkpoint_steps(run / "checkpoints")[-1])
    (latest_checkpoint / "weights/manifest.ocdbt").write_bytes(b"corrupt")

    output = wait_for_exit(start_cli(*command, *data_arguments, "--workdir", run, "--config.run.input_workers=1"))
    assert run_cli(*command, "--data", train_dataset, "--val-data", val_dataset, "--workdir", local_run).code == 0

    assert "could not start" not in output
    assert "is corrupt" in output
    assert "Resuming from step" in output
    for name in ("weights.safetensors", "best.safetensors"):
        # The files' metadata differs in `run.input_workers`.
        np.testing.assert_equal(load((run / name).read_bytes()), load_file(local_run / name))
    assert read_losses(run) == read_losses(local_run)
    assert list_checkpoint_steps(run / "checkpoints") == [40, 50, 60]
    assert len(list((run / "tensorboard").iterdir())) == 2
    assert run_cli("convert", run, "gs://bucket/converted.safetensors", "--config", SMALL_CONFIG).code == 0


def test_workers_read_image_files_from_bucket(data_arguments, val_dataset, run_cli, tmp_path):
    command = ["train", "--config", SMALL_CONFIG]
    worker_arguments = ["--data", "gs://bucket/unseen", "--config.run.input_workers=2"]
    result = run_cli(*command, *worker_arguments, "--workdir", tmp_path / "workers")
    assert result.code == 0, result.err
    assert "could not start" not in result.err
    assert run_cli(*command, "--data", val_dataset, "--workdir", tmp_path / "threads").code == 0
    assert have_same_weights(tmp_path / "workers", tmp_path / "threads")


def test_run_stops_when_another_process_acquires_its_lock(data_arguments):
    run = as_path("gs://bucket/contested")
    command = ["train", "--config", SMALL_CONFIG, "--config.train.steps=9999", "--config.run.input_workers=1"]
    process = start_cli(*command, *data_arguments[:2], "--workdir", run)
    try:
        wait_until(lambda: list_checkpoint_steps(run / "checkpoints"), process)
        with RunDirectory(run).acquire_lock():
            assert "taken over" in wait_for_exit(process, code=1)
    finally:
        process.kill()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("a.json", None), ("a.json", None)),
        (("maps/a.png", "maps"), ("maps/b.png", "maps")),
        (("maps/a.png", "maps"), ("maps/day/b.png", "maps/day")),
        (("maps/day/b.png", "maps/day"), ("maps/day/b.png", "maps")),
    ],
)
def test_second_writer_of_bucket_output_is_rejected(first, second, monkeypatch):
    def reserve(file, directory):
        return reserve_outputs([root / file], False, directory=directory and root / directory)

    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.3)
    root = as_path("gs://bucket/locked")
    with reserve(*first), pytest.raises(InputError, match="Another process is writing"), reserve(*second):
        pass
    with reserve(*second):
        assert len(list_files(root)) == 1
    assert list_files(root) == []


def test_lease_of_killed_process_expires(monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.1)
    directory = as_path("gs://bucket/abandoned")
    (directory / DIRECTORY_LOCK_NAME).write_bytes(b"old token")
    with reserve_outputs([], False, directory=directory):
        assert (directory / DIRECTORY_LOCK_NAME).read_bytes() != b"old token"


def test_every_path_option_accepts_or_rejects_bucket_url(data_arguments, weights, run_cli, run_failing_cli):
    def assert_succeeds(*arguments):
        """Run the CLI, with `@` standing for the bucket's URL."""
        result = run_cli(*(str(argument).replace("@", "gs://bucket/") for argument in arguments))
        assert result.code == 0, result.err

    assert_succeeds("convert", weights, "@model.safetensors")
    assert_succeeds("convert", "@model.safetensors", "@model.pth", "--force")
    weights_arguments = ["--weights", "@model.safetensors"]
    assert_succeeds(
        "evaluate",
        *weights_arguments,
        "--data",
        "@unseen",
        "--save-pred",
        "@saved",
        "--json",
        "@1.json",
        "--report",
        "@one",
    )
    assert_succeeds("predict", *weights_arguments, "@unseen/images", "--out", "@predictions", "--cutout")
    assert_succeeds("score", "--pred", "@saved", "--masks", "@unseen/masks", "--json", "@2.json", "--report", "@two")
    assert_succeeds("export", *weights_arguments, "--out", "@model.stablehlo")
    assert_succeeds("data", "check", "@prepared", "--sheet", "@sheet.png")
    assert_succeeds(
        "doctor", "--config", SMALL_CONFIG, "--config.precision=float32", "--workdir", "@doctor", "--json", "@3.json"
    )

    bucket = as_path("gs://bucket")
    expected_files = (
        "one/report.html",
        "two/table.tex",
        "predictions/cutout/scene_0004.png",
        "model.stablehlo",
        "sheet.png",
    )
    assert all((bucket / name).is_file() for name in expected_files)
    assert not (bucket / "doctor").exists()
    evaluate_metrics, score_metrics = (
        next(iter(json.loads((bucket / name).read_text()).values())) for name in ("1.json", "2.json")
    )
    assert evaluate_metrics["s_measure"] == score_metrics["s_measure"]
    assert "--overwrite" in run_failing_cli("convert", weights, "gs://bucket/model.safetensors")
    assert "no such bucket" in run_failing_cli("convert", weights, "gs://other/model.safetensors")
    assert "must be a local path" in run_failing_cli("demo", "--out", "gs://bucket/demo")
