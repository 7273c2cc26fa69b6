"""The zoom passes, tiling, box prompts and postprocessing, with a fake network."""

import numpy as np
import pytest

from msrnet_jax.config import resolve_config
from msrnet_jax.errors import InputError
from msrnet_jax.inference import zoom
from msrnet_jax.inference.pipeline import Pipeline


class BrightnessPipeline(Pipeline):
    """Classifies bright pixels as foreground, and adds a bias to the logits that changes with each forward pass."""

    def __init__(self, **overrides):
        super().__init__(resolve_config("scout_dinov2_nano", {"image_size": 28, **overrides}))
        self.pass_count = 0

    def predict_logits(self, views):
        for (view,) in views:
            self.pass_count += 1
            yield (view[..., 0] - np.float32(128)) / 16 + self.pass_count % 3

    def predict(self, image, **options):
        ((prediction, _),) = self.run([image], lambda item: item, **options)
        return prediction.compute_probabilities()


def make_image(shape, white_box):
    image = np.zeros((*shape, 3), np.uint8)
    image[white_box] = 255
    return image


def compute_iou(probabilities, image):
    actual = probabilities > 0.5
    expected = image[..., 0] > 0
    return (actual & expected).sum() / (actual | expected).sum()


def test_zoom_pass_improves_iou():
    image = make_image((300, 400), np.s_[40:110, 250:330])
    image[40:75, 250:290] = 0  # An asymmetric object reveals a crop that was not mirrored back.
    iou_with_zoom = compute_iou(BrightnessPipeline().predict(image), image)
    iou_without_zoom = compute_iou(BrightnessPipeline(zoom=False).predict(image), image)
    assert iou_with_zoom > iou_without_zoom > 0.7


def test_zoom_pass_is_skipped_without_detection():
    model = BrightnessPipeline()
    assert model.predict(np.zeros((300, 400, 3), np.uint8)).max() < 0.01
    assert model.pass_count == 1


def test_each_object_gets_its_own_zoom_pass():
    image = make_image((600, 800), np.s_[40:110, 50:130]) | make_image((600, 800), np.s_[480:560, 660:750])
    model = BrightnessPipeline(zoom_scale=2)
    assert (
        compute_iou(model.predict(image), image)
        > 0.9
        > compute_iou(BrightnessPipeline(zoom=False).predict(image), image)
    )
    assert model.pass_counts == {"first": 1, "zoom": 2}


def test_fragment_shares_crop_of_nearby_object():
    logits = np.full((100, 100), -9, np.float32)
    logits[30:70, 30:70] = logits[72:85, 40:42] = 9
    logits[2, 2] = 9  # A single pixel gets no crop.
    (crop,) = zoom.find_crops(logits, (100, 100))
    assert crop.box == np.s_[16:99, 20:80]


def test_zoom_passes_are_limited_to_largest_objects():
    logits = np.full((200, 200), -9, np.float32)
    corners = [(top, left) for top in (20, 90, 160) for left in (20, 90, 160)]
    for side, (top, left) in enumerate(corners, 5):
        logits[top : top + side, left : left + side] = 9
    crops = zoom.find_crops(logits, logits.shape)
    assert [int((logits[crop.box] > 0).sum()) for crop in crops] == [side**2 for side in range(13, 7, -1)]
    blended = zoom.blend_logits(logits, crops, [np.full((8, 8), -9, np.float32)] * zoom.MAX_ZOOM_PASSES)
    assert sorted(np.unique(np.nonzero(blended > 0)[0]) * 200 // len(blended))[-1] < 30  # The first row is unchanged.


def test_overlapping_crops_are_averaged():
    crops = [zoom.Crop(np.s_[0:10, 0:10], (10, 10))] * 2
    logits = zoom.blend_logits(
        np.zeros((10, 10), np.float32), crops, [np.full((10, 10), x, np.float32) for x in (2, 6)]
    )
    np.testing.assert_allclose(logits, 4 * zoom.ZOOM_PASS_WEIGHT)


def test_boxes_segment_small_objects_and_nothing_else():
    selected = make_image((900, 1200), np.s_[60:74, 70:84]) | make_image((900, 1200), np.s_[880:900, 1150:1200])
    image = selected | make_image((900, 1200), np.s_[300:600, 300:600])
    boxes = [(60, 50, 90, 80), (65.5, 55.5, 95.2, 85), (1140, 870, 1300, 1000)]
    probabilities = BrightnessPipeline().predict(image, boxes=boxes)
    assert compute_iou(probabilities, selected) > 0.9
    probabilities[50:85, 60:96] = probabilities[870:, 1140:] = 0
    assert not probabilities.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"boxes": []}, "one or more"),
        ({"boxes": (1, 2, 30, 40)}, "one or more"),
        ({"boxes": [(1, 2, 30)]}, "one or more"),
        ({"boxes": [(1, 2, 30, np.nan)]}, "one or more"),
        ({"boxes": "1,2,30,40"}, "one or more"),
        ({"boxes": [(0.1, 0.1, 0.9, 0.9)]}, "fractions"),
        ({"boxes": [(50, 50, 20, 20)]}, "not a width and height"),
        ({"boxes": [(400, 0, 500, 20)]}, "400,0,500,20 is outside the image, which is 400 pixels wide"),
        ({"boxes": [(0, 0, 9, 9)] * 1001}, "the limit is 1000"),
        ({"boxes": [(0, 0, 9, 9)], "tile": 100}, "cannot be combined"),
    ],
)
def test_invalid_boxes_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        BrightnessPipeline().predict(np.zeros((300, 400, 3), np.uint8), **options)


@pytest.mark.parametrize("shape", [(700, 1000), (90, 1000), (1000, 101)])
def test_tiling_detects_small_object_and_blends_smoothly(shape):
    image = make_image(shape, np.s_[60:74, 70:84])
    model = BrightnessPipeline(zoom=False)
    assert compute_iou(model.predict(image), image) < 0.3
    assert compute_iou(model.predict(image, tile=100), image) > 0.7
    # On a uniform image the tiles disagree only through their biases.
    probabilities = model.predict(np.full_like(image, 112), tile=100)
    assert np.ptp(probabilities) > 0.3
    assert max(np.abs(np.diff(probabilities, axis=axis)).max() for axis in (0, 1)) < 0.03


@pytest.mark.parametrize(("as_released", "expected"), [(False, [[5, 30, 128]]), (True, [[0, 54, 255]])])
def test_atdmnet_postprocessor_normalizes_only_as_released(as_released, expected):
    """Under both protocols, the logits are resized before the sigmoid and the gray levels are rounded."""
    logits = np.array([[-4, 0]], np.float32)
    postprocessor = resolve_config("atdmnet_res2net50").model.postprocessor(as_released)
    assert postprocessor.to_uint8(postprocessor.compute_probabilities(logits, (1, 3))).tolist() == expected
