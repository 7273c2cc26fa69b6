"""The int8 ONNX export against the PyTorch reference model under `torch.compile`, from image to probabilities."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.commands import MSRNET_COMMAND, measure_command
from benchmarks.runner import measure_host_seconds, run_in_subprocess
from benchmarks.session import BenchmarkSession, Row
from msrnet_jax import load
from msrnet_jax.datasets.layouts import open_datasets
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.inference.pipeline import Pipeline
from msrnet_jax.models.lora import merge_lora
from msrnet_jax.parallel import get_worker_count
from msrnet_jax.weights.hub import DEFAULT_WEIGHTS
from msrnet_jax.weights.load import load_trained_model

IMAGE_COUNT = 24
ROUND_COUNT = 5


def benchmark_int8(session: BenchmarkSession) -> Iterator[Row]:
    """Export `camo_small` in int8, and compare it with float32 PyTorch on the first images of `--data`."""
    if not session.data_directory:
        yield Row("camo_small in int8: requires --data", None)
        return
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = session.cache_directory
    with TemporaryDirectory() as directory:
        file = Path(directory, "model.onnx")
        arguments = ["export", f"--weights={DEFAULT_WEIGHTS}", "--precision=int8", f"--out={file}"]
        measure_command([*MSRNET_COMMAND, *arguments], file.parent)
        yield Row("camo_small in int8, file size", file.stat().st_size / 1e6, "MB", ("<=", 110))
        concurrent, serial, zoom_pass_count = run_in_subprocess(time_predictors, file, session.data_directory)
    labels = "  speedup over torch.compile in float32", "  the same, for single images"
    for label, seconds, target in zip(labels, (concurrent, serial), ((">=", 1.5), None), strict=True):
        int8_seconds, pytorch_seconds = np.median(seconds, axis=0)
        detail = f"{int8_seconds:.2f} vs. {pytorch_seconds:.2f} s per image"
        yield Row(label, float(np.median(seconds[:, 1] / seconds[:, 0])), "x", target, detail)
    yield Row("  zoom passes per image", zoom_pass_count)


def time_predictors(file: Path, data_directory: Path) -> tuple[np.ndarray, np.ndarray, float]:
    """Time the exported `file` and PyTorch alternately.

    Returns:
        Two arrays with rows of (export, PyTorch) seconds per image: one row per round over all images, with one image
        per core, and one row per single image on all cores. Then the mean number of zoom passes.
    """
    import torch
    import torch._inductor.config

    from msrnet_jax.pytorch.reference_model import ReferenceModel, ReferencePredictor, flush_denormals

    def initialize_thread() -> None:
        torch.set_num_threads(1)
        flush_denormals()

    class ConcurrentPredictor(ReferencePredictor):
        batch_size, pads_batches = 2 * get_worker_count(), False
        pool = ThreadPoolExecutor(get_worker_count(), initializer=initialize_thread)

        def predict_logits(self, views: Iterable[Sequence[np.ndarray]]) -> Iterator[np.ndarray]:
            return self.pool.map(
                lambda image_views: next(ReferencePredictor.predict_logits(self, [image_views])), views
            )

    _, examples = open_datasets([data_directory], DataOptions("test")).popitem()
    images = [example.read_image() for example in examples[:IMAGE_COUNT]]
    config, weights = load_trained_model(DEFAULT_WEIGHTS)
    flush_denormals()
    torch._inductor.config.freezing = True  # The weights become constants, packed once for oneDNN.
    module: Any = ReferenceModel(config, merge_lora(weights)).to(memory_format=torch.channels_last)
    module.compute_logits = torch.compile(module.compute_logits, dynamic=False)
    reference = ReferencePredictor(module)

    def measure_pair(predictors: Sequence[Pipeline], images: Sequence[np.ndarray]) -> list[float]:
        def predict_images(predictor: Pipeline) -> list[np.ndarray]:
            return [x.compute_probabilities() for x, _ in predictor.run(images, lambda image: image)]

        return [measure_host_seconds(partial(predict_images, predictor)) / len(images) for predictor in predictors]

    exported = load(file)
    serial_pair, concurrent_pair = (exported, reference), (exported, ConcurrentPredictor(module))
    for pair in (serial_pair, concurrent_pair):  # Compile before timing.
        measure_pair(pair, images[: get_worker_count()])
    reference.pass_counts.clear()
    serial = np.array([measure_pair(serial_pair, [image]) for image in images])
    concurrent = np.array([measure_pair(concurrent_pair, images) for _ in range(ROUND_COUNT)])
    return concurrent, serial, reference.pass_counts["zoom"] / len(images)
