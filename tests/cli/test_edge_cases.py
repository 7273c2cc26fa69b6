"""Command-line edge cases: unusual files, a closed stdout and repeated options."""

import subprocess
import sys

import pytest
from PIL import Image

from image_files import make_smooth_image, save_image

IMAGE = make_smooth_image(48, 64)


def test_predict_continues_after_unreadable_files(weights, run_cli, tmp_path):
    images = tmp_path / "images"
    output = tmp_path / "out"
    for name in ("a.png", "x" * 250 + ".jpg", "y" * 252 + ".jp", "../more/b.png"):
        save_image(images / name, IMAGE, format="PNG")
    (images / "loop.png").symlink_to("loop.png")
    (images / "linked").symlink_to(tmp_path / "more")
    save_image(images / "animated.gif", IMAGE, save_all=True, append_images=[Image.fromarray(255 - IMAGE)])

    result = run_cli("predict", "--weights", weights, images, "--out", output)

    assert result.code == 1
    assert "loop.png cannot be read" in result.err
    assert "1 x a .jp file" in result.err
    written = sorted(str(file.relative_to(output)) for file in output.rglob("*.png"))
    assert written == ["a.png", "animated/000000.png", "animated/000001.png", "linked/b.png", "x" * 250 + ".png"]


def test_json_is_written_when_stdout_is_closed(val_dataset, tmp_path):
    arguments = ["score", "--pred", val_dataset / "masks", "--masks", val_dataset, "--json", tmp_path / "s.json"]
    process = subprocess.Popen([sys.executable, "-um", "msrnet_jax", *arguments], stdout=subprocess.PIPE)
    process.stdout.close()
    process.wait(60)
    assert '"iou": 1.0' in (tmp_path / "s.json").read_text()


@pytest.mark.parametrize("arguments", [["--out=a", "--out", "b"], ["--out=a", "--config.seed=1", "--config.seed", "2"]])
def test_repeated_option_is_rejected(arguments):
    result = subprocess.run(
        [sys.executable, "-m", "msrnet_jax", "predict", ".", *arguments], capture_output=True, text=True
    )
    assert "is given twice" in result.stderr
