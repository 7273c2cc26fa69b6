"""Benchmarks that each compare with a baseline in one process: scoring, `predict` and the input pipeline."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from benchmarks.runner import measure_host_seconds, measure_medians
from msrnet_jax.config import Config, resolve_config
from msrnet_jax.config.build import get_abstract_model
from msrnet_jax.data.splits import open_splits
from msrnet_jax.data.workers import WorkerIterator
from msrnet_jax.datasets.examples import Example
from msrnet_jax.datasets.ground_truth import find_ground_truth
from msrnet_jax.datasets.layouts import open_datasets
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.datasets.pairs import Pair
from msrnet_jax.doctor.input import MEASUREMENT_STEPS, InputTiming, time_batches
from msrnet_jax.evaluation.score import score_predictions
from msrnet_jax.images.masks import read_mask
from msrnet_jax.images.predictions import read_prediction
from msrnet_jax.inference.base_predictor import BasePredictor
from msrnet_jax.inference.predictor import Predictor, load
from msrnet_jax.metrics import score_image
from msrnet_jax.parallel import get_worker_count
from msrnet_jax.testing import make_random_weights
from msrnet_jax.training.input import make_training_batches

BATCH_SIZE = 8
INPUT_ROUND_COUNT = 3
MIN_INPUT_BATCH_COUNT = 50
MAX_INPUT_EXAMPLES = 1000
TEST_SUPPORT_DIRECTORY = Path(__file__).parents[2] / "tests" / "support"


def time_scoring(data_directory: Path, prediction_directory: Path) -> list[float]:
    """Return the seconds per image of four ways to compute the metrics.

    In order: msrnet_jax and PySODMetrics on one core from memory, then msrnet_jax from files on one and on all cores.
    """
    import py_sod_metrics as sod

    warnings.filterwarnings("ignore", "This class will be removed")
    cv2.setNumThreads(1)
    ground_truth = find_ground_truth(data_directory, DataOptions())[0]
    pairs = ground_truth.pair_with_predictions(prediction_directory, DataOptions(), True).pairs

    def read_pair(pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        return read_prediction(pair.image), read_mask(pair.mask, "threshold")

    arrays = list(map(read_pair, pairs))
    meters = [sod.Smeasure(), sod.WeightedFmeasure(), sod.MAE(), sod.Fmeasure(), sod.Emeasure()]
    scorers: list[Callable[[], object]] = [
        lambda: [score_image(prediction, mask) for prediction, mask in arrays],
        lambda: [meter.step(prediction, mask * np.uint8(255)) for prediction, mask in arrays for meter in meters],
        lambda: [score_image(*read_pair(pair)) for pair in pairs],
        lambda: list(score_predictions(pairs, "threshold")),
    ]
    total_seconds = measure_medians([partial(measure_host_seconds, scorer) for scorer in scorers], round_count=2)
    return [seconds / len(pairs) for seconds in total_seconds]


def time_packaged_model(data_directory: Path) -> list[float]:
    """Return the inference seconds per image of `camo_small` and of MSRNet-B4, at the default precision."""
    config = resolve_config("msrnet_pvt_v2_b4")
    _, examples = open_datasets([data_directory], DataOptions("test")).popitem()
    images = [example.read_image() for example in examples[:2]]
    models = [load("camo_small"), Predictor(config, make_random_weights(get_abstract_model(config.model)))]

    def time_inference(model: BasePredictor) -> float:
        return measure_host_seconds(lambda: list(model.predict_many(images)))

    for model in models:
        time_inference(model)  # Compile before timing.
    total_seconds = measure_medians([partial(time_inference, model) for model in models])
    return [seconds / len(images) for seconds in total_seconds]


class BaselineDataset:
    """A PyTorch dataset like a release's: its decoder, the reference augmentation, and float or uint8 tensors."""

    def __init__(self, pairs: Sequence[Pair], config: Config, as_floats: bool) -> None:
        self._pairs = pairs
        self._views = config.views
        self._augmentation = config.train.augmentation
        self._as_floats = as_floats

    def __len__(self) -> int:
        return BATCH_SIZE * MEASUREMENT_STEPS.stop

    def __getitem__(self, index: int) -> Any:
        import torch

        import reference_samples

        _, image_file, mask_file = self._pairs[index % len(self._pairs)]
        if self._augmentation == "msrnet":
            image: Any = cv2.imread(str(image_file), cv2.IMREAD_COLOR_RGB)
            mask: Any = cv2.imread(str(mask_file), cv2.IMREAD_GRAYSCALE)
        else:
            image = np.asarray(Image.open(str(image_file)).convert("RGB"))
            mask = np.asarray(Image.open(str(mask_file)).convert("L"))
        if image.shape[:2] != mask.shape:
            image = cv2.resize(image, mask.shape[::-1])
        augment = reference_samples.AUGMENTATIONS[self._augmentation]
        image, mask = augment(image, (mask > 0) * np.uint8(255), np.random.default_rng(index))
        arrays, target = reference_samples.resize_sample(image, mask, self._views)
        views = [torch.from_numpy(array) for array in arrays]
        if self._as_floats:
            views = [view.div(255).permute(2, 0, 1) for view in views]
        return views, target


