"""Image decoding across formats, bit depths and EXIF orientations."""

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from image_files import make_exif, make_palette_image, make_smooth_image, make_two_object_labels, save_image
from msrnet_jax import InputError
from msrnet_jax.images.decode import MAX_PIXELS, read_image, verify_image
from msrnet_jax.images.masks import inspect_mask
from msrnet_jax.images.predictions import read_prediction

LABELS = make_two_object_labels()
MASK = LABELS > 0
IMAGE = make_smooth_image(*LABELS.shape)
GRAY = IMAGE[..., 0].copy()
ZERO_ONE = MASK.astype(np.uint8)
PALETTE = np.array([[9, 8, 7], [1, 2, 3]])


@pytest.mark.parametrize(
    ("name", "image", "options", "expected", "tolerance"),
    [
        ("a.png", IMAGE, {}, IMAGE, 0),
        ("a.bmp", IMAGE, {}, IMAGE, 0),
        ("a.tiff", IMAGE, {}, IMAGE, 0),
        ("a.webp", IMAGE, {"lossless": True}, IMAGE, 0),
        ("a.jpg", IMAGE, {"quality": 98, "subsampling": 0}, IMAGE, 6),
        ("png content.jpg", IMAGE, {"format": "PNG"}, IMAGE, 0),
        ("迷彩 é.png", IMAGE, {}, IMAGE, 0),
        ("gray.png", GRAY, {}, np.dstack([GRAY] * 3), 0),
        ("16.png", GRAY.astype(np.uint16) * 257, {}, np.dstack([GRAY] * 3), 0),
        ("16.tiff", GRAY.astype(np.uint16) * 257, {}, np.dstack([GRAY] * 3), 0),
        ("rgba.png", np.dstack([IMAGE, ZERO_ONE * 255]), {}, np.where(MASK[..., None], IMAGE, 255), 0),
        ("palette.png", make_palette_image(ZERO_ONE, PALETTE), {}, PALETTE[ZERO_ONE], 0),
        ("cmyk.jpg", Image.fromarray(IMAGE).convert("CMYK"), {"quality": 98}, IMAGE, 6),
        ("rotated.png", np.rot90(IMAGE), {"exif": make_exif(6)}, IMAGE, 0),
        ("rotated.tiff", np.rot90(IMAGE), {"exif": make_exif(6)}, IMAGE, 0),
        ("rotated.jpg", np.rot90(IMAGE, -1), {"exif": make_exif(8), "quality": 98, "subsampling": 0}, IMAGE, 6),
        ("invalid orientation.png", IMAGE, {"exif": make_exif(0)}, IMAGE, 0),
    ],
)
def test_read_image_returns_displayed_rgb(tmp_path, name, image, options, expected, tolerance):
    file = save_image(tmp_path / name, image, **options)
    np.testing.assert_allclose(read_image(file).astype(int), expected, atol=tolerance)
    assert verify_image(file).shape == (48, 64)


def test_16_bit_color_is_scaled_to_8_bits(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), IMAGE[..., ::-1].astype(np.uint16) * 257)
    assert np.array_equal(read_image(tmp_path / "a.png"), IMAGE)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("name", ["gray.png", "color.png", "color.tif", "32.tif", "white is zero.tif"])
def test_bit_depth_is_inferred_from_values(bit_depth, name, tmp_path):
    file = tmp_path / name
    is_color = "color" in name
    expected = IMAGE if is_color else GRAY.clip(1) | np.uint8(128) * (LABELS == 1)
    stored = expected.astype(np.int32 if "32" in name else np.uint16) << (bit_depth - 8)
    if "white" in name:
        expected = 255 - expected
        save_image(file, stored, tiffinfo={262: 0})
    else:
        cv2.imwrite(str(file), stored[..., ::-1] if is_color else stored)
    assert np.array_equal(read_image(file), expected if is_color else np.dstack([expected] * 3))
    if not is_color:
        assert np.array_equal(read_prediction(file), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_the_same_for_8_and_16_bit_color(orientation, tmp_path):
    png_8_bit = save_image(tmp_path / "8.png", IMAGE, exif=make_exif(orientation)).read_bytes()
    exif_chunk = png_8_bit[png_8_bit.index(b"eXIf") - 4 : png_8_bit.index(b"IDAT") - 4]
    png_16_bit = cv2.imencode(".png", IMAGE[..., ::-1].astype(np.uint16) * 257)[1].tobytes()
    (tmp_path / "16.png").write_bytes(png_16_bit[:33] + exif_chunk + png_16_bit[33:])
    assert np.array_equal(read_image(tmp_path / "16.png"), read_image(tmp_path / "8.png"))


def test_signed_values_are_shifted_to_start_at_zero(tmp_path):
    cv2.imwrite(str(tmp_path / "signed.tif"), np.where(MASK, 2047, -2048).astype(np.int16))
    assert np.array_equal(read_image(tmp_path / "signed.tif")[..., 0], MASK * 255)


def test_heic_is_decoded(tmp_path):
    pillow_heif.from_pillow(Image.fromarray(IMAGE)).save(tmp_path / "phone.HEIC", quality=95)
    assert np.abs(read_image(tmp_path / "phone.HEIC") - IMAGE.astype(int)).mean() < 3


@pytest.mark.parametrize("read_file", [read_image, inspect_mask, verify_image])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".bmp"])
@pytest.mark.parametrize("kept_fraction", [0, 0.8])
def test_error_names_truncated_file(tmp_path, read_file, suffix, kept_fraction):
    file = save_image(tmp_path / f"partial{suffix}", IMAGE)
    file.write_bytes(file.read_bytes()[: int(kept_fraction * file.stat().st_size)])
    with pytest.raises(InputError, match=rf"partial\{suffix}"):
        read_file(file)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_oversized_image_is_rejected_before_decoding(tmp_path):
    file = save_image(tmp_path / "huge.png", Image.new("1", (12000, MAX_PIXELS // 12000 + 1)))
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(InputError, match="limit of 128 megapixels"):
        read_image(file)
