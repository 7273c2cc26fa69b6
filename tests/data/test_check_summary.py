"""The summary that `msrnet data check` prints."""

import re
import shutil

from PIL import Image


def test_data_check_reports_all_problems_at_once(train_dataset, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_cli("data", "check", train_dataset).out.endswith("Ready to use.\n")
    dataset = shutil.copytree(train_dataset, tmp_path / "data")
    (dataset / "masks/scene_0000.png").unlink()
    (dataset / "images/scene_0001.png").write_text("corrupt")
    shutil.copy(dataset / "images/scene_0002.png", dataset / "images/scene_0003.png")
    Image.new("L", (30, 30)).save(dataset / "masks/scene_0004.png")

    result = run_cli("data", "check", dataset)

    assert result.code == 1
    for pattern in (
        r"scene_0000.png has no mask",
        r"scene_0001.png is corrupt, or is not an image",
        r"data/scene_0002 = data/scene_0003",
        r"1 masks are empty.*\n  scene_0004",
        r"1 masks differ in size.*\n  scene_0004",
        r"not one of the standard benchmarks",
    ):
        assert re.search(pattern, result.out)
    assert sorted(file.name for file in tmp_path.glob("*.png")) == ["data-check-1.png", "data-check-2.png"]
