"""Tests of the comparison with the results that MSRNet's paper reports."""

import runpy

import pytest

from helpers import ROOT
from msrnet_jax.cli.console import print_paper_comparison
from msrnet_jax.config import resolve_config
from msrnet_jax.evaluation.paper import get_paper_row
from msrnet_jax.metric_table import METRIC_TABLE

COD10K_STEMS = [f"COD10K-CAM-1-Aquatic-1-BatFish-{index}" for index in range(2026)]
B4_CONFIG = resolve_config("msrnet_pvt_v2_b4")


def test_complete_benchmark_prints_paper_row_and_difference(capsys):
    print_paper_comparison("Test", get_paper_row(B4_CONFIG, "Test", COD10K_STEMS), dict.fromkeys(METRIC_TABLE, 0.9))
    *_, paper_line, difference_line = capsys.readouterr().out.splitlines()
    assert paper_line.split()[1:5] == ["0.907", "0.852", "0.016", "0.868"]
    assert difference_line.split()[3] == "-0.007"


@pytest.mark.parametrize(
    ("config", "dataset_name", "stems", "reason"),
    [
        (B4_CONFIG, "Test", COD10K_STEMS[:200], "not comparable"),
        (B4_CONFIG, "COD10K/Train", COD10K_STEMS, "not comparable"),
        (B4_CONFIG, "NC4K", ["1", "2"], "not comparable"),
        (resolve_config(B4_CONFIG, {"name": "msrnet_table3_M9", "model.width": 32}), "Test", COD10K_STEMS, "no row"),
        (resolve_config(B4_CONFIG, {"image_size": 320}), "Test", COD10K_STEMS, "no row"),
        (resolve_config(B4_CONFIG, {"model.decoding": "progressive"}), "Test", COD10K_STEMS, "no row"),
    ],
)
def test_paper_row_reports_mismatch_reason(config, dataset_name, stems, reason):
    row = get_paper_row(config, dataset_name, stems)
    assert reason in row.note
    assert row.metrics == {}


def test_unknown_dataset_has_no_paper_row():
    assert get_paper_row(B4_CONFIG, "polyps", [str(index) for index in range(250)]) is None


@pytest.mark.parametrize("table", [2, 3])
def test_every_table_variant_has_paper_row(table):
    path = ROOT / f"configs/msrnet_table{table}.py"
    variants = runpy.run_path(str(path))["VARIANTS"]
    assert len(variants) == 10
    for variant in variants:
        row = get_paper_row(resolve_config(f"{path}:{variant}"), "Test", COD10K_STEMS)
        assert f"Table {table}" in row.note
