"""Dataset discovery in published directory layouts, and errors for common mistakes."""

import logging
import os
import re

import numpy as np
import pytest

from image_files import save_image
from msrnet_jax import InputError
from msrnet_jax.data.splits import open_splits
from msrnet_jax.datasets.layouts import find_datasets, open_datasets
from msrnet_jax.datasets.options import DataOptions

IMAGE = np.pad(np.full((4, 6), 255, np.uint8), 1)


def write_files(root, stems=("a", "b"), **suffix_by_directory):
    """Write one image per stem into each directory. Its gray level depends on the stem."""
    for directory, suffix in suffix_by_directory.items():
        for stem in stems:
            level = np.uint8(129 + sum(stem.encode()) % 127)
            save_image(root / directory / f"{stem}{suffix}", np.minimum(IMAGE, level))


def find_pair_names(source, **options):
    """Return the names of the pairs in `source`, by dataset name."""
    datasets = find_datasets(source, DataOptions(**options))
    return {dataset.name: [pair.name for pair in dataset.pairs] for dataset in datasets}


@pytest.mark.parametrize(
    ("images", "masks", "other_directories"),
    [
        ("Image", "GT_Object", ["GT_Edge", "GT_Instance"]),
        ("Imgs", "GT", ["Instance", "Edge"]),
        ("Image", "Mask", []),
        ("im", "gt", []),
        ("images", "masks", ["__MACOSX"]),
    ],
)
def test_standard_directory_names_are_found(tmp_path, images, masks, other_directories):
    root = tmp_path / "dataset"
    write_files(root, **{images: ".JPG", masks: ".png"}, **dict.fromkeys(other_directories, ".png"))
    for system_file in ("Thumbs.db", "desktop.ini", ".DS_Store", "._a.jpg"):
        (root / images / system_file).write_text("x")
    (dataset,) = find_datasets(root, DataOptions())
    assert dataset.name == "dataset"
    assert [pair.name for pair in dataset.pairs] == ["a", "b"]
    assert {pair.image.parent.name for pair in dataset.pairs} == {images}
    assert {pair.mask.parent.name for pair in dataset.pairs} == {masks}


def test_cod10k_requires_split_and_skips_noncam_images(tmp_path, caplog):
    root = tmp_path / "COD10K"
    write_files(root / "Train", ["COD10K-CAM-1", "COD10K-NonCAM-2"], Image=".jpg", GT_Object=".png")
    write_files(root / "Test", ["COD10K-CAM-3"], Image=".jpg", GT_Object=".png")
    with caplog.at_level(logging.INFO, "msrnet_jax"):
        assert find_pair_names(root, split="train") == {"COD10K/Train": ["COD10K-CAM-1"]}
    assert "Skipped 1 COD10K-NonCAM" in caplog.text
    assert "--split" in caplog.text
    assert len(find_pair_names(root / "Train", keep_noncam=True)["COD10K/Train"]) == 2
    with pytest.raises(InputError, match="--split"):
        find_pair_names(root)


def test_camo_splits_share_one_mask_directory(tmp_path):
    root = tmp_path / "CAMO"
    write_files(root, "ab", **{"Images/Train": ".jpg", "GT": ".png"})
    write_files(root, "c", **{"Images/Test": ".jpg", "GT": ".png"})
    assert find_pair_names(root, split="test") == {"CAMO/Test": ["c"]}
    assert find_pair_names(root / "Images/Test") == {"CAMO/Test": ["c"]}
    assert find_pair_names(root, split="train") == {"CAMO/Train": ["a", "b"]}


def test_splits_inside_image_and_mask_directories(tmp_path):
    for split in ("train", "val"):
        write_files(tmp_path, [split], **{f"images/{split}": ".png", f"masks/{split}": ".png"})
    datasets = find_datasets(tmp_path, DataOptions(split="both"))
    assert [dataset.pairs[0].name for dataset in datasets] == ["train", "val"]
    assert find_datasets(tmp_path / "images/val", DataOptions())[0].pairs[0].mask == tmp_path / "masks/val/val.png"


def test_bundled_test_sets_stay_separate_and_are_not_trained_on(tmp_path):
    write_files(tmp_path / "TrainValDataset", Imgs=".jpg", GT=".png")
    for name in ("CAMO", "NC4K"):
        write_files(tmp_path / "TestDataset" / name, Imgs=".jpg", GT=".png")
    assert list(find_pair_names(tmp_path, split="test")) == ["CAMO", "NC4K"]
    assert len(open_splits([tmp_path], DataOptions()).training) == 2
    with pytest.raises(InputError, match="several datasets"):
        open_splits([tmp_path / "TestDataset"], DataOptions())


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_dataset_yaml_entries_are_selected_by_name(tmp_path, encoding, newline):
    write_files(tmp_path / "données", photos=".jpg", labels="_gt.png")
    entry = "  root: données\n  image: {path: photos, suffix: .jpg}\n  mask: {path: labels, suffix: _gt.png}\n"
    file = tmp_path / "dataset.yaml"
    file.write_text(f"camo_tr:\n{entry}camo_te:\n{entry}", encoding, newline=newline)
    assert find_pair_names(file) == {"camo_tr": ["a", "b"], "camo_te": ["a", "b"]}
    assert len(open_splits([f"{file}:camo_tr"], DataOptions()).training) == 2
    with pytest.raises(InputError, match="has no entry nc4k"):
        find_pair_names(f"{file}:nc4k")


