"""Measurement of the number of images that a model predicts per second."""

import time
from collections import deque
from collections.abc import Sequence

from msrnet_jax import distributed
from msrnet_jax.datasets.examples import Example
from msrnet_jax.inference.pipeline import Pipeline
from msrnet_jax.parallel import parallel_map

SAMPLE_FRACTION = 0.1
MIN_SAMPLE_BATCHES = 8


def measure_throughput(model: Pipeline, examples: Sequence[Example], as_released: bool = False) -> float:
    """Return the images per second of the main host, from image files to probabilities, with every zoom pass.

    Call this after `score_model` with the same arguments. Each host predicts evenly spaced images of its shard again,
    so the time includes neither compilation nor scoring, which can take longer than the model on an accelerator.
    """

    def measure_shard(shard: Sequence[Example]) -> list[float]:
        batch_count = max(round(SAMPLE_FRACTION * len(shard) / model.batch_size), MIN_SAMPLE_BATCHES)
        sample_count = min(batch_count * model.batch_size, len(shard))
        samples = [shard[index * len(shard) // sample_count] for index in range(sample_count)]
        start_time = time.perf_counter()
        predictions = model.run(samples, Example.read_image, as_released)
        deque(parallel_map(lambda result: result[0].compute_probabilities(), predictions), maxlen=0)
        return [sample_count / (time.perf_counter() - start_time)] * len(shard)

    group_size = model.config.model.postprocessor(as_released).group_size
    return next(iter(distributed.map_across_hosts(measure_shard, examples, group_size)))
