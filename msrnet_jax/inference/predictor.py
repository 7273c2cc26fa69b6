"""`load` and `Predictor`: inference with a trained model on this host's devices."""

import functools
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import Any

import jax
import numpy as np

from msrnet_jax.compilation import enable_compilation_cache
from msrnet_jax.config import Config, ConfigSource, Overrides, resolve_config
from msrnet_jax.config.autotuning import AutotuningResult, select_for_inference
from msrnet_jax.config.build import get_abstract_model, get_default_numerics
from msrnet_jax.distributed import sharding
from msrnet_jax.errors import InputError, get_first_line, is_out_of_memory
from msrnet_jax.files import Location, as_path, reserve_outputs
from msrnet_jax.inference.base_predictor import BasePredictor
from msrnet_jax.inference.device_names import describe_devices
from msrnet_jax.inference.export_format import is_exported_file
from msrnet_jax.inference.exported import ExportedPredictor, load_exported
from msrnet_jax.inference.forward import Forward, count_forward_flops, make_forward
from msrnet_jax.inference.image_arguments import check_integer
from msrnet_jax.inference.scheduler import pad_batch
from msrnet_jax.inference.traced import PORTABLE_NUMERICS, predict_probabilities
from msrnet_jax.inference.weight_layout import transpose_kernels, undo_transpose
from msrnet_jax.models.abstract import Weights
from msrnet_jax.models.lora import merge_lora
from msrnet_jax.models.segmentation import SegmentationModel
from msrnet_jax.parallel import get_worker_count
from msrnet_jax.weights.convert import OUTPUT_SUFFIXES, save_model
from msrnet_jax.weights.hub import DEFAULT_WEIGHTS
from msrnet_jax.weights.load import load_trained_model
from msrnet_jax.weights.sharing import HUB_FILES, write_hub_directory
from msrnet_jax.weights.stored import TrainedModel

log = logging.getLogger(__name__)

IMAGES_PER_ACCELERATOR = 8
IMAGES_PER_COPY = 2


