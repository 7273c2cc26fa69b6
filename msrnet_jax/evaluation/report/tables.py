"""The report's tables as CSV, Markdown and LaTeX. Names come from the user, so each format escapes them."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from msrnet_jax.evaluation.report import format_speed
from msrnet_jax.evaluation.scored_run import (
    ObjectStatistics,
    RunsByDataset,
    ScoredRun,
    find_common_images,
    unpack_metrics,
)
from msrnet_jax.inference.exporters.table import escape_csv_formula
from msrnet_jax.metric_table import METRIC_TABLE

LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}


def format_per_image_csv(datasets: RunsByDataset, objects: Mapping[str, Mapping[str, ObjectStatistics]]) -> str:
    """Return CSV text with the metrics of each image in each run.

    Args:
        datasets: The runs, by dataset name and then by method.
        objects: The object statistics of each mask, by dataset name and then by image name.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["set", "method", "seed", "image", "objects", "object_share", *METRIC_TABLE, "source"])
    for dataset_name, methods in datasets.items():
        for method, runs in methods.items():
            for run in runs:
                for pair, metrics in zip(run.pairs, unpack_metrics(run.packed_scores), strict=True):
                    statistics = objects[dataset_name][pair.name]
                    names = map(escape_csv_formula, (dataset_name, method, run.seed, pair.name))
                    values = [f"{value:.6f}" for value in (statistics.mean_area_fraction, *metrics)]
                    writer.writerow([*names, statistics.count, *values, escape_csv_formula(run.source)])
    return "\ufeff" + buffer.getvalue()  # Excel detects UTF-8 only by its byte order mark.


def format_markdown_table(datasets: RunsByDataset, metric_names: Sequence[str]) -> str:
    """Return a Markdown table with a row per method, and a column for each of `metric_names` on each dataset."""
    metrics = [METRIC_TABLE[name] for name in metric_names]
    header = ["method", *map(_escape_markdown, _format_cost_columns(datasets))]
    header += [f"{_escape_markdown(name)} {metric.label} {metric.arrow}" for name in datasets for metric in metrics]
    alignments = ["---"] + ["---:"] * (len(header) - 1)
    summary = _format_summary_cells(datasets, metric_names, plus_minus=" ± ", bold_template="**{}**")
    body = [[_escape_markdown(method), *cells] for method, cells in summary.items()]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, alignments, *body])


def format_latex_table(datasets: RunsByDataset, metric_names: Sequence[str]) -> str:
    """Return a LaTeX `tabular` with a row per method, and a column for each of `metric_names` on each dataset."""
    metrics = [METRIC_TABLE[name] for name in metric_names]
    cost_headers = [header.translate(str.maketrans(LATEX_ESCAPES)) for header in _format_cost_columns(datasets)]
    dataset_headers = [rf"\multicolumn{{{len(metrics)}}}{{c}}{_escape_latex(name)}" for name in datasets]
    metric_headers = [
        f"${metric.latex}" + (r"\downarrow$" if metric.lower_is_better else r"\uparrow$") for metric in metrics
    ]
    header = [
        ["", *[""] * len(cost_headers), *dataset_headers],
        ["Method", *cost_headers, *metric_headers * len(datasets)],
    ]
    summary = _format_summary_cells(datasets, metric_names, plus_minus=r" $\pm$ ", bold_template=r"\textbf{{{}}}")
    body = [[_escape_latex(method), *cells] for method, cells in summary.items()]
    alignments = "l" + "r" * len(cost_headers) + ("|" + "c" * len(metrics)) * len(datasets)
    lines = [rf"\begin{{tabular}}{{{alignments}}}"]
    for rows in (header, body):
        lines += [r"\hline", *(" & ".join(row) + r" \\" for row in rows)]
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""])


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$!]", r"\\\g<0>", " ".join(text.splitlines()))


def _escape_latex(text: str) -> str:
    # The braces keep a leading [ or * from being parsed as an argument of the preceding line break.
    return "{" + " ".join(text.splitlines()).translate(str.maketrans(LATEX_ESCAPES)) + "}"


def _format_cost_columns(datasets: RunsByDataset) -> dict[str, dict[str, str]]:
    """Return each column of costs by header, as cells by method. The means cover every image of every run."""
    runs_by_method = defaultdict[str, list[ScoredRun]](list)
    for methods in datasets.values():
        for method, runs in methods.items():
            runs_by_method[method] += runs

    def average_per_image(values: Iterable[tuple[float, ScoredRun]]) -> float:
        return float(np.mean([value for value, run in values for _ in run.pairs]))

    parameter_cells, gflop_cells = {}, {}
    speed_columns = defaultdict[str, dict[str, str]](dict)
    for method, runs in runs_by_method.items():
        if parameter_counts := [run.cost[0] for run in runs if run.cost]:
            parameter_cells[method] = f"{parameter_counts[0] / 1e6:.1f}"
        if gflops := [(run.cost[1], run) for run in runs if run.cost and run.cost[1]]:
            gflop_cells[method] = f"{average_per_image(gflops):.1f}"
        # Each device has its own column, so that speeds on different devices are never mixed.
        seconds_by_device = defaultdict[str, list[tuple[float, ScoredRun]]](list)
        for run in runs:
            if run.throughput:
                seconds_by_device[run.throughput.device_name].append((1 / run.throughput.images_per_second, run))
        for device_name, seconds in seconds_by_device.items():
            speed_columns[f"Images/s ({device_name})"][method] = format_speed(1 / average_per_image(seconds))
    columns = {"Params (M)": parameter_cells, "GFLOP": gflop_cells, **speed_columns}
    return {header: cells for header, cells in columns.items() if cells}


def _format_summary_cells(
    datasets: RunsByDataset, metric_names: Sequence[str], plus_minus: str, bold_template: str
) -> dict[str, list[str]]:
    """Return each method's costs, then the mean and standard deviation over seeds of each metric, the best in bold."""
    cost_columns = _format_cost_columns(datasets).values()
    cells = {method: [column.get(method, "") for column in cost_columns] for method in next(iter(datasets.values()))}
    for methods in datasets.values():
        image_names = find_common_images(methods)
        seed_metrics = {
            method: np.array([run.compute_metrics(image_names) for run in runs]) for method, runs in methods.items()
        }
        for name in metric_names:
            column = list(METRIC_TABLE).index(name)
            seed_values = {method: metrics[:, column] for method, metrics in seed_metrics.items()}
            # Rounded means are compared, so methods that tie in the table are all bold.
            means = {method: f"{values.mean():.3f}" for method, values in seed_values.items()}
            best_mean = min(means.values()) if METRIC_TABLE[name].lower_is_better else max(means.values())
            for method, values in seed_values.items():
                cell = means[method]
                if cell == best_mean and len(methods) > 1:
                    cell = bold_template.format(cell)
                if len(values) > 1:
                    cell += f"{plus_minus}{values.std(ddof=1):.3f}"
                cells[method].append(cell)
    return cells
