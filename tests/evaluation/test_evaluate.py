"""`msrnet evaluate`, with untrained weights."""

import json
import shutil

import pytest
from PIL import Image

import msrnet_jax
from msrnet_jax.evaluation.report import REPORT_FILES
from msrnet_jax.metric_table import METRIC_TABLE


@pytest.mark.parametrize("options", [[], ["--no-stretch"]])
def test_score_reproduces_evaluate_exactly(run_cli, weights, val_dataset, tmp_path, options):
    dataset = shutil.copytree(val_dataset, tmp_path / "dataset")
    Image.open(dataset / "masks/scene_0001.png").resize((57, 45)).save(dataset / "masks/scene_0001.png")
    predictions = tmp_path / "predictions"
    evaluate_json, score_json = tmp_path / "evaluate.json", tmp_path / "score.json"
    run_cli(
        "evaluate",
        "--weights",
        weights,
        "--data",
        dataset,
        "--save-pred",
        predictions,
        "--json",
        evaluate_json,
        *options,
    )
    run_cli("score", "--pred", predictions, "--masks", dataset / "masks", "--json", score_json, *options)
    evaluated = json.loads(evaluate_json.read_text())["dataset"]
    scored = json.loads(score_json.read_text())["predictions"]
    assert evaluated["count"] == 5
    assert evaluated["protocol"] == "standard"
    assert evaluated["precision"] == "float32"
    assert [evaluated[name] for name in METRIC_TABLE] == [scored[name] for name in METRIC_TABLE]
    assert Image.open(predictions / "scene_0001.png").size == (57, 45)


def test_saved_predictions_never_replace_masks(run_failing_cli, weights, val_dataset):
    arguments = ["--data", val_dataset, "--save-pred", val_dataset / "masks", "--overwrite"]
    assert "is an input" in run_failing_cli("evaluate", "--weights", weights, *arguments)


def test_report_does_not_require_saved_predictions(run_cli, weights, train_dataset, val_dataset, tmp_path):
    arguments = ["--weights", weights, "--data", train_dataset, "--data", val_dataset, "--report", tmp_path]
    assert run_cli("evaluate", *arguments).code == 0
    assert sorted(file.name for file in tmp_path.iterdir()) == sorted(REPORT_FILES)
    assert len((tmp_path / "images.csv").read_text().splitlines()) == 1 + 14 + 5
    assert f"{weights.stem} on {train_dataset.name}, {val_dataset.name}" in (tmp_path / "report.html").read_text()


def test_evaluate_accepts_several_methods_and_seeds(weights, val_dataset, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/seed0", "a/seed1", "b"):
        msrnet_jax.load(weights).save(f"{name}.safetensors")
    models = ["--weights=new=a/seed0.safetensors", "--weights=new=a/seed1.safetensors", "--weights=b.safetensors"]
    outputs = ["--json=scores.json", "--report=report", "--save-pred=predictions", "--measures=iou,mae"]

    result = run_cli("evaluate", *models, "--data", val_dataset, *outputs)

    rows = json.loads((tmp_path / "scores.json").read_text())
    assert {name: row["weights"] for name, row in rows.items()} == {
        f"new/{val_dataset.name}": "a/seed0.safetensors",
        f"new (2)/{val_dataset.name}": "a/seed1.safetensors",
        f"b/{val_dataset.name}": "b.safetensors",
    }
    assert "a/seed1.safetensors" in result.out
    for file_name in ("report.html", "images.csv"):
        assert "a/seed1.safetensors" in (tmp_path / "report" / file_name).read_text()
    assert sorted(directory.name for directory in (tmp_path / "predictions").iterdir()) == ["b", "new", "new (2)"]
    latex = (tmp_path / "report/table.tex").read_text()
    assert "Method & Params (M) & GFLOP & Images/s (" in latex
    assert r") & $\mathrm{IoU}\uparrow$ & $\mathrm{MAE}\downarrow$ \\" in latex
