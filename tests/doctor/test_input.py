"""`msrnet doctor --data`: the timing of the input pipeline, and the conclusion drawn from it."""

import json
import re
import shutil
from itertools import count
from types import SimpleNamespace

import pytest

from helpers import SMALL_CONFIG, wait_for_exit
from msrnet_jax.data import pipeline
from msrnet_jax.doctor import checks
from msrnet_jax.doctor import input as doctor_input
from msrnet_jax.doctor.input import InputTiming, format_input_metrics, summarize_timings, time_batches

DOCTOR_COMMAND = ["doctor", "--config", SMALL_CONFIG, "--config.precision=float32"]


@pytest.fixture
def run_input_check(run_cli, tmp_path, monkeypatch):
    """A function that runs the doctor with a fake step and no numerical checks, and returns the result and report."""
    step_metrics = {"images_per_second": 1e9, "run_hours": 1.0}
    step_check = checks.CheckResult("training steps", True, "", "")
    monkeypatch.setattr(doctor_input, "MEASUREMENT_SECONDS", 0.2)
    monkeypatch.setattr(checks, "check_ops", lambda *arguments: [])
    monkeypatch.setattr(checks, "check_model", lambda *arguments: [])
    monkeypatch.setattr(checks, "benchmark_training_step", lambda *arguments: (step_metrics, step_check))
    monkeypatch.setattr(checks, "_format_step_metrics", lambda config, metrics, image_count: f"{image_count} images")

    def run_doctor(*arguments):
        result = run_cli(*DOCTOR_COMMAND, "--json", tmp_path / "report.json", *arguments)
        return result, json.loads((tmp_path / "report.json").read_text())

    return run_doctor


def test_timing_excludes_prefetched_batches(monkeypatch):
    clock = SimpleNamespace(seconds=0)

    def generate_batches():
        for index in count():
            clock.seconds += index >= 15  # Three workers have five batches ready each.
            yield index

    fake_time = SimpleNamespace(perf_counter=lambda: clock.seconds, process_time=lambda: clock.seconds / 10)
    monkeypatch.setattr(doctor_input, "time", fake_time)
    monkeypatch.setattr(doctor_input, "_read_child_cpu_seconds", lambda: 3 * clock.seconds)
    assert time_batches(generate_batches(), 4, 3, min_seconds=10) == pytest.approx((3, 4, 0.025, 0.775))


@pytest.mark.parametrize(
    ("step_rate", "bottleneck", "conclusion"),
    [(100, "step", "step limits the run: the input pipeline is 4.0 times"), (800, "input", "to 50% of .* 6.0 hours")],
)
def test_slowest_process_determines_bottleneck(step_rate, bottleneck, conclusion):
    timings = [InputTiming(4, 500, 1e-4, 0.008), InputTiming(2, 200, 2e-4, 0.01)]
    metrics = summarize_timings(timings, timings, step_rate)
    assert metrics == {
        "images_per_second": 400,
        "workers": 2,
        "main_process_seconds_per_image": 2e-4,
        "cpu_seconds_per_image": 0.01,
        "required_cores_per_process": pytest.approx(step_rate / 200),
        "bottleneck": bottleneck,
    }
    assert re.search(conclusion, format_input_metrics(metrics, {"images_per_second": step_rate, "run_hours": 3}))


@pytest.mark.slow
def test_doctor_measures_threads_and_workers_on_cpu(run_input_check, train_dataset):
    result, report = run_input_check("--data", train_dataset)
    assert result.code == 0, result.out
    assert "14 images" in result.out
    assert "The input pipeline limits the run" in result.out
    metrics = report["input"]
    assert metrics["workers"] == 0
    assert metrics["images_per_second"] > 0
    assert 0 < metrics["main_process_seconds_per_image"] < metrics["cpu_seconds_per_image"]


@pytest.mark.slow
def test_doctor_reports_no_main_process_time_if_workers_cannot_start(run_input_check, train_dataset, monkeypatch):
    def fail_to_start(*arguments):
        raise OSError("injected")

    monkeypatch.setattr(pipeline, "WorkerIterator", fail_to_start)
    result, report = run_input_check("--data", train_dataset, "--config.run.input_workers=2", "--images", "99")
    assert "99 images" in result.out
    assert "worker processes could not start" in result.out
    assert (report["input"]["workers"], report["input"]["main_process_seconds_per_image"]) == (0, None)


@pytest.mark.slow
def test_doctor_fails_if_file_changes_after_validation(run_input_check, train_dataset, tmp_path, monkeypatch):
    directory = shutil.copytree(train_dataset, tmp_path / "data")

    def corrupt_files(config):
        for file in directory.rglob("*.png"):
            file.write_bytes(b"")
        return []

    monkeypatch.setattr(checks, "check_ops", corrupt_files)
    result, report = run_input_check("--data", directory)
    assert result.code == 1
    assert re.search("FAILED +input pipeline: .* has changed", result.out)
    assert report["input"] == {}


def test_doctor_rejects_data_option_without_data(run_failing_cli):
    assert "--mask-folder requires --data" in run_failing_cli(*DOCTOR_COMMAND, "--mask-folder", "GT")


def test_doctor_rejects_dataset_smaller_than_batch(run_failing_cli, train_dataset):
    error = run_failing_cli(*DOCTOR_COMMAND, "--data", train_dataset, "--config.train.batch_size=16")
    assert "fewer than one batch" in error


@pytest.mark.sweep
def test_doctor_measures_input_on_two_processes(start_two_hosts, train_dataset, tmp_path):
    arguments = ["--data", train_dataset, "--json", tmp_path / "report.json", "--config.run.input_workers=1"]
    main_output, other_output = map(wait_for_exit, start_two_hosts(*DOCTOR_COMMAND, *arguments))
    assert "limits the run" in main_output
    assert "limits the run" not in other_output
    metrics = json.loads((tmp_path / "report.json").read_text())["input"]
    assert metrics["workers"] == 1
    assert 0 < metrics["main_process_seconds_per_image"] < metrics["cpu_seconds_per_image"]
