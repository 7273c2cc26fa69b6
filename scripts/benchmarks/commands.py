"""End-to-end benchmarks of the commands as users run them, including Python's startup and exit."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from benchmarks.cases import Workload
from benchmarks.runner import measure_host_seconds, measure_medians
from msrnet_jax.images.synthetic import generate_scene, write_scenes
from msrnet_jax.images.views import resize
from msrnet_jax.measurement import measure_seconds

MSRNET_COMMAND = [sys.executable, "-m", "msrnet_jax"]
PROGRAM_DIRECTORY = Path(__file__).resolve().parent / "programs"
SMALL_DATASET_SIZE = 40
LARGE_DATASET_SIZE = 400
IMAGE_SIDE_RANGE = (300, 1600)
RANDOM_BACKBONE_OVERRIDES = {"backbone_weights": "none", "train.freeze": "always"}
"""A randomly initialized backbone, with the same layers frozen as in a pretrained one."""


class CommandCost(NamedTuple):
    """The wall-clock time and peak resident memory of one command."""

    seconds: float
    peak_bytes: int


def _make_program_command(file_name: str, *arguments: str) -> list[str]:
    return [sys.executable, str(PROGRAM_DIRECTORY / file_name), *arguments]


def _make_config_flags(preset: str, overrides: dict[str, Any]) -> list[str]:
    return [f"--config={preset}", *(f"--config.{name}={value}" for name, value in overrides.items())]


def _make_train_command(workload: Workload, dataset: str, workdir: str, overrides: dict[str, Any]) -> list[str]:
    flags = _make_config_flags(workload.preset, workload.overrides | RANDOM_BACKBONE_OVERRIDES | overrides)
    return [*MSRNET_COMMAND, "train", "--data", dataset, "--workdir", workdir, *flags]


def measure_command(command: list[str], working_directory: Path) -> CommandCost:
    """Run `command` and return its cost, or raise `RuntimeError` if it fails."""
    wrapped_command = _make_program_command("print_peak_memory.py", *command)
    results: list[subprocess.CompletedProcess[str]] = []
    run_command = partial(subprocess.run, wrapped_command, cwd=working_directory, capture_output=True, text=True)
    seconds = measure_seconds(run_command, wait=results.append)
    (result,) = results
    if result.returncode:
        raise RuntimeError(f"The command {command} failed:\n{result.stderr}")
    return CommandCost(seconds, int(result.stdout.split()[-1]))


def write_dataset(directory: Path, image_count: int) -> None:
    """Write JPEG images of mixed sizes and their masks. The sizes repeat, so datasets differ only in length."""
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    for index in range(image_count):
        shape = np.random.default_rng(index % SMALL_DATASET_SIZE).integers(*IMAGE_SIDE_RANGE, 2).tolist()
        image, mask = generate_scene(np.random.default_rng(index), 128)
        Image.fromarray(resize(image, shape)).save(directory / f"images/{index}.jpg")
        Image.fromarray(resize(mask * np.uint8(255), shape) > 127).save(directory / f"masks/{index}.png")


def measure_dataset_commands(
    workload: Workload, directory: Path
) -> Iterator[tuple[str, CommandCost, CommandCost, CommandCost]]:
    """Yield each command's label and its cost with a cold cache, on the small dataset and on the large dataset."""
    dataset_sizes = {"cold": SMALL_DATASET_SIZE, "small": SMALL_DATASET_SIZE, "large": LARGE_DATASET_SIZE}
    for name, image_count in dataset_sizes.items():
        write_dataset(directory / name, image_count)
    overrides_json = json.dumps(workload.overrides | RANDOM_BACKBONE_OVERRIDES | {"train.epochs": 1})
    # "{}" is replaced by the dataset's name.
    templates = {
        "data check": [*MSRNET_COMMAND, "data", "check", "{}"],
        "train, one epoch": _make_train_command(workload, "{}", "{}.run", {"train.epochs": 1}),
        "train in Python": _make_program_command("train.py", workload.preset, "{}", "{}.python", overrides_json),
        "predict": [*MSRNET_COMMAND, "predict", "--weights=small.run", "{}/images", "--out={}.predictions"],
        "predict_many in Python": _make_program_command("predict_many.py", "small.run", "{}/images"),
        "evaluate": [*MSRNET_COMMAND, "evaluate", "--weights=small.run", "--data={}"],
        "score": [*MSRNET_COMMAND, "score", "--pred={}.predictions", "--masks={}"],
        "score --report": [*MSRNET_COMMAND, "score", "--pred={}.predictions", "--masks={}", "--report={}.report"],
    }
    for label, template in templates.items():
        cold_cost, small_cost, large_cost = (
            measure_command([argument.replace("{}", name) for argument in template], directory)
            for name in dataset_sizes
        )
        yield label, cold_cost, small_cost, large_cost


