"""The report's Matplotlib figures."""

from pathlib import Path

import matplotlib
import numpy as np
import pytest

from msrnet_jax.datasets.pairs import Pair
from msrnet_jax.evaluation.report.charts import Panel, draw_line_chart
from msrnet_jax.evaluation.report.curves import draw_curves
from msrnet_jax.evaluation.report.figure_style import TEXT_WIDTH, render_pdf, render_svg
from msrnet_jax.evaluation.report.gallery import ComparisonRow
from msrnet_jax.evaluation.report.qualitative import draw_qualitative_grid
from msrnet_jax.evaluation.scored_run import ScoredRun
from msrnet_jax.metrics import score_image

MASK = np.arange(256).reshape(16, 16) >= 160
LINE = np.array([1, 2]), np.array([1e-6, 1e-2])


def make_run(prediction):
    scores = score_image(prediction.astype(np.uint8), MASK).to_array()
    pairs = [Pair("image", Path("prediction.png"), Path("mask.png"))]
    return ScoredRun("method", "seed", "source", "dataset", pairs, "nonzero", {}, packed_scores=scores[None])


def test_names_stay_text_whatever_the_user_settings():
    names = ["_private", r"$\invalid{$", "50% & more"]
    panels = [Panel("$^$", dict.fromkeys([*names, "byte \udcff"], LINE))]
    with matplotlib.rc_context({"text.usetex": True, "pdf.fonttype": 3}):
        figure = draw_line_chart(panels, "x", "y", is_log_scale=True)
        pdf = render_pdf([figure])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [*names, "byte \ufffd"]
    assert not any("$" in label.get_text() for label in figure.axes[0].get_yticklabels())
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
    assert b"CreationDate" not in pdf


def test_svg_is_reproducible():
    first, second = (render_svg(draw_line_chart([Panel("", {"a": LINE})], "x", "y")) for _ in range(2))
    assert first == second


@pytest.mark.parametrize("prediction", [MASK * 255, MASK * 0, ~MASK * 255], ids=["perfect", "empty", "inverted"])
def test_curves_average_seeds_and_show_the_best_threshold(prediction):
    ramp = np.arange(256).reshape(16, 16)
    _, f_figure = draw_curves(
        {"dataset": {"one": [make_run(prediction)], "two": [make_run(prediction), make_run(ramp)]}}
    )
    (axes,) = f_figure.axes
    curves = [score_image(pixels.astype(np.uint8), MASK).curves["f"] for pixels in (prediction, ramp)]
    np.testing.assert_allclose([line.get_ydata() for line in axes.lines], [curves[0], np.mean(curves, 0)], atol=1e-6)
    low, high = axes.get_ylim()
    assert all(low <= line.get_ydata().max() < high for line in axes.lines)


def test_twelve_methods_have_distinct_lines_and_fit_the_text_width():
    names = [f"method {index} " + "with a long name " * index for index in range(12)]
    figure = draw_line_chart([Panel(title, dict.fromkeys(names, LINE)) for title in "ab"], "x", "y")
    assert len({(line.get_color(), line.get_linestyle()) for line in figure.axes[0].lines}) == 12
    assert figure.legends[0].get_window_extent().width / figure.dpi <= TEXT_WIDTH


@pytest.mark.parametrize(("name", "expected_rotation"), [("_ours", 0), ("ablation_without_any_attention_module", 45)])
def test_grid_without_images_keeps_each_name_whole(name, expected_rotation):
    mask = MASK * np.uint8(255)
    row = ComparisonRow("image", None, mask, [mask // 2], np.ones(1))
    (axes,) = draw_qualitative_grid([row], [name]).axes
    assert [image.get_array().max() for image in axes.images] == [255, 127]
    assert [text.get_text() for text in axes.texts] == ["Ground truth", name]
    assert axes.texts[1].get_rotation() == expected_rotation
