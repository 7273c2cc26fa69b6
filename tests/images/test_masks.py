"""Mask decoding and inference of the mask rule."""

import cv2
import numpy as np
import pytest

from image_files import make_palette_image, make_smooth_image, save_image
from msrnet_jax import InputError
from msrnet_jax.images.masks import inspect_mask, read_mask, resolve_mask_rule

IMAGE = make_smooth_image(32, 48)
MASK = np.zeros((32, 48), bool)
MASK[5:21, 9:30] = True
ZERO_ONE = MASK.astype(np.uint8)
LABELS = ZERO_ONE * (1 + (np.arange(48) > 20)).astype(np.uint8)


def inspect_masks(files):
    return [(file, inspect_mask(file)[0]) for file in files]


@pytest.mark.parametrize(
    ("name", "image", "rule"),
    [
        ("255.png", ZERO_ONE * 255, "threshold"),
        ("1-bit.png", MASK, "threshold"),
        ("16-bit.png", ZERO_ONE.astype(np.uint16) * 65535, "threshold"),
        ("16-bit 255.png", ZERO_ONE.astype(np.uint16) * 255, "threshold"),
        ("white.png", np.dstack([ZERO_ONE * 255] * 3), "threshold"),
        ("blue.png", np.dstack([ZERO_ONE * 0, ZERO_ONE * 0, ZERO_ONE * 255]), "threshold"),
        ("opaque.png", np.dstack([ZERO_ONE * 255] * 3 + [ZERO_ONE * 0 + 255]), "threshold"),
        ("alpha.png", np.dstack([IMAGE * 0, ZERO_ONE * 255]), "threshold"),
        ("cutout.png", np.dstack([IMAGE, ZERO_ONE * 255]), "threshold"),
        ("palette.png", make_palette_image(1 - ZERO_ONE, [[255] * 3, [0] * 3]), "threshold"),
        ("gray edge.png", np.maximum(ZERO_ONE * 255, cv2.dilate(ZERO_ONE, None) * 90), "threshold"),
        ("ringing.jpg", ZERO_ONE * 255, "threshold"),
        ("ones.png", ZERO_ONE, "labels"),
        ("instances.png", LABELS, "labels"),
        ("16-bit instances.png", LABELS.astype(np.uint16) * 200, "labels"),
        ("voc.png", make_palette_image(LABELS, [[0, 0, 0], [128, 0, 0], [0, 128, 0]]), "labels"),
    ],
)
def test_all_encodings_decode_to_the_same_mask(tmp_path, name, image, rule):
    file = save_image(tmp_path / name, image)
    assert resolve_mask_rule(inspect_masks([file]), "auto") == rule
    assert np.array_equal(read_mask(file, rule), MASK)


@pytest.mark.parametrize("nonempty_mask", [ZERO_ONE, ZERO_ONE * 255])
def test_empty_masks_stay_empty_under_each_inferred_rule(tmp_path, nonempty_mask):
    noise = np.random.default_rng(0).integers(3, size=MASK.shape, dtype=np.uint8)
    empty_png = save_image(tmp_path / "empty.png", ZERO_ONE * 0)
    nonempty_png = save_image(tmp_path / "nonempty.png", nonempty_mask)
    empty_jpeg = save_image(tmp_path / "empty.jpg", noise)
    rule = resolve_mask_rule(inspect_masks([empty_png, nonempty_png, empty_jpeg]), "auto")
    assert not read_mask(empty_png, rule).any()
    assert read_mask(nonempty_png, rule).any()
    assert not read_mask(empty_jpeg, rule).any()


@pytest.mark.parametrize(
    "masks",
    [
        {"ones.png": ZERO_ONE, "255.png": ZERO_ONE * 255},
        {"border.png": np.where(cv2.dilate(ZERO_ONE, None) > ZERO_ONE, 255, LABELS).astype(np.uint8)},
        {"dark.jpg": ZERO_ONE * 100},
        {"near_threshold.jpg": ZERO_ONE * 135},
        {"thin.jpg": ZERO_ONE * (np.arange(48) % 8 < 3) * np.uint8(129)},
    ],
)
def test_ambiguous_masks_require_mask_rule(tmp_path, masks):
    inspected = inspect_masks(save_image(tmp_path / name, pixels) for name, pixels in masks.items())
    with pytest.raises(InputError, match=rf"(?s){next(iter(masks))}.*--mask-rule"):
        resolve_mask_rule(inspected, "auto")
    assert resolve_mask_rule(inspected, "nonzero") == "nonzero"


