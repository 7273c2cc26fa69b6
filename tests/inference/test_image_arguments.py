"""The arguments of `predict` and `predict_many`, with a network that needs no compilation."""

import io

import numpy as np
import pytest
from PIL import Image

import msrnet_jax
from image_files import make_smooth_image, save_image
from msrnet_jax import InputError, Predictor
from msrnet_jax.config import resolve_config
from msrnet_jax.inference.pipeline import Pipeline

IMAGE = make_smooth_image(40, 48)


class RedChannelPredictor(Predictor):
    def __init__(self):
        Pipeline.__init__(self, resolve_config("scout_dinov2_nano", {"image_size": 28}))
        self.batch_size = 4

    def predict_logits(self, views):
        return ((view[..., 0] - np.float32(128)) / 16 for (view,) in views)


@pytest.fixture(scope="module")
def model():
    return RedChannelPredictor()


@pytest.fixture
def image_file(tmp_path):
    return save_image(tmp_path / "image.png", IMAGE)


def test_all_image_types_give_same_prediction(model, image_file, monkeypatch):
    monkeypatch.setenv("HOME", str(image_file.parent))
    content, written_buffer = image_file.read_bytes(), io.BytesIO()
    written_buffer.write(content)
    expected = model.predict(IMAGE)
    assert expected.std() > 0
    with image_file.open("rb") as stream:
        for image in (content, bytearray(content), io.BytesIO(content), written_buffer, stream, "~/image.png"):
            assert np.array_equal(model.predict(image), expected)


def test_invalid_in_memory_images_are_rejected(model, image_file):
    animation = io.BytesIO()
    Image.fromarray(IMAGE).save(animation, "GIF", save_all=True, append_images=[Image.fromarray(IMAGE[::-1])])
    with image_file.open() as text_stream:
        for image, message in [
            (b"text", "The bytes object at index 0 is corrupt"),
            (animation, "multiple frames"),
            (text_stream, r"image\.png .* mode 'rb'"),
            (None, "image must be .* got None"),
            (["a.png"], r"image must be .* got \['a\.png'\].*predict_many"),
        ]:
            with pytest.raises(InputError, match=message):
                model.predict(image)


@pytest.mark.parametrize(
    ("images", "description"),
    [
        ("photos", "'photos'"),
        (b"GIF89a", "b'GIF89a'"),
        (IMAGE, r"an array of shape \(40, 48, 3\)"),
        (IMAGE[..., 0], r"an array of shape \(40, 48\)"),
        (Image.fromarray(IMAGE), "<PIL"),
        (io.BytesIO(), "<_io.BytesIO"),
        (None, "None"),
    ],
)
def test_predict_many_rejects_single_image(model, images, description):
    with pytest.raises(InputError, match=f"images must be .* got {description}"):
        model.predict_many(images)


@pytest.mark.parametrize("image", [IMAGE, IMAGE[..., 0]])
def test_predict_many_accepts_stacked_images(model, image):
    assert np.array_equal(list(model.predict_many(np.stack([image] * 3))), [model.predict(image)] * 3)


@pytest.mark.parametrize("tile", [100.0, "64", True, 8, (64, 64)])
def test_invalid_tile_is_named(model, tile):
    with pytest.raises(InputError) as error:
        model.predict(IMAGE, tile=tile)
    assert f"tile={tile!r}" in str(error.value)


@pytest.mark.parametrize("batch_size", [2.0, -1])
def test_invalid_batch_size_is_named(model, batch_size):
    with pytest.raises(InputError, match=f"batch_size={batch_size}"):
        Predictor(model.config, {}, batch_size=batch_size)


def test_invalid_stretch_is_named(val_dataset):
    with pytest.raises(InputError, match="stretch cannot be 'never'"):
        msrnet_jax.score(val_dataset / "masks", val_dataset, stretch="never")
    with pytest.raises(InputError, match="stretch cannot be 'never'"):
        msrnet_jax.evaluate(RedChannelPredictor(), val_dataset, stretch="never")


@pytest.mark.parametrize("tile", [None, 32])
@pytest.mark.parametrize("valid_count", [0, 1, 6])
@pytest.mark.parametrize(("invalid", "message"), [("missing.png", "missing.png"), (np.zeros((8, 8)), "float64")])
def test_results_before_invalid_image_are_yielded(model, image_file, invalid, message, valid_count, tile):
    results = model.predict_many([*[image_file] * valid_count, invalid, image_file, "also_missing.png"], tile=tile)
    for _ in range(valid_count):
        assert np.array_equal(next(results), model.predict(IMAGE, tile=tile))
    with pytest.raises(InputError, match=f"(?<!also_){message}"):
        next(results)


def test_results_before_error_of_iterator_are_yielded(model):
    def iter_camera_frames():
        yield IMAGE
        raise TimeoutError

    results = model.predict_many(iter_camera_frames())
    assert next(results).shape == IMAGE.shape[:2]
    with pytest.raises(TimeoutError):
        next(results)
