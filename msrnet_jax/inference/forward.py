"""The forward pass in evaluation mode, from uint8 views to logits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from msrnet_jax.compilation import get_compiler_options, pause_garbage_collection
from msrnet_jax.config import Config
from msrnet_jax.config.build import get_abstract_model
from msrnet_jax.distributed import sharding
from msrnet_jax.images.views import Views
from msrnet_jax.inference.weight_layout import cast_kernels, transpose_kernels, undo_transpose
from msrnet_jax.models.abstract import AbstractModel, Weights, get_weights
from msrnet_jax.models.recompute import set_block_transform
from msrnet_jax.models.segmentation import Outputs, SegmentationModel, normalise
from msrnet_jax.ops.precision import REFERENCE, Numerics

Forward = Callable[[Sequence[Any]], jax.Array]
"""Takes one uint8 array of shape (batch, height, width, 3) per view, and returns logits as `compute_logits` does."""


@pause_garbage_collection()
def compute_outputs(
    abstract: AbstractModel[SegmentationModel], numerics: Numerics, weights: Weights, views: Sequence[Any]
) -> Outputs:
    """Return all the model's outputs, for one uint8 array of shape (batch, height, width, 3) per view."""
    model = abstract.bind(undo_transpose(weights))
    model.eval()
    set_block_transform("jit", model)
    with numerics.activate():
        return model([normalise(view, numerics.dtype) for view in views])


def compute_logits(
    abstract: AbstractModel[SegmentationModel], numerics: Numerics, weights: Weights, views: Sequence[Any]
) -> jax.Array:
    """Return the first head's float32 logits, of shape (batch, height, width)."""
    return compute_outputs(abstract, numerics, weights, views).logits[0][..., 0].astype(np.float32)


@functools.cache
def get_jitted_forward(platform: str, xla_options: bool = True) -> Any:
    """Return `compute_logits` under `jit`. It is cached, so that all callers share its compiled programs."""
    return jax.jit(compute_logits, static_argnums=(0, 1), compiler_options=get_compiler_options(platform, xla_options))


def make_forward(config: Config, weights: Weights, mesh: Mesh, numerics: Numerics) -> Forward:
    """Return the forward pass with `weights`, which have no LoRA factors, prepared and replicated on `mesh`."""
    abstract, platform = get_abstract_model(config.model), mesh.local_devices[0].platform
    weights = weights | transpose_kernels(abstract, weights, numerics.dtype, platform)
    weights = sharding.replicate(weights | cast_kernels(abstract, weights, numerics.dtype), mesh)
    return functools.partial(get_jitted_forward(platform, config.run.xla_options), abstract, numerics, weights)


def count_forward_flops(config: Config, views: Views) -> float | None:
    """Return XLA's count of the floating-point operations of one image's forward pass, or None if XLA gives none."""
    abstract = get_abstract_model(config.model)
    inputs = [jax.ShapeDtypeStruct((1, *shape, 3), np.uint8) for shape in views.shapes]
    # The references have no loops, whose bodies XLA would count only once.
    lowered = jax.jit(compute_logits, static_argnums=(0, 1)).lower(
        abstract, REFERENCE, get_weights(abstract.module), inputs
    )
    costs: Any = lowered.cost_analysis()
    return costs["flops"] if costs else None
