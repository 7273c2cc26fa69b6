"""One-time preparation of inference weights, so that no forward pass has to transpose or cast them."""

from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from msrnet_jax.models.abstract import AbstractModel, Weights, join_path
from msrnet_jax.models.layers import Conv, Linear


class Transposed(NamedTuple):
    """A linear layer's kernel, stored with shape (out_features, in_features)."""

    matrix: Any


def transpose_kernels(abstract: AbstractModel[Any], weights: Weights, dtype: np.dtype, platform: str) -> Weights:
    """Return replacements for the kernels that multiply faster when transposed: linear layers in float32 on a CPU."""
    if platform != "cpu" or dtype != np.float32:
        return {}
    names = (f"{join_path(path)}.kernel" for path, x in nnx.iter_modules(abstract.module) if type(x) is Linear)
    return {name: Transposed(weights[name].T) for name in names if not isinstance(weights[name], Transposed)}


def undo_transpose(weights: Weights) -> Weights:
    """Return `weights` in the model's layout. Under `jit`, XLA folds each transpose into its matmul."""
    return {name: x.matrix.T if isinstance(x, Transposed) else x for name, x in weights.items()}


def cast_kernels(abstract: AbstractModel[Any], weights: Weights, dtype: np.dtype) -> Weights:
    """Return replacements, cast to `dtype`, for the kernels that every forward pass would otherwise cast."""
    if dtype == np.float32:
        return {}
    names = (
        f"{join_path(path)}.kernel"
        for path, layer in nnx.iter_modules(abstract.module)
        if type(layer) is Linear or (type(layer) is Conv and not layer.depthwise)
    )
    return {name: np.asarray(weights[name]).astype(dtype) for name in names}
