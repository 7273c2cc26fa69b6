"""The report's thumbnails: each method's worst and best images, and the side-by-side comparison of methods."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from msrnet_jax.datasets.pairs import Pair
from msrnet_jax.evaluation.scored_run import RunsByMethod, ScoredRun
from msrnet_jax.images.decode import read_image
from msrnet_jax.images.masks import read_mask
from msrnet_jax.images.predictions import read_prediction
from msrnet_jax.images.views import resize
from msrnet_jax.metrics.scores import unpack_scores
from msrnet_jax.parallel import parallel_map

MAX_GALLERY_IMAGES = 6
THUMBNAIL_SIDE = 320
FALSE_POSITIVE_COLOR = np.array([213, 94, 0])
FALSE_NEGATIVE_COLOR = np.array([0, 114, 178])
NO_ERROR_GRAY = 245


class ComparisonRow(NamedTuple):
    """The uint8 thumbnails of one image, all of the same height and width."""

    name: str
    image: np.ndarray | None
    """None if only masks were given."""
    mask: np.ndarray
    predictions: Sequence[np.ndarray]
    """One per method."""
    s_measures: np.ndarray
    """One per method."""


def build_galleries(methods: RunsByMethod) -> dict[str, dict[str, list[dict[str, Any]]]]:
    """Return the template data for the worst and the best images by S-measure, for each method's first seed."""
    return {_format_label(runs): _build_run_galleries(runs[0]) for runs in methods.values()}


def read_comparison_rows(methods: RunsByMethod, image_names: Sequence[str]) -> list[ComparisonRow]:
    """Return thumbnails of a few of the named images, from the easiest to the hardest, for each method's first seed.

    The images are evenly spaced in the ranking by mean S-measure over all methods, so the selection favors no method.
    """
    runs = [seeds[0] for seeds in methods.values()]
    s_measures = np.array([unpack_scores(run.packed_scores)["s_measure"][run.get_indices(image_names)] for run in runs])
    ranking = np.argsort(-s_measures.mean(0), kind="stable")
    ranks = np.linspace(0, len(image_names) - 1, min(MAX_GALLERY_IMAGES, len(image_names))).astype(int)

    def read_row(index: int) -> ComparisonRow:
        name = image_names[index]
        pairs = [run.pairs[run.get_indices([name])[0]] for run in runs]
        return ComparisonRow(name, *_read_thumbnails(runs[0], pairs), s_measures[:, index])

    return list(parallel_map(read_row, ranking[ranks]))


def build_side_by_side(methods: RunsByMethod, rows: Sequence[ComparisonRow]) -> dict[str, Any]:
    """Return the template data for a grid of `rows`, with a column for each method."""
    has_images = any(row.image is not None for row in rows)

    def build_cells(row: ComparisonRow) -> list[tuple[str | None, str]]:
        cells = [(row.image, row.name)] if has_images else []
        cells.append((row.mask, ""))
        cells += [(pixels, f"S {value:.3f}") for pixels, value in zip(row.predictions, row.s_measures, strict=True)]
        return [(None if pixels is None else _encode_thumbnail(pixels), caption) for pixels, caption in cells]

    headers = ["image", "mask"] if has_images else ["mask"]
    headers += map(_format_label, methods.values())
    return {"headers": headers, "rows": list(map(build_cells, rows))}


def make_data_url(content: bytes, media_type: str) -> str:
    """Return a URL that embeds `content` in a page."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _build_run_galleries(run: ScoredRun) -> dict[str, list[dict[str, Any]]]:
    def build_figure(index: int) -> dict[str, Any]:
        pair = run.pairs[index]
        scores = unpack_scores(run.packed_scores[index])
        return {
            "caption": f"{pair.name}: S {scores['s_measure']:.3f}, MAE {scores['mae']:.3f}",
            "thumbnails": _render_thumbnails(run, pair),
        }

    ranking = np.argsort(unpack_scores(run.packed_scores)["s_measure"], kind="stable")
    count = min(MAX_GALLERY_IMAGES, (len(ranking) + 1) // 2)
    return {
        "Worst": list(parallel_map(build_figure, ranking[:count])),
        "Best": list(parallel_map(build_figure, ranking[::-1][:count])),
    }


def _format_label(runs: Sequence[ScoredRun]) -> str:
    """Return the method's name, followed by the name of its first seed if it has several."""
    return f"{runs[0].method} ({runs[0].seed})" if len(runs) > 1 else runs[0].method


def _read_thumbnails(run: ScoredRun, pairs: Sequence[Pair]) -> tuple[np.ndarray | None, np.ndarray, list[np.ndarray]]:
    """Return the image (if `run` has it), the mask and the predictions of `pairs`, which are of one image."""
    mask = read_mask(pairs[0].mask, run.mask_rule) * np.uint8(255)
    shape = [max(1, round(side * THUMBNAIL_SIDE / max(mask.shape))) for side in mask.shape]
    image_file = run.images.get(pairs[0].name)
    return (
        resize(read_image(image_file), shape, antialias=True) if image_file else None,
        resize(mask, shape, antialias=True),
        [resize(read_prediction(pair.image), shape, antialias=True) for pair in pairs],
    )


def _render_thumbnails(run: ScoredRun, pair: Pair) -> dict[str, str]:
    """Return data URLs of the image (if `run` has it), the mask, the prediction and the error, by caption."""
    image, mask, (prediction,) = _read_thumbnails(run, [pair])
    error = (prediction / 255 - mask / 255)[..., None]
    color = np.where(error > 0, FALSE_POSITIVE_COLOR, FALSE_NEGATIVE_COLOR)
    error_map = (NO_ERROR_GRAY + np.abs(error) * (color - NO_ERROR_GRAY)).astype(np.uint8)
    thumbnails = {"image": image, "mask": mask, "prediction": prediction, "error": error_map}
    return {caption: _encode_thumbnail(pixels) for caption, pixels in thumbnails.items() if pixels is not None}


def _encode_thumbnail(pixels: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=85)
    return make_data_url(buffer.getvalue(), "image/jpeg")
