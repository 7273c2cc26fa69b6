"""The table of metrics, and the lists that derive from it."""

import subprocess
import sys
from typing import get_args

import pytest

from msrnet_jax.config.schema import MetricName
from msrnet_jax.metric_table import METRIC_TABLE


def test_config_accepts_every_metric():
    assert get_args(MetricName) == tuple(METRIC_TABLE)


@pytest.mark.parametrize("name", METRIC_TABLE)
def test_higher_is_better_except_for_mae(name):
    better, worse = (0.1, 0.2) if name == "mae" else (0.2, 0.1)
    metric = METRIC_TABLE[name]
    assert metric.is_better(better, worse)
    assert not metric.is_better(worse, better)
    assert not metric.is_better(better, better)


def test_table_imports_no_array_library():
    command = [sys.executable, "-X", "importtime", "-m", "msrnet_jax.metric_table"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "msrnet_jax" in modules
    assert not modules & {"numpy", "cv2", "jax"}
