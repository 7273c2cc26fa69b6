"""Comparison of the JAX model with the PyTorch reference model, on the same weights and images.

Errors are measured against PyTorch in float64, which separates rounding from a real difference. JAX passes if its error
is within a fixed tolerance or within five times the error of PyTorch in float32, whichever is larger.
"""

import inspect
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from flax import nnx

from msrnet_jax.config import Config, resolve_config
from msrnet_jax.config.autotuning import select_for_inference
from msrnet_jax.config.build import get_abstract_model, get_default_numerics
from msrnet_jax.config.schema import BUILT_IN_CHOICES
from msrnet_jax.config.sources import list_custom_code
from msrnet_jax.data.batch import Batch
from msrnet_jax.datasets.examples import Example
from msrnet_jax.datasets.layouts import open_datasets
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.distributed import sharding
from msrnet_jax.errors import InputError
from msrnet_jax.evaluation.model import score_model
from msrnet_jax.inference.forward import compute_outputs
from msrnet_jax.inference.pipeline import Pipeline
from msrnet_jax.inference.predictor import Predictor
from msrnet_jax.measurement import compute_relative_error, measure_seconds
from msrnet_jax.metrics import SetScores
from msrnet_jax.models.abstract import Weights
from msrnet_jax.models.family import as_shape
from msrnet_jax.models.lora import merge_lora
from msrnet_jax.models.segmentation import Outputs
from msrnet_jax.pytorch.reference_model import ReferenceModel, ReferencePredictor, disable_tf32, get_default_device
from msrnet_jax.pytorch.submodules import find_flax_submodule, find_pytorch_submodule, record_submodule_calls
from msrnet_jax.pytorch.training import compute_loss, get_ual_weight, set_training_mode
from msrnet_jax.testing import make_noise_for_small_weights, make_sample_batch
from msrnet_jax.training.recipe import get_recipe
from msrnet_jax.training.step import Trainer
from msrnet_jax.weights.load import read_weights
from msrnet_jax.weights.stored import TrainedModel

STAGE_BATCH_SIZE = 2
GRADIENT_BATCH_SIZE = 4
STAGE_TOLERANCE = 1e-4
LOSS_TOLERANCE = 1e-5
GRADIENT_TOLERANCES = {"median": (50, 5e-3), "95th percentile": (95, 2e-2), "worst": (100, 0.1)}
"""A percentile over the weights, and its tolerance. These are loose: rounding can flip a ReLU or a maximum."""
TRAINING_PROGRESS = 0.5
"""The fraction of training at which the loss is evaluated."""


class StageErrors(NamedTuple):
    """The relative errors of one stage, of the loss, or of a percentile of the gradients."""

    name: str
    jax_error: float
    pytorch_error: float
    tolerance: float
    bfloat16_error: float | None
    """The error of JAX in bfloat16, if it was measured. It does not affect `passed`."""

    @property
    def passed(self) -> bool:
        return self.jax_error <= self.tolerance


def get_named_stages(outputs: Outputs) -> dict[str, Any]:
    """Return the arrays of `outputs` by stage name, in order of computation. Level 1 is the finest."""
    return {
        **{f"backbone level {level}": x for level, x in enumerate(outputs.features, 1)},
        **{f"fused level {level}": x for level, x in enumerate(outputs.fused, 1)},
        **{f"decoded level {level}": x for level, x in reversed(list(enumerate(outputs.decoded, 1)))},
        **{f"logits of head {head}": x for head, x in enumerate(outputs.logits, 1)},
    }


def compute_reference_outputs(model: ReferenceModel, views: Sequence[np.ndarray]) -> Outputs:
    """Run `model` in evaluation mode on uint8 NHWC `views`, and return its outputs as NHWC NumPy arrays."""
    with torch.inference_mode():
        outputs = model.eval()(model.to_tensors(views))
    return Outputs(*(list(map(_to_nhwc, feature_maps)) for feature_maps in outputs))


def compute_reference_gradients(
    model: ReferenceModel, batch: Batch, progress: float, autocast: torch.dtype | None = None
) -> tuple[float, Weights, np.ndarray]:
    """Run the forward and backward pass of one training step.

    Args:
        model: The reference model. Its BatchNorm statistics are updated.
        batch: The views and target masks.
        progress: The completed fraction of training, which sets the weight of the uncertainty-aware loss.
        autocast: The dtype for mixed precision, or None.

    Returns:
        The loss, the gradients with Flax names and axis order, and the main head's NHWC logits.
    """
    recipe = get_recipe(model.config)
    set_training_mode(model, recipe)
    *views, target = model.to_tensors([*batch.views, batch.target])
    head_logits = model.compute_logits(views, autocast)
    loss = compute_loss(recipe, head_logits, target.to(model.mean.dtype), get_ual_weight(progress))
    trainable = {key: param for key, param in model.network.named_parameters() if param.requires_grad}
    gradients = torch.autograd.grad(loss, list(trainable.values()), materialize_grads=True)
    logits = head_logits[0].to(model.mean.dtype).movedim(1, -1).numpy(force=True)
    return loss.item(), model.to_flax_layout(dict(zip(trainable, gradients, strict=True))), logits


