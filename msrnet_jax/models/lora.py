"""Low-rank adaptation (Hu et al., 2021): a frozen kernel `W` acts as `W + A @ B`, and only `A` and `B` are trained."""

import functools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from msrnet_jax import ops
from msrnet_jax.models.abstract import Weights
from msrnet_jax.models.initializers import sample_uniform
from msrnet_jax.models.layers import Conv, Linear

LORA_SUFFIXES = (".lora_a", ".lora_b")


def add_lora(modules: Iterable[nnx.Module], rank: int, rngs: nnx.Rngs) -> None:
    """Add LoRA factors to every linear layer in `modules`, in place. `B` starts at zero, so outputs do not change."""
    layers: list[Any] = [layer for module in modules for _, layer in nnx.iter_modules(module) if _is_linear(layer)]
    for layer in layers:
        in_features, out_features = layer.kernel.shape[-2:]
        layer.lora_a = nnx.Param(sample_uniform(rngs, (in_features, rank), in_features**-0.5))
        layer.lora_b = nnx.Param(jnp.zeros((rank, out_features)))
        base_class: Any = type(layer)
        layer.__class__ = _make_lora_class(base_class)  # A wrapper module would change the weights' names.


def merge_lora(weights: Weights) -> Weights:
    """Return `weights` with each pair of LoRA factors added into its kernel and removed."""
    merged = {name: array for name, array in weights.items() if not name.endswith(LORA_SUFFIXES)}
    for layer in (name.removesuffix(LORA_SUFFIXES[0]) for name in weights if name.endswith(LORA_SUFFIXES[0])):
        lora_a, lora_b = (np.asarray(weights[layer + suffix]) for suffix in LORA_SUFFIXES)
        merged[f"{layer}.kernel"] = np.asarray(weights[f"{layer}.kernel"]) + lora_a @ lora_b
    return merged


def _is_linear(layer: nnx.Module) -> bool:
    """Return whether `layer` is a linear layer. In a CNN, these are the 1x1 convolutions."""
    if isinstance(layer, Conv):
        return layer.kernel.shape[0] == 1 and layer.stride == 1 and not layer.depthwise
    return isinstance(layer, Linear | nnx.Linear)


@functools.cache
def _make_lora_class(base_class: Any) -> type:
    class LoraLayer(base_class):
        def __call__(self, x: Array) -> Array:
            # `(x @ A) @ B` never forms a gradient of the kernel's size, as `x @ (A @ B)` would.
            low_rank = ops.matmul(x, self.lora_a[...].astype(x.dtype))
            return super().__call__(x) + ops.matmul(low_rank, self.lora_b[...].astype(x.dtype))

    return LoraLayer
