"""The host's cost of `predict`, `predict_many` and `evaluate`, measured with a network that costs nothing."""

import os
import resource
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from tqdm import tqdm

from benchmarks.runner import run_in_subprocess
from benchmarks.session import BenchmarkSession, Row
from msrnet_jax.config import resolve_config
from msrnet_jax.evaluation.evaluate import evaluate
from msrnet_jax.images.synthetic import generate_scene
from msrnet_jax.images.views import resize
from msrnet_jax.inference.job_plan import OutputOptions, find_jobs
from msrnet_jax.inference.jobs import run_jobs
from msrnet_jax.inference.pipeline import Pipeline
from msrnet_jax.inference.predictor import Predictor

PRESETS = {"MSRNet": "msrnet_pvt_v2_b4", "Scout": "scout_dinov2_small"}
CASES = (((480, 640), 128, 8), ((480, 640), 128, 32), ((3000, 4000), 6, 8))
"""The image shape, the image count and the batch size of each case."""
WARMUP_CASE = ((48, 64), 4, 2)
SCENE_SIZE = 480
GIL_SAMPLE_INTERVAL_SECONDS = 0.001


class HostCost(NamedTuple):
    """CPU seconds: of the main thread, with the GIL held by any thread, and of all threads."""

    main_thread: float
    gil: float
    total: float


class InstantPredictor(Predictor):
    """A predictor without weights, which stacks each batch and returns the logits of the scene's mask at once."""

    def __init__(self, preset: str, batch_size: int) -> None:
        Pipeline.__init__(self, resolve_config(preset))
        self.batch_size, self.source, self.dtype = batch_size, preset, np.dtype(np.float32)
        self.device_name = "no device"
        rng = np.random.default_rng(0)
        _, mask = generate_scene(rng, SCENE_SIZE)
        logits = cv2.GaussianBlur(np.where(mask, 6, -7) + rng.normal(0, 4, mask.shape), (0, 0), 3)
        self._logits = resize(logits.astype(np.float32), self.views.shapes[self.views.main])

    def predict_logits(self, views: Iterable[Sequence[np.ndarray]]) -> Iterator[np.ndarray]:
        return iter([self._logits] * len(self._stack_views(list(views))[0]))


def write_dataset(directory: Path, shape: tuple[int, int], image_count: int) -> None:
    """Write `image_count` copies of one scene as JPEG images and PNG masks of `shape`."""
    rng = np.random.default_rng(0)
    image, mask = generate_scene(rng, SCENE_SIZE)
    noisy_image = cv2.add(resize(image, shape), rng.integers(12, size=(*shape, 3), dtype=np.uint8))
    resized_mask = resize(mask * np.uint8(255), shape) > 127
    for name, suffix, pixels in (("images", "jpg", noisy_image), ("masks", "png", resized_mask * np.uint8(255))):
        (directory / name).mkdir(parents=True)
        first_path, *other_paths = (directory / name / f"{index:04}.{suffix}" for index in range(image_count))
        Image.fromarray(pixels).save(first_path, quality=90)
        for path in other_paths:
            shutil.copy(first_path, path)


def measure_host_cost(function: Callable[[], object]) -> HostCost:
    """Return the cost of one call of `function`. The process must be pinned to one core.

    A thread samples the GIL: waking from a sleep takes a second voluntary context switch only if the GIL is held.
    The sampling overestimates short holds, so `gil` is an upper estimate for small images.
    """
    is_finished = threading.Event()

    def sample_gil() -> tuple[float, float]:
        gil_seconds = total_seconds = 0.0
        start_seconds = time.process_time() - time.thread_time()
        while not is_finished.is_set():
            switch_count = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            time.sleep(GIL_SAMPLE_INTERVAL_SECONDS)
            was_held = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > switch_count + 1
            elapsed_seconds = time.process_time() - time.thread_time() - start_seconds - total_seconds
            gil_seconds += was_held * elapsed_seconds
            total_seconds += elapsed_seconds
        return gil_seconds, total_seconds

    with ThreadPoolExecutor(1) as pool:
        samples = pool.submit(sample_gil)
        start_seconds = time.thread_time()
        try:
            function()
        finally:
            main_thread_seconds = time.thread_time() - start_seconds
            is_finished.set()
        return HostCost(main_thread_seconds, *samples.result())


def make_commands(model: Predictor, dataset: Path) -> dict[str, Callable[[], object]]:
    """Return a function for each command, which runs `model` on all the images of `dataset`."""
    outputs = OutputOptions(dataset.with_name("predictions"))
    jobs = find_jobs([dataset / "images"], outputs)
    return {
        "predict": lambda: list(run_jobs(model, jobs, outputs, None)),
        "predict_many": lambda: deque(model.predict_many(job.source for job in jobs), maxlen=0),
        "evaluate": lambda: evaluate(model, dataset),
    }


def measure_commands(cases: Sequence[tuple[tuple[int, int], int, int]]) -> list[Row]:
    """Pin this process to one core, and return one row per case, model and command."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    cv2.setNumThreads(1)
    tqdm.set_lock(threading.RLock())  # The default lock is a semaphore, which leaks when the subprocess is terminated.
    rows = []
    for shape, image_count, batch_size in (WARMUP_CASE, *cases):
        with TemporaryDirectory() as directory:
            write_dataset(dataset := Path(directory, "dataset"), shape, image_count)
            models = {name: InstantPredictor(preset, batch_size) for name, preset in PRESETS.items()}
            for name, command in product(models, ("predict", "predict_many", "evaluate")):
                cost = measure_host_cost(make_commands(models[name], dataset)[command])
                main_thread, gil, total = (1000 * seconds / image_count for seconds in cost)
                label = f"{command}, {name}, {shape[0] * shape[1] / 1e6:.1f} megapixels, batch {batch_size}"
                detail = f"{gil:.2f} ms under the GIL; {total:.1f} ms in all threads"
                rows.append(Row(f"{label}: main thread per image", main_thread, "ms", None, detail))
    return rows[len(rows) // (1 + len(cases)) :]  # The warm-up case includes imports.


def benchmark_inference_host(session: BenchmarkSession) -> Iterator[Row]:
    """Measure the CPU time per image of the main thread and under the GIL, which limit the rate on many cores."""
    yield from run_in_subprocess(measure_commands, [WARMUP_CASE] if session.is_smoke_test else CASES)
