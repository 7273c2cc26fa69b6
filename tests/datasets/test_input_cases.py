"""Publicly reported input problems, reproduced by `input_cases` and run through the commands."""

import json

import numpy as np
import pytest
from PIL import Image

import input_cases
from helpers import ROOT
from msrnet_jax.datasets.layouts import open_datasets
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.images.decode import read_image
from reference import get_reference_path


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """An empty directory that is also the working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run_score(run_cli, directory):
    """Run `msrnet score` and return its metrics."""

    def run(*arguments, pred="truth", masks="masks"):
        result = run_cli("score", "--pred", pred, "--masks", masks, "--json", "s.json", "--overwrite", *arguments)
        assert result.code == 0, result.err
        return json.loads((directory / "s.json").read_text())[pred]

    return run


@pytest.mark.parametrize(
    ("write_case", "message", "object_values"),
    [
        (input_cases.write_labels_without_zero, "would be all object", "1,3"),
        (input_cases.write_inverted_masks, "surround nearly every image", "0-127"),
    ],
)
def test_implausible_masks_require_object_values(
    write_case, message, object_values, directory, run_cli, run_failing_cli, run_score
):
    write_case(directory)
    result = run_cli("data", "check", ".")
    assert result.code == 1
    assert message in result.out
    error = run_failing_cli("score", "--pred=truth", "--masks=masks")
    for fragment in (message, "%)", "--object-values"):
        assert fragment in error
    assert run_score("--object-values", object_values)["iou"] == 1


@pytest.mark.parametrize(
    ("write_case", "pred"),
    [
        (input_cases.write_dark_and_bright_labels, "truth"),
        (input_cases.write_predictions_in_alpha, "cutouts"),
        (input_cases.write_masks_with_stem_suffix, "truth"),
        (input_cases.write_nearly_opaque_masks, "truth"),
    ],
)
def test_perfect_predictions_have_iou_1(write_case, pred, directory, run_score):
    write_case(directory)
    metrics = run_score(pred=pred)
    assert metrics["iou"] == 1
    assert metrics["count"] == 3


@pytest.mark.parametrize(
    ("write_case", "arguments", "exit_code", "expected_fragments"),
    [
        (input_cases.write_dark_and_bright_labels, [], 0, ["object is above 0"]),
        (input_cases.write_exif_rotation_on_images_only, [], 0, ["3 images are rotated", "images/2.jpg"]),
        (input_cases.write_12_bit_images, [], 0, ["3 pairs"]),
        (
            input_cases.write_rgb_tiffs_tagged_gray,
            ["--image-folder=Original", "--mask-folder=Ground Truth"],
            0,
            ["3 pairs"],
        ),
        (input_cases.write_masks_with_stem_suffix, [], 0, ["3 pairs"]),
        (input_cases.write_masks_next_to_images, [], 0, ["train: 3 pairs", "valid: 3 pairs", "test: 3 pairs"]),
        (input_cases.write_truncated_validation_image, [], 1, ["val/images/0.png cannot be read"]),
        (input_cases.write_zero_one_jpeg_masks, [], 1, ["destroys 0/1 masks"]),
        (input_cases.write_partly_nested_pairs, [], 0, ["6 pairs"]),
    ],
)
def test_data_check_report(write_case, arguments, exit_code, expected_fragments, directory, run_cli):
    write_case(directory)
    result = run_cli("data", "check", ".", *arguments)
    assert result.code == exit_code, result.out
    for fragment in expected_fragments:
        assert fragment in result.out


def test_12_bit_image_is_scaled_to_8_bits(directory):
    input_cases.write_12_bit_images(directory)
    file = directory / "images/0.png"
    assert np.array_equal(read_image(file)[..., 0], np.asarray(Image.open(file)) // 16)


def test_rgb_tiff_tagged_gray_is_read_in_color(directory):
    input_cases.write_rgb_tiffs_tagged_gray(directory)
    assert read_image(directory / "Original/0.tif")[-8:, -8:].mean((0, 1)) == pytest.approx([134, 204, 164], abs=4)


def test_predict_reads_uncommon_suffixes_and_reports_corrupt_heic(directory, run_failing_cli, weights):
    input_cases.write_uncommon_suffixes(directory)
    assert "from_a_phone.HEIC" in run_failing_cli("predict", "--weights", weights, "photos", "--out=out")
    assert sorted(file.stem for file in directory.glob("out/*")) == ["from_a_browser", "from_the_web", "plain"]


def test_cutouts_keep_icc_profile_and_transparency(directory, run_cli, weights):
    input_cases.write_image_with_icc_profile(directory)
    input_cases.write_image_with_transparency(directory)
    assert run_cli("predict", "--weights", weights, "photos", "--out=out", "--cutout", "--threshold=0.001").code == 0
    expected_profile = Image.open("photos/profiled.jpg").info["icc_profile"]
    assert Image.open("out/cutout/profiled.png").info["icc_profile"] == expected_profile
    input_alpha = np.asarray(Image.open("photos/window.png"))[..., 3]
    output_alpha = np.asarray(Image.open("out/cutout/window.png"))[..., 3]
    assert np.array_equal(output_alpha > 0, input_alpha > 0)


def test_video_clips_form_one_dataset(directory, run_cli, run_score):
    input_cases.write_video_clips(directory)
    result = run_cli(
        "train", "--config", ROOT / "tests/support/third_family.py", "--data=TrainDataset_per_sq", "--workdir=run"
    )
    assert result.code == 0, result.err
    assert "6 pairs" in result.err
    metrics = run_score(pred="maps", masks="TestDataset_per_sq")
    assert metrics["count"] == 6
    assert metrics["iou"] == 1


def test_predictions_for_empty_masks_are_not_normalized_by_default(directory, run_score):
    input_cases.write_empty_masks(directory)
    metrics = run_score(pred="maps")
    assert metrics["mae"] < 0.01
    assert metrics["dice"] == 1
    assert run_score("--stretch-empty", pred="maps")["mae"] > 0.25


@pytest.mark.parametrize("dataset", ["CAMO/Test", "CAMO/Train", "COD10K-v3"])
def test_real_datasets_load_without_warnings(dataset, caplog):
    datasets = open_datasets([get_reference_path("data") / dataset], DataOptions(split="both"))
    assert {example.mask_rule for examples in datasets.values() for example in examples} == {"threshold"}
    assert [record.message for record in caplog.records if record.levelname != "INFO"] == []