def test_dataset_yaml_accepts_backslashes_and_rejects_cp1252(tmp_path):
    write_files(tmp_path / "sets/é", **{"2024": ".jpg", "masks": ".png"})
    text = "2024: {root: sets\\é, image: {path: 2024}, mask: {path: masks}}"
    file = tmp_path / "dataset.yaml"
    file.write_text(text, "utf-8")
    assert find_pair_names(f"{file}:2024") == {"2024": ["a", "b"]}
    file.write_text(text, "cp1252")
    with pytest.raises(InputError, match="Save it as UTF-8"):
        find_pair_names(file)


@pytest.mark.parametrize("text", ["", "a: 1", "a: {root: x}", "[1, 2]", "a: ["])
def test_error_names_invalid_dataset_yaml(tmp_path, text):
    (tmp_path / "dataset.yaml").write_text(text)
    with pytest.raises(InputError, match=r"dataset\.yaml"):
        find_pair_names(tmp_path / "dataset.yaml")


def test_two_mask_directories_require_mask_folder_flag(tmp_path):
    write_files(tmp_path, images=".jpg", masks=".png", GT=".png")
    with pytest.raises(InputError, match="--mask-folder"):
        find_pair_names(tmp_path)
    assert list(find_pair_names(tmp_path, mask_folder="GT").values()) == [["a", "b"]]


def test_duplicate_stem_is_rejected(tmp_path):
    write_files(tmp_path, images=".jpg", masks=".png")
    write_files(tmp_path, "a", images=".png")
    with pytest.raises(InputError, match="same stem"):
        find_pair_names(tmp_path)


def test_stems_match_across_unicode_normalization_forms(tmp_path):
    write_files(tmp_path, ["\u00e9"], images=".jpg")
    write_files(tmp_path, ["e\u0301"], masks=".png")
    assert list(find_pair_names(tmp_path).values()) == [["\u00e9"]]


def test_no_pairs_error_shows_an_image_name_and_a_mask_name(tmp_path):
    write_files(tmp_path, ["IMG_1"], images=".png")
    write_files(tmp_path, ["0001"], masks=".png")
    with pytest.raises(InputError, match=r"such as IMG_1.*such as 0001"):
        open_datasets([tmp_path], DataOptions())


@pytest.mark.parametrize("seed", range(10))
def test_unpaired_files_require_allow_unpaired(tmp_path, seed):
    rng = np.random.default_rng(seed)
    stems = ["a.b", "a b", "a", "-1", "ü", "a.png"]
    image_stems, mask_stems = ({"both", *map(str, rng.choice(stems, 4))} for _ in range(2))
    write_files(tmp_path, image_stems, images=".jpg")
    write_files(tmp_path, mask_stems, masks=".PNG")
    assert list(find_pair_names(tmp_path, allow_unpaired=True).values()) == [sorted(image_stems & mask_stems)]
    if unpaired_count := len(image_stems ^ mask_stems):
        with pytest.raises(InputError, match=rf"(?s)^{unpaired_count} of the files.*--allow-unpaired"):
            find_pair_names(tmp_path)


@pytest.mark.parametrize("seed", range(15))
def test_every_file_is_used_or_reported_as_skipped(seed, tmp_path, caplog):
    rng = np.random.default_rng(seed)
    root = tmp_path / "dataset"
    for stem in ("a", *rng.choice(["b", "deep/c", "deep/er/d", "e f"], 3)):
        image_suffix = rng.choice([".png", ".jfif", ".gif"]) if stem == "a" else ".png"
        mask_stem_suffix = rng.choice(["", "_gt", "-Mask"]) if stem == "a" else ""
        save_image(root / f"train/images/{stem}{image_suffix}", IMAGE, format="PNG")
        save_image(root / f"train/masks/{stem}{mask_stem_suffix}.png", IMAGE)
    unused_files = [
        "val/images/v.png",
        "val/masks/v.png",
        "train/edges/a.png",
        "train/images/clip.mp4",
        "notes",
        ".git/x.png",
        "train/images/raw.CR2",
        "train/images/unpaired.png",
        "train/images/thumbnails/a.png",
        "cover.jpg",
    ]
    for name in rng.choice(unused_files, 6):
        save_image(root / name, IMAGE, format="PNG")
    save_image(tmp_path / "external/linked.png", IMAGE)
    (root / "train/linked").symlink_to(tmp_path / "external")
    (root / "train/up").symlink_to(root)

    with caplog.at_level(logging.INFO, "msrnet_jax"):
        (dataset,) = find_datasets(root, DataOptions(split="train", allow_unpaired=True))

    skipped_count = sum(map(int, re.findall(r"(?:  |Skipped )(\d+) (?:x|unpaired files)", caplog.text)))
    file_count = 1 + sum(len(files) for _, _, files in os.walk(root))  # os.walk does not reach linked.png.
    assert 2 * len(dataset.pairs) + skipped_count == file_count
