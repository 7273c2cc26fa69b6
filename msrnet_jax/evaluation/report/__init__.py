"""The HTML report of `evaluate` and `score`, with its CSV, Markdown and LaTeX tables and its PDF figures."""

TEXT_FILES = ("report.html", "images.csv", "table.md", "table.tex")
FIGURE_FILES = ("precision_recall.pdf", "f_measure.pdf", "qualitative.pdf")
REPORT_FILES = TEXT_FILES + FIGURE_FILES


def format_speed(images_per_second: float) -> str:
    """Return a speed for a table, with two decimals below 10, one below 100, and otherwise none."""
    return f"{images_per_second:.{(images_per_second < 10) + (images_per_second < 100)}f}"
