"""Line charts with one panel per dataset and a shared legend."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter, MaxNLocator, NullLocator

from msrnet_jax.evaluation.report.figure_style import (
    COLUMN_WIDTH,
    LINE_SPACING,
    TEXT_WIDTH,
    measure_text_width,
    use_figure_style,
    wrap_text,
)

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
"""The Okabe-Ito palette without yellow, which color-blind readers can distinguish."""
LINE_STYLES = ("solid", "dashed", "dotted", "dashdot")
MAX_COLUMN_COUNT = 4
MIN_PANEL_HEIGHT, MAX_PANEL_HEIGHT = 1.8, 2.5
LEGEND_KEY_WIDTH = 0.5
"""The inches that a legend entry needs for its line and its spacing."""

Range = tuple[float, float]


class Panel(NamedTuple):
    """The content of one pair of axes. A range of None fits the lines."""

    title: str
    lines: Mapping[str, tuple[np.ndarray, np.ndarray]]
    """The x and y values of each line, by legend entry."""
    x_range: Range | None = None
    y_range: Range | None = None


@use_figure_style()
def draw_line_chart(panels: Sequence[Panel], x_label: str, y_label: str, is_log_scale: bool = False) -> Figure:
    """Return a figure of one column's width for one panel, or of the text's width for several.

    Args:
        panels: The panels, in reading order. Lines with the same name have the same style in all of them.
        x_label: The label of the x axes.
        y_label: The label of the y axes.
        is_log_scale: Whether the y axes are logarithmic.
    """
    row_count = math.ceil(len(panels) / MAX_COLUMN_COUNT)
    column_count = math.ceil(len(panels) / row_count)
    width = COLUMN_WIDTH if len(panels) == 1 else TEXT_WIDTH
    panel_width = width / column_count
    panel_height = min(max(0.85 * panel_width, MIN_PANEL_HEIGHT), MAX_PANEL_HEIGHT)
    figure = Figure((width, row_count * panel_height), layout="constrained")
    names = dict.fromkeys(name for panel in panels for name in panel.lines)
    styles = {name: _get_line_style(index) for index, name in enumerate(names)}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        for name, (x_values, y_values) in panel.lines.items():
            axes.plot(x_values, y_values, **styles[name])
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        if is_log_scale:
            axes.set_yscale("log")
            # The default formatter needs mathtext, which the style disables.
            axes.yaxis.set(major_formatter=LogFormatter(), minor_locator=NullLocator())
        axes.set(
            title=wrap_text(panel.title, 0.8 * panel_width), xlabel=x_label, xlim=panel.x_range, ylim=panel.y_range
        )
        if index % column_count == 0:
            axes.set_ylabel(y_label)
    _add_legend(figure, styles)
    return figure


def _get_line_style(index: int) -> dict[str, Any]:
    """Vary the dashes with the color, so that a line does not hide an equal one, even in grayscale."""
    return {"color": COLORS[index % len(COLORS)], "linestyle": LINE_STYLES[index % len(LINE_STYLES)]}


def _add_legend(figure: Figure, styles: Mapping[str, Mapping[str, Any]]) -> None:
    """Add a legend below `figure`, in as many columns as fit. It extends the saved figure, so no panel shrinks."""
    labels = [wrap_text(name, COLUMN_WIDTH - LEGEND_KEY_WIDTH) for name in styles]
    entry_widths = np.array([measure_text_width(label) + LEGEND_KEY_WIDTH for label in labels])

    def fits_in_figure(column_count: int) -> bool:
        columns = np.array_split(entry_widths, column_count)
        return sum(float(column.max()) for column in columns) <= figure.get_figwidth()

    column_counts = (math.ceil(len(labels) / row_count) for row_count in range(1, len(labels)))
    legend = figure.legend(
        [Line2D([], [], **style) for style in styles.values()],
        labels,
        ncols=next(filter(fits_in_figure, column_counts), 1),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=0,
        columnspacing=1.2,
        labelspacing=0.3,
    )
    for text in legend.get_texts():
        text.set_linespacing(LINE_SPACING)
