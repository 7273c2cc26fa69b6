"""Rendering of the template `page.html`, and writing of the report's files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from msrnet_jax._version import __version__
from msrnet_jax.errors import InputError
from msrnet_jax.evaluation.report import FIGURE_FILES, TEXT_FILES
from msrnet_jax.evaluation.report.confidence import BOOTSTRAP_SAMPLE_COUNT, estimate_metrics
from msrnet_jax.evaluation.report.curves import draw_curves
from msrnet_jax.evaluation.report.figure_style import render_pdf, render_svg
from msrnet_jax.evaluation.report.gallery import (
    ComparisonRow,
    build_galleries,
    build_side_by_side,
    make_data_url,
    read_comparison_rows,
)
from msrnet_jax.evaluation.report.qualitative import draw_qualitative_grid
from msrnet_jax.evaluation.report.tables import format_latex_table, format_markdown_table, format_per_image_csv
from msrnet_jax.evaluation.scored_run import (
    COUNT_GROUPS,
    SIZE_GROUPS,
    ObjectStatistics,
    RunsByMethod,
    ScoredRun,
    find_common_images,
)
from msrnet_jax.files import write_atomically, write_text
from msrnet_jax.images.mask_rules import describe_mask_rule
from msrnet_jax.images.masks import read_mask
from msrnet_jax.metric_table import METRIC_TABLE
from msrnet_jax.parallel import parallel_map


class Cell(NamedTuple):
    """One formatted cell of an HTML table."""

    value: str
    interval: str = ""
    css_class: str = ""


class RowGroup(NamedTuple):
    """Table rows that are computed on the same images, under one heading."""

    name: str
    image_count: int
    rows: dict[str, list[Cell]]


def write_report(directory: Path, runs: Sequence[ScoredRun], description: str, metric_names: Sequence[str]) -> None:
    """Write the files in `REPORT_FILES` to `directory`.

    Args:
        directory: The output directory.
        runs: One run per dataset, method and seed. The first method is the baseline of the comparisons.
        description: A sentence on how the predictions were produced and scored.
        metric_names: The keys of the metrics in the Markdown and LaTeX tables. The HTML tables show all metrics.
    """
    datasets: dict[str, dict[str, list[ScoredRun]]] = {}
    for run in runs:
        datasets.setdefault(run.dataset_name, {}).setdefault(run.method, []).append(run)
    comparisons = {}
    for name, methods in datasets.items():
        if not (image_names := find_common_images(methods)):
            raise InputError(
                f"The methods {', '.join(methods)} have no image of {name} in common, so --report cannot compare "
                "them. Add the missing predictions, or write one report per method."
            )
        comparisons[name] = read_comparison_rows(methods, image_names)
    curve_figures = draw_curves(datasets)
    grids = (
        draw_qualitative_grid(rows, list(datasets[name]), title=name if len(datasets) > 1 else "")
        for name, rows in comparisons.items()
    )
    pdf_files = [*(render_pdf([figure]) for figure in curve_figures), render_pdf(grids)]
    objects = {name: _measure_objects([run for run in runs if run.dataset_name == name]) for name in datasets}
    markdown = format_markdown_table(datasets, metric_names)
    latex = format_latex_table(datasets, metric_names)
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    html = template.render(
        title=f"{', '.join(dict.fromkeys(run.method for run in runs))} on {', '.join(datasets)}",
        description=description,
        sources={f"{run.method}, {run.seed}" if run.seed != run.method else run.seed: run.source for run in runs},
        version=__version__,
        bootstrap_sample_count=BOOTSTRAP_SAMPLE_COUNT,
        metrics=METRIC_TABLE.values(),
        datasets=[
            _build_section(name, methods, objects[name], comparisons[name]) for name, methods in datasets.items()
        ],
        charts=[make_data_url(render_svg(figure), "image/svg+xml") for figure in curve_figures],
        figure_files=FIGURE_FILES,
        markdown=markdown,
        latex=latex,
    )
    contents = html.lstrip(), format_per_image_csv(datasets, objects), markdown, latex
    for file_name, text in zip(TEXT_FILES, contents, strict=True):
        write_text(directory / file_name, text)
    for file_name, content in zip(FIGURE_FILES, pdf_files, strict=True):
        with write_atomically(directory / file_name) as temporary_path:
            temporary_path.write_bytes(content)


def _measure_objects(runs: Sequence[ScoredRun]) -> dict[str, ObjectStatistics]:
    """Return the object statistics of every mask of one dataset, by image name."""
    masks = {pair.name: pair.mask for run in runs for pair in run.pairs}
    mask_rule = runs[0].mask_rule
    statistics = parallel_map(lambda file: ObjectStatistics.from_mask(read_mask(file, mask_rule)), masks.values())
    return dict(zip(masks, statistics, strict=True))


def _build_section(
    dataset_name: str,
    methods: RunsByMethod,
    objects: Mapping[str, ObjectStatistics],
    comparison_rows: Sequence[ComparisonRow],
) -> dict[str, Any]:
    """Return the template data for one dataset."""
    baseline, *other_methods = methods
    first_run = methods[baseline][0]
    image_names = find_common_images(methods)
    notes = [f"In the masks, {describe_mask_rule(first_run.mask_rule)}."]
    if len(image_names) < len(objects):
        notes.append(f"Only the {len(image_names)} of {len(objects)} images that every method has scored are compared.")

    def build_group(name: str, members: Sequence[str]) -> RowGroup:
        rows = {method: _format_cells(runs, members) for method, runs in methods.items() if members}
        return RowGroup(name, len(members), rows)

    def build_groups(names: Iterable[str], get_group: Callable[[ObjectStatistics], str | None]) -> list[RowGroup]:
        return [
            build_group(name, [image for image in image_names if get_group(objects[image]) == name]) for name in names
        ]

    overall = build_group("all", image_names)
    if paper := first_run.paper_row:
        notes.append(paper.note[0].upper() + paper.note[1:])
        if published := paper.metrics:
            overall.rows["published"] = [
                Cell(f"{published[name]:.3f}" if name in published else "") for name in METRIC_TABLE
            ]
    differences = {method: _format_cells(methods[method], image_names, methods[baseline]) for method in other_methods}
    return {
        "name": dataset_name,
        "notes": notes,
        "baseline": baseline,
        "overall": overall,
        "differences": overall._replace(rows=differences),
        "single_seed_methods": [method for method, runs in methods.items() if len(runs) == 1],
        "seeds": [_build_seed_group(method, runs, image_names) for method, runs in methods.items() if len(runs) > 1],
        "side_by_side": build_side_by_side(methods, comparison_rows) if other_methods else None,
        "by_size": build_groups(SIZE_GROUPS, lambda statistics: statistics.size_group),
        "by_count": build_groups(COUNT_GROUPS, lambda statistics: statistics.count_group),
        "has_images": bool(first_run.images),
        "galleries": build_galleries(methods),
    }


def _format_cells(
    runs: Sequence[ScoredRun], image_names: Sequence[str], baseline_runs: Sequence[ScoredRun] = ()
) -> list[Cell]:
    """Return one cell per metric, with a method's mean or, given `baseline_runs`, its difference from the baseline."""
    number_format, lower_limit = ("+z.3f", -1) if baseline_runs else (".3f", 0)
    # Without several seeds on both sides, a difference holds only for these predictions, not for the methods.
    has_several_seeds = min(len(runs), len(baseline_runs)) > 1
    better_class, worse_class = ("better", "worse") if has_several_seeds else ("ahead", "behind")
    estimate = estimate_metrics(runs, image_names, baseline_runs)
    cells = []
    for metric, value, margin, is_significant in zip(METRIC_TABLE.values(), *estimate, strict=True):
        low, high = np.clip([value - margin, value + margin], lower_limit, 1)
        interval = f"{low:{number_format}}, {high:{number_format}}" if len(image_names) > 1 else ""
        css_class = ""
        if baseline_runs and is_significant:
            css_class = better_class if metric.is_better(value, 0) else worse_class
        cells.append(Cell(f"{value:{number_format}}", interval, css_class))
    return cells


def _build_seed_group(method: str, runs: Sequence[ScoredRun], image_names: Sequence[str]) -> RowGroup:
    """Return one row per seed of `method`, and a row with their standard deviation."""
    metrics = {run.seed: run.compute_metrics(image_names) for run in runs}
    metrics["standard deviation"] = np.std(list(metrics.values()), axis=0, ddof=1)
    rows = {label: [Cell(f"{value:.3f}") for value in values] for label, values in metrics.items()}
    return RowGroup(method, len(image_names), rows)
