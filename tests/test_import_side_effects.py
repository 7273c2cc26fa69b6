"""Tests that importing the package has no global side effects."""

import subprocess
import sys

from helpers import ROOT


def test_import_changes_no_global_setting():
    assert subprocess.run([sys.executable, ROOT / "tests/support/check_import_side_effects.py"]).returncode == 0
