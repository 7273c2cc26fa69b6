"""The rule that splits a prediction into objects, and cutouts of those objects."""

import cv2
import numpy as np
import pytest

from msrnet_jax.images.cutouts import make_cutout
from msrnet_jax.images.objects import find_objects

BODY = np.s_[100:200, 100:200]


def make_probabilities(*boxes, shape=(400, 600)):
    probabilities = np.zeros(shape, np.float32)
    for box in boxes:
        probabilities[box] = 0.9
    return probabilities


@pytest.mark.parametrize(
    ("other_box", "min_area", "expected_areas"),
    [
        pytest.param(np.s_[210:260, 150:154], None, [10_200], id="detached leg"),
        pytest.param(np.s_[210:260, 150:154], 5000, [10_200], id="leg below min_area"),
        pytest.param(np.s_[100:200, 205:285], None, [10_000, 8000], id="neighbor of similar size"),
        pytest.param(np.s_[300:320, 400:420], None, [10_000, 400], id="distant small object"),
        pytest.param(np.s_[300:320, 400:420], 401, [10_000], id="object below min_area"),
        pytest.param(np.s_[300:310, 400:410], None, [10_000], id="speck"),
        pytest.param(np.s_[300:310, 400:410], 1, [10_000, 100], id="speck with min_area"),
    ],
)
def test_parts_join_and_specks_are_dropped(other_box, min_area, expected_areas):
    objects = find_objects(make_probabilities(BODY, other_box), 0.5, min_area)
    assert [x.area for x in objects] == [x.mask.sum() for x in objects] == expected_areas
    assert [x.score for x in objects] == pytest.approx([0.9] * len(objects))


def test_single_speck_is_no_object_but_small_object_in_large_image_is():
    assert find_objects(make_probabilities()) == []
    assert find_objects(make_probabilities(np.s_[5:8, 5:8])) == []
    assert len(find_objects(make_probabilities(np.s_[5:15, 5:15], shape=(3000, 4000)))) == 1


@pytest.mark.parametrize("seed", range(5))
def test_every_pixel_belongs_to_one_object_without_minimum_area(seed):
    probabilities = cv2.blur(np.random.default_rng(seed).random((60, 80), np.float32), (3, 3))
    coverage = np.zeros(probabilities.shape, int)
    for detected in find_objects(probabilities, 0.58, min_area=1):
        coverage[detected.box] += detected.mask
    np.testing.assert_array_equal(coverage, probabilities >= 0.58)


@pytest.mark.parametrize("threshold", [0.3, 0.5])
def test_cutout_has_no_background_color(threshold):
    mask = make_probabilities(BODY) / np.float32(0.9)
    probabilities = np.maximum(cv2.GaussianBlur(mask, (0, 0), 3), 0.2)
    probabilities[300:303, 400:403] = 1
    blue = cv2.blur(1 - mask, (3, 3))  # Edge pixels mix the red object with the blue background.
    colors = (255 * np.dstack([1 - blue, 0 * blue, blue])).round().astype(np.uint8)

    cutout = make_cutout(colors, None, probabilities, find_objects(probabilities, threshold), threshold)

    assert (cutout[110:190, 110:190] == (255, 0, 0, 255)).all()
    assert len(np.unique(cutout[..., 3])) > 2
    assert cutout[cutout[..., 3] > 0, 2].max() < (20 if threshold == 0.5 else 128)
    cutout[97:203, 97:203] = 0
    assert not cutout[..., 3].any()
