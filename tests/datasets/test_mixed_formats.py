"""A dataset in mixed file formats gives the same results as its PNG equivalent, through every interface."""

from contextlib import closing

import numpy as np
import pytest
from PIL import Image

import msrnet_jax
from image_files import make_exif, save_image
from msrnet_jax.data.pipeline import make_batch_iterator
from msrnet_jax.data.splits import open_splits
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.images.synthetic import generate_scene
from msrnet_jax.images.views import Views
from msrnet_jax.models.msrnet.processing import augment

STEMS = ("a", "b c", "d.e", "é", "迷彩")


def generate_pairs():
    return [[array[:30] for array in generate_scene(np.random.default_rng(seed), 48)] for seed in range(len(STEMS))]


@pytest.fixture(scope="module")
def png_images(tmp_path_factory):
    """The image directory of a dataset of 8-bit PNG files."""
    directory = tmp_path_factory.mktemp("png") / "dataset"
    for stem, (image, mask) in zip(STEMS, generate_pairs(), strict=True):
        save_image(directory / f"images/{stem}.png", image)
        save_image(directory / f"masks/{stem}.png", mask * np.uint8(255))
    return directory / "images"


@pytest.fixture(scope="module")
def mixed_images(tmp_path_factory):
    """The image directory of the same dataset, with a different encoding for each file."""
    directory = tmp_path_factory.mktemp("mixed") / "dataset"
    image_encodings = [
        (".png", np.rot90, {"exif": make_exif(6)}),
        (".JPG", np.asarray, {"format": "PNG"}),
        (".webp", np.asarray, {"lossless": True}),
        (".tif", lambda x: np.dstack([x, np.full(x.shape[:2], 255, np.uint8)]), {}),
        (".bmp", np.asarray, {}),
    ]
    mask_encodings = [
        (".png", lambda x: x > 0),
        (".PNG", lambda x: x.astype(np.uint16) * 257),
        (".bmp", lambda x: np.dstack([x, 0 * x, 0 * x])),
        (".png", lambda x: np.dstack([0 * x, 0 * x, 0 * x, x])),
        (".jpg", np.asarray),
    ]
    for stem, (image, mask), (image_suffix, encode_image, options), (mask_suffix, encode_mask) in zip(
        STEMS, generate_pairs(), image_encodings, mask_encodings, strict=True
    ):
        save_image(directory / f"Imgs/{stem}{image_suffix}", encode_image(image), **options)
        save_image(directory / f"GT/{stem}{mask_suffix}", encode_mask(mask * np.uint8(255)))
    for system_file in ("Imgs/Thumbs.db", "Imgs/._a.png", "GT/.DS_Store", "GT/desktop.ini"):
        (directory / system_file).write_text("not an image")
    return directory / "Imgs"


def test_training_batches_are_equal(png_images, mixed_images):
    def read_first_batch(image_directory):
        examples = open_splits([image_directory.parent], DataOptions()).training
        with closing(make_batch_iterator(examples, Views(((32, 32),)), augment, len(STEMS), 0, range(1))) as batches:
            return next(batches)

    np.testing.assert_equal(read_first_batch(mixed_images), read_first_batch(png_images))


def test_predict_score_and_evaluate_outputs_are_equal(png_images, mixed_images, weights, run_cli):
    def run_commands(image_directory):
        dataset = image_directory.parent
        output = dataset.parent
        assert run_cli("predict", "--weights", weights, image_directory, "--out", output / "pred").code == 0
        assert (
            run_cli("score", "--pred", output / "pred", "--masks", dataset, "--json", output / "score.json").code == 0
        )
        assert run_cli("evaluate", "--weights", weights, "--data", dataset, "--json", output / "eval.json").code == 0
        predictions = [(output / f"pred/{stem}.png").read_bytes() for stem in STEMS]
        metrics = [(output / name).read_text().replace(str(output), "") for name in ("score.json", "eval.json")]
        return predictions, metrics

    assert run_commands(mixed_images) == run_commands(png_images)


def test_predictor_outputs_are_equal_for_paths_and_pillow_images(png_images, mixed_images, weights):
    model = msrnet_jax.load(weights)
    for stem in STEMS:
        expected = model.predict(png_images / f"{stem}.png")
        file = next(mixed_images.glob(f"{stem}.*"))
        assert np.array_equal(model.predict(file), expected)
        assert np.array_equal(model.predict(Image.open(file)), expected)


def test_error_names_truncated_pillow_image(png_images, weights, tmp_path):
    file = tmp_path / "truncated.png"
    file.write_bytes((png_images / "a.png").read_bytes()[:500])
    with pytest.raises(msrnet_jax.InputError, match=r"truncated\.png"):
        msrnet_jax.load(weights).predict(Image.open(file))