class Predictor(BasePredictor):
    """A trained model, ready for inference. `load` is the usual way to get one.

    Args:
        config: The model's config.
        weights: The model's weights, with or without LoRA factors.
        precision: `auto`, `float32` or `bfloat16`.
        batch_size: The images per forward pass, over all local devices. The default is 8 per accelerator.
        source: Where the weights came from, for results to cite. The default is the config's name.
        autotuning: The op implementations to use. The default is a cached result, or else the table's defaults.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        precision: str = "auto",
        batch_size: int | None = None,
        *,
        source: str | None = None,
        autotuning: AutotuningResult | None = None,
    ) -> None:
        super().__init__(config)
        check_integer("batch_size", batch_size, 1)
        enable_compilation_cache()
        devices = jax.local_devices()
        self.source = source or config.name
        # A CPU is fastest on one image at a time, whose activations stay in its cache.
        self.batch_size = batch_size or len(devices) * (1 if devices[0].platform == "cpu" else IMAGES_PER_ACCELERATOR)
        self._mesh = sharding.make_mesh(devices[: self.batch_size])
        if self.batch_size % self._mesh.size:
            raise InputError(
                f"--batch-size {self.batch_size} is not divisible by the {len(devices)} local devices. "
                f"Use a multiple of {len(devices)}."
            )
        self.device_name = describe_devices(self._mesh.local_devices)
        inference_config = resolve_config(config, {"precision": precision})
        autotuning = autotuning or select_for_inference(inference_config, self._mesh)
        self._numerics = autotuning.apply_to(get_default_numerics(self._mesh, inference_config))
        self.dtype = self._numerics.dtype
        self._abstract = get_abstract_model(config.model)
        weights = merge_lora(weights)
        transposed = transpose_kernels(self._abstract, weights, self.dtype, devices[0].platform)
        self._weights = sharding.replicate(weights | transposed, self._mesh)
        self._verified_shapes: set[tuple[int, ...]] = set()

    @property
    def module(self) -> SegmentationModel:
        """The Flax module with these weights, in evaluation mode."""
        model = self._abstract.bind(undo_transpose(self._weights))
        model.eval()
        return model

    def make_predict_function(self) -> Callable[[Any], jax.Array]:
        """Return `predict` as a JAX function, including the zoom passes and the calibration.

        It maps uint8 RGB images of shape (batch, height, width, 3) to float32 probabilities of shape
        (batch, height, width), and is compiled once per input shape. It is a pytree that holds the weights: pass it
        as an argument to a jitted function, because a closure would compile the weights as constants.
        """
        numerics = PORTABLE_NUMERICS._replace(dtype=self.dtype)
        function = jax.jit(functools.partial(predict_probabilities, self.config, numerics))
        return jax.tree_util.Partial(function, self._weights)

    def save(self, path: Location, *, overwrite: bool = False, force: bool = False) -> None:
        """Write the model to `path`.

        Args:
            path: A `.safetensors` file for `load`, a `.pth` file for PyTorch, or else a directory for the Hugging Face
                Hub, which also gets a model card.
            overwrite: Whether to replace existing files.
            force: Whether to write a `.pth` file for a model that the authors' code does not compute.
        """
        output_path = as_path(path)
        model = TrainedModel(self.config, jax.device_get(undo_transpose(self._weights)))
        if output_path.suffix in OUTPUT_SUFFIXES:
            with reserve_outputs([output_path], overwrite):
                save_model(output_path, model, force)
        else:
            with reserve_outputs([output_path / name for name in HUB_FILES], overwrite):
                write_hub_directory(output_path, model, overwrite)

    def compute_cost(self) -> tuple[int, float | None]:
        """Return the parameter count, and the GFLOP per image (None if XLA has no count).

        The GFLOP include the mean number of zoom passes so far, or one zoom pass if nothing has been predicted.
        """
        flops = count_forward_flops(self.config, self.views)
        if flops and self.config.zoom:
            zoom_count = self.pass_counts["zoom"] / self.pass_counts["first"] if self.pass_counts else 1
            flops += zoom_count * (count_forward_flops(self.config, self.zoom_views) or 0)
        return self.count_parameters(), flops and flops / 1e9

    def count_parameters(self) -> int:
        """Return the number of parameters, without running statistics."""
        return sum(math.prod(self._abstract.shapes[name]) for name in self._abstract.parameters)

    def predict_logits(self, views: Iterable[Sequence[np.ndarray]]) -> Iterator[np.ndarray]:
        """Start the forward passes of all `views`, and return an iterator that waits for each image's logits."""
        batches: list[tuple[jax.Array, int]] = []
        for group in batched(views, self.batch_size):
            # A partial batch is padded to avoid recompiling. A single image is padded only to the device count.
            padded = pad_batch(group, self._mesh.size if len(group) == 1 and not batches else self.batch_size)
            batch = sharding.shard_batch(self._stack_views(padded), self._mesh)
            logits = self._run_batch(batch)
            logits.copy_to_host_async()
            batches.append((logits, len(group)))
        return (image_logits for logits, count in batches for image_logits in np.asarray(logits)[:count])

    @functools.cached_property
    def _copy_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(get_worker_count())

    def _stack_views(self, views: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        """Return one array per view, with the images along axis 0. Threads copy them, since each takes up to 1 ms."""
        batch = [np.empty((len(views), *view.shape), view.dtype) for view in views[0]]

        def copy_images(start: int) -> None:
            for stacked, arrays in zip(batch, zip(*views[start : start + IMAGES_PER_COPY], strict=True), strict=True):
                np.stack(arrays, out=stacked[start : start + IMAGES_PER_COPY])

        list(self._copy_pool.map(copy_images, range(0, len(views), IMAGES_PER_COPY)))
        return batch

    @functools.cached_property
    def _forward(self) -> Forward:
        return make_forward(self.config, self._weights, self._mesh, self._numerics)

    def _run_batch(self, batch: Sequence[Any]) -> jax.Array:
        """Run the forward pass. If the first one of a shape fails with cuDNN attention, retry without it."""
        target, shape = self._numerics.target, batch[0].shape
        if not (target and target.has_cudnn_attention) or shape in self._verified_shapes:
            return self._forward(batch)
        try:
            logits = self._forward(batch).block_until_ready()
        except Exception as error:  # JAX and cuDNN reject a shape with several exception types.
            if is_out_of_memory(error) or isinstance(error, InputError):
                raise
            log.warning(f"Inference failed, and is retried without cuDNN attention: {get_first_line(error)}")
            self._numerics = self._numerics._replace(target=target._replace(has_cudnn_attention=False))
            del self._forward
            return self._forward(batch)
        self._verified_shapes.add(shape)
        return logits


def load(
    weights: Location = DEFAULT_WEIGHTS,
    config: ConfigSource | None = None,
    *,
    overrides: Overrides | None = None,
    precision: str = "auto",
    batch_size: int | None = None,
    backbone_weights: Location | None = None,
) -> Predictor | ExportedPredictor:
    """Load a trained model for inference.

    Args:
        weights: A packaged model's name, a run directory, a weights file, a model on the Hugging Face Hub, or a file
            from `msrnet export`, which needs no `config` and runs in its stored precision.
        config: Required for a PyTorch file, which stores no config, and for weights of a custom backbone or model.
        overrides: Config values by dotted name, such as `{"image_size": 512}`.
        precision: `auto`, `float32` or `bfloat16`.
        batch_size: The images per forward pass, over all local devices.
        backbone_weights: A local copy of the pretrained backbone that a packaged model would otherwise download.
    """
    if is_exported_file(weights):
        return load_exported(weights, overrides, precision, batch_size)[0]
    if backbone_weights:
        overrides = {**(overrides or {}), "backbone_weights": os.fspath(backbone_weights)}
    return Predictor(*load_trained_model(weights, config, overrides), precision, batch_size, source=os.fspath(weights))
