"""Tables of results that the commands print to standard output."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msrnet_jax.evaluation.report import REPORT_FILES, format_speed
from msrnet_jax.metric_table import METRIC_TABLE

if TYPE_CHECKING:
    from msrnet_jax.evaluation.paper import PaperRow
    from msrnet_jax.evaluation.results import Results


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows of equal length, with the first column left-aligned and the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for label, *cells in rows:
        print(label.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def print_results(results: "Results", report_directory: str | None) -> None:
    """Print the metrics of `evaluate` or `score`, the report's path if any, and the comparisons with the paper."""
    print(results.description)
    speeds = {name: format_speed(throughput.images_per_second) for name, throughput in results.throughputs.items()}
    print_metrics(results, speeds)
    device_names = dict.fromkeys(throughput.device_name for throughput in results.throughputs.values())
    for device_name in device_names:
        names = [name for name, throughput in results.throughputs.items() if throughput.device_name == device_name]
        scope = f" of {', '.join(names)}" if len(device_names) > 1 else ""
        print(f"images/s{scope}: on {device_name}, from image file to probabilities, without compilation.")
    if report_directory:
        print(f"Wrote {report_directory.rstrip('/')}/{REPORT_FILES[0]}.")
    for name, paper_row in results.paper_rows.items():
        print_paper_comparison(name, paper_row, results[name])


def print_metrics(results: Mapping[str, Mapping[str, Any]], speeds: Mapping[str, str] | None = None) -> None:
    """Print one row per entry of `results`, with its name, image count and metrics, and its entry in `speeds`."""
    header = ["dataset", "images", *(metric.label for metric in METRIC_TABLE.values())]
    rows = [
        [name, str(result["count"]), *(f"{result[metric]:.4f}" for metric in METRIC_TABLE)]
        for name, result in results.items()
    ]
    if speeds:
        header.append("images/s")
        rows = [[*row, speeds.get(row[0], "")] for row in rows]
    print_table([header, *rows])


def print_paper_comparison(name: str, row: "PaperRow | None", result: Mapping[str, Any]) -> None:
    """Print the published metrics of dataset `name` and the difference of `result`, or why they are not comparable."""
    if row:
        print(f"\n{name}: {row.note}")
    if row and row.metrics:
        header = ["", *(METRIC_TABLE[metric].label for metric in row.metrics)]
        paper_values = [f"{value:.3f}" for value in row.metrics.values()]
        differences = [f"{result[metric] - value:+.3f}" for metric, value in row.metrics.items()]
        print_table([header, ["paper", *paper_values], ["result - paper", *differences]])
