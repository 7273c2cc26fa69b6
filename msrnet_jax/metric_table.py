"""The table of evaluation metrics, from which every other list of metrics is derived.

This module imports only the standard library, so the config schema and the CLI can use it without loading NumPy.
"""

from typing import NamedTuple


class Metric(NamedTuple):
    """The display names and the direction of one metric."""

    label: str
    """The name in console output, HTML and Markdown."""
    latex: str
    """The symbol in LaTeX math mode."""
    lower_is_better: bool = False

    @property
    def arrow(self) -> str:
        """The arrow that marks the better direction in a table header."""
        return "↓" if self.lower_is_better else "↑"

    def is_better(self, value: float, other: float) -> bool:
        """Return whether `value` is strictly better than `other`."""
        return bool(value < other if self.lower_is_better else value > other)


METRIC_TABLE = {
    "s_measure": Metric("S", r"S_\alpha"),
    "weighted_f": Metric("weighted F", r"F_\beta^\omega"),
    "mae": Metric("MAE", r"\mathrm{MAE}", lower_is_better=True),
    "max_f": Metric("max F", r"F_\beta^\mathrm{max}"),
    "mean_f": Metric("mean F", r"F_\beta^\mathrm{mean}"),
    "adaptive_f": Metric("adaptive F", r"F_\beta^\mathrm{adp}"),
    "max_e": Metric("max E", r"E_\phi^\mathrm{max}"),
    "mean_e": Metric("mean E", r"E_\phi^\mathrm{mean}"),
    "adaptive_e": Metric("adaptive E", r"E_\phi^\mathrm{adp}"),
    "dice": Metric("Dice", r"\mathrm{Dice}"),
    "iou": Metric("IoU", r"\mathrm{IoU}"),
}
"""Every metric by its key in results and logs, in column order."""

DEFAULT_METRICS = ("s_measure", "weighted_f", "mae", "max_f", "max_e")
"""The columns of `table.md` and `table.tex` unless `--measures` is given."""