def measure_latency(predictor: Pipeline, views: Sequence[np.ndarray], repeat_count: int = 3) -> float:
    """Return the median seconds to compute the logits of one image's `views`, after one warm-up call."""
    seconds = [measure_seconds(lambda: list(predictor.predict_logits([views]))) for _ in range(1 + repeat_count)]
    return statistics.median(seconds[1:])


class Comparison:
    """Compares the errors, latency and metrics of one model in JAX and in PyTorch. Disables TF32 in PyTorch.

    Args:
        model: The config and weights to compare.
        pytorch_source: A weights file or run directory for PyTorch to use instead of `model.weights`, or None.
        data_source: Datasets to take images from and to compute metrics on. None uses synthetic images.
        data_keywords: Keywords for `DataOptions.from_keywords`.
        gradient_size: The maximum image height and width for comparing gradients, which limits float64 memory use.
        with_bfloat16: Whether to include JAX in bfloat16 even if that is not the device's default.
    """

    def __init__(
        self,
        model: TrainedModel,
        pytorch_source: Path | None,
        data_source: str | None,
        data_keywords: Mapping[str, Any],
        gradient_size: int,
        with_bfloat16: bool,
    ) -> None:
        pytorch_weights = read_weights(pytorch_source, model.config) if pytorch_source else model.weights
        self._datasets: dict[str, list[Example]] = {}
        if data_source:
            self._datasets = open_datasets([data_source], DataOptions.from_keywords(data_keywords, split="test"))
        self._examples = next(iter(self._datasets.values()), [])
        self.config = config = _make_comparable(model.config)
        max_side = gradient_size - gradient_size % config.model.size_multiple
        gradient_image_size = [min(side, max_side) for side in as_shape(config.image_size)]
        self._gradient_config = resolve_config(config, {"image_size": gradient_image_size})
        self.pytorch_device = get_default_device()
        disable_tf32()

        precisions = ["float32"]
        self._predictors: dict[str, Pipeline] = {"JAX": Predictor(config, model.weights, "float32")}
        if with_bfloat16 or Predictor(config, model.weights).dtype == "bfloat16":
            precisions.append("bfloat16")
            self._predictors["JAX in bfloat16"] = Predictor(config, model.weights, "bfloat16")
        self._jax_weights = jax.device_put(merge_lora(model.weights))
        self._pytorch_weights = merge_lora(pytorch_weights)
        self._abstract_model = get_abstract_model(config.model)
        mesh = sharding.make_mesh(jax.local_devices()[:1])
        configs = [resolve_config(config, {"precision": precision}) for precision in precisions]
        self._numerics = [select_for_inference(x, mesh).apply_to(get_default_numerics(mesh, x)) for x in configs]
        self._predictors["PyTorch"] = ReferencePredictor(self._build_reference_model(torch.float32))
        if list_custom_code(config.model):
            noise = make_noise_for_small_weights(self._pytorch_weights, self._abstract_model.parameters)
            self._jax_weights, self._pytorch_weights = (
                weights | {name: weights[name] + array for name, array in noise.items()}
                for weights in (self._jax_weights, self._pytorch_weights)
            )
        self._views = make_sample_batch(self._examples, config.views, STAGE_BATCH_SIZE).views

    def compare_submodules(self) -> list[StageErrors]:
        """Return the errors of the config's `compared_modules`. Each receives its input from PyTorch in float64."""
        if not self.config.model.compared_modules:
            return []
        flax_model = self._abstract_model.bind(self._jax_weights)
        flax_model.eval()
        flax_modules = {path: find_flax_submodule(flax_model, path) for path in self.config.model.compared_modules}
        calls = record_submodule_calls(self._build_reference_model(torch.float64), self._views)
        pytorch_model = self._build_reference_model(torch.float32).eval()
        rows = []
        for path, call in calls.items():
            with torch.inference_mode():
                outputs = [_to_nhwc(find_pytorch_submodule(pytorch_model, path)(call.input.float()))]
            for numerics in self._numerics:
                with numerics.activate():
                    inputs = jax.numpy.asarray(_to_nhwc(call.input), numerics.dtype)
                    outputs.append(nnx.jit(lambda module, x: module(x))(flax_modules[path], inputs))
            rows.append(_compare_arrays(f"module {path}", _to_nhwc(call.output), outputs))
        return rows

    def compare_stages(self) -> list[StageErrors]:
        """Return the errors of each stage of the forward pass in evaluation mode, in order of computation."""
        expected_stages, pytorch_stages = (
            get_named_stages(compute_reference_outputs(self._build_reference_model(dtype), self._views))
            for dtype in (torch.float64, torch.float32)
        )
        forward = jax.jit(compute_outputs, static_argnums=(0, 1))
        jax_stages = [
            get_named_stages(forward(self._abstract_model, numerics, self._jax_weights, self._views))
            for numerics in self._numerics
        ]
        head_count = len([name for name in expected_stages if name.startswith("logits")])
        if head_count != self.config.model.heads:
            raise InputError(
                f"The PyTorch module returns the logits of {head_count} heads, but the model has "
                f"{self.config.model.heads}. Return Outputs(logits=[...]) with one tensor per head."
            )
        # A custom model may return intermediate stages in only one of the frameworks.
        return [
            _compare_arrays(name, expected, [stages[name] for stages in (pytorch_stages, *jax_stages)])
            for name, expected in expected_stages.items()
            if name in jax_stages[0]
        ]

    def compare_gradients(self) -> list[StageErrors]:
        """Return the errors of the loss and of the gradients of one training step."""
        batch = make_sample_batch(self._examples, self._gradient_config.views, GRADIENT_BATCH_SIZE)
        (expected_loss, expected_gradients), pytorch_result = (
            compute_reference_gradients(self._build_reference_model(dtype), batch, TRAINING_PROGRESS)[:2]
            for dtype in (torch.float64, torch.float32)
        )
        results = [pytorch_result]
        for numerics in self._numerics:
            trainer = Trainer(self._abstract_model, get_recipe(self.config), numerics, sharding.make_mesh())
            gradients, losses, _ = jax.jit(trainer.compute_gradients)(
                *trainer.split_weights(self._jax_weights), batch, TRAINING_PROGRESS, jax.random.key(0)
            )
            results.append((float(losses["loss"]), jax.device_get(gradients)))

        loss_errors = [compute_relative_error(loss, expected_loss) for loss, _ in results]
        gradient_errors = [_compute_gradient_errors(gradients, expected_gradients) for _, gradients in results]
        rows = [_make_stage_errors("loss", LOSS_TOLERANCE, *loss_errors)]
        for name, (percentile, tolerance) in GRADIENT_TOLERANCES.items():
            errors = np.percentile(gradient_errors, percentile, axis=1)
            rows.append(_make_stage_errors(f"gradients, {name}", tolerance, *errors))
        return rows

    def measure_latencies(self) -> dict[str, float]:
        """Return the seconds per image of each framework, by display name."""
        image_views = [view[0] for view in self._views]
        return {name: measure_latency(predictor, image_views) for name, predictor in self._predictors.items()}

    def score_datasets(self) -> dict[str, Any]:
        """Return the metrics of each framework on each dataset, by display name. Empty without `data_source`."""
        return {
            f"{dataset_name}, {framework}": SetScores.of(score_model(predictor, examples)).summary()
            for dataset_name, examples in self._datasets.items()
            for framework, predictor in self._predictors.items()
        }

    def _build_reference_model(self, dtype: torch.dtype) -> ReferenceModel:
        return ReferenceModel(self.config, self._pytorch_weights).to(self.pytorch_device, dtype)


