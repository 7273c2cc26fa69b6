"""Generators of small synthetic datasets that reproduce publicly reported input problems.

Each `write_*` function writes one case into `directory`. If a case has `truth/`, it contains the intended 0/255 masks,
which also serve as perfect predictions.
"""

import struct

import numpy as np
from PIL import Image, ImageCms

from image_files import make_exif, save_image

HEIGHT, WIDTH = 96, 128


def write_labels_without_zero(directory):
    """Write trimaps as in Oxford-IIIT Pet: 1 is the animal, 2 the background and 3 the outline. No pixel is 0."""
    for index in range(3):
        mask = _make_object_mask(index)
        interior = _make_box_mask(11 + index, 13 + 2 * index, 26, 34)
        _save_example(directory, index, mask, np.select([interior, mask], [1, 3], 2).astype(np.uint8))


def write_dark_and_bright_labels(directory):
    """Write a CVAT export with two labels on black. The smaller object's color has no channel above 128."""
    for index in range(3):
        bright = _make_object_mask(index)
        dark = _make_box_mask(55, 70, 30, 36)
        colors = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        colors[bright] = (180, 110, 30)
        colors[dark] = (50, 110, 30)
        _save_example(directory, index, bright | dark, colors)


def write_predictions_in_alpha(directory):
    """Write perfect predictions as RGBA cutouts, as background removers and `predict --cutout` do."""
    for index in range(3):
        mask = _make_object_mask(index)
        _save(directory / f"masks/{index}.png", mask)
        _save(directory / f"cutouts/{index}.png", np.dstack([_make_image(mask, index), mask * np.uint8(255)]))


def write_uncommon_suffixes(directory):
    """Write a .jpg, a JPEG named .jfif, an AVIF (if Pillow can encode it) and a file with only a HEIC header."""
    image = Image.fromarray(_make_image(_make_object_mask(0), 0))
    _save(directory / "photos/plain.jpg", image)
    _save(directory / "photos/from_a_browser.jfif", image, format="JPEG")
    if ".avif" in Image.registered_extensions():
        _save(directory / "photos/from_the_web.avif", image)
    (directory / "photos/from_a_phone.HEIC").write_bytes(struct.pack(">I", 24) + b"ftypheic\0\0\0\0mif1heic")


def write_exif_rotation_on_images_only(directory):
    """Write images with EXIF orientation 3 (180 degrees), and untagged masks that match the stored pixels."""
    for index in range(3):
        mask = _make_object_mask(index)
        _save(directory / f"images/{index}.jpg", _make_image(mask, index), exif=make_exif(3))
        _save(directory / f"masks/{index}.png", mask)


def write_12_bit_images(directory):
    """Write grayscale 16-bit PNGs from a 12-bit sensor: no value is above 4095."""
    for index in range(3):
        mask = _make_object_mask(index)
        _save(directory / f"images/{index}.png", _make_image(mask, index)[..., 1].astype(np.uint16) * 16)
        _save(directory / f"masks/{index}.png", mask)


def write_rgb_tiffs_tagged_gray(directory):
    """Write CVC-ClinicDB's layout, with RGB TIFFs that are tagged as grayscale, as reported for that dataset."""
    for index in range(3):
        mask = _make_object_mask(index)
        _save_rgb_tiff_tagged_gray(directory / f"Original/{index}.tif", _make_image(mask, index))
        _save(directory / f"Ground Truth/{index}.tif", mask)


def write_masks_with_stem_suffix(directory):
    """Write ISIC's file names: the mask of ISIC_0000001.jpg is ISIC_0000001_segmentation.png."""
    for index in range(3):
        mask = _make_object_mask(index)
        _save(directory / f"images/ISIC_{index:07}.jpg", _make_image(mask, index))
        _save(directory / f"masks/ISIC_{index:07}_segmentation.png", mask)
        _save(directory / f"truth/ISIC_{index:07}.png", mask)


def write_masks_next_to_images(directory):
    """Write Roboflow's mask export: train, valid and test each contain x.jpg, x_mask.png (0/1) and _classes.csv."""
    for split_index, split in enumerate(("train", "valid", "test")):
        for index in range(3):
            mask = _make_object_mask(index)
            stem = f"{split}/scene{index}_jpg.rf.{16 * split_index + index:032x}"
            _save(directory / f"{stem}.jpg", _make_image(mask, 3 * split_index + index))
            _save(directory / f"{stem}_mask.png", mask.astype(np.uint8))
        (directory / split / "_classes.csv").write_text("Pixel Value, Class\n0, background\n1, animal\n")


def write_truncated_validation_image(directory):
    """Write {train,val}/{images,masks}, as skin-lesion projects distribute ISIC. One file in val is truncated."""
    for split_index, split in enumerate(("train", "val")):
        for index in range(3):
            mask = _make_object_mask(index)
            _save(directory / f"{split}/images/{index}.png", _make_image(mask, 3 * split_index + index))
            _save(directory / f"{split}/masks/{index}.png", mask)
    truncated = directory / "val/images/0.png"
    truncated.write_bytes(truncated.read_bytes()[:2000])


