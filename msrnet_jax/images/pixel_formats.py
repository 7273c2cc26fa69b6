"""Conversion of an open Pillow image to upright 8-bit pixels: EXIF orientation, bit depth and alpha."""

from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from msrnet_jax.images.frames import is_animated
from msrnet_jax.images.pillow_arrays import copy_pixels

BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 32)
EXIF_TRANSFORMS = {
    2: (0, True),
    3: (2, False),
    4: (2, True),
    5: (3, True),
    6: (3, False),
    7: (1, True),
    8: (1, False),
}
"""For each EXIF orientation: the counterclockwise 90-degree rotations to apply, and whether to mirror afterwards."""


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, or 1 if it has none."""
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def scale_to_uint8(values: np.ndarray, max_value: float) -> np.ndarray:
    """Scale nonnegative integers to uint8, assuming the smallest of `BIT_DEPTHS` that can represent `max_value`.

    The dtype does not give the bit depth: a 12-bit sensor's values are stored as uint16.
    """
    return (values >> (_infer_bit_depth(max_value) - 8)).astype(np.uint8)


def decode_high_bit_depth(image: Any) -> np.ndarray | None:
    """Return the unscaled pixels of a Pillow image with more than 8 bits per channel, or None for any other image.

    The result has shape (height, width) or (height, width, 3 or 4), with the EXIF orientation applied.
    """
    if image.mode.startswith("I") or image.mode == "F":
        is_white_zero = getattr(image, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
        values = np.asarray(ImageOps.exif_transpose(image))
        if is_white_zero and image.mode != "F":
            return 2 ** _infer_bit_depth(values.max()) - 1 - values
        return values
    if not _is_16_bit_color(image):
        return None
    # Pillow keeps only the high byte of each color channel, so decode with OpenCV.
    image.fp.seek(0)
    content, page_range = np.frombuffer(image.fp.read(), np.uint8), (image.tell(), image.tell() + 1)
    is_decoded, pages = cv2.imdecodemulti(content, cv2.IMREAD_UNCHANGED, range=page_range)
    if not is_decoded:
        raise ValueError("its 16-bit data is corrupt")
    pixels = pages[0]
    pixels[..., :3] = pixels[..., 2::-1]
    orientation = 1 if image.format == "TIFF" else get_orientation(image)
    rotation_count, is_mirrored = EXIF_TRANSFORMS.get(orientation, (0, False))
    return np.ascontiguousarray(np.rot90(pixels, rotation_count)[:, :: -1 if is_mirrored else 1])


def decode_to_8_bits(image: Image.Image, in_place: bool = True) -> Image.Image:
    """Apply the EXIF orientation and scale to 8 bits; Pillow's `convert` would clip larger values instead."""
    if (pixels := decode_high_bit_depth(image)) is None:
        is_premultiplied = in_place and _defer_alpha_division(image)
        decoded = ImageOps.exif_transpose(image, in_place=in_place) or image
        if decoded.mode in ("RGBA", "LA") and not _is_transparency(np.asarray(decoded.getchannel("A")), image):
            return decoded.convert(decoded.mode.removesuffix("A"))
        return Image.merge("RGBa", decoded.split()).convert("RGBA") if is_premultiplied else decoded
    if pixels.dtype.kind == "f":
        raise ValueError("its pixels are floating-point, which have no defined range; save it with 8 or 16 bits")
    if pixels.min() < 0:
        pixels = pixels.astype(np.int64) - pixels.min()
    if pixels.shape[2:] == (4,) and not _is_transparency(pixels[..., 3], image):
        pixels = pixels[..., :3]
    if pixels.ndim == 2 or pixels.shape[2] == 3:
        return Image.fromarray(scale_to_uint8(pixels, pixels.max()))
    colors, alpha = pixels[..., :3], pixels[..., 3]
    return Image.fromarray(np.dstack([scale_to_uint8(colors, colors.max()), scale_to_uint8(alpha, alpha.max())]))


def split_alpha(image: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the uint8 RGB colors of an 8-bit `image`, and its alpha channel or None."""
    if not image.has_transparency_data:
        return composite_on_white(image), None
    rgba = np.asarray(image.convert("RGBA"))
    return rgba[..., :3], np.ascontiguousarray(rgba[..., 3])


def composite_on_white(image: Image.Image) -> np.ndarray:
    """Return an 8-bit `image` on a white background, as uint8 RGB of shape (height, width, 3)."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return copy_pixels(image if image.mode == "RGB" else image.convert("RGB"))


def _infer_bit_depth(max_value: float) -> int:
    return next((depth for depth in BIT_DEPTHS if max_value < 2**depth), BIT_DEPTHS[-1])


def _is_16_bit_color(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", ())
    if not tiles or image.mode not in ("RGB", "RGBA"):
        return False
    return any(f"{image.mode};16{byte_order}" in str(tiles[0].args) for byte_order in "BLN")


def _defer_alpha_division(image: Any) -> bool:
    """Make Pillow load premultiplied colors as they are stored, and return whether `image` has them.

    Pillow would divide the colors by the alpha band, which destroys them if that band is not transparency.
    """
    is_premultiplied = image.format == "TIFF" and any(tile.args[0] == "RGBa" for tile in image.tile)
    if is_premultiplied:
        image.tile = [tile._replace(args=("RGBA", *tile.args[1:])) for tile in image.tile]
    return is_premultiplied


def _is_transparency(alpha: np.ndarray, image: Image.Image) -> bool:
    """Return whether `alpha`, the last band of `image`, is transparency and not data such as an infrared band.

    Transparency has an opaque pixel. Outside TIFF, a soft cutout and a blank frame of an animation need none.
    """
    max_alpha = int(alpha.max())
    if max_alpha == 2 ** _infer_bit_depth(max_alpha) - 1:
        return True
    return image.format != "TIFF" and (is_animated(image) or alpha.min() == 0 < max_alpha)
