"""Mosaic augmentation."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from msrnet_jax.config import resolve_config
from msrnet_jax.data.augmentation import read_pair
from msrnet_jax.data.mosaic import MosaicAugmentation
from msrnet_jax.training.input import make_training_batches


def make_example(index):
    """Return an example whose object is red, on a background whose blue level identifies the example."""
    mask = np.zeros((50 + index, 70), bool)
    mask[10:30, 20 + index : 50] = True
    image = np.dstack([mask * 255, np.full(mask.shape, 100), np.full(mask.shape, 20 * index)]).astype(np.uint8)
    return SimpleNamespace(read_image=lambda: image, read_mask=lambda: mask)


EXAMPLES = [make_example(index) for index in range(12)]


def keep_sample(image, mask, random):
    return image, mask


@pytest.mark.parametrize("shape", [(14, 14), (98, 140)])
def test_cells_cover_mosaic_and_masks_stay_aligned(shape):
    augment = MosaicAugmentation(keep_sample, EXAMPLES, 1.0, shape)
    mixed_count = 0
    for seed in range(40):
        image, mask = augment(*read_pair(EXAMPLES[0]), np.random.default_rng(seed))
        assert image.shape == (*shape, 3)
        assert mask.any()
        np.testing.assert_array_equal(image[..., 0], mask)
        np.testing.assert_array_equal(image[..., 1], 100)
        mixed_count += image[..., 2].any()
    assert 20 < mixed_count < 40  # The other mosaics repeat one example.


def test_batches_depend_only_on_seed_and_step():
    def read_batches(steps, mosaic):
        overrides = {"image_size": 28, "train.batch_size": 4, "train.mosaic": mosaic}
        config = resolve_config("scout_dinov2_nano", overrides)
        with closing(make_training_batches(config, EXAMPLES, steps, (0, 1), worker_count=0)) as batches:
            return [batch.target for batch in batches]

    expected = read_batches(range(4), mosaic=0.5)[2:]
    np.testing.assert_equal(read_batches(range(2, 4), mosaic=0.5), expected)
    assert not np.array_equal(read_batches(range(2, 4), mosaic=0), expected)
