"""TIFF pages and alpha bands that are not part of the image."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from image_files import make_smooth_image, save_image
from msrnet_jax import InputError
from msrnet_jax.images.decode import (
    convert_pillow_image,
    open_image,
    read_color_and_alpha,
    read_image,
    split_color_and_alpha,
    verify_image,
)
from msrnet_jax.images.frames import iter_frames

IMAGE = make_smooth_image(32, 48)
INFRARED = (0.6 * IMAGE[..., 1] + 20).astype(np.uint8)
PAGES = {
    "image": (IMAGE, {"photometric": "rgb"}),
    "flipped": (IMAGE[::-1], {"photometric": "rgb"}),
    "16-bit": (IMAGE * np.uint16(257), {"photometric": "rgb"}),
    "16-bit flipped": (IMAGE[::-1] * np.uint16(257), {"photometric": "rgb"}),
    "overview": (IMAGE[::2, ::2], {"photometric": "rgb", "subfiletype": 1}),
    "mask": (np.ones((32, 48), bool), {"photometric": "mask", "subfiletype": 4}),
    "mask overview": (np.ones((16, 24), bool), {"photometric": "mask", "subfiletype": 5}),
}


def read_all_frames(file):
    with open_image(file) as image:
        return [convert_pillow_image(frame, file) for frame in iter_frames(image)]


@pytest.mark.parametrize(
    ("page_names", "frame_count"),
    [
        (["image", "overview"], 1),
        (["image", "mask"], 1),
        (["image", "mask", "overview", "mask overview"], 1),
        (["overview", "image"], 1),
        (["overview", "16-bit"], 1),
        (["image", "overview", "mask", "flipped", "overview"], 2),
        (["16-bit", "16-bit flipped"], 2),
    ],
)
def test_auxiliary_tiff_pages_are_not_frames(tmp_path, page_names, frame_count):
    file = tmp_path / "pages.tif"
    with tifffile.TiffWriter(file) as writer:
        for pixels, options in map(PAGES.get, page_names):
            writer.write(pixels, metadata=None, **options)
    assert verify_image(file).is_animated == (frame_count > 1)
    assert np.array_equal(read_image(file), IMAGE)
    assert np.array_equal(read_all_frames(file), [IMAGE, IMAGE[::-1]][:frame_count])


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
@pytest.mark.parametrize("band", [INFRARED, INFRARED - INFRARED.min(), INFRARED * 0], ids=["band", "nodata", "zero"])
def test_tiff_alpha_band_without_opaque_pixel_is_ignored(tmp_path, band, scale):
    file = tmp_path / "four_bands.tif"
    tifffile.imwrite(file, np.dstack([IMAGE, band]) * scale, photometric="rgb", extrasamples=[2], metadata=None)
    assert np.array_equal(read_image(file), IMAGE)
    assert read_color_and_alpha(file)[1] is None


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_premultiplied_colors_are_divided_only_by_real_transparency(tmp_path, compression):
    file, options = tmp_path / "associated.tif", {"photometric": "rgb", "extrasamples": [1], "compression": compression}
    tifffile.imwrite(file, np.dstack([IMAGE, INFRARED]), **options)
    assert np.array_equal(read_image(file), IMAGE)
    tifffile.imwrite(file, np.uint8([[[10, 20, 30, 255], [10, 20, 30, 51]]]), **options)
    assert read_color_and_alpha(file)[0].tolist() == [[[10, 20, 30], [50, 100, 150]]]


def test_png_alpha_is_ignored_only_without_opaque_and_transparent_pixels(tmp_path):
    assert np.array_equal(read_image(save_image(tmp_path / "bands.png", np.dstack([IMAGE, INFRARED]))), IMAGE)
    soft_alpha = INFRARED - INFRARED.min()
    cutout_file = save_image(tmp_path / "cutout.png", np.dstack([IMAGE, soft_alpha]))
    assert np.array_equal(read_color_and_alpha(cutout_file)[1], soft_alpha)


def test_blank_frame_of_animation_stays_transparent(tmp_path):
    first, second = (Image.fromarray(np.dstack([IMAGE, np.full_like(INFRARED, alpha)])) for alpha in (0, 255))
    with open_image(save_image(tmp_path / "fade.png", first, save_all=True, append_images=[second])) as image:
        assert [split_color_and_alpha(frame)[1].max() for frame in iter_frames(image)] == [0, 255]


@pytest.mark.parametrize("suffix", [".gif", ".png", ".tif"])
def test_error_names_truncated_animation(tmp_path, suffix):
    first, *others = (Image.fromarray(np.roll(IMAGE, shift, 1)) for shift in range(4))
    file = save_image(tmp_path / f"truncated{suffix}", first, save_all=True, append_images=others)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 6 // 10])
    with pytest.raises(InputError, match=f"truncated{suffix}"):
        read_all_frames(file)
