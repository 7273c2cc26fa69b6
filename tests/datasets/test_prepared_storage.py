"""Tests of the datasets that `msrnet data prepare` writes."""

import shutil
import sys

import pytest

from helpers import ROOT, SMALL_CONFIG, have_same_weights
from msrnet_jax.datasets import prepared
from msrnet_jax.datasets.layouts import open_datasets
from msrnet_jax.datasets.options import DataOptions


@pytest.mark.slow
def test_training_on_prepared_data_is_bit_exact(train_dataset, small_run, run_cli, run_failing_cli, tmp_path):
    prepared_directory, run = tmp_path / "tfds", tmp_path / "run"
    assert run_cli("data", "prepare", train_dataset, "--out", prepared_directory).code == 0
    assert list(prepared_directory.glob("*.array_record*"))
    assert run_cli("train", "--config", SMALL_CONFIG, "--data", prepared_directory, "--workdir", run).code == 0
    assert have_same_weights(run, small_run)
    assert (run / "data.json").read_text() == (small_run / "data.json").read_text()
    assert "tensorflow" not in sys.modules
    assert "not empty" in run_failing_cli("data", "prepare", train_dataset, "--out", prepared_directory)


@pytest.mark.slow
def test_prepared_data_keeps_datasets_and_mask_rule_and_detects_corruption(
    train_dataset, val_dataset, run_cli, run_failing_cli, tmp_path
):
    for source in (train_dataset, val_dataset):
        shutil.copytree(source, tmp_path / "datasets" / source.name)
    run_cli("data", "prepare", tmp_path / "datasets", "--out", tmp_path / "tfds", "--mask-rule=nonzero")
    datasets = open_datasets([tmp_path / "tfds"], DataOptions())
    assert {name: len(examples) for name, examples in datasets.items()} == {"scenes": 14, "unseen": 5}
    assert all(examples[0].mask_rule == "nonzero" for examples in datasets.values())
    shard = next((tmp_path / "tfds").glob("*set_1.array_record*"))
    shard.write_bytes(shard.read_bytes()[:999])
    assert "tfds" in run_failing_cli("data", "prepare", tmp_path / "tfds", "--out", tmp_path / "copy")


def test_record_is_read_once_for_image_and_mask(monkeypatch):
    read_indices = []

    class CountingSource:
        def __init__(self, source):
            self._source = source

        def __getitem__(self, index):
            read_indices.append(index)
            return self._source[index]

    records_class = prepared.RecordCache
    monkeypatch.setattr(prepared, "RecordCache", lambda source: records_class(CountingSource(source)))
    (examples,) = open_datasets([ROOT / "tests/stored/v1/prepared"], DataOptions()).values()
    examples[3].read_mask()
    examples[3].read_image()
    assert sorted(read_indices) == sorted([*range(len(examples)), 3])


def test_newer_prepared_format_is_rejected(run_failing_cli, tmp_path):
    (tmp_path / "msrnet_jax.json").write_text('{"format_version": 2}')
    assert "format version 2" in run_failing_cli("data", "check", tmp_path, "--sheet", tmp_path / "sheet.png")
