"""Deterministic sample batches and weights for `doctor`, `compare` and the benchmarks."""

from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np

from msrnet_jax.data.batch import Batch
from msrnet_jax.datasets.examples import Example
from msrnet_jax.images.synthetic import generate_scene
from msrnet_jax.images.views import Views
from msrnet_jax.models.abstract import AbstractModel, Weights

SCENE_SIZE = 256
MAX_SMALL_WEIGHT = 0.01


def make_sample_batch(examples: Sequence[Example], views: Views, batch_size: int) -> Batch:
    """Return a batch of the first `examples` without augmentation, or of synthetic scenes if there are none."""
    if examples:
        pairs = [(example.read_image(), example.read_mask()) for example in islice(cycle(examples), batch_size)]
    else:
        pairs = [generate_scene(np.random.default_rng(index), SCENE_SIZE) for index in range(batch_size)]
    images_by_view = zip(*(views.resize_image(image) for image, _ in pairs), strict=True)
    targets = [views.resize_mask(mask * np.uint8(255)) for _, mask in pairs]
    return Batch(tuple(map(np.stack, images_by_view)), np.stack(targets))


def make_random_weights(model: AbstractModel[Any]) -> Weights:
    """Return weights scaled by their fan-in. They come from NumPy, so every host and framework gets the same values."""
    rng = np.random.default_rng(0)

    def make_array(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) <= 1:
            return np.full(shape, name.endswith(("scale", "var")), np.float32)
        return rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(3 * np.prod(shape[:-1])))

    return {name: make_array(name, shape) for name, shape in model.shapes.items()}


def make_noise_for_small_weights(weights: Weights, names: Iterable[str]) -> Weights:
    """Return seeded noise of a typical magnitude for each of the `names` whose values are all near zero.

    A residual branch that ends in such a tensor has no effect on the outputs, so a comparison would miss its faults.
    """
    rng = np.random.default_rng(0)
    shapes = {name: weights[name].shape for name in names if np.abs(weights[name]).max() < MAX_SMALL_WEIGHT}
    return {
        name: rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[:-1])))
        for name, shape in shapes.items()
    }
