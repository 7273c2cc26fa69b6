"""`msrnet doctor` on one device, on several devices and on several processes."""

import json
import re
import sys

import pytest

from helpers import SMALL_CONFIG, start_cli, wait_for_exit

DOCTOR_COMMAND = ["doctor", "--config", SMALL_CONFIG]


@pytest.mark.slow
def test_doctor_passes_on_one_device_without_pytorch_or_hub(run_cli, tmp_path, monkeypatch):
    for module in ("torch", "timm", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, module, None)
    report_file = tmp_path / "report.json"
    result = run_cli(*DOCTOR_COMMAND, "--workdir", tmp_path, "--json", report_file, "--config.backbone_weights=a/b")
    assert result.code == 0, result.out
    assert "FAILED" not in result.out
    report = json.loads(report_file.read_text())
    assert report["passed"] is True
    check_names = [check["name"] for check in report["checks"]]
    for expected_name in ("attention in bfloat16", "model in float32", f"checkpoint in {tmp_path}"):
        assert any(name.endswith(expected_name) for name in check_names), expected_name
    for metric in ("compile_seconds", "images_per_second", "peak_memory_gb", "run_hours"):
        assert report["step"][metric] > 0, metric
    assert list(tmp_path.iterdir()) == [report_file]


@pytest.mark.slow
def test_doctor_passes_on_two_devices():
    assert "2 x cpu" in wait_for_exit(start_cli(*DOCTOR_COMMAND, "--config.precision=float32", devices=2))


@pytest.mark.slow
def test_doctor_passes_on_two_processes(start_two_hosts, tmp_path):
    processes = start_two_hosts(*DOCTOR_COMMAND, "--config.precision=float32", "--workdir", tmp_path)
    main_output, other_output = map(wait_for_exit, processes)
    assert "Process 1 on" in main_output
    assert re.search(r"^ok .*(all-reduce|all devices).*\b4\b", main_output, re.MULTILINE | re.IGNORECASE)
    assert "ok" not in other_output.split()
