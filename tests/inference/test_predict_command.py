"""Planning, videos and resumption in `msrnet predict`, with a network that needs no compilation."""

import csv
import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from image_files import save_image
from msrnet_jax.config import resolve_config
from msrnet_jax.files import reserve_outputs
from msrnet_jax.images.video import read_frames
from msrnet_jax.inference import jobs
from msrnet_jax.inference.pipeline import Pipeline
from video_files import FRAME_RATE, encode_video, make_frame, read_frame_index, zero_packet


class RednessPipeline(Pipeline):
    """Detects red pixels, and counts the images that it has seen."""

    image_count = 0

    def predict_logits(self, views):
        images = [image_views[0].astype(np.float32) for image_views in views]
        self.image_count += len(images)
        return iter([(image[..., 0] - image[..., 1] - 150) / 40 for image in images])


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    pipeline = RednessPipeline(resolve_config("msrnet_pvt_v2_nano", {"image_size": 32}))
    monkeypatch.setattr("msrnet_jax.cli.predict.load_model", lambda arguments: (pipeline, arguments.weights))
    monkeypatch.chdir(tmp_path)
    return pipeline


@pytest.fixture
def inputs():
    """A directory with a video of 30 frames between two images."""
    save_image(Path("in/a.png"), make_frame(1))
    encode_video(Path("in/clip.mp4"), range(30))
    save_image(Path("in/z.jpg"), make_frame(2))
    return Path("in")


