"""Tests of the logged step times, the input-bound warning and the profiler trace."""

import threading
from contextlib import closing
from functools import partial

import numpy as np
import pytest

import msrnet_jax
from helpers import ROOT, read_log
from msrnet_jax.config import resolve_config
from msrnet_jax.training import loop
from msrnet_jax.training.monitor import Monitor
from msrnet_jax.training.preemption import BatchPrefetcher
from msrnet_jax.training.writer import RunWriter

CONFIG_FILE = ROOT / "tests/support/third_family.py"


class FakeClock:
    """A thread-safe clock that advances by one millisecond per reading, and on request."""

    def __init__(self):
        self._seconds = 0.0
        self._lock = threading.Lock()

    def __call__(self):
        return self.advance(0.001)

    def advance(self, seconds):
        with self._lock:
            self._seconds += seconds
            return self._seconds


@pytest.fixture
def add_delay(monkeypatch):
    """Give the monitor a fake clock, and return a function that makes a method take one second on that clock."""
    clock = FakeClock()
    monkeypatch.setattr(loop, "Monitor", partial(Monitor, clock=clock))

    def patch_method(cls, method_name):
        method = getattr(cls, method_name)

        def call_with_delay(*arguments):
            clock.advance(1)
            return method(*arguments)

        monkeypatch.setattr(cls, method_name, call_with_delay)

    return patch_method


def test_step_times_exclude_checkpointing_and_validation(train_dataset, val_dataset, tmp_path, add_delay):
    add_delay(RunWriter, "save_checkpoint")
    add_delay(RunWriter, "record_validation")
    overrides = {"train.steps": 24, "run.checkpoint_every": 20, "run.validate_every": 22}
    msrnet_jax.train(CONFIG_FILE, train_dataset, tmp_path, val_data=val_dataset, overrides=overrides)

    records = read_log(tmp_path)
    names = ("step_seconds", "input_wait_seconds", "peak_memory_gb")
    assert all(record[name] > 0 for record in records for name in names)
    assert max(record["step_seconds"] for record in records) < 1
    events = next((tmp_path / "tensorboard").iterdir()).read_bytes()
    assert all(f"train/{name}".encode() in events for name in names)


def test_input_bound_run_warns_once(train_dataset, tmp_path, caplog, add_delay):
    add_delay(BatchPrefetcher, "get_batch")
    msrnet_jax.train(CONFIG_FILE, train_dataset, tmp_path, overrides={"train.steps": 30, "run.checkpoint_every": 20})
    assert all(record["input_wait_seconds"] > 1 for record in read_log(tmp_path))
    assert caplog.text.count("input-bound") == 1
    assert "batches from threads" in caplog.text


@pytest.mark.parametrize(
    ("worker_count", "expected"),
    [(0, "set --config.run.input_workers=7"), (2, "set --config.run.input_workers=7"), (7, "more CPU cores")],
)
def test_input_bound_warning_suggests_workers_only_if_cores_are_unused(worker_count, expected, caplog, monkeypatch):
    monkeypatch.setattr("msrnet_jax.training.monitor.get_usable_cores", lambda: frozenset(range(8)))
    clock = FakeClock()
    with closing(Monitor(lambda *_: None, resolve_config(CONFIG_FILE), range(30), worker_count, clock)) as monitor:
        for step in range(1, 31):
            with monitor.measure_input_wait():
                clock.advance(1)
            monitor.add_step({"step": np.int32(step), "skipped_in_a_row": np.int32(0), "loss": np.float32(1)})
    assert expected in caplog.text


def test_profile_at_records_one_trace(train_dataset, tmp_path):
    overrides = {"train.steps": 8, "run.checkpoint_every": 20, "run.profile_at": 2}
    msrnet_jax.train(CONFIG_FILE, train_dataset, tmp_path, overrides=overrides)
    assert len(list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))) == 1