def measure_weight_commands(workload: Workload, directory: Path) -> Iterator[tuple[str, CommandCost]]:
    """Yield the costs of `convert` and `export` for the run that `measure_dataset_commands` wrote in `directory`."""
    config_flags = _make_config_flags(workload.preset, {"image_size": workload.image_size})
    arguments_by_label = {
        "convert to PyTorch": ["convert", "small.run", "model.pth"],
        "convert from PyTorch": ["convert", "model.pth", "model.safetensors", *config_flags],
        "export to StableHLO": ["export", "--weights=small.run", "--out=model.stablehlo"],
        "export to ONNX": ["export", "--weights=small.run", "--out=model.onnx"],
    }
    for label, arguments in arguments_by_label.items():
        yield label, measure_command([*MSRNET_COMMAND, *arguments], directory)


def measure_default_predict(directory: Path) -> Iterator[tuple[str, CommandCost]]:
    """Yield the costs of `msrnet predict` with the default weights, after one run that fills the caches."""
    write_dataset(directory, 1)
    image = np.asarray(Image.open(directory / "images/0.jpg"))
    Image.fromarray(resize(image, (3000, 4000))).save(directory / "large.jpg")
    frame_count = 20
    video = cv2.VideoWriter(str(directory / "clip.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 25, (1280, 720))
    for frame_index in range(frame_count):
        video.write(np.roll(resize(image, (720, 1280)), 8 * frame_index, axis=1))
    video.release()

    predict_command = [*MSRNET_COMMAND, "predict", "--out=predictions", "--overwrite"]
    measure_command([*predict_command, "images"], directory)
    arguments_by_label = {
        "one image": ["images"],
        "12 megapixels in tiles of 1,000": ["large.jpg", "--tile=1000"],
        f"{frame_count} frames of 720p": ["clip.mp4"],
    }
    for label, arguments in arguments_by_label.items():
        yield label, measure_command([*predict_command, *arguments], directory)


def time_startup() -> dict[str, float]:
    """Return the seconds until exit for `--help`, a misspelled option and a misspelled config field."""
    train_arguments = ["train", "--config=msrnet_pvt_v2_b4", "--data=.", "--workdir=x"]
    arguments_by_label = {
        "--help": ["--help"],
        "a misspelled option": [*train_arguments, "--dta=x"],
        "a misspelled config field": [*train_arguments, "--config.train.lrr=1"],
    }
    timers = [
        partial(measure_host_seconds, partial(subprocess.run, [*MSRNET_COMMAND, *arguments], capture_output=True))
        for arguments in arguments_by_label.values()
    ]
    return dict(zip(arguments_by_label, measure_medians(timers, round_count=5), strict=True))


def run_doctor(workload: Workload) -> dict[str, Any]:
    """Run `msrnet doctor` on the workload's config, and return its JSON report."""
    with TemporaryDirectory() as directory:
        report_path = Path(directory, "doctor.json")
        config_flags = _make_config_flags(workload.preset, workload.overrides)
        subprocess.run([*MSRNET_COMMAND, "doctor", *config_flags, "--workdir", directory, "--json", str(report_path)])
        return json.loads(report_path.read_text())


def _run_training(workload: Workload, data_directory: Path, step_count: int) -> list[dict[str, Any]]:
    """Run `msrnet train` in a temporary directory, and return the records of its log."""
    with TemporaryDirectory() as workdir:
        command = _make_train_command(workload, str(data_directory), workdir, {"train.steps": step_count})
        subprocess.run(command, check=True)
        return [json.loads(line) for line in Path(workdir, "log.jsonl").read_text().splitlines()]


def measure_loss_ratio(workload: Workload, step_count: int) -> float:
    """Train on synthetic scenes, and return the mean cross-entropy of the last 20 steps divided by the first step's."""
    with TemporaryDirectory() as directory:
        data_directory = Path(directory, "scenes")
        write_scenes(data_directory, 128, seed=0, size=workload.image_size)
        losses = [record["bce"] for record in _run_training(workload, data_directory, step_count)]
    return statistics.mean(losses[-20:]) / losses[0]


def measure_training_throughput(workload: Workload, data_directory: Path, step_count: int) -> float:
    """Return the images per second of `msrnet train` over the second half of a run of `step_count` steps."""
    records = _run_training(workload, data_directory, step_count)[step_count // 2 :]
    return statistics.harmonic_mean(record["images_per_second"] for record in records)
