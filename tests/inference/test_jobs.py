"""The files that `msrnet predict` writes, with untrained weights."""

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import msrnet_jax
from msrnet_jax.images.cutouts import make_cutout
from msrnet_jax.images.objects import find_objects


@pytest.fixture
def image_directory(val_dataset, tmp_path):
    """A directory with two images of the same stem, one of them in a subdirectory."""
    directory = tmp_path / "images"
    (directory / "nested").mkdir(parents=True)
    image = Image.open(val_dataset / "images/scene_0000.png")
    image.resize((50, 30)).save(directory / "a.b.jpg")
    image.resize((21, 33)).save(directory / "nested/a.b.png")
    return directory


def test_cli_outputs_match_python_api(run_cli, weights, image_directory, tmp_path):
    output_directory = tmp_path / "out"
    extras = ["--overlay", "--binary", "--cutout"]
    assert run_cli("predict", "--weights", weights, image_directory, "--out", output_directory, *extras).code == 0
    model = msrnet_jax.load(weights)
    file = image_directory / "nested/a.b.png"
    probabilities = model.predict(file)
    gray_levels = np.asarray(Image.open(output_directory / "nested/a.b.png"))

    assert probabilities.shape == (33, 21)
    assert probabilities.dtype == np.float32
    assert np.array_equal(gray_levels, (255 * probabilities).astype(np.uint8))
    assert 0 < gray_levels.min() < gray_levels.max() < 255
    for image in (str(file), Image.open(file), np.asarray(Image.open(file))):
        assert np.array_equal(model.predict(image), probabilities)
    assert Image.open(output_directory / "overlay/a.b.png").size == (50, 30)
    assert np.array_equal(Image.open(output_directory / "binary/nested/a.b.png"), (gray_levels >= 128) * 255)
    expected_cutout = make_cutout(np.asarray(Image.open(file)), None, probabilities, find_objects(probabilities), 0.5)
    assert np.array_equal(Image.open(output_directory / "cutout/nested/a.b.png"), expected_cutout)


def test_corrupt_image_does_not_stop_other_images(run_failing_cli, weights, image_directory, tmp_path):
    (image_directory / "0 corrupt.jpg").write_text("not an image")
    message = run_failing_cli("predict", "--weights", weights, image_directory, "--out", tmp_path / "out")
    assert "0 corrupt.jpg" in message
    assert len(list((tmp_path / "out").rglob("*.png"))) == 2


def test_output_conflicts_are_rejected(run_cli, run_failing_cli, weights, image_directory):
    command = ["predict", "--weights", weights]
    output_directory = image_directory / "results"
    conflicting_inputs = [image_directory / "a.b.jpg", image_directory / "nested"]
    assert "both be written" in run_failing_cli(*command, *conflicting_inputs, "--out", output_directory)
    command.append(image_directory)
    assert "is an input" in run_failing_cli(*command, "--out", image_directory, "--overwrite")
    assert "is a file" in run_failing_cli(*command, "--out", weights)
    assert run_cli(*command, "--out", output_directory).code == 0
    assert "--overwrite" in run_failing_cli(*command, "--out", output_directory)
    assert "Wrote 2 predictions" in run_cli(*command, "--out", output_directory, "--overwrite").out


def test_video_with_threshold_and_coco_output(weights, val_dataset, run_cli, run_failing_cli, tmp_path):
    input_directory, output_directory = tmp_path / "in", tmp_path / "out"
    input_directory.mkdir()
    video = cv2.VideoWriter(str(input_directory / "clip.avi"), cv2.VideoWriter_fourcc(*"FFV1"), 10, (40, 40))
    image_files = sorted((val_dataset / "images").iterdir())
    for file in image_files:
        video.write(cv2.imread(str(file)))
    video.release()
    expected = list(msrnet_jax.load(weights).predict_many(image_files))
    threshold = float(np.median(expected))
    command = ["predict", "--weights", weights, input_directory, "--out", output_directory]
    command += ["--threshold", threshold, "--binary", "--cutout", "--min-area=1"]

    assert "Wrote 5 predictions" in run_cli(*command, "--objects", tmp_path / "objects.json").out

    coco = COCO(tmp_path / "objects.json")
    for index, (entry, probabilities) in enumerate(zip(coco.imgs.values(), expected, strict=True)):
        assert entry["file_name"] == "clip.avi"
        assert entry["frame"] == index
        name = f"clip/{index:06}.png"
        expected_mask = probabilities >= threshold
        assert np.array_equal(Image.open(output_directory / name), (255 * probabilities).astype(np.uint8))
        assert np.array_equal(Image.open(output_directory / "binary" / name), 255 * expected_mask)
        assert np.array_equal(sum(map(coco.annToMask, coco.imgToAnns[entry["id"]])), expected_mask)
    assert "--overwrite" in run_failing_cli(*command)
    assert "5 of them in an earlier run" in run_cli(*command, "--resume").out
    (input_directory / "corrupt.mp4").write_text("not a video")
    assert "corrupt.mp4 cannot be read as a video" in run_failing_cli(*command, "--overwrite", "--tile=32")
