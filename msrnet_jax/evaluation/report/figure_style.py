"""The Matplotlib style of all figures, the layout of users' text in them, and their conversion to files."""

import io
import textwrap
from collections.abc import Iterable
from typing import Any

import matplotlib.style
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

COLUMN_WIDTH = 3.25
TEXT_WIDTH = 6.875
"""The widths of a column and of the text of a two-column paper, in inches. Figures are drawn at their printed size."""
POINTS_PER_INCH = 72
FONT_SIZE = 8
LINE_SPACING = 1.1

STYLE: Any = {
    # Matplotlib ships the first two fonts. A glyph that both lack comes from the first installed `font.sans-serif`.
    "font.family": ["STIXGeneral", "DejaVu Sans", "sans-serif"],
    "font.sans-serif": [
        "Microsoft YaHei",
        "Arial Unicode MS",
        "Droid Sans Fallback",
        "WenQuanYi Zen Hei",
        "DejaVu Sans",
    ],
    "font.size": FONT_SIZE,
    "text.parse_math": False,
    "axes.grid": True,
    "axes.linewidth": 0.5,
    "axes.titlesize": "medium",
    "axes.titlepad": 4,
    "axes.labelpad": 2,
    "grid.color": "#e2e2e2",
    "grid.linewidth": 0.4,
    "lines.linewidth": 1,
    "legend.frameon": False,
    **{f"{axis}tick.major.{name}": value for axis in "xy" for name, value in (("size", 2), ("width", 0.5), ("pad", 2))},
    "savefig.bbox": "tight",
    "savefig.pad_inches": 0.01,
    "pdf.fonttype": 42,  # TrueType. Publishers reject the default Type 3 fonts.
    "svg.hashsalt": "msrnet_jax",  # Otherwise the element IDs are random.
}


def use_figure_style() -> Any:
    """Return a context manager or decorator that applies `STYLE`, and ignores the user's Matplotlib settings."""
    return matplotlib.style.context(STYLE, after_reset=True)


def make_printable(text: str) -> str:
    """Return `text` as one line, with a replacement for each control character or undecodable byte of a file name."""
    return "".join(character if character.isprintable() else "\ufffd" for character in " ".join(text.split()))


def measure_text_width(text: str, font_size: float = FONT_SIZE) -> float:
    """Return the width of the longest line of `text` in the current font, in inches."""
    font = FontProperties(size=font_size)
    widths = (text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] for line in text.split("\n"))
    return max(widths) / POINTS_PER_INCH


def wrap_text(text: str, max_width: float, font_size: float = FONT_SIZE, max_lines: int = 4) -> str:
    """Return `text` in at most `max_lines` lines of `max_width` inches."""
    text = make_printable(text)
    line_length = len(text)
    wrapped_text = text
    while line_length > 1 and (width := measure_text_width(wrapped_text, font_size)) > max_width:
        line_length = max(1, min(line_length - 1, int(1.2 * line_length * max_width / width)))
        wrapped_text = textwrap.fill(text, line_length, max_lines=max_lines, placeholder="…")
    return wrapped_text


@use_figure_style()
def render_pdf(figures: Iterable[Figure]) -> bytes:
    """Return a PDF file with one page per figure. It has no date, so equal figures give identical files."""
    buffer = io.BytesIO()
    with PdfPages(buffer, metadata={"CreationDate": None}) as pages:
        for figure in figures:
            pages.savefig(figure)
    return buffer.getvalue()


@use_figure_style()
def render_svg(figure: Figure) -> bytes:
    """Return `figure` as an SVG file without a date."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
