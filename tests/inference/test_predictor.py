"""The `Predictor` API, with untrained weights."""

import huggingface_hub
import jax
import numpy as np
import pytest
from PIL import Image, ImageSequence
from safetensors.numpy import load_file, save_file

import msrnet_jax
from msrnet_jax.inference.forward import get_jitted_forward
from msrnet_jax.models.abstract import get_weights


@pytest.fixture
def image_file(val_dataset):
    return val_dataset / "images/scene_0000.png"


def test_partial_last_batch_gives_same_results_without_recompiling(weights):
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(20 + index, 30, 3), dtype=np.uint8) for index in range(8)]
    unbatched = list(msrnet_jax.load(weights).predict_many(images))
    batched_model = msrnet_jax.load(weights, batch_size=3)
    forward = get_jitted_forward("cpu", True)
    initial_cache_size = forward._cache_size()
    for count in (7, 8):
        for actual, expected in zip(batched_model.predict_many(images[:count]), unbatched[:count], strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert forward._cache_size() == initial_cache_size + 1


def test_casting_kernels_in_advance_does_not_change_prediction(weights, image_file, monkeypatch):
    actual = msrnet_jax.load(weights, precision="bfloat16").predict(image_file)
    monkeypatch.setattr("msrnet_jax.inference.forward.cast_kernels", lambda *_: {})
    expected = msrnet_jax.load(weights, precision="bfloat16").predict(image_file)
    assert actual.std() > 0
    assert np.array_equal(actual, expected)


def test_transposed_kernels_change_neither_prediction_nor_exported_weights(weights, image_file, tmp_path, monkeypatch):
    model = msrnet_jax.load(weights)
    model.save(tmp_path / "saved.safetensors")
    np.testing.assert_equal(load_file(tmp_path / "saved.safetensors"), load_file(weights))
    np.testing.assert_equal(jax.device_get(get_weights(model.module)), load_file(weights))
    actual = model.predict(image_file)
    for module in ("predictor", "forward"):
        monkeypatch.setattr(f"msrnet_jax.inference.{module}.transpose_kernels", lambda *_: {})
    np.testing.assert_allclose(actual, msrnet_jax.load(weights).predict(image_file), atol=1e-6)


def test_predict_many_copies_frames_from_reused_buffer(weights, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(12, 40, 30, 3), dtype=np.uint8)
    first_page, *other_pages = map(Image.fromarray, frames)
    first_page.save(tmp_path / "pages.tiff", save_all=True, append_images=other_pages)

    def iter_frames_in_one_buffer():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    model = msrnet_jax.load(weights)
    expected = [model.predict(frame) for frame in frames]
    with Image.open(tmp_path / "pages.tiff") as pages:
        for source in (iter_frames_in_one_buffer(), ImageSequence.Iterator(pages)):
            assert np.array_equal(list(model.predict_many(source)), expected)


def test_float_image_is_rejected(weights):
    with pytest.raises(msrnet_jax.InputError, match="uint8"):
        msrnet_jax.load(weights).predict(np.zeros((8, 8, 3)))


def test_load_rejects_newer_format_version(tmp_path):
    file = tmp_path / "new.safetensors"
    save_file({}, file, {"msrnet_jax": '{"format_version": 3}'})
    with pytest.raises(msrnet_jax.InputError, match="format version 3"):
        msrnet_jax.load(file)


def test_saved_directory_loads_from_disk_and_from_hub(weights, image_file, tmp_path, monkeypatch):
    model = msrnet_jax.load(weights)
    model.save(tmp_path / "moths")
    assert huggingface_hub.ModelCard.load(tmp_path / "moths/README.md").data.pipeline_tag == "image-segmentation"

    def get_local_file(repo_id, filename, revision):
        return tmp_path / repo_id.removeprefix("someone/") / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", get_local_file)
    for source in (tmp_path / "moths", "someone/moths"):
        assert np.array_equal(msrnet_jax.load(source).predict(image_file), model.predict(image_file))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(msrnet_jax.InputError, match="no file or run directory moths/typo"):
        msrnet_jax.load("moths/typo")
