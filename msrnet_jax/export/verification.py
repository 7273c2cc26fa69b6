"""Comparison of an exported graph with `predict`, from image to probabilities."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from msrnet_jax.images.postprocess import sigmoid
from msrnet_jax.images.synthetic import generate_scene
from msrnet_jax.images.views import resize
from msrnet_jax.inference.calibration import postprocess_logits
from msrnet_jax.inference.exported import ExportedPredictor
from msrnet_jax.inference.predictor import Predictor
from msrnet_jax.inference.runtimes import ExportedGraph

log = logging.getLogger(__name__)

BATCH_SIZE = 3
MAX_SCENE_COUNT = 12
SCENE_SIZE = 384
MAX_SAMPLE_SIDE = 1024
"""Limits the memory of the samples of a model without zoom passes."""
MAX_PIXEL_ERROR = 1 / 255
"""The tolerance for a float32 export without zoom passes: one 8-bit gray level."""
MAX_RELATIVE_ERRORS = {"float32": 0.01, "int8": 0.05}
"""The tolerance for other exports. Rounding can move a crop by a pixel, which changes a few pixels by much more."""
MIN_AREA_FRACTION = 0.01
"""The lower limit of the denominator of the relative error, for predictions that are almost empty."""


class Sample(NamedTuple):
    """An image, and the result of `predict` for it."""

    image: np.ndarray
    probabilities: np.ndarray
    zoom_pass_count: int


class Accuracy(NamedTuple):
    """The difference between the probabilities of an exported graph and those of `predict`."""

    max_error: float
    relative_error: float
    """The sum of the absolute errors, divided by the sum of the expected probabilities."""
    image_count: int
    zoom_pass_count: int


def predict_samples(
    predictor: Predictor, input_shapes: Sequence[Sequence[int]], images: Iterable[np.ndarray] | None = None
) -> list[Sample]:
    """Predict `images`, or by default synthetic scenes: `BATCH_SIZE` of them, and more until one has a zoom pass.

    With zoom passes, each image is first resized to the graph's input, so that both sides see the same pixels.
    """
    has_zoom = predictor.config.zoom
    samples: list[Sample] = []
    for image in _generate_scenes() if images is None else images:
        shape = input_shapes[0] if has_zoom else [min(side, MAX_SAMPLE_SIDE) for side in image.shape[:2]]
        image = resize(image, shape, antialias=True)
        predictor.pass_counts.clear()
        samples.append(Sample(image, predictor.predict(image), predictor.pass_counts["zoom"]))
        is_covered = not has_zoom or any(sample.zoom_pass_count for sample in samples)
        if images is None and is_covered and len(samples) >= BATCH_SIZE:
            break
    if has_zoom and not any(sample.zoom_pass_count for sample in samples):
        log.warning(
            f"The model detects nothing in the {len(samples)} images of the check, so its zoom passes are not checked. "
            "Pass images with objects as --check-images."
        )
    return samples


def measure_accuracy(graph: ExportedGraph, samples: Sequence[Sample]) -> Accuracy:
    """Run `graph` on the first sample alone, then on all `samples` in batches, and compare it with `predict`."""
    predictor = ExportedPredictor(graph, "the export")
    postprocessor = predictor.get_postprocessor()
    max_errors, mean_errors, areas = [], [], []
    for batch in [samples[:1], *batched(samples, BATCH_SIZE)]:
        views = zip(*(predictor.views.resize_image(sample.image) for sample in batch), strict=True)
        outputs = map(np.asarray, graph.run([np.stack(view) for view in views]))
        for sample, logits, probabilities in zip(batch, *outputs, strict=True):
            expected = sample.probabilities
            # Users read either output. With zoom passes, both already have the image's size.
            if predictor.config.zoom:
                from_logits = probabilities if graph.header.resizes_probabilities else sigmoid(logits)
                errors = [probabilities - expected, from_logits - expected]
            else:
                errors = [postprocess_logits(postprocessor, logits, expected.shape) - expected]
                errors.append(probabilities - sigmoid(logits))
            max_errors.append(np.max([np.abs(error).max() for error in errors]))
            mean_errors.append(np.max([np.abs(error).mean() for error in errors]))
            areas.append(expected.mean())
    relative_error = np.mean(mean_errors) / max(np.mean(areas), MIN_AREA_FRACTION)
    zoom_pass_count = sum(sample.zoom_pass_count for sample in samples)
    return Accuracy(float(np.max(max_errors)), float(relative_error), len(samples), zoom_pass_count)


def describe_inaccuracy(accuracy: Accuracy, precision: str, has_zoom: bool) -> str | None:
    """Return by how much `accuracy` exceeds its tolerance, or None if it does not. NaN exceeds every tolerance."""
    if precision == "float32" and not has_zoom:
        is_accurate = accuracy.max_error <= MAX_PIXEL_ERROR
        return None if is_accurate else f"up to {accuracy.max_error:.2g} (tolerance {MAX_PIXEL_ERROR:.2g})"
    tolerance = MAX_RELATIVE_ERRORS[precision]
    is_accurate = accuracy.relative_error <= tolerance
    return None if is_accurate else f"{accuracy.relative_error:.1%} of the predicted area (tolerance {tolerance:.0%})"


def _generate_scenes() -> Iterator[np.ndarray]:
    """Yield synthetic scenes whose objects are tinted by different amounts, so that most models detect some."""
    for index in range(MAX_SCENE_COUNT):
        rng = np.random.default_rng(index)
        image, mask = generate_scene(rng, SCENE_SIZE)
        tint = rng.choice([-1, 1], 3) * 30 * (index % BATCH_SIZE)
        yield (image + mask[..., None] * tint).clip(0, 255).astype(np.uint8)
