"""Reading of saved predictions."""

import cv2
import numpy as np
import pytest

import msrnet_jax
from image_files import make_smooth_image, make_two_object_labels, save_image
from msrnet_jax import InputError
from msrnet_jax.images.predictions import read_prediction

LABELS = make_two_object_labels()
MASK = LABELS > 0
GRAY = make_smooth_image(32, 48)[..., 0].copy()
SOFT_MASK = cv2.GaussianBlur(MASK * np.uint8(255), (0, 0), 3)


@pytest.mark.parametrize("image", [GRAY, np.dstack([GRAY] * 3), GRAY.astype(np.uint16) * 257])
def test_gray_rgb_and_16_bit_predictions_are_equal(tmp_path, image):
    assert np.array_equal(read_prediction(save_image(tmp_path / "a.png", image)), GRAY)


@pytest.mark.parametrize(
    ("suffix", "max_value"), [(".npy", 1.0), (".npy", 255.0), (".tif", 1.0), (".png", 65535), (".png", 1023)]
)
def test_low_valued_prediction_is_scaled_by_dataset_maximum(suffix, max_value, tmp_path):
    (tmp_path / "predictions").mkdir()
    examples = (("full", MASK, MASK * max_value), ("empty", MASK & False, (LABELS == 1) * max_value / 300))
    for stem, mask, values in examples:
        save_image(tmp_path / f"masks/{stem}.png", mask)
        prediction = values.astype(np.uint16 if suffix == ".png" else np.float32)
        file = tmp_path / f"predictions/{stem}{suffix}"
        if suffix == ".npy":
            np.save(file, prediction[None, None])
        else:
            save_image(file, prediction)
    metrics = msrnet_jax.score(tmp_path / "predictions", tmp_path / "masks")["predictions"]
    assert metrics["dice"] == 1
    assert metrics["mae"] < 0.001


def test_single_hue_prediction_is_read_as_gray(tmp_path):
    red = np.dstack([SOFT_MASK, 0 * SOFT_MASK, 0 * SOFT_MASK])
    assert np.array_equal(read_prediction(save_image(tmp_path / "red.png", red)), SOFT_MASK)


@pytest.mark.parametrize("colormap", [cv2.COLORMAP_JET, cv2.COLORMAP_VIRIDIS, cv2.COLORMAP_HOT])
def test_heat_map_is_rejected(colormap, tmp_path):
    with pytest.raises(InputError, match="heat map"):
        read_prediction(save_image(tmp_path / "heat.png", cv2.applyColorMap(SOFT_MASK, colormap)))


def test_logits_are_rejected(tmp_path):
    np.save(tmp_path / "logits.npy", SOFT_MASK / 20 - 6)
    with pytest.raises(InputError, match="sigmoid"):
        read_prediction(tmp_path / "logits.npy")