def write_video_clips(directory):
    """Write MoCA-Mask's layout, <split>/<clip>/{Imgs,GT}, with the same frame names in every clip.

    `maps/` contains perfect predictions for the test split.
    """
    for split, clips in (("TrainDataset_per_sq", ("crab", "moth")), ("TestDataset_per_sq", ("fox", "ibex"))):
        for clip in clips:
            for index in range(3):
                mask = _make_object_mask(index)
                stem = f"{5 * index:05}"
                _save(directory / split / clip / f"Imgs/{stem}.jpg", _make_image(mask, [index, *clip.encode()]))
                _save(directory / split / clip / f"GT/{stem}.png", mask)
                if split.startswith("Test"):
                    _save(directory / "maps" / clip / f"{stem}.png", mask)


def write_image_with_icc_profile(directory):
    """Write a JPEG with an ICC profile. Pillow can only create sRGB, which substitutes for a phone's Display P3."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    _save(directory / "photos/profiled.jpg", _make_image(_make_object_mask(0), 0), icc_profile=profile)


def write_image_with_transparency(directory):
    """Write an RGBA image with a fully transparent rectangle."""
    alpha = ~_make_box_mask(32, 44, 32, 40) * np.uint8(255)
    _save(directory / "photos/window.png", np.dstack([_make_image(_make_object_mask(0), 0) // 2, alpha]))


def write_nearly_opaque_masks(directory):
    """Write white-on-black RGBA masks in which one pixel has alpha 254."""
    for index in range(3):
        mask = _make_object_mask(index)
        gray = mask * np.uint8(255)
        alpha = np.full((HEIGHT, WIDTH), 255, np.uint8)
        alpha[0, 0] = 254
        _save_example(directory, index, mask, np.dstack([gray, gray, gray, alpha]))


def write_inverted_masks(directory):
    """Write masks with a black object on white."""
    for index in range(12):
        mask = _make_object_mask(index)
        _save_example(directory, index, mask, ~mask)


def write_zero_one_jpeg_masks(directory):
    """Write 0/1 masks as JPEG, whose compression destroys them."""
    for index in range(3):
        mask = _make_object_mask(index)
        _save(directory / f"images/{index}.jpg", _make_image(mask, index))
        _save(directory / f"masks/{index}.jpg", mask.astype(np.uint8), quality=95)


def write_partly_nested_pairs(directory):
    """Write two pairs directly in images/ and masks/, and four in their subdirectories `more`."""
    for index in range(6):
        mask = _make_object_mask(index)
        subdirectory = "more/" if index > 1 else ""
        _save(directory / f"images/{subdirectory}{index}.jpg", _make_image(mask, index))
        _save(directory / f"masks/{subdirectory}{index}.png", mask)


def write_empty_masks(directory):
    """Write two empty masks whose predictions in `maps/` are at most 1/255, and two masks with perfect predictions."""
    for index in range(4):
        mask = _make_object_mask(index) & bool(index % 2)
        _save(directory / f"masks/{index}.png", mask)
        _save(directory / f"maps/{index}.png", mask if index % 2 else _make_box_mask(0, 0, 50, WIDTH).astype(np.uint8))


def _make_box_mask(top, left, height, width):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[top : top + height, left : left + width] = True
    return mask


def _make_object_mask(index):
    """Return a box in the upper left quadrant, so that a 180-degree rotation moves all of it."""
    return _make_box_mask(8 + index, 10 + 2 * index, 32, 40)


def _make_image(mask, seed):
    pixels = np.where(mask[..., None], (70, 40, 20), (120, 190, 150))
    return (pixels + np.random.default_rng(seed).integers(0, 30, pixels.shape)).astype(np.uint8)


def _save(path, image, **options):
    """Save like `save_image`, but write a boolean array as 8-bit 0/255."""
    is_boolean = isinstance(image, np.ndarray) and image.dtype == bool
    save_image(path, image * np.uint8(255) if is_boolean else image, **options)


def _save_example(directory, index, true_mask, encoded_mask):
    _save(directory / f"images/{index}.jpg", _make_image(true_mask, index))
    _save(directory / f"masks/{index}.png", encoded_mask)
    _save(directory / f"truth/{index}.png", true_mask)


def _save_rgb_tiff_tagged_gray(path, pixels):
    """Write three interleaved 8-bit samples per pixel, with PhotometricInterpretation 1 and no ExtraSamples."""
    height, width, _ = pixels.shape
    bits_offset = 8 + 2 + 12 * 10 + 4
    tags = [
        (256, 3, 1, width), (257, 3, 1, height), (258, 3, 3, bits_offset), (259, 3, 1, 1), (262, 3, 1, 1),
        (273, 4, 1, bits_offset + 6), (277, 3, 1, 3), (278, 3, 1, height), (279, 4, 1, pixels.size), (284, 3, 1, 1),
    ]  # fmt: skip
    header = b"II" + struct.pack("<HIH", 42, 8, len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header + struct.pack("<I3H", 0, 8, 8, 8) + pixels.tobytes())
