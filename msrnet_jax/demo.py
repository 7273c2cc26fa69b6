"""The demo: a short training run on synthetic scenes, in a dedicated directory."""

from pathlib import Path
from typing import Any

from msrnet_jax.config import Overrides, resolve_config
from msrnet_jax.datasets.layouts import open_datasets
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.errors import InputError
from msrnet_jax.evaluation.model import draw_sample_predictions, score_model
from msrnet_jax.files import reserve_outputs, write_text
from msrnet_jax.images.drawing import write_png
from msrnet_jax.images.synthetic import write_scenes
from msrnet_jax.metrics import SetScores
from msrnet_jax.models import DEMO_PRESET
from msrnet_jax.training.api import train

DEMO_OVERRIDES = {
    "image_size": 64,
    "model.width": 32,
    "train.steps": 600,
    "train.lr": 2e-3,
    "run.checkpoint_every": 200,
}
TRAIN_SCENE_COUNT = 512
TEST_SCENE_COUNT = 64
PREDICTIONS_FILE = "predictions.png"
MARKER_FILE = ".msrnet-demo"


def run_demo(directory: Path, overrides: Overrides) -> dict[str, Any]:
    """Generate synthetic scenes, train on them, and draw predictions for held-out scenes.

    Args:
        directory: The output directory. It must be new, empty, or that of an earlier demo, which is then resumed.
        overrides: Config fields to change, by dotted name.

    Returns:
        The metrics on the held-out scenes, as `SetScores.summary` returns them.
    """
    config = resolve_config(DEMO_PRESET, {**DEMO_OVERRIDES, **overrides})
    marker_path = directory / MARKER_FILE
    if directory.exists() and not marker_path.exists() and any(directory.iterdir()):
        raise InputError(f"{directory} is not empty, and is not an earlier demo. Pass a new or empty --out directory.")
    # The check above shows that any existing file is from an earlier demo.
    with reserve_outputs([marker_path, directory / PREDICTIONS_FILE], overwrite=True, directory=directory):
        write_text(marker_path, "")
        write_scenes(directory / "scenes", TRAIN_SCENE_COUNT, seed=0)
        write_scenes(directory / "unseen", TEST_SCENE_COUNT, seed=1)
        model = train(config, directory / "scenes", directory / "run")
        test_examples = open_datasets([directory / "unseen"], DataOptions())["unseen"]
        write_png(directory / PREDICTIONS_FILE, draw_sample_predictions(model, test_examples))
    return SetScores.of(score_model(model, test_examples)).summary()
