"""An example's shortcut for plain JPEG files gives the same pixels as `read_image`."""

import numpy as np
import pytest
from PIL import Image, ImageFile

from image_files import make_exif, make_smooth_image, save_image
from msrnet_jax.datasets.examples import validate_datasets
from msrnet_jax.datasets.pairs import DatasetFiles, Pair
from msrnet_jax.images.decode import read_image

IMAGE = Image.fromarray(make_smooth_image(45, 61))


def open_example(image_file, shape=(45, 61)):
    mask_file = save_image(image_file.with_name("mask.png"), np.zeros(shape, np.uint8))
    return validate_datasets([DatasetFiles("a", [Pair("a", image_file, mask_file)])], "threshold")["a"][0]


@pytest.mark.parametrize(
    ("mode", "options", "is_plain"),
    [
        ("RGB", {}, True),
        ("RGB", {"progressive": True}, True),
        ("RGB", {"subsampling": 0}, True),
        ("RGB", {"keep_rgb": True}, True),
        ("RGB", {"exif": make_exif(1)}, True),
        ("RGB", {"exif": make_exif(3)}, False),
        ("RGB", {"format": "PNG"}, False),
        ("L", {}, False),
        ("CMYK", {}, False),
    ],
)
def test_example_matches_read_image(tmp_path, mode, options, is_plain):
    file = save_image(tmp_path / "a.jpg", IMAGE.convert(mode), **options)
    example = open_example(file)
    assert example.plain_jpeg_shape == ((45, 61) if is_plain else None)
    np.testing.assert_array_equal(example.read_image(), read_image(file), strict=True)


def test_example_reads_truncated_jpeg_if_pillow_is_set_to_accept_it(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    file = save_image(tmp_path / "a.jpg", IMAGE)
    file.write_bytes(file.read_bytes()[:-100])
    np.testing.assert_array_equal(open_example(file).read_image(), read_image(file))
