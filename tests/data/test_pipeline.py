"""The training input pipeline and the built-in augmentations."""

from contextlib import closing

import jax
import numpy as np
import pytest

from msrnet_jax import InputError
from msrnet_jax.config.presets import AUGMENTATIONS
from msrnet_jax.data import pipeline
from msrnet_jax.data.splits import open_splits
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.images.views import Views

VIEWS = Views(((64, 128), (32, 64), (48, 96)), main=1)


@pytest.fixture
def read_batches(train_dataset):
    """Return the batches of the given steps: 4 of the 14 examples each."""
    examples = open_splits([train_dataset], DataOptions()).training

    def read(steps, augmentation="msrnet", seed=0):
        augment = AUGMENTATIONS[augmentation]()
        with closing(pipeline.make_batch_iterator(examples, VIEWS, augment, 4, seed, steps)) as iterator:
            return list(iterator)

    return read


def are_trees_equal(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


def test_batch_has_uint8_views_and_soft_target(read_batches):
    (batch,) = read_batches(range(1))
    assert [view.shape for view in batch.views] == [(4, *shape, 3) for shape in VIEWS.shapes]
    assert all(view.dtype == np.uint8 for view in batch.views)
    assert batch.target.shape == (4, 32, 64, 1)
    assert batch.target.dtype == np.float32
    assert batch.target.min() == 0
    assert batch.target.max() == 1
    assert len(np.unique(batch.target)) > 2


@pytest.mark.parametrize("augmentation", ["msrnet", "atdmnet"])
def test_batch_depends_only_on_seed_and_step(read_batches, augmentation, monkeypatch):
    batches = read_batches(range(8), augmentation)
    monkeypatch.setattr(pipeline, "get_worker_count", lambda: 5)
    assert are_trees_equal(batches[4:], read_batches(range(4, 8), augmentation))
    assert not are_trees_equal(batches, read_batches(range(8), augmentation, seed=1))


def test_each_epoch_is_reshuffled_and_drops_its_remainder(read_batches):
    def read_epoch_images(epoch, augmentation):
        batches = read_batches(range(3 * epoch, 3 * epoch + 3), augmentation)
        return [image.tobytes() for batch in batches for image in batch.views[1]]

    epochs = [read_epoch_images(epoch, "none") for epoch in range(4)]
    assert [len(set(epoch)) for epoch in epochs] == [12] * 4
    assert len(set().union(*epochs)) == 14
    assert len(set(read_epoch_images(0, "msrnet") + read_epoch_images(1, "msrnet"))) > 20


@pytest.mark.parametrize("name", ["msrnet", "atdmnet"])
def test_augmentation_keeps_image_and_mask_aligned(name):
    mask = np.zeros((90, 120), np.uint8)
    mask[25:50, 30:55] = 255
    changed_count = 0
    for seed in range(40):
        image, augmented_mask = AUGMENTATIONS[name]()(np.dstack([mask] * 3), mask, np.random.default_rng(seed))
        is_bright = image.mean(-1) > (int(image.min()) + int(image.max())) / 2
        assert (is_bright != (augmented_mask > 128)).mean() < 0.01
        changed_count += not np.array_equal(augmented_mask, mask)
    assert changed_count > 20


@pytest.mark.parametrize("stride", [1, 2, 4])
def test_augmentation_that_returns_zero_one_mask_is_rejected(train_dataset, stride):
    def binarize_mask(image, mask, rng):
        return image[::stride], (mask[::stride] > 127).astype(np.uint8)

    examples = open_splits([train_dataset], DataOptions()).training
    with (
        closing(pipeline.make_batch_iterator(examples, VIEWS, binarize_mask, 14, 0, range(1))) as batches,
        pytest.raises(InputError, match=r"train\.augmentation .* range must be 0 to 255"),
    ):
        next(batches)


def test_crop_that_grazes_interpolated_edge_is_accepted(train_dataset):
    def keep_faint_edge(image, mask, rng):
        edge = np.zeros_like(mask)
        edge[:2, :20] = 1
        return image, edge

    example = open_splits([train_dataset], DataOptions()).training[0]
    assert pipeline.make_training_sample(example, VIEWS, keep_faint_edge, None).target.max() < 0.01
