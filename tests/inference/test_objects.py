"""The object exporters, with pycocotools as the reference, and round trips through the dataset readers."""

import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from msrnet_jax import InputError
from msrnet_jax.datasets.layouts import open_datasets
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.images.boxes import get_bounding_box
from msrnet_jax.images.objects import DetectedObject
from msrnet_jax.inference.objects import FrameSource, make_exporter

SHAPE = (60, 80)


def make_mask(seed):
    """Return noise for a low `seed`, and otherwise smooth blobs. Both have holes and several parts."""
    noise = np.random.default_rng(seed).normal(size=SHAPE)
    return (cv2.GaussianBlur(noise, (0, 0), seed) if seed else noise) > 0


def make_objects(mask):
    """Return the left and the right half of `mask` as one object each."""
    halves = [mask & ((np.arange(SHAPE[1]) < SHAPE[1] // 2) == is_left) for is_left in (True, False)]
    boxes = [get_bounding_box(half) for half in halves]
    return [DetectedObject(box, x[box], x.sum(), 0.75) for x, box in zip(halves, boxes, strict=True) if x.any()]


def make_frames(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", SHAPE[::-1]).save(directory / name)
    return [FrameSource(directory / name, Path(name)) for name in names]


def export(exporter, frames, masks):
    exporter.check_frames(frames)
    with exporter.open() as add_record:
        for frame, mask in zip(frames, masks, strict=True):
            record = exporter.export_frame(frame, make_objects(mask), SHAPE, lambda: np.zeros((*SHAPE, 3), np.uint8))
            add_record(json.loads(json.dumps(record)))


def write_ground_truth(path, names, masks):
    images = [{"id": 7 * i, "file_name": name, "height": SHAPE[0], "width": SHAPE[1]} for i, name in enumerate(names)]
    annotations = []
    for image, mask in zip(images, masks, strict=True):
        for detected in make_objects(mask):
            full_mask = np.zeros(SHAPE, np.uint8, order="F")
            full_mask[detected.box] = detected.mask
            rle = {"size": SHAPE, "counts": coco_mask.encode(full_mask)["counts"].decode()}
            ids = {"id": len(annotations) + 1, "image_id": image["id"], "category_id": 3, "iscrowd": 0}
            annotations.append(ids | {"segmentation": rle, "area": int(detected.area)})
    categories = [{"id": 0, "name": "animals"}, {"id": 3, "name": "fish"}]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


@pytest.mark.parametrize(
    ("object_format", "name", "min_iou"),
    [("coco", "o.json", 1), ("coco-polygons", "o.json", 0.98), ("labelme", "o", 0.98), ("yolo", "o", 0.98)],
)
def test_exported_objects_are_read_back_as_a_dataset(object_format, name, min_iou, tmp_path):
    masks = [*map(make_mask, range(7)), np.zeros(SHAPE, bool), np.ones(SHAPE, bool), np.eye(*SHAPE, dtype=bool)]
    frames = make_frames(tmp_path / "photos", [*(f"a/{index}.jpg" for index in range(9)), "b.tif"])
    exporter = make_exporter(tmp_path / "out" / name, object_format)
    export(exporter, frames, masks)
    (examples,) = open_datasets([exporter.path], DataOptions()).values()
    assert [example.pair.name for example in examples] == [*(f"a/{index}" for index in range(9)), "b"]
    for example, expected in zip(examples, masks, strict=True):
        actual = example.read_mask()
        assert (actual & expected).sum() >= min_iou * (actual | expected).sum()
    declared_paths = {*exporter.output_paths, *(path for frame in frames for path in exporter.get_frame_paths(frame))}
    assert {path for path in (tmp_path / "out").rglob("*") if path.is_file()} == declared_paths


@pytest.mark.parametrize(("object_format", "name"), [("coco-polygons", "o.json"), ("labelme", "o"), ("yolo", "o")])
def test_polygon_formats_include_video_frames(object_format, name, tmp_path):
    frames = [FrameSource(tmp_path / f"{clip}.mp4", Path(f"{clip}.mp4"), 5, 0.2) for clip in "ab"]
    export(make_exporter(tmp_path / name, object_format), frames, [make_mask(3)] * 2)
    (examples,) = open_datasets([tmp_path / name], DataOptions()).values()
    assert [example.pair.name for example in examples] == ["a/000005", "b/000005"]


def test_labels_next_to_the_input_do_not_rewrite_it(tmp_path):
    (frame,) = make_frames(tmp_path, ["a.jpg"])
    assert make_exporter(tmp_path, "labelme").get_frame_paths(frame) == [tmp_path / "a.json"]


def test_coco_file_has_compressed_rle(tmp_path):
    mask = make_mask(0)
    export(make_exporter(tmp_path / "o.json"), make_frames(tmp_path, ["a.jpg"]), [mask])
    annotations = list(COCO(tmp_path / "o.json").anns.values())
    assert np.array_equal(coco_mask.decode([item["segmentation"] for item in annotations]).sum(-1), mask)
    for annotation in annotations:
        assert annotation["bbox"] == coco_mask.toBbox(annotation["segmentation"]).tolist()
        assert annotation["area"] == coco_mask.area(annotation["segmentation"])


def test_cocoeval_runs_with_ground_truth_ids(tmp_path):
    masks = [make_mask(seed) for seed in (2, 3, 4)]
    ground_truth_file = write_ground_truth(tmp_path / "gt.json", ["x\\1.jpg", "2.png", "y/1.jpg"], masks)
    frames = make_frames(tmp_path, ["y/1.jpg", "z/2.jpg", "x/1.jpg"])
    export(make_exporter(tmp_path / "results.json", None, ground_truth_file), frames, masks[::-1])
    ground_truth = COCO(ground_truth_file)
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(str(tmp_path / "results.json")), "segm")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


@pytest.mark.parametrize(
    ("names", "message"),
    [(["3.jpg"], "have no ID"), (["1.jpg"], "have no ID"), (["a/2.jpg", "b/2.jpg"], "Several images match")],
)
def test_image_without_unique_id_is_rejected(names, message, tmp_path):
    ground_truth_file = write_ground_truth(tmp_path / "gt.json", ["x/1.jpg", "2.jpg", "y/1.jpg"], [make_mask(1)] * 3)
    with pytest.raises(InputError, match=message):
        make_exporter(tmp_path / "results.json", None, ground_truth_file).check_frames(make_frames(tmp_path, names))


def test_csv_has_a_row_per_object_and_per_empty_image(tmp_path):
    mask = np.zeros(SHAPE, bool)
    mask[2:5, 10:14] = True
    frames = [FrameSource(tmp_path, Path("=a,é.jpg")), FrameSource(tmp_path, Path("clip.mp4"), 3, 0.12)]
    export(make_exporter(tmp_path / "o.CSV"), frames, [mask & False, mask])
    assert list(csv.reader((tmp_path / "o.CSV").read_text("utf-8-sig").splitlines())) == [
        ["file", "frame", "timestamp", "left", "top", "width", "height", "area", "score"],
        ["'=a,é.jpg", *[""] * 8],
        ["clip.mp4", "3", "0.120000", "10", "2", "4", "3", "12", "0.7500"],
    ]


@pytest.mark.parametrize(
    ("name", "object_format"),
    [("o.csv", "coco"), ("o.json", "yolo"), ("o.json", "coco-results"), ("o", "xml"), ("o.xlsx", None), ("o", None)],
)
def test_contradictory_options_are_rejected(name, object_format, tmp_path):
    with pytest.raises(InputError, match="--objects"):
        make_exporter(tmp_path / name, object_format)
