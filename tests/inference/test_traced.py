"""The prediction as a JAX function, compared with the host's pipeline."""

import jax
import numpy as np
import pytest

from msrnet_jax import InputError, load
from msrnet_jax.config import resolve_config
from msrnet_jax.images.synthetic import generate_scene
from msrnet_jax.images.views import Views, resize
from msrnet_jax.inference import traced_zoom, zoom
from msrnet_jax.inference.calibration import Calibration, infer_calibration
from msrnet_jax.inference.traced import PORTABLE_NUMERICS, predict_images
from msrnet_jax.inference.traced_resize import make_full_box, resize_box, resize_to_views
from seeded_models import write_seeded_model
from zoom_cases import (
    IMAGE_SHAPE,
    ZOOM_VIEWS,
    compute_expected_blend,
    find_expected_boxes,
    make_image,
    make_logits_cases,
)


def test_crops_equal_host_crops():
    find_crops = jax.jit(lambda logits: traced_zoom.find_crops(logits, IMAGE_SHAPE))
    counts = set()
    for logits in make_logits_cases():
        boxes, count = jax.device_get(find_crops(logits))
        assert boxes[:count].tolist() == find_expected_boxes(logits)
        counts.add(int(count))
    assert counts == set(range(zoom.MAX_ZOOM_PASSES + 1))


@pytest.mark.slow
def test_blend_matches_host_and_runs_one_pass_per_crop():
    image, executed_boxes = make_image(), []

    def compute_crop_logits(box):
        jax.debug.callback(executed_boxes.append, box, ordered=True)
        return resize_to_views(image[None], box, ZOOM_VIEWS)[0][0, ..., 0] / 255

    @jax.jit
    def blend(logits):
        blended, box = traced_zoom.apply_zoom_passes(logits, IMAGE_SHAPE, compute_crop_logits)
        return resize_box(blended, box, make_full_box(IMAGE_SHAPE), IMAGE_SHAPE)

    for logits in make_logits_cases()[:30]:
        executed_boxes.clear()
        np.testing.assert_allclose(blend(logits), resize(compute_expected_blend(logits, image), IMAGE_SHAPE), atol=5e-3)
        jax.effects_barrier()
        assert [box.tolist() for box in executed_boxes] == find_expected_boxes(logits)


@pytest.mark.parametrize("antialias", [False, True])
def test_views_match_host_resizing(antialias):
    image, views = make_image(), Views(((17, 140),), antialias)
    (actual,) = jax.jit(resize_to_views, static_argnums=2)(image[None], np.array([[9, 4], [120, 77]]), views)
    (expected,) = views.resize_image(image[9:120, 4:77])
    assert np.abs(np.asarray(actual[0], int) - expected).max() <= 1


def test_calibration_is_inferred_from_postprocessor():
    def get_postprocessor(preset, overrides=None, as_released=False):
        return resolve_config(preset, overrides).model.postprocessor(as_released)

    calibrated = get_postprocessor("scout_dinov2_nano", {"model.calibration": (1.25, -0.7)})
    assert infer_calibration(calibrated) == Calibration(scale=1.25, offset=-0.7)
    assert infer_calibration(get_postprocessor("msrnet_pvt_v2_nano")) == Calibration(resizes_probabilities=True)
    with pytest.raises(InputError, match="MinMaxPostprocessor does not compute"):
        infer_calibration(get_postprocessor("atdmnet_pvt_v2_nano", as_released=True))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 8, 8, 3), np.float32), ((8, 8, 3), np.uint8), ((1, 8, 20000, 3), np.uint8)]
)
def test_invalid_images_are_rejected(shape, dtype):
    with pytest.raises(InputError, match="images must be a uint8 array"):
        predict_images(resolve_config("scout_dinov2_nano"), PORTABLE_NUMERICS, {}, np.zeros(shape, dtype))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("scout_dinov2_nano", {"image_size": 56, "zoom_scale": 1.25, "model.calibration": (1.5, -0.5)}),
        ("msrnet_pvt_v2_nano", {"image_size": 64}),
    ],
)
def test_predict_function_matches_predict_inside_jit(preset, overrides, tmp_path):
    model = load(write_seeded_model(tmp_path, preset, overrides | {"model.width": 16}), precision="float32")
    images = np.stack([generate_scene(np.random.default_rng(seed), 150)[0][:110] for seed in range(2)])
    actual = jax.jit(lambda function, images: function(images))(model.make_predict_function(), images)
    np.testing.assert_allclose(actual, np.stack(list(model.predict_many(images))), atol=0.01)
    assert bool(model.pass_counts["zoom"]) == model.config.zoom
