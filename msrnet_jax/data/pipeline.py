"""The Grain input pipeline for training."""

import logging
from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from msrnet_jax.data.augmentation import apply_augmentation, read_pair
from msrnet_jax.data.batch import Batch
from msrnet_jax.data.shared_memory import BatchLayout
from msrnet_jax.data.workers import WorkerDiedError, WorkerIterator
from msrnet_jax.datasets.examples import Example
from msrnet_jax.errors import get_first_line
from msrnet_jax.images.views import Augmentation, Views
from msrnet_jax.parallel import get_worker_count, scope_pixel_reservation

log = logging.getLogger(__name__)

type BatchIterator = grain.DatasetIterator[Batch] | WorkerIterator


@scope_pixel_reservation()
def make_training_sample(example: Example, views: Views, augment: Augmentation, rng: np.random.Generator) -> Batch:
    """Decode, augment and resize `example`, and return it as a `Batch` without the batch axis."""
    image, mask = apply_augmentation(augment, read_pair(example), rng, example)
    return Batch(views.resize_training_image(image), views.resize_mask(mask))


def make_batch_iterator(
    examples: Sequence[Example],
    views: Views,
    augment: Augmentation,
    batch_size: int,
    seed: int,
    steps: range,
    host_shard: tuple[int, int] = (0, 1),
    worker_count: int = 0,
) -> BatchIterator:
    """Return a prefetching iterator over the batches of `steps`. The caller must close it.

    A batch depends only on `seed` and its step. A resumed run therefore needs no saved iterator state, and the data
    does not depend on the number of threads, workers or hosts.

    Args:
        examples: The training examples. Each epoch reshuffles them and drops the incomplete last batch.
        views: The sizes to which each image is resized.
        augment: Applied to each image and mask before resizing.
        batch_size: The global batch size, over all hosts.
        seed: Seeds the shuffling and the augmentation.
        steps: The consecutive training steps to produce batches for.
        host_shard: `(host_rank, host_count)`. The iterator yields this host's contiguous slice of each batch.
        worker_count: The number of worker processes, or 0 for threads in this process. If the workers cannot start,
            for example because `augment` cannot be pickled, a warning is logged and threads are used.
    """
    samples_per_epoch = len(examples) // batch_size * batch_size
    samples = (
        grain.MapDataset.source(examples)
        .seed(seed)
        .shuffle()[:samples_per_epoch]
        .repeat()
        .random_map(lambda example, rng: make_training_sample(example, views, augment, rng))
    )
    host_rank, host_count = host_shard
    host_batch_size = batch_size // host_count

    def get_host_sample(host_index: int) -> Batch | None:
        step, offset = divmod(host_index, host_batch_size)
        return samples[step * batch_size + host_rank * host_batch_size + offset]

    host_indices = grain.MapDataset.range(steps.start * host_batch_size, steps.stop * host_batch_size)
    host_samples = host_indices.map(get_host_sample)
    if worker_count := min(worker_count, len(steps)):
        try:
            return WorkerIterator(host_samples, BatchLayout(views, host_batch_size), worker_count)
        except WorkerDiedError:
            raise  # The same crash in a thread would kill the training process.
        except Exception as error:
            log.warning(
                f"The input worker processes could not start ({type(error).__name__}: {get_first_line(error)}). "
                "Using threads, which give the same batches but may be slower. "
                "Set --config.run.input_workers=0 to select threads without this warning."
            )
    return _make_thread_iterator(host_samples, host_batch_size)


def _make_thread_iterator(samples: grain.MapDataset[Any], batch_size: int) -> grain.DatasetIterator[Batch]:
    thread_count = get_worker_count()
    read_options = grain.ReadOptions(thread_count, prefetch_buffer_size=max(4 * batch_size, 2 * thread_count))
    batches = samples.to_iter_dataset(read_options).batch(batch_size)
    # Stack the samples on a separate thread, because the caller's thread must keep the devices busy.
    return iter(grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=2))
