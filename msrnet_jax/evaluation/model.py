"""Scoring of a model on one dataset, shared by `evaluate` and by validation during training."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from msrnet_jax import distributed
from msrnet_jax.datasets.examples import Example
from msrnet_jax.images.drawing import draw_image_grid, write_png
from msrnet_jax.inference.pipeline import Pipeline, Prediction
from msrnet_jax.metrics import ImageScores, Stretch, score_image
from msrnet_jax.parallel import parallel_map

MAX_SAMPLE_COUNT = 8


def score_model(
    model: Pipeline,
    examples: Sequence[Example],
    as_released: bool = False,
    stretch: Stretch = True,
    output_directory: Path | None = None,
) -> Iterable[ImageScores]:
    """Run `model` on `examples` and score each prediction at the resolution of its mask.

    Each example is scored by exactly one host, and every host receives all scores.

    Args:
        model: The inference pipeline.
        examples: The images and masks of one dataset.
        as_released: Whether to postprocess predictions like the authors' script.
        stretch: Whether to min-max normalize each prediction before scoring; see `score_image`.
        output_directory: If given, each prediction is saved there as `<name>.png`.

    Returns:
        The scores in the order of `examples`.
    """

    def score_example(item: tuple[Prediction, Example]) -> ImageScores:
        prediction, example = item
        mask = example.read_mask()
        gray_levels = prediction.to_uint8(mask.shape)
        if output_directory:
            write_png(output_directory / f"{example.pair.name}.png", gray_levels)
        return score_image(gray_levels, mask, stretch)

    def score_shard(shard: Sequence[Example]) -> Iterator[ImageScores]:
        return parallel_map(score_example, model.run(shard, Example.read_image, as_released))

    # Images that the postprocessor normalizes together must stay on one host.
    group_size = model.config.model.postprocessor(as_released).group_size
    return distributed.map_across_hosts(score_shard, examples, group_size)


def draw_sample_predictions(model: Pipeline, examples: Sequence[Example]) -> np.ndarray:
    """Return a uint8 image grid of a few evenly spaced examples, with rows of images, masks and predictions."""
    samples = examples[:: max(1, len(examples) // MAX_SAMPLE_COUNT)][:MAX_SAMPLE_COUNT]
    predictions = [
        prediction.to_uint8(prediction.compute_raw_output().shape)
        for prediction, _ in model.run(samples, Example.read_image)
    ]
    images = [model.views.resize_image(example.read_image())[0] for example in samples]
    masks = [example.read_mask() for example in samples]
    return draw_image_grid([images, masks, predictions])