def read_files(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file() and path.suffix != ".journal")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def run_until_error(run_cli, monkeypatch, command, error, frame_index=20):
    """Run `command`, and raise `error` instead of writing the outputs of the frames from `frame_index` on."""
    write_outputs = jobs._write_outputs

    def write_or_fail(prediction, frame, *arguments):
        if frame.frame_index >= frame_index:
            raise error
        write_outputs(prediction, frame, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(jobs, "_write_outputs", write_or_fail)
        return run_cli(*command)


def test_video_gives_overlay_video_and_timestamps(run_cli):
    timestamps = [0, 1, 2, 6, 7, 15]
    encode_video(Path("clip.mkv"), timestamps)
    assert run_cli("predict", "clip.mkv", "--out=out", "--overlay", "--objects=objects.csv").code == 0
    frames = list(read_frames(Path("out/overlay/clip.mp4")))
    assert [frame.timestamp * FRAME_RATE for frame in frames] == timestamps
    assert (frames[-1].timestamp + frames[-1].duration) * FRAME_RATE == 16
    assert [read_frame_index(frame.pixels) for frame in frames] == list(range(6))
    rows = csv.DictReader(Path("objects.csv").read_text(encoding="utf-8-sig").splitlines())
    actual = {(int(row["frame"]), float(row["timestamp"])) for row in rows}
    assert actual == {(index, timestamp / FRAME_RATE) for index, timestamp in enumerate(timestamps)}


def test_damaged_video_keeps_frame_names_and_fails(run_cli):
    zero_packet(encode_video(Path("clip.avi"), range(10), "mjpeg"), 8)
    result = run_cli("predict", "clip.avi", "--out=out", "--cutout")
    assert result.code == 1
    assert "Wrote 9 predictions" in result.out
    assert "clip.avi has corrupt or missing frames, which were skipped: 8." in result.err
    assert sorted(read_files("out/clip")) == [f"{index:06}.png" for index in range(10) if index != 8]
    assert read_frame_index(np.asarray(Image.open("out/cutout/clip/000009.png"))) == 9


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.webp", "a.tif"])
def test_cutout_of_animation_keeps_transparent_pixels(name, run_cli):
    images = [Image.fromarray(make_frame(index)).convert("RGBA") for index in range(3)]
    for image in images:
        image.paste((255, 0, 0, 0), (32, 0, 64, 48))
    images[0].save(name, save_all=True, append_images=images[1:], lossless=True)
    assert run_cli("predict", name, "--out=out", "--cutout", "--overlay").code == 0
    for index in range(3):
        alpha = np.asarray(Image.open(f"out/cutout/a/{index:06}.png"))[..., 3]
        assert alpha[:, 32:].max() == 0 < alpha[:, :32].max()
    assert Path("out/overlay/a.mp4").exists() == (name != "a.tif")


@pytest.mark.parametrize(
    ("extra_image", "options"),
    [
        ("in/clip/000001.jpg", []),
        ("in/overlay/a.jpg", ["--overlay"]),
        (None, ["--objects=out/a.png"]),
        (None, ["--objects=out/clip/000017.png"]),
        (None, ["--objects=out/overlay/clip.mp4", "--overlay"]),
        (None, ["--objects=out"]),
    ],
)
def test_collision_is_rejected_before_any_write(extra_image, options, inputs, run_failing_cli):
    if extra_image:
        save_image(Path(extra_image), make_frame(0))
    else:
        options = [*options, "--objects-format=coco"]
    assert "would both be written" in run_failing_cli("predict", inputs, "--out=out", "--overwrite", *options)
    assert not Path("out").exists()


def test_images_in_output_directory_are_inputs_unless_predict_wrote_them(inputs, run_cli, run_failing_cli):
    save_image(inputs / "day2/a.png", make_frame(3))
    assert "is an input" in run_failing_cli("predict", inputs, "--out", inputs / "day2", "--overwrite")
    command = ["predict", inputs, "--out=in/out", "--overlay", "--objects=in/labels", "--objects-format=yolo"]
    for option in ("--resume", "--overwrite", "--resume"):
        assert "Wrote 33 predictions" in run_cli(*command, option).out


def test_second_process_with_same_output_directory_is_rejected(inputs, run_failing_cli):
    with reserve_outputs([], False, directory=Path("out")):
        assert "Another process is writing" in run_failing_cli("predict", inputs, "--out=out")


def test_overwrite_deletes_frames_of_longer_video(inputs, run_cli):
    options = ["--out=out", "--overlay", "--objects=labels", "--objects-format=labelme"]
    run_cli("predict", inputs / "clip.mp4", *options)
    Path("out/clip/notes.png").touch()
    encode_video(Path("clip.mp4"), range(3))
    assert "Wrote 3 predictions" in run_cli("predict", "clip.mp4", *options, "--overwrite").out
    names = ["000000.png", "000001.png", "000002.png"]
    assert sorted(read_files("out/clip")) == [*names, "notes.png"]
    assert sorted(read_files("out/overlay/clip")) == names
    assert len(read_files("labels")) == 6
    assert len(list(read_frames(Path("out/overlay/clip.mp4")))) == 3


def test_unreadable_video_leaves_earlier_frames(inputs, run_cli):
    run_cli("predict", inputs, "--out=out")
    expected_files = read_files("out")
    (inputs / "clip.mp4").write_text("not a video")
    assert run_cli("predict", inputs, "--out=out", "--overwrite").code == 1
    assert read_files("out") == expected_files


@pytest.mark.parametrize(
    ("error", "exit_code", "objects", "options"),
    [
        (KeyboardInterrupt(), 130, "objects.json", []),
        (OSError(errno.ENOSPC, "No space left on device"), 1, "objects.csv", ["--tile=40"]),
        (KeyboardInterrupt(), 130, "labels", ["--objects-format=yolo"]),
    ],
)
def test_resumed_run_equals_uninterrupted_run(error, exit_code, objects, options, inputs, model, run_cli, monkeypatch):
    def make_command(directory):
        return ["predict", inputs, f"--out={directory}/maps", f"--objects={directory}/{objects}", "--overlay", *options]

    assert run_cli(*make_command("expected")).code == 0
    passes_per_frame = model.image_count // 32
    result = run_until_error(run_cli, monkeypatch, make_command("actual"), error)
    assert result.code == exit_code
    assert "--resume" in result.err
    assert "--resume" in run_cli(*make_command("actual")).err
    with next(Path("actual/maps").glob(".*.journal")).open("a") as journal:
        journal.write('0123 {"incomplete')

    for kept_count in (21, 32):
        model.image_count = 0
        result = run_cli(*make_command("actual"), "--resume")
        assert f"Wrote 32 predictions to actual/maps, {kept_count} of them in an earlier run." in result.out
        assert model.image_count == (32 - kept_count) * passes_per_frame
        assert read_files("actual") == read_files("expected")


@pytest.mark.parametrize("option", ["--weights=camo_base", "--tile=40", "--threshold=0.3", "--box=0,0,9,9"])
def test_resume_rejects_other_settings(option, inputs, run_cli, run_failing_cli):
    run_cli("predict", inputs, "--out=out")
    assert "other weights or options" in run_failing_cli("predict", inputs, "--out=out", "--resume", option)


def test_interrupted_overwrite_resumes_without_keeping_old_outputs(inputs, run_cli, monkeypatch):
    run_cli("predict", inputs, "--out=out", "--weights=camo_base")
    command = ["predict", inputs, "--out=out", "--overwrite"]
    run_until_error(run_cli, monkeypatch, command, KeyboardInterrupt())
    assert "21 of them in an earlier run" in run_cli(*command, "--resume").out


def test_resume_replaces_nothing_that_it_did_not_write(inputs, run_cli, run_failing_cli):
    command = ["predict", inputs, "--out=out", "--resume"]
    label_options = ["--objects=labels", "--objects-format=labelme"]
    run_cli(*command, *label_options)
    Path("notes.json").write_text("{}")
    assert "notes.json" in run_failing_cli(*command, "--objects=notes.json")

    save_image(inputs / "new.png", make_frame(4))
    save_image(inputs / "a.png", make_frame(5))
    for name in ("new.json", "z.json"):
        Path("labels", name).write_text("corrected")
    expected_files = read_files("out") | read_files("labels")
    message = run_failing_cli(*command, *label_options)
    assert "in/a.png are not from this image" in message
    assert "in/new.png are not from this image" in message
    assert read_files("out") | read_files("labels") == expected_files

    shutil.copy(inputs / "new.png", "out/z.png")
    assert "out/z.png" in run_failing_cli(*command)


def test_image_ids_select_results_list(inputs, run_cli, run_failing_cli):
    images = [{"id": 0, "file_name": "a.png", "height": 48, "width": 64}]
    ground_truth = {"images": images, "annotations": [], "categories": [{"id": 7, "name": "animal"}]}
    Path("truth.json").write_text(json.dumps(ground_truth))
    command = ["predict", inputs / "a.png", "--out=out", "--image-ids=truth.json"]
    assert "requires --objects" in run_failing_cli(*command)
    assert "is an input" in run_failing_cli(*command, "--objects=truth.json", "--overwrite")
    assert run_cli(*command, "--objects=results.json").code == 0
    assert {(x["image_id"], x["category_id"]) for x in json.loads(Path("results.json").read_text())} == {(0, 7)}


def test_box_and_min_area_select_objects(run_cli, run_failing_cli):
    image = np.zeros((100, 200, 3), np.uint8)
    image[10:40, 10:40, 0] = image[60:70, 80:90, 0] = image[20:80, 130:190, 0] = 255
    save_image(Path("in/large.png"), image)
    command = ["predict", "in", "--out=out", "--overwrite", "--objects=objects.csv", "--box=5,5,45,45"]

    def read_left_edges():
        return [int(row["left"]) for row in csv.DictReader(Path("objects.csv").read_text().splitlines())]

    assert run_cli(*command, "--box=75,55,95,75").code == 0
    assert read_left_edges() == pytest.approx([10, 80], abs=1)
    assert not np.asarray(Image.open("out/large.png"))[:, 95:].any()
    assert run_cli(*command, "--box=75,55,95,75", "--min-area=200").code == 0
    assert read_left_edges() == pytest.approx([10], abs=1)

    save_image(Path("in/a small one.png"), image[:50, :50])
    assert "75,55,95,75 is outside in/a small one.png" in run_failing_cli(*command, "--box=75,55,95,75")
    assert read_left_edges() == pytest.approx([10, 80], abs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--box=1,2,3"], "four numbers"),
        (["--box=9,9,5,5"], "not a width and height"),
        (["--box=0,0,9,9", "--tile=40"], "not allowed with"),
        (["--min-area=5"], "requires --objects or --cutout"),
    ],
)
def test_invalid_box_or_min_area_is_rejected_before_any_write(options, message, inputs, run_cli):
    result = run_cli("predict", inputs, "--out=out", *options)
    assert result.code
    assert message in result.err
    assert not Path("out").exists()