def _initialize_loader_worker(worker_index: int) -> None:
    cv2.setNumThreads(1)  # As in the workers of msrnet_jax. There already is one process per core.


def open_input_examples(data_directory: Path) -> list[Example]:
    """Return at most `MAX_INPUT_EXAMPLES` examples. Each measurement covers them once, because their costs vary."""
    return open_splits([data_directory], DataOptions()).training[:MAX_INPUT_EXAMPLES]


def time_input_pipeline(
    examples: Sequence[Example], preset: str, loader_dtypes: Sequence[str]
) -> tuple[InputTiming, list[float]]:
    """Time the input pipeline of `preset` and PyTorch's `DataLoader` in alternating rounds, with one worker per core.

    Args:
        examples: The training examples.
        preset: Gives the augmentation and the views.
        loader_dtypes: `uint8` or `float32`, for each `DataLoader` to time.

    Returns:
        The medians of the pipeline's timing, and of each loader's images per second.
    """
    import torch

    sys.path.append(str(TEST_SUPPORT_DIRECTORY))  # For `reference_samples`. Spawned workers inherit the path.
    config = resolve_config(preset, {"train.batch_size": BATCH_SIZE})
    worker_count = get_worker_count()
    batch_count = max(MIN_INPUT_BATCH_COUNT, len(examples) // BATCH_SIZE)

    def start_loader(dtype: str) -> Iterator[Any]:
        dataset: Any = BaselineDataset([example.pair for example in examples], config, dtype == "float32")
        options: dict[str, Any] = {"multiprocessing_context": "spawn", "worker_init_fn": _initialize_loader_worker}
        loader = iter(torch.utils.data.DataLoader(dataset, BATCH_SIZE, num_workers=worker_count, **options))
        for _ in range(worker_count):  # Wait for each worker to start.
            next(loader)
        return loader

    with closing(make_training_batches(config, examples, MEASUREMENT_STEPS, (0, 1), worker_count)) as batches:
        if not isinstance(batches, WorkerIterator):
            raise SystemExit("The input benchmark requires worker processes. See the warning above.")
        # An iterator that is not being timed fills its queue during the next one's warm-up, and then is idle.
        iterators = [batches, *map(start_loader, loader_dtypes)]
        rounds = [
            [time_batches(iterator, BATCH_SIZE, worker_count, min_batch_count=batch_count) for iterator in iterators]
            for _ in range(INPUT_ROUND_COUNT)
        ]
    timing, *loader_timings = (InputTiming(worker_count, *medians[1:]) for medians in np.median(rounds, 0).tolist())
    return timing, [loader_timing.images_per_second for loader_timing in loader_timings]
