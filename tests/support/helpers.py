"""Constants and helper functions that the tests share."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from msrnet_jax.measurement import compute_relative_error

ROOT = Path(__file__).parents[2]

TINY_ARGUMENTS = [
    "--config=msrnet_pvt_v2_nano",
    "--config.image_size=32",
    "--config.model.width=8",
    "--config.train.batch_size=4",
    "--config.train.steps=8",
    "--config.train.lr=1e-3",
    "--config.run.checkpoint_every=2",
]
"""Tests that use this model, image size and batch size share one compiled training step."""
SMALL_CONFIG = str(ROOT / "tests/support/small_model.py")


def compute_array_error(actual, expected):
    """Return the relative L2 error between two arrays, which must have the same shape."""
    actual = np.asarray(actual, np.float64)
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return compute_relative_error(actual, expected)


def to_nchw(array):
    return np.moveaxis(np.asarray(array), -1, 1)


def to_nhwc(array):
    return np.moveaxis(np.asarray(array), 1, -1)


def read_log(run_directory, kind="train"):
    """Return the records of one kind from a run's log.jsonl, ignoring an incomplete last line."""
    lines = (run_directory / "log.jsonl").read_text().splitlines(keepends=True)
    records = [json.loads(line) for line in lines if line.endswith("\n")]
    return [record for record in records if record["kind"] == kind]


def merge_arguments(arguments):
    """Return `arguments` as strings, keeping only the last occurrence of each config option and of `--workdir`.

    Tests modify a shared command by appending an option again, but the CLI rejects repeated options.
    """
    arguments = list(map(str, arguments))
    options = [
        argument.partition("=")[0] if re.match(r"--(config[\w.]*|workdir)(=|$)", argument) else None
        for argument in arguments
    ]
    dropped_indices = {index for index, option in enumerate(options) if option and option in options[index + 1 :]}
    dropped_indices |= {index + 1 for index in dropped_indices if "=" not in arguments[index]}
    return [argument for index, argument in enumerate(arguments) if index not in dropped_indices]


def start_cli(*arguments, devices=1, patch=None, **popen_options):
    """Start the CLI in a subprocess, and return its `Popen` with stderr merged into stdout.

    Args:
        arguments: The command-line arguments.
        devices: The number of simulated CPU devices.
        patch: A module-level function from tests/support, which the subprocess calls before the CLI starts.
        popen_options: Passed to `subprocess.Popen`.
    """
    if patch:
        entry_point = [ROOT / "tests/support/run_patched_cli.py", f"{patch.__module__}:{patch.__name__}"]
    else:
        entry_point = ["-m", "msrnet_jax"]
    return subprocess.Popen(
        [sys.executable, *entry_point, *merge_arguments(arguments)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **popen_options,
    )


def wait_for_exit(process, code=0):
    """Wait for a process from `start_cli`, assert that it exits with `code`, and return its output."""
    try:
        output, _ = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == code, output
    return output


def list_imported_modules(*python_arguments):
    """Run Python with these arguments, and return the names of the modules that it imports."""
    result = subprocess.run([sys.executable, "-X", "importtime", *python_arguments], capture_output=True, text=True)
    return [line.split()[-1] for line in result.stderr.splitlines() if line.startswith("import time:")]


def read_losses(run_directory):
    """Return `(step, loss)` for each logged training step."""
    return [(record["step"], record["loss"]) for record in read_log(run_directory)]


def assert_same_loss_curve(actual_run, expected_run):
    """Assert that two run directories logged the same steps, losses and first gradient norm, up to rounding."""
    actual_steps, actual_losses = zip(*read_losses(actual_run), strict=True)
    expected_steps, expected_losses = zip(*read_losses(expected_run), strict=True)
    assert actual_steps == expected_steps
    errors = np.abs(np.divide(actual_losses, expected_losses) - 1)
    print(f"relative loss error: first {errors[0]:.1e}, maximum {errors.max():.1e}")
    assert actual_losses[0] == pytest.approx(expected_losses[0], rel=1e-5)
    assert actual_losses == pytest.approx(expected_losses, rel=1e-2)
    actual_norm = read_log(actual_run)[0]["gradient_norm"]
    expected_norm = read_log(expected_run)[0]["gradient_norm"]
    assert actual_norm == pytest.approx(expected_norm, rel=1e-3)


def have_same_weights(first_run, second_run):
    """Return whether two run directories have exactly equal final weights."""
    first_weights = load_file(first_run / "weights.safetensors")
    second_weights = load_file(second_run / "weights.safetensors")
    return all(np.array_equal(first_weights[name], second_weights[name]) for name in first_weights | second_weights)


def wait_until(condition, *processes):
    """Poll `condition` until it is true. Fail after 300 seconds, or if one of `processes` exits."""
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes), wait_for_exit(processes[0])
        time.sleep(0.005)


def count_logged_steps(run_directory):
    return len(read_log(run_directory)) if (run_directory / "log.jsonl").exists() else 0


def assert_network_isolated():
    """Assert that this process has no external network interface and is the first of its PID namespace."""
    message = "These tests must run in the namespaces that test_services.py creates."
    external_interfaces = [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]
    assert external_interfaces == [], message
    assert os.getpid() == 1, message
