"""COCO, LabelMe and YOLO datasets, in the layouts that labeling tools export."""

import base64
import io
import json
import pickle
from contextlib import closing

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import msrnet_jax
from msrnet_jax import InputError
from msrnet_jax.config.presets import AUGMENTATIONS
from msrnet_jax.data.pipeline import make_batch_iterator
from msrnet_jax.data.splits import open_splits
from msrnet_jax.datasets.layouts import open_datasets
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.datasets.prepared import prepare_datasets
from msrnet_jax.images.views import Views

HEIGHT, WIDTH = 20, 30
FISH_POLYGON = [4, 2, 14, 2, 14, 9, 4, 9]
FROG_POLYGON = [20, 10, 28, 10, 28, 18, 20, 18]
FISH, FROG = np.zeros((2, HEIGHT, WIDTH), bool)
FISH[2:9, 4:14] = FROG[10:18, 20:28] = True


def encode_image(pixels=None, image_format="JPEG", **options):
    buffer = io.BytesIO()
    image = Image.new("RGB", (WIDTH, HEIGHT)) if pixels is None else Image.fromarray(pixels)
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def make_coco(file_name="a.jpg", fish=(FISH_POLYGON,), **fields):
    annotations = [
        {"id": 1, "image_id": 0, "category_id": 5, "segmentation": fish},
        {"id": 2, "image_id": 0, "category_id": 9, "segmentation": [FROG_POLYGON]},
    ]
    images = [{"id": 0, "file_name": file_name, "height": HEIGHT, "width": WIDTH}]
    categories = [{"id": 5, "name": "fish"}, {"id": 9, "name": "frog"}]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories} | fields)


def make_shape(label, coordinates, shape_type="polygon", **fields):
    return {"label": label, "points": np.reshape(coordinates, (-1, 2)).tolist(), "shape_type": shape_type} | fields


def make_labelme(image_path="a.jpg", **fields):
    shapes = [make_shape("fish", FISH_POLYGON), make_shape("frog", FROG_POLYGON)]
    return json.dumps({"shapes": shapes, "imagePath": image_path, "imageHeight": HEIGHT, "imageWidth": WIDTH} | fields)


IMAGE = encode_image()
COCO, LABELME = make_coco(), make_labelme()
YOLO = "".join(
    f"{index} {' '.join(f'{x:.6f}' for x in np.divide(polygon, [WIDTH, HEIGHT] * 4))}\r\n"
    for index, polygon in enumerate([FISH_POLYGON, FROG_POLYGON])
)
NAMES = "names: [fish, frog]\n"


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def repeat_for_splits(files, splits=("train", "val")):
    return {name.format(split): content for split in splits for name, content in files.items()}


def read_masks(source, **options):
    datasets = open_datasets([source], DataOptions(**options))
    return {str(example): example.read_mask() for examples in datasets.values() for example in examples}


