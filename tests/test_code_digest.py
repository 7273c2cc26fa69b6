"""Tests of the digests that detect changes to custom code."""

import os
import subprocess
import sys

import pytest

from helpers import ROOT
from msrnet_jax.fingerprint import compute_code_digest

SUPPORT_DIRECTORY = ROOT / "tests/support"


def compute_example_digest(source):
    namespace = {"__name__": "custom"}
    exec(source, namespace)
    return compute_code_digest(namespace["custom_loss"])


@pytest.mark.parametrize(
    ("old", "new", "changes_digest"),
    [
        ("WEIGHT = 2", "WEIGHT = 3", True),
        ("x + 1", "x - 1", True),
        ("Scaler(3)", "Scaler(4)", True),
        ("power=4", "power=5", True),
        ("x * self", "x / self", True),
        ("0, 10", "0, 20", True),
        ("* WEIGHT", "+ WEIGHT", True),
        ("Original docstring", "Edited docstring", False),
        ("def compute_loss", "\n# A comment.\ndef compute_loss", False),
        ("WEIGHT = 2", "WEIGHT = 2\nUNUSED = 1", False),
    ],
)
def test_digest_changes_only_with_behavior(old, new, changes_digest):
    source = (SUPPORT_DIRECTORY / "fingerprint_example.py").read_text()
    assert old in source
    assert (compute_example_digest(source) != compute_example_digest(source.replace(old, new))) == changes_digest


def test_digests_are_stable_across_processes():
    config_files = [SUPPORT_DIRECTORY / "third_family.py", *sorted(ROOT.glob("configs/own_*.py"))]
    command = [sys.executable, SUPPORT_DIRECTORY / "print_code_digests.py", *config_files]
    first, second = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second
    assert first.count(b":") == 8
