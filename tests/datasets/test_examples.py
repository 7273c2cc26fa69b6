"""Dataset validation: masks are either read correctly or rejected with an error that names the fix."""

import re

import cv2
import numpy as np
import pytest

from image_files import make_smooth_image, make_two_object_labels, save_image
from msrnet_jax import InputError
from msrnet_jax.datasets.layouts import open_datasets
from msrnet_jax.datasets.options import DataOptions

LABELS = make_two_object_labels()
MASK = LABELS > 0
IMAGE = make_smooth_image(*LABELS.shape)
MASK_WITH_BORDER = 2 * cv2.dilate(MASK.view(np.uint8), np.ones((9, 9))) - MASK
"""0 is the background, 1 the object and 2 a border around it."""


def round_trip_mask(directory, pixels, suffix=".png", **options):
    """Write a dataset whose two masks are `pixels`, and return the first mask as the dataset reads it."""
    for stem in "ab":
        save_image(directory / f"images/{stem}.png", IMAGE)
        save_image(directory / f"masks/{stem}{suffix}", pixels)
    (examples,) = open_datasets([directory], DataOptions(**options)).values()
    return examples[0].read_mask()


@pytest.mark.parametrize("seed", range(60))
def test_random_labels_are_read_correctly_or_require_object_values(seed, tmp_path):
    rng = np.random.default_rng(seed)
    is_color = seed % 2 == 1
    has_black_background = seed % 3 == 0
    levels = np.arange(1, rng.choice([9, 128, 256]))
    palette = rng.choice(levels, (3, 3) if is_color else (3,), replace=is_color).astype(np.uint8)
    palette[0] *= not has_black_background
    try:
        mask = round_trip_mask(tmp_path, palette[LABELS])
    except InputError as error:
        assert re.search(r"(?s)a\.png has .*\(\d+\.\d%\).*--object-values", str(error))  # noqa: PT017
        assert not has_black_background or palette.max() == 255
        object_values = ",".join(f"#{bytes(value).hex()}" if is_color else str(value) for value in palette[1:])
        mask = round_trip_mask(tmp_path, palette[LABELS], object_values=object_values)
    assert np.array_equal(mask, MASK)


@pytest.mark.parametrize(
    "pixels",
    [
        pytest.param(
            np.dstack([MASK * 255] * 3 + [np.where(np.arange(64) < 2, 0, 255) + 0 * LABELS]), id="transparent_margin"
        ),
        pytest.param(np.dstack([~MASK * 255] * 3 + [MASK * 255]), id="black_on_transparent_white"),
        pytest.param(np.dstack([MASK * 255, 0 * LABELS, 0 * LABELS, MASK * 100]), id="translucent"),
        pytest.param(np.dstack([MASK * 255] * 3 + [0 * LABELS]), id="all_zero_alpha"),
        pytest.param(np.array([[68, 1, 84], [253, 231, 37]])[MASK * 1], id="matplotlib_default_colormap"),
        pytest.param(np.where(MASK, 255, 30), id="gray_background"),
    ],
)
def test_uncommon_mask_encodings_are_read_correctly(pixels, tmp_path):
    assert np.array_equal(round_trip_mask(tmp_path, pixels.astype(np.uint8)), MASK)


@pytest.mark.parametrize(
    ("pixels", "suffix", "message"),
    [
        (MASK * 1, ".webp", "destroys 0/1"),
        (np.where(MASK, 255, 200), ".png", "all object"),
        (~MASK * 255, ".jpg", "surround"),
        (np.array([[0, 0, 0], [250, 30, 30], [0, 0, 100]])[LABELS], ".jpg", "several distinct values"),
        (np.array([[0, 0, 0], [128, 0, 0], [224, 224, 192]])[MASK_WITH_BORDER], ".png", "'ignore' border"),
    ],
)
def test_implausible_masks_are_rejected(pixels, suffix, message, tmp_path):
    with pytest.raises(InputError, match=message):
        round_trip_mask(tmp_path, pixels.astype(np.uint8), suffix)


def test_object_values_that_match_no_pixel_are_rejected(tmp_path):
    with pytest.raises(InputError, match="no pixel of any mask matches 7"):
        round_trip_mask(tmp_path, MASK, object_values="7")


def test_mask_of_another_size_is_accepted_unless_transposed(tmp_path):
    for stem in "ab":
        save_image(tmp_path / f"images/{stem}.jpg", np.full((6, 8), 200, np.uint8))
        save_image(tmp_path / f"masks/{stem}.png", np.eye(9, dtype=bool))
    (examples,) = open_datasets([tmp_path], DataOptions()).values()
    assert examples[0].read_mask().shape == (9, 9)
    save_image(tmp_path / "masks/b.png", np.full((8, 6), 200, np.uint8))
    with pytest.raises(InputError, match=r"b\.png is 6x8.*rotation"):
        open_datasets([tmp_path], DataOptions())


def test_transposed_mask_is_rejected_at_any_scale(tmp_path):
    save_image(tmp_path / "images/a.png", IMAGE)
    save_image(tmp_path / "masks/a.png", MASK.T[::2, ::2])
    with pytest.raises(InputError, match="has a rotation"):
        open_datasets([tmp_path], DataOptions())
