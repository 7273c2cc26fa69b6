"""`ExportedPredictor`: inference with a file from `msrnet export`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched, chain
from typing import Any, NoReturn

import msgspec
import numpy as np

from msrnet_jax.config import Config, Overrides
from msrnet_jax.config.resolve import validate_config
from msrnet_jax.errors import InputError
from msrnet_jax.files import Location, get_existing_path
from msrnet_jax.fingerprint import is_external
from msrnet_jax.images.postprocess import Postprocessor
from msrnet_jax.images.views import Views
from msrnet_jax.inference.base_predictor import BasePredictor
from msrnet_jax.inference.calibration import Calibration, infer_calibration
from msrnet_jax.inference.export_format import ExportHeader
from msrnet_jax.inference.image_arguments import check_integer
from msrnet_jax.inference.provenance import compute_array_digest
from msrnet_jax.inference.runtimes import ExportedGraph, RunGraph, open_graph
from msrnet_jax.models.family import ModelConfig
from msrnet_jax.parallel import get_worker_count

INFERENCE_FIELDS = ("name", "image_size", "zoom", "zoom_scale")
IGNORED_OVERRIDES = ("precision", "backbone_weights")
"""`precision` is checked separately. A backbone file may be meant for another model of the same evaluation."""


class ZoomGraphViews(Views):
    """The input of a graph with zoom passes. Most images are enlarged to it, which takes Pillow 20 times as long."""

    resize_image = Views.resize_training_image


class ExportedPredictor(BasePredictor):
    """An exported model, whose graph includes the zoom passes and the calibration. `load` returns one.

    Args:
        graph: The loaded file.
        source: The file's path, for results to cite.
        batch_size: The images per batch. The default is two per core for ONNX, and 1 for StableHLO.
    """

    def __init__(self, graph: ExportedGraph, source: str, batch_size: int | None = None) -> None:
        super().__init__(_read_config(graph.header))
        self.views = (ZoomGraphViews if self.config.zoom else Views)(graph.header.input_shapes, graph.header.antialias)
        self.runs_zoom_passes = False
        self.source = source
        self._worker_count = get_worker_count()
        self._pool = ThreadPoolExecutor(self._worker_count)
        # An image with many zoom passes takes long, and the other cores need more images meanwhile.
        self.batch_size = batch_size or (2 * self._worker_count if graph.load_single_threaded else 1)
        self.pads_batches = graph.load_single_threaded is None
        self.dtype = np.dtype(graph.header.precision)
        self.device_name = graph.device_name
        self._graph = graph

    def get_postprocessor(self, as_released: bool = False) -> Postprocessor:
        """Return the model's postprocessor without the calibration, which the graph has already applied."""
        uncalibrated = Calibration(resizes_probabilities=self._graph.header.resizes_probabilities)
        is_equivalent = infer_calibration(super().get_postprocessor()) == uncalibrated
        return super().get_postprocessor(as_released) if is_equivalent else uncalibrated

    def predict_logits(self, views: Iterable[Sequence[np.ndarray]]) -> Iterator[np.ndarray]:
        """Return the graph's logits for each image's `views`.

        If the runtime allows it, each core runs its own image. This is faster than dividing each operator among the
        cores, which is left for the images that cannot occupy them all.
        """
        views = list(views)
        concurrent_logits: Iterable[np.ndarray] = ()
        if self._graph.load_single_threaded and (count := len(views) - len(views) % self._worker_count):
            compute_logits = partial(_compute_logits, self._graph.load_single_threaded())
            concurrent_logits, views = self._pool.map(compute_logits, batched(views[:count], 1)), views[count:]
        remaining_logits = map(partial(_compute_logits, self._graph.run), batched(views, self.batch_size))
        return chain.from_iterable(chain(concurrent_logits, remaining_logits))

    def compute_cost(self) -> tuple[int, float | None]:
        """Return the parameter count, and the GFLOP per image: None with zoom passes, which a graph does not count."""
        return self._graph.header.parameter_count, self._graph.header.gigaflops

    @property
    def module(self) -> NoReturn:
        """Not available, because an exported file has no Flax module."""
        raise self._make_weights_error("module")

    def make_predict_function(self) -> NoReturn:
        """Not available, because an exported file has no Flax module."""
        raise self._make_weights_error("make_predict_function")

    def save(self, path: Location, **options: Any) -> NoReturn:
        """Not available, because an exported file cannot be converted back to weights."""
        raise self._make_weights_error("save")

    def _make_weights_error(self, name: str) -> InputError:
        return InputError(f"{self.source} is an exported graph, which has no `{name}`. Load the original weights.")


def _compute_logits(run: RunGraph, batch: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    logits, _ = run([np.stack(arrays) for arrays in zip(*batch, strict=True)])
    return np.asarray(logits)


def load_exported(
    file: Location, overrides: Overrides | None = None, precision: str = "auto", batch_size: int | None = None
) -> tuple[ExportedPredictor, str]:
    """Return the predictor of the exported `file`, and a digest of the file. See `load` for the arguments."""
    source = os.fspath(file)
    check_integer("batch_size", batch_size, 1)
    if precision not in ("auto", "float32"):
        raise InputError(f"{source} runs in the precision that it was exported in, so precision cannot be {precision}.")
    if names := [name for name in overrides or {} if name not in IGNORED_OVERRIDES]:
        raise InputError(
            f"{source} is an exported graph, so {', '.join(names)} cannot be changed. Pass the override to "
            "`msrnet export` instead."
        )
    data = get_existing_path(source, "file").read_bytes()
    predictor = ExportedPredictor(open_graph(data, source), source, batch_size)
    return predictor, compute_array_digest(np.frombuffer(data, np.uint8))


def _read_config(header: ExportHeader) -> Config:
    """Return the stored config's inference fields. A custom model, whose code is not needed, gets the base class."""
    fields = {name: header.config[name] for name in INFERENCE_FIELDS}
    if is_external(header.config["model"]["architecture"]):
        return msgspec.structs.replace(msgspec.convert(fields | {"model": {}}, Config), model=ModelConfig())
    return validate_config(fields | {"model": header.config["model"]})
