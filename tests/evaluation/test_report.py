"""The HTML report and its tables."""

import csv
import json
import shutil
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest
from PIL import Image

from msrnet_jax.evaluation.scored_run import ObjectStatistics

# Both names have characters that HTML, CSV, Markdown or LaTeX must escape.
SPECIAL_IMAGE_NAME = '=1+1 <b onload="x">&_%$|é'
SPECIAL_METHOD_NAME = "<script>&_%$|é"


class ParsedPage(HTMLParser):
    """The tags, the `src` attributes and the text of an HTML file."""

    def __init__(self, file):
        super().__init__()
        self.tags = set()
        self.sources = []
        self.text = ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name == "src"]
        assert "onload" not in dict(attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def root(train_dataset, val_dataset, tmp_path):
    """A directory with two datasets in `datasets/`, and their blurred masks as predictions in `blur<sigma>/`."""
    for source, name in ((train_dataset, "first"), (val_dataset, "second")):
        dataset = shutil.copytree(source, tmp_path / "datasets" / name)
        for subdirectory in ("images", "masks"):
            (dataset / subdirectory / "scene_0000.png").rename(dataset / subdirectory / f"{SPECIAL_IMAGE_NAME}.png")
        for sigma in (1, 2, 6):
            prediction_directory = tmp_path / f"blur{sigma}" / name
            prediction_directory.mkdir(parents=True)
            for file in (dataset / "masks").iterdir():
                prediction = cv2.GaussianBlur(np.asarray(Image.open(file).convert("L")), (0, 0), sigma)
                Image.fromarray(prediction).save(prediction_directory / file.name)
    return tmp_path


def test_report_covers_methods_seeds_and_datasets(root, run_cli):
    methods = [f"--pred=sharp={root}/blur1", f"--pred=sharp={root}/blur2", f"--pred={SPECIAL_METHOD_NAME}={root}/blur6"]
    report, json_file = root / "report", root / "scores.json"
    result = run_cli("score", *methods, "--masks", root / "datasets", "--report", report, "--json", json_file)
    assert result.code == 0, result.err

    scores = json.loads(json_file.read_text())
    s_measures = [scores[f"{name}/first"]["s_measure"] for name in ("sharp", "sharp (2)")]
    mean = f"{np.mean(s_measures):.3f}"
    std = f"{np.std(s_measures, ddof=1):.3f}"
    assert f"| sharp | **{mean}** ± {std} |" in (report / "table.md").read_text()
    curves = scores["sharp/first"]["curves"]
    assert {name: len(values) for name, values in curves.items()} == dict.fromkeys(
        ("f", "e", "precision", "recall"), 256
    )
    assert max(curves["f"]) == scores["sharp/first"]["max_f"]
    assert curves["recall"][0] == 1
    assert b"/Count 2" in (report / "qualitative.pdf").read_bytes()  # One page per dataset.
    latex = (report / "table.tex").read_text()
    assert rf"{{sharp}} & \textbf{{{mean}}} $\pm$ {std} &" in latex
    assert r"\textgreater{}\&\_\%\$\textbar{}é" in latex

    page = ParsedPage(report / "report.html")
    for expected_text in (
        "Differences from sharp",
        "By object size",
        "1 object",
        SPECIAL_METHOD_NAME,
        mean,
        "Side by side",
        "excludes the variance across seeds",
        "blur2",
    ):
        assert expected_text in page.text
    # The two seeds of "sharp" differ too much for any difference to be significant.
    assert '<td class="worse">' not in (report / "report.html").read_text()
    assert "script" not in page.tags
    assert page.sources
    assert all(source.startswith("data:image/") for source in page.sources)

    with (report / "images.csv").open(encoding="utf-8-sig") as file:
        first_run = ("first", "sharp", "blur1")
        rows = [row for row in csv.DictReader(file) if (row["set"], row["method"], row["seed"]) == first_run]
    assert len(rows) == 14
    assert rows[0]["image"] == f"'{SPECIAL_IMAGE_NAME}"
    assert np.mean([float(row["s_measure"]) for row in rows]) == pytest.approx(s_measures[0], abs=1e-6)


def test_methods_are_compared_on_common_images(root, run_cli, run_failing_cli):
    (root / "blur2/second/scene_0003.png").unlink()
    arguments = ["--pred", root / "blur1", "--pred", root / "blur2", "--masks", root / "datasets/second/masks"]
    assert run_cli("score", *arguments, "--allow-unpaired", "--report", root / "report").code == 0
    html_file = root / "report/report.html"
    text = ParsedPage(html_file).text
    assert "Only the 4 of 5 images" in text
    assert "image, mask, prediction, error" in text
    # The blurrier method has a lower S-measure and a higher MAE, and both count against it.
    assert '<td class="behind">-0.' in html_file.read_text()
    assert '<td class="behind">+0.' in html_file.read_text()
    assert "--overwrite" in run_failing_cli("score", *arguments, "--report", root / "report")


def test_empty_mask_has_no_size_group():
    statistics = ObjectStatistics.from_mask(np.zeros((200, 200), bool))
    assert statistics.size_group is None
    assert statistics.count_group == "no object"


def test_object_count_ignores_tiny_components():
    mask = np.zeros((200, 200), bool)
    mask[:20, :20] = mask[50:60, 50:60] = mask[199, 199] = True
    statistics = ObjectStatistics.from_mask(mask)
    assert statistics == ObjectStatistics(count=2, mean_area_fraction=250 / 40000)
    assert statistics.size_group == "tiny (under 1%)"
    assert statistics.count_group == "2 objects"