LAYOUTS = {
    "coco_flat": ({"a.jpg": IMAGE, "labels.json": COCO, "notes.json": "[1]"}, ["", "labels.json"], "set/a"),
    "coco_images": ({"images/a.jpg": IMAGE, "annotations.json": COCO.encode("utf-16")}, [""], "set/a"),
    "coco_roboflow": (
        repeat_for_splits({"{}/a.jpg": IMAGE, "{}/_annotations.coco.json": COCO}, ("train", "valid", "test")),
        ["", "train", "train/_annotations.coco.json"],
        "set/train/a",
    ),
    "coco_cvat": (
        {"images/default/a.jpg": IMAGE, "annotations/instances_default.json": COCO},
        ["", "annotations"],
        "set/a",
    ),
    "coco_official": (
        repeat_for_splits(
            {
                "{}2017/a.jpg": IMAGE,
                "annotations/instances_{}2017.json": COCO,
                "annotations/captions_{}2017.json": make_coco(fish=[]),
            }
        ),
        ["", "annotations/instances_train2017.json"],
        "set/train/a",
    ),
    "coco_foreign_path": ({"images/a.jpg": IMAGE, "result.json": make_coco("C:\\..\\a.jpg")}, [""], "set/a"),
    "labelme_flat": ({"a.jpg": IMAGE, "a.json": "\ufeff" + make_labelme("renamed.jpg")}, [""], "set/a"),
    "labelme_directories": (
        {"photos/a.jpg": IMAGE, "annotations/a.json": make_labelme("..\\photos\\a.jpg")},
        ["", "annotations"],
        "set/a",
    ),
    "labelme_in_mask_directory": ({"images/a.jpg": IMAGE, "gt/a.json": LABELME}, [""], "set/a"),
    "labelme_embedded": ({"a.json": make_labelme(imageData=base64.b64encode(IMAGE).decode())}, [""], "set/a"),
    "labelme_splits": (repeat_for_splits({"{}/a.jpg": IMAGE, "{}/a.json": LABELME}), ["", "train"], "set/train/a"),
    "yolo_ultralytics": (
        repeat_for_splits({"images/{}/a.jpg": IMAGE, "labels/{}/a.txt": YOLO})
        | {"data.yaml": "path: /content/set\ntrain: images/train\nval: images/val\ntest:\nnames: {0: fish, 1: frog}"},
        ["", "data.yaml", "images/train", "labels/train", "labels"],
        "set/train/a",
    ),
    "yolo_roboflow": (
        repeat_for_splits({"{}/images/a.jpg": IMAGE, "{}/labels/a.txt": YOLO}, ("train", "valid"))
        | {"data.yaml": f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\n{NAMES}"},
        ["", "data.yaml", "train", "train/labels"],
        "set/train/a",
    ),
    "yolo_cvat": (
        {
            "images/train/a.jpg": IMAGE,
            "labels/train/a.txt": YOLO,
            "train.txt": "data/images/train/a.jpg\n",
            "data.yaml": f"path: .\ntrain: train.txt\n{NAMES}",
        },
        ["", "data.yaml"],
        "set/train/a",
    ),
    "yolo_flat": ({"a.jpg": IMAGE, "a.txt": YOLO, "classes.txt": "fish\nfrog\n"}, [""], "set/a"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_read_from_each_source(layout, tmp_path, monkeypatch):
    files, sources, expected_name = LAYOUTS[layout]
    monkeypatch.chdir(write_files(tmp_path / "set", files))
    for source in (*sources, *(tmp_path / "set" / source for source in sources)):
        for categories, expected in ((None, FISH | FROG), ("frog", FROG)):
            masks = read_masks(source or ".", split="train", categories=categories)
            assert list(masks) == [expected_name], source
            np.testing.assert_array_equal(masks[expected_name], expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_scored(layout, tmp_path):
    files, sources, _ = LAYOUTS[layout]
    write_files(tmp_path / "set", files)
    predictions = write_files(tmp_path / "pred", {"a.png": encode_image(FISH | FROG, "PNG")})
    for source in sources:
        assert msrnet_jax.score(predictions, tmp_path / "set" / source, split="train")["pred"]["mae"] == 0


def test_each_split_has_its_own_images(tmp_path):
    write_files(tmp_path, LAYOUTS["coco_official"][0])
    datasets = open_datasets([tmp_path], DataOptions(split="both"))
    assert [examples[0].pair.image.parent.name for examples in datasets.values()] == ["train2017", "val2017"]
    with pytest.raises(InputError, match="split into train and val"):
        read_masks(tmp_path, split="test")


def test_only_split_is_read_unless_it_is_a_test_set_for_training(tmp_path):
    files = {"images/{}/a.jpg": IMAGE, "labels/{}/a.txt": YOLO}
    assert len(read_masks(write_files(tmp_path / "a", repeat_for_splits(files, ["train"])), split="test")) == 1
    with pytest.raises(InputError, match="split into test"):
        read_masks(write_files(tmp_path / "b", repeat_for_splits(files, ["test"])), split="train")


def test_both_rle_forms_and_flat_polygons_are_read(tmp_path):
    compressed = coco_mask.encode(np.asfortranarray(FISH))["counts"].decode()
    uncompressed = [4 * HEIGHT + 2, *[7, 13] * 9, 7, 11 + 16 * HEIGHT]
    for fish in (*({"size": [HEIGHT, WIDTH], "counts": x} for x in (compressed, uncompressed)), FISH_POLYGON):
        write_files(tmp_path, {"a.jpg": IMAGE, "coco.json": make_coco(fish=fish)})
        np.testing.assert_array_equal(*read_masks(tmp_path, categories=[5]).values(), FISH)


@pytest.mark.parametrize(
    "files",
    [
        {"a.jpg": IMAGE, "coco.json": make_coco(annotations=[])},
        {"a.jpg": IMAGE, "a.json": make_labelme(shapes=[])},
        {"images/a.jpg": IMAGE, "images/b.jpg": IMAGE, "labels/a.txt": ""},
    ],
)
def test_image_without_annotations_has_an_empty_mask(files, tmp_path):
    masks = read_masks(write_files(tmp_path, files))
    assert [mask.sum() for mask in masks.values()] == [0] * list(files.values()).count(IMAGE)


def test_labelme_shape_types(tmp_path):
    shapes = [
        make_shape("fish", [14, 9, 4, 2], "rectangle"),
        make_shape("_background_", [6, 4, 8, 4, 8, 6, 6, 6]),
        make_shape(
            "frog", [20, 10, 27, 17], "mask", mask=base64.b64encode(encode_image(FROG[10:18, 20:28], "PNG")).decode()
        ),
        make_shape("snail", [8, 15, 12, 15], "circle"),
    ]
    write_files(tmp_path, {"a.jpg": IMAGE, "a.json": make_labelme(shapes=shapes)})
    expected = FISH | FROG
    expected[4:6, 6:8] = False
    np.testing.assert_array_equal(*read_masks(tmp_path, categories="fish, frog").values(), expected)
    (circle,) = read_masks(tmp_path, categories="snail").values()
    assert circle.sum() == pytest.approx(np.pi * 4**2, rel=0.05)


def test_yolo_coordinates_follow_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    write_files(tmp_path, {"a.jpg": encode_image(np.zeros((WIDTH, HEIGHT), np.uint8), exif=exif), "a.txt": YOLO})
    np.testing.assert_array_equal(*read_masks(tmp_path).values(), FISH | FROG)


def make_rle_coco(counts, size=(HEIGHT, WIDTH)):
    return make_coco(fish={"size": size, "counts": counts})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("coco.json", make_coco(annotations=[{"image_id": 0, "bbox": [1, 1, 2, 2]}]), "COCO.*bounding boxes only"),
        ("a.json", make_labelme(shapes=[make_shape("a", [1, 1, 5, 5], "rectangle")]), "LabelMe.*bounding boxes only"),
        ("a.txt", "0 0.5 0.5 0.1 0.1", "YOLO.*bounding boxes only"),
        ("a.json", make_labelme(shapes=[make_shape("a", [1, 1], "point")]), "points or lines only"),
        ("coco.json", make_coco(fish=[]), "a.jpg has a bounding box without a segmentation"),
        ("coco.json", COCO[:-30], "not a valid COCO file"),
        ("a.json", LABELME[:-30], "not a valid LabelMe file"),
        ("coco.json", make_coco("b.jpg"), "b.jpg, which was not found"),
        ("coco.json", make_coco(images=[{"id": 0, "file_name": "a.jpg"}] * 2), "same ID"),
        ("coco.json", make_coco(images=[{"id": i, "file_name": f"{i}/a.jpg"} for i in (0, 1)]), "not found"),
        ("coco.json", make_coco(images=[{"id": 0, "file_name": "a.jpg", "path": "../moved/a.jpg"}]), "not found"),
        ("coco.json", make_coco(images=[{"id": 1, "file_name": "a.jpg"}]), "image_id 0"),
        ("coco.json", make_coco(images=[{"id": 0, "file_name": "a.jpg", "height": 10**6, "width": 10**6}]), "size"),
        ("coco.json", make_coco(fish=[[0, 0, 1e12, 0, 5, 5]]), "far outside"),
        ("coco.json", make_coco(fish=[[0, 0, 1, 0, 5, 5, 3]]), "odd number"),
        ("coco.json", make_rle_coco([5, 5]), "do not add up"),
        ("coco.json", make_rle_coco("55"), "do not add up"),
        ("coco.json", make_rle_coco("5o"), "compressed encoding"),
        ("coco.json", make_rle_coco([4], [2, 2]), "has the size"),
        ("a.txt", "0 4 2 14 2 14 9", "Line 1 .* range from 2 to 14"),
        ("a.txt", "\na fish", "Line 2"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_annotations_are_rejected(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_masks(write_files(tmp_path, {"a.jpg": IMAGE, name: content}))


@pytest.mark.parametrize(
    "files",
    [
        {"a.jpg": IMAGE, "a.json": LABELME, "b.jpg": IMAGE},
        {"images/a.jpg": IMAGE, "labels/a.txt": YOLO, "labels/b.txt": YOLO},
        {"a.jpg": IMAGE, "a.txt": YOLO, "b.jpg": IMAGE, "b.txt": YOLO + "0 0.5 0.5 0.1 0.1"},
    ],
)
def test_unpaired_files_require_allow_unpaired(files, tmp_path):
    with pytest.raises(InputError, match=r"(?s)b\.(jpg|txt) has.*--allow-unpaired"):
        read_masks(write_files(tmp_path, files))
    assert len(read_masks(tmp_path, allow_unpaired=True)) == 1


def test_unlabeled_yolo_split_is_not_read_as_background(tmp_path):
    write_files(tmp_path, {"images/train/a.jpg": IMAGE, "labels/train/a.txt": YOLO, "images/test/b.jpg": IMAGE})
    with pytest.raises(InputError, match="has a YOLO label file"):
        read_masks(tmp_path, split="test")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categories": "fish,frgo"}, "Did you mean frog"),
        ({"categories": ""}, "must list names"),
        ({"categories": 1.5}, "must list names"),
        ({"object_values": "5"}, "Select their objects with --categories"),
    ],
)
def test_invalid_selection_is_rejected(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_masks(write_files(tmp_path, LAYOUTS["coco_flat"][0]), **options)


def test_mask_images_take_precedence_and_reject_categories(tmp_path):
    write_files(tmp_path, {"images/a.jpg": IMAGE, "masks/a.png": encode_image(FISH, "PNG"), "coco.json": COCO})
    np.testing.assert_array_equal(*read_masks(tmp_path).values(), FISH)
    with pytest.raises(InputError, match="these masks are images"):
        read_masks(tmp_path, categories="fish")


def test_scoring_needs_no_images_and_never_replaces_the_annotations(tmp_path):
    write_files(tmp_path, {"gt/coco.json": COCO, "pred/a.png": encode_image(FISH | FROG, "PNG")})
    file = tmp_path / "gt/coco.json"
    assert msrnet_jax.score(tmp_path / "pred", file, report=tmp_path / "report")["pred"]["mae"] == 0
    with pytest.raises(InputError, match="is an input"):
        msrnet_jax.score(tmp_path / "pred", file, json=file, overwrite=True)


def test_pickled_example_keeps_its_mask_and_reopening_detects_an_edit(tmp_path):
    write_files(tmp_path, LAYOUTS["coco_flat"][0])
    ((example,),) = open_datasets([tmp_path], DataOptions()).values()
    write_files(tmp_path, {"labels.json": make_coco(fish=[FROG_POLYGON])})
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(example)).read_mask(), FISH | FROG)
    ((reopened,),) = open_datasets([tmp_path], DataOptions()).values()
    assert reopened.mask_digest != example.mask_digest


def test_data_check_accepts_annotations_and_protects_them(tmp_path, run_cli, run_failing_cli):
    write_files(tmp_path, {"a.png": encode_image(image_format="PNG"), "a.json": LABELME})
    assert (
        "Ready to use" in run_cli("data", "check", tmp_path, "--sheet", tmp_path / "x/s.png", "--categories=fish").out
    )
    assert "is an input" in run_failing_cli("data", "check", tmp_path, "--sheet", tmp_path / "a.png", "--overwrite")


@pytest.mark.slow
def test_input_worker_yields_same_batches_as_threads(tmp_path):
    layouts = ("coco_flat", "labelme_embedded", "yolo_flat", "yolo_cvat")
    examples = open_splits([write_files(tmp_path / name, LAYOUTS[name][0]) for name in layouts], DataOptions()).training
    batches = []
    for worker_count in (0, 1):
        arguments = (examples, Views(((16, 16),)), AUGMENTATIONS["msrnet"](), 4, 0, range(2), (0, 1), worker_count)
        with closing(make_batch_iterator(*arguments)) as iterator:
            batches.append([tuple(batch) for batch in iterator])
    assert len(batches[0]) == 2
    np.testing.assert_equal(*batches)


@pytest.mark.slow
def test_prepared_data_has_the_same_digests(tmp_path):
    pytest.importorskip("tensorflow_datasets")
    datasets = open_datasets([write_files(tmp_path / "set", LAYOUTS["yolo_flat"][0])], DataOptions())
    prepare_datasets(datasets, tmp_path / "prepared")
    (prepared,) = open_datasets([tmp_path / "prepared"], DataOptions())["set"]
    assert (prepared.mask_digest, prepared.mask_rule) == (datasets["set"][0].mask_digest, "threshold")
    np.testing.assert_array_equal(prepared.read_mask(), FISH | FROG)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stretch": "never"}, "stretch cannot be 'never'"),
        ({"pred": 3}, "pred must .* 3"),
        ({"masks": []}, "masks must"),
    ],
)
def test_invalid_score_argument_is_named(arguments, message, train_dataset):
    with pytest.raises(InputError, match=message):
        msrnet_jax.score(**{"pred": train_dataset / "masks", "masks": train_dataset} | arguments)
