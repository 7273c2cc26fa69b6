"""The built-in augmentations and the training resize, against the reference implementations."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageEnhance

import reference_samples
from image_files import make_smooth_image
from msrnet_jax.config.presets import AUGMENTATIONS
from msrnet_jax.images import enhance, views
from msrnet_jax.images.views import Views
from msrnet_jax.models.scout import processing as scout_processing

SHAPES = [(90, 130), (141, 75), (33, 40), (2, 3), (1, 1)]


def make_sample(shape, seed=0):
    """Return a read-only noisy image, and a mask with a disk that may cross the border. Some masks are empty."""
    random = np.random.default_rng(seed)
    image = (make_smooth_image(*shape) + random.normal(0, 30, (*shape, 3))).clip(0, 255).astype(np.uint8)
    mask = np.zeros(shape, np.uint8)
    if seed % 7 != 6:
        cv2.circle(mask, random.integers(shape[::-1]).tolist(), int(random.integers(1, 40)), 255, cv2.FILLED)
    image.flags.writeable = mask.flags.writeable = False
    return image, mask


def compute_differences(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return actual.astype(float).ravel() - expected.ravel()


@pytest.mark.parametrize(("name", "tolerance"), [("msrnet", 0), ("atdmnet", 4)])
def test_augmentation_matches_reference_and_draws_same_numbers(name, tolerance):
    """On CAMO, ATDMNet's values differ by at most 4 levels, and 0.2% by more than 1: sharpening amplifies rounding."""
    differences = []
    for seed in range(300):
        sample = make_sample(SHAPES[seed % len(SHAPES)], seed)
        random, reference_random = np.random.default_rng(seed), np.random.default_rng(seed)
        image, mask = AUGMENTATIONS[name]()(*sample, random)
        expected_image, expected_mask = reference_samples.AUGMENTATIONS[name](*sample, reference_random)
        assert random.bit_generator.state == reference_random.bit_generator.state
        np.testing.assert_array_equal(mask, expected_mask, strict=True)
        differences.append(compute_differences(image, expected_image))
    differences = np.concatenate(differences)
    assert abs(differences).max() <= tolerance
    assert np.mean(abs(differences) > 1) < 0.005
    assert abs(differences.mean()) < 0.05


@pytest.mark.parametrize(("name", "tolerance"), [("brightness", 0), ("contrast", 0), ("color", 2), ("sharpness", 2)])
def test_enhancement_matches_pillow(name, tolerance):
    image, _ = make_sample((60, 80))
    enhancer = getattr(ImageEnhance, name.title())(Image.fromarray(image))
    for factor in (tenths / 10 for tenths in range(31)):
        actual = getattr(enhance, f"enhance_{name}")(image, factor)
        differences = compute_differences(actual, np.asarray(enhancer.enhance(factor)))
        assert abs(differences).max() <= tolerance, factor
        assert abs(differences.mean()) < 0.05, factor


@pytest.mark.parametrize("seed", range(8))
def test_scout_jitters_around_mean_of_flipped_crop(monkeypatch, seed):
    box = np.s_[5:70, 20:101]
    monkeypatch.setattr(scout_processing, "_sample_crop", lambda *arguments: box)
    image, mask = make_sample((90, 130), seed)
    actual_image, actual_mask = scout_processing.augment(image, mask, np.random.default_rng(seed))
    random = np.random.default_rng(seed)
    step = -1 if random.random() < 0.5 else 1
    brightness, contrast = random.uniform(0.8, 1.2, 2)
    crop = image[box][:, ::step]
    expected_image = (brightness * (crop.mean() + contrast * (crop - crop.mean()))).clip(0, 255).astype(np.uint8)
    np.testing.assert_array_equal(actual_image, expected_image)
    np.testing.assert_array_equal(actual_mask, mask[box][:, ::step])


@pytest.mark.parametrize("shape", [(48, 64), (20, 30), (49, 65), (96, 128), (301, 40), (30, 517), (1, 200), (200, 1)])
@pytest.mark.parametrize(("antialias", "tolerance"), [(False, 0), (True, 2)])
def test_training_resize_matches_reference(shape, antialias, tolerance):
    image, mask = make_sample(shape)
    sizes = Views(((48, 64),), antialias)
    (expected_view,), expected_target = reference_samples.resize_sample(image, mask, sizes)
    differences = compute_differences(*sizes.resize_training_image(image), expected_view)
    assert abs(differences).max() <= tolerance
    assert abs(differences.mean()) < 0.25
    assert abs(np.rint(255 * compute_differences(sizes.resize_mask(mask), expected_target))).max() <= tolerance
    np.testing.assert_array_equal(*sizes.resize_image(image), expected_view)  # Inference stays exact.


def test_training_resize_passes_large_image_to_pillow(monkeypatch):
    monkeypatch.setattr(views, "MAX_SPARSE_RESIZE_PIXELS", 1000)
    image, _ = make_sample((90, 130))
    sizes = Views(((48, 64),), antialias=True)
    np.testing.assert_array_equal(*sizes.resize_training_image(image), *sizes.resize_image(image))
