"""When the persistent compilation cache is enabled, and in which directory."""

import os
import subprocess
import sys

import pytest

from helpers import ROOT


@pytest.mark.parametrize(
    ("scenario", "is_enabled"), [("one_process", True), ("two_gpu_processes", False), ("unwritable", False)]
)
def test_compilation_cache_directory(scenario, is_enabled, tmp_path):
    cache_home = tmp_path / "cache"
    if scenario == "unwritable":
        cache_home.touch()
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_home)}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    command = [sys.executable, ROOT / "tests/support/print_cache_settings.py"]
    if scenario == "two_gpu_processes":
        command.append("--two-gpu-processes")
    removes_pointer, cache_directory = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert removes_pointer == "True"
    assert cache_directory == (str(cache_home / "msrnet_jax/compiled") if is_enabled else "None")
