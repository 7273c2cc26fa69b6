"""The qualitative comparison for a paper: a row per image, and a column for the image, the mask and each method."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from msrnet_jax.evaluation.report.figure_style import (
    FONT_SIZE,
    LINE_SPACING,
    POINTS_PER_INCH,
    TEXT_WIDTH,
    make_printable,
    use_figure_style,
    wrap_text,
)
from msrnet_jax.evaluation.report.gallery import ComparisonRow

# All lengths are in inches.
MAX_GRID_HEIGHT = 7.5
MIN_CELL_WIDTH, MAX_CELL_WIDTH = 0.45, 1.1
GAP = 0.025
TITLE_WIDTH = 0.2
ROTATED_LABEL_WIDTH = 2.2
ASPECT_RANGE = (1 / 3, 2)
"""The limits of a cell's height over its width. Only an image beyond them is distorted."""
LABEL_FONT_SIZES = (FONT_SIZE, 7, 6)


@use_figure_style()
def draw_qualitative_grid(rows: Sequence[ComparisonRow], method_names: Sequence[str], title: str = "") -> Figure:
    """Return the grid of `rows`, with the column names below it and `title`, if any, on its left."""
    labels = ["Image", "Ground truth", *method_names]
    cells = [[row.image, row.mask, *row.predictions] for row in rows]
    if all(row.image is None for row in rows):
        labels, cells = labels[1:], [row_cells[1:] for row_cells in cells]
    aspects = np.clip([row.mask.shape[0] / row.mask.shape[1] for row in rows], *ASPECT_RANGE)
    available_width = TEXT_WIDTH - GAP - (TITLE_WIDTH if title else 0)
    fitting_width = min(available_width / len(labels) - GAP, MAX_GRID_HEIGHT / aspects.sum())
    cell_width = float(np.clip(fitting_width, MIN_CELL_WIDTH, MAX_CELL_WIDTH))
    cell_heights = cell_width * aspects
    width, height = len(labels) * (cell_width + GAP) - GAP, (cell_heights + GAP).sum() - GAP

    figure = Figure((width, height))
    # One pair of axes in inches draws much faster than one per cell.
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
    axes.set_axis_off()
    left_edges = np.arange(len(labels)) * (cell_width + GAP)
    for row_cells, cell_height, bottom in zip(cells, cell_heights, np.cumsum(cell_heights + GAP) - GAP, strict=True):
        for pixels, left in zip(row_cells, left_edges, strict=True):
            if pixels is not None:
                rgb_pixels = pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)
                extent = left, left + cell_width, bottom, bottom - cell_height
                axes.imshow(rgb_pixels, extent=extent, interpolation="none", aspect="auto")
    _add_column_labels(axes, labels, left_edges + cell_width / 2, height + GAP, cell_width)
    if title:
        axes.text(-2 * GAP, height / 2, wrap_text(title, height), ha="right", va="center", rotation=90)
    return figure


def _add_column_labels(axes: Axes, labels: Sequence[str], centers: np.ndarray, top: float, max_width: float) -> None:
    """Add the labels in the largest font in which all fit without splitting a word, or else rotate them."""
    for font_size in LABEL_FONT_SIZES:
        wrapped_labels = [wrap_text(label, max_width, font_size) for label in labels]
        if all(
            wrapped.split() == make_printable(label).split()
            for wrapped, label in zip(wrapped_labels, labels, strict=True)
        ):
            line_height = LINE_SPACING * font_size / POINTS_PER_INCH
            for wrapped, center in zip(wrapped_labels, centers, strict=True):
                # Matplotlib cannot align the first baselines of texts with several lines.
                for line_number, line in enumerate(wrapped.splitlines(), 1):
                    axes.text(center, top + line_number * line_height, line, ha="center", size=font_size)
            return
    for label, center in zip(labels, centers, strict=True):
        wrapped = wrap_text(label, ROTATED_LABEL_WIDTH, max_lines=2)
        axes.text(
            center, top, wrapped, ha="right", va="top", rotation=45, rotation_mode="anchor", linespacing=LINE_SPACING
        )