@pytest.mark.parametrize("seed", range(20))
def test_nonempty_mask_is_never_read_as_empty(tmp_path, seed):
    rng = np.random.default_rng(seed)
    levels = rng.integers(1, rng.choice([3, 128, 256]), size=3, dtype=np.uint8)
    files = [save_image(tmp_path / f"{index}.png", ZERO_ONE * level) for index, level in enumerate(levels)]
    inspected = inspect_masks(files)
    if len(set(levels > 128)) > 1:
        with pytest.raises(InputError):
            resolve_mask_rule(inspected, "auto")
    else:
        rule = resolve_mask_rule(inspected, "auto")
        assert all(np.array_equal(read_mask(file, rule), MASK) for file in files)


def resolve_and_read(files, rule="auto"):
    rule = resolve_mask_rule(inspect_masks(files), rule)
    return [read_mask(file, rule) for file in files]


def paint_mask(background, foreground, mask=MASK):
    return np.where(mask[..., None], foreground, background).astype(np.uint8)


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize(("background", "foreground"), [("ffffff", "ff0000"), ("0000ff", "ffff00")])
def test_two_bright_colors_require_object_values(tmp_path, suffix, background, foreground):
    pixels = paint_mask(*(tuple(bytes.fromhex(color)) for color in (background, foreground)))
    files = [save_image(tmp_path / f"mask{suffix}", pixels, quality=95, subsampling=0)]
    for rule in ("auto", "threshold", "nonzero"):
        with pytest.raises(InputError, match=r"(?s)all object.*#[0-9a-f]{6} \(.*--object-values"):
            resolve_and_read(files, rule)
    assert np.array_equal(resolve_and_read(files, f"values:#{foreground}"), [MASK])


def test_single_gray_level_selects_whole_region_of_jpeg(tmp_path):
    files = [save_image(tmp_path / "mask.jpg", ZERO_ONE * 100)]
    assert np.array_equal(resolve_and_read(files, "values:100"), [MASK])


def test_all_white_dataset_is_rejected_but_one_white_mask_is_not(tmp_path):
    white_file = save_image(tmp_path / "white.png", np.full(MASK.shape, 255, np.uint8))
    with pytest.raises(InputError, match="every mask would be all object"):
        resolve_and_read([white_file])
    masks = resolve_and_read([white_file, save_image(tmp_path / "mask.png", ZERO_ONE * 255)])
    assert np.array_equal(masks, [np.ones_like(MASK), MASK])


def test_red_on_white_mask_among_white_on_black_is_named(tmp_path):
    files = [save_image(tmp_path / f"{index}.png", ZERO_ONE * 255) for index in range(5)]
    files.append(save_image(tmp_path / "red.png", paint_mask((255, 255, 255), (255, 0, 0))))
    with pytest.raises(InputError, match=r"red\.png has #ffffff .*#ff0000"):
        resolve_and_read(files)


@pytest.mark.parametrize("background", [(13, 1, 1), (30, 24, 40)])
def test_tinted_jpeg_masks_are_thresholded(tmp_path, background):
    expected = [np.pad(MASK, ((0, 32), (0, 16))), np.zeros((64, 64), bool)]
    files = []
    for index, mask in enumerate(expected):
        pixels = paint_mask(background, (255, 255, 253), mask)
        pixels[32:48, 20:], pixels[50:, :30] = (0, 0, 0), (40, 20, 10)
        files.append(save_image(tmp_path / f"{index}.jpg", pixels))
    assert np.array_equal(resolve_and_read(files), expected)


def test_dark_and_bright_color_labels_in_jpeg_are_rejected(tmp_path):
    pixels = np.vstack([paint_mask((0, 0, 0), color) for color in ((250, 110, 30), (50, 110, 30))])
    with pytest.raises(InputError, match="several distinct values would be background"):
        resolve_and_read([save_image(tmp_path / "labels.jpg", pixels)])
