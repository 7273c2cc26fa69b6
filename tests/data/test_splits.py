"""Training and validation splits."""

import shutil

import numpy as np
import pytest
from PIL import Image

from msrnet_jax import InputError
from msrnet_jax.data.holdout import select_independent_images
from msrnet_jax.data.splits import hold_out_validation, open_splits
from msrnet_jax.datasets.options import DataOptions


@pytest.fixture
def dataset_copy(train_dataset, tmp_path):
    return shutil.copytree(train_dataset, tmp_path / "copy")


def test_duplicates_are_logged_and_stay_in_one_split(train_dataset, dataset_copy, caplog):
    training, validation = hold_out_validation(
        open_splits([train_dataset, dataset_copy], DataOptions()).training, 0.25, 0
    )
    assert f"{train_dataset.name}/scene_0000 = copy/scene_0000" in caplog.text
    assert len(training) == 20
    assert len(validation) == 8
    assert not {example.image_digest for example in training} & {example.image_digest for example in validation}


def test_overlapping_splits_require_allow_overlap(train_dataset, dataset_copy):
    with pytest.raises(InputError, match="--allow-overlap"):
        open_splits([train_dataset], DataOptions(), [dataset_copy])
    assert len(open_splits([train_dataset], DataOptions(), [dataset_copy], allow_overlap=True).validation) == 14


def test_validation_split_is_determined_by_seed(train_dataset):
    def get_validation_examples(seed):
        return hold_out_validation(open_splits([train_dataset], DataOptions()).training, 0.3, seed).validation

    assert get_validation_examples(0) == get_validation_examples(0)
    assert get_validation_examples(0) != get_validation_examples(1)


def open_sequences(directory, name_template, clip_count=4, frame_count=5, are_similar=True):
    """Write numbered images under `images/`, and return the examples and each one's clip index by image digest."""
    rng = np.random.default_rng(0)
    clip_indices = {}
    for clip in range(clip_count):
        background = rng.integers(0, 200, (16, 16, 3))
        for frame in range(frame_count):
            pixels = (
                (background + rng.integers(0, 20, (16, 16, 3))) if are_similar else rng.integers(0, 255, (16, 16, 3))
            )
            for kind, content in (("images", pixels), ("masks", 255 * np.eye(16))):
                path = directory / name_template.format(kind=kind, clip=clip, letter="abcd"[clip], frame=frame)
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(content.astype(np.uint8)).save(path)
            clip_indices[pixels.astype(np.uint8).tobytes()] = clip
    examples = open_splits([directory], DataOptions()).training
    return examples, {example.image_digest: clip_indices[example.read_image().tobytes()] for example in examples}


@pytest.mark.parametrize(
    ("name_template", "are_similar"),
    [
        ("clip{clip}/{kind}/{frame:05}.png", False),
        ("{kind}/clip{clip}/{frame:05}.png", False),
        ("{kind}/video{clip}_frame_{frame}.png", False),
        ("{kind}/{letter}_mp4-{frame}_jpg.rf.{clip}f{frame}e.png", False),
        ("{kind}/{letter}_jpg.rf.{frame}abc.png", False),
        ("{kind}/{frame}e5{clip}c0de-{letter}_frame_{frame}.png", False),
        ("{kind}/{letter}_{frame}.png", True),
        ("{kind}/{letter}/{frame}.png", True),
    ],
)
def test_no_clip_is_in_both_splits(name_template, are_similar, tmp_path):
    examples, clip_indices = open_sequences(tmp_path, name_template, are_similar=are_similar)
    for seed in range(3):
        splits = hold_out_validation(examples, 0.2, seed)
        training_clips, validation_clips = ({clip_indices[x.image_digest] for x in split} for split in splits)
        assert not training_clips & validation_clips
        assert len(splits.validation) == 5


def test_numbered_still_images_are_split_individually(tmp_path):
    examples, _ = open_sequences(tmp_path, "{kind}/{letter}_{frame:03}.png", are_similar=False)
    held_out = {example.image_digest for example in hold_out_validation(examples, 0.2, 0).validation}
    assert held_out == select_independent_images(examples, 0.2, 0)


def test_single_clip_holds_out_its_end(tmp_path, caplog):
    examples, _ = open_sequences(tmp_path, "{kind}/{frame}.png", clip_count=1, frame_count=12)
    assert [example.pair.name for example in hold_out_validation(examples, 0.2, 0).validation] == ["10", "11"]
    assert "frames of one clip" in caplog.text


def test_large_fraction_leaves_a_training_clip(tmp_path):
    examples, _ = open_sequences(tmp_path, "clip{clip}/{kind}/{frame:05}.png", clip_count=2)
    assert [len(split) for split in hold_out_validation(examples, 0.9, 0)] == [5, 5]