def _make_comparable(config: Config) -> Config:
    """Disable stochastic depth, whose random draws differ by framework, and options that PyTorch's model lacks."""
    config = resolve_config(config, {"train.lora_rank": None, "train.frozen_layers": 0})
    backbone = config.model.backbone
    if not callable(backbone) or config.model.drop_path or "drop_path" in inspect.signature(backbone).parameters:
        config = resolve_config(config, {"model.drop_path": 0.0})
    if config.train.loss not in BUILT_IN_CHOICES["loss"]:
        config = resolve_config(config, {"train.loss": BUILT_IN_CHOICES["loss"][0]})
    return config


def _to_nhwc(tensor: torch.Tensor) -> Any:
    return tensor.movedim(1, -1).numpy(force=True)


def _compare_arrays(name: str, expected: np.ndarray, outputs: Sequence[Any]) -> StageErrors:
    """Return the errors of `outputs`: PyTorch's, then JAX's in each precision. Another shape has an infinite error."""
    errors = [compute_relative_error(x, expected) if x.shape == expected.shape else math.inf for x in outputs]
    if outputs[1].shape != expected.shape:
        name += f" (NHWC shape {outputs[1].shape} in JAX, {expected.shape} in PyTorch)"
    return _make_stage_errors(name, STAGE_TOLERANCE, *errors)


def _compute_gradient_errors(actual: Weights, expected: Weights) -> np.ndarray:
    """Return the relative error of each weight's gradient."""
    norms = np.array([np.linalg.norm(gradient) for gradient in expected.values()])
    epsilon = 1e-3 * np.median(norms)  # Some gradients are zero by construction.
    return np.array([np.linalg.norm(actual[name] - expected[name]) for name in expected]) / (norms + epsilon)


def _make_stage_errors(
    name: str, tolerance: float, pytorch_error: float, jax_error: float, bfloat16_error: float | None = None
) -> StageErrors:
    return StageErrors(name, jax_error, pytorch_error, max(tolerance, 5 * pytorch_error), bfloat16_error)
