"""The input pipeline of a config, and the number of worker processes that run it."""

import sys
from collections.abc import Sequence

import jax

from msrnet_jax import distributed
from msrnet_jax.config import Config
from msrnet_jax.config.presets import AUGMENTATIONS
from msrnet_jax.data.capacity import choose_worker_count, get_process_resources
from msrnet_jax.data.mosaic import MosaicAugmentation
from msrnet_jax.data.pipeline import BatchIterator, make_batch_iterator
from msrnet_jax.data.shared_memory import BatchLayout
from msrnet_jax.datasets.examples import Example


def make_training_batches(
    config: Config, examples: Sequence[Example], steps: range, host_shard: tuple[int, int], worker_count: int
) -> BatchIterator:
    """Return `make_batch_iterator` with the views, augmentation, batch size and seed of `config`."""
    augmentation = config.train.augmentation
    augment = augmentation if callable(augmentation) else AUGMENTATIONS[augmentation]()
    if config.train.mosaic:
        augment = MosaicAugmentation(augment, examples, config.train.mosaic, config.views.shapes[config.views.main])
    return make_batch_iterator(
        examples, config.views, augment, config.train.batch_size, config.seed, steps, host_shard, worker_count
    )


def resolve_worker_count(config: Config) -> int:
    """Return this process's number of input worker processes, where 0 selects threads. Every host must call this."""
    if config.run.input_workers != "auto":
        return config.run.input_workers
    devices = jax.local_devices()
    if devices[0].platform == "cpu" or sys.platform != "linux":  # On a CPU, the step needs the cores.
        return 0
    resources = get_process_resources()
    layout = BatchLayout(config.views, config.train.batch_size // jax.process_count())
    return choose_worker_count(resources, distributed.all_gather_object(resources), len(devices), layout.slot_bytes)
