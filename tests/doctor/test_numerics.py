"""`msrnet doctor` on an op that computes a wrong gradient."""

import re

import pytest

from helpers import SMALL_CONFIG, start_cli, wait_for_exit
from op_patches import corrupt_depthwise_grad


@pytest.mark.slow
def test_incorrect_op_fails_and_suggested_flag_avoids_it():
    arguments = ["doctor", "--config", SMALL_CONFIG, "--config.precision=float32"]
    output = wait_for_exit(start_cli(*arguments, patch=corrupt_depthwise_grad), code=1)
    assert output.count("FAILED") == 1
    failure, remedy = output.partition("FAILED")[2].splitlines()[:2]
    assert "depthwise in float32" in failure
    wait_for_exit(start_cli(*arguments, re.search(r"--\S+", remedy)[0], patch=corrupt_depthwise_grad))
