"""The reference implementations, in plain `jax.numpy` and `lax`: no custom gradient and no device-specific code.

They define what each op computes. `api.py` documents the arguments.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from msrnet_jax.ops.arguments import PackedShapes, Padding, StaticMatrix

DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")


def attention(query: Array, key: Array, value: Array, bias: Array | None = None) -> Array:
    """Compute `jax.nn.dot_product_attention`, for any number of batch axes."""
    query, key, value = (x.swapaxes(-3, -2) for x in (query, key * key.shape[-1] ** -0.5, value))
    scores = jnp.einsum("...qd,...kd->...qk", query, key, preferred_element_type=jnp.float32)
    scores = scores if bias is None else scores + bias
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    output = jnp.matmul(weights.astype(value.dtype), value, preferred_element_type=jnp.float32)
    # The softmax is normalized here, because the output is much smaller than the weights.
    return (output / weights.sum(-1, keepdims=True)).astype(value.dtype).swapaxes(-3, -2)


rematerialized_attention = jax.checkpoint(attention)
"""Recomputes the scores in the backward pass. Storing them would take 2.8 GB per image in PVTv2-B4."""


def matmul(x: Array, matrix: Array) -> Array:
    """Multiply as one 2D matmul, so that the gradient of `matrix` needs no transpose of `x`."""
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], matrix.shape[-1])


def convolve(x: Array, kernel: Array, stride: int, padding: Padding, dilation: int) -> Array:
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        (padding, padding),
        rhs_dilation=(dilation, dilation),
        dimension_numbers=DIMENSION_NUMBERS,
    )


def depthwise_convolve(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        (padding, padding),
        dimension_numbers=DIMENSION_NUMBERS,
        feature_group_count=x.shape[-1],
    )


@jax.checkpoint  # The backward pass stores only the input, which is the largest activation of a block.
def gelu(x: Array) -> Array:
    return gelu_in_float32(x).astype(x.dtype)


def gelu_in_float32(x: Array) -> Array:
    """Compute PyTorch's formula. `jax.nn.gelu(approximate=False)` uses erfc, which is slower."""
    x = x.astype(jnp.float32)
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


def standardize(
    x: Array, scale: Array, bias: Array, axes: tuple[int, ...], epsilon: float
) -> tuple[Array, Array, Array]:
    y, mean, variance = standardize_to_float32(x, scale, bias, axes, epsilon)
    return y.astype(x.dtype), mean, variance


def standardize_to_float32(
    x: Array, scale: Array, bias: Array, axes: tuple[int, ...], epsilon: float
) -> tuple[Array, Array, Array]:
    """Return the float32 result, mean and variance. The statistics keep `axes` with length 1, and have no gradient."""
    mean = x.mean(axes, jnp.float32, keepdims=True)
    variance = jnp.square(x - mean).mean(axes, keepdims=True)
    return (
        (x - mean) * lax.rsqrt(variance + epsilon) * scale + bias,
        lax.stop_gradient(mean),
        lax.stop_gradient(variance),
    )


def apply_axis_matrix(x: Array, axis: int, matrix: StaticMatrix) -> Array:
    return jnp.moveaxis(jnp.tensordot(jnp.asarray(matrix.values, x.dtype), x, (1, axis)), 0, axis)


def map_views(function: Callable[..., Array], modules: Any, views: Sequence[Array]) -> list[Array]:
    """Return `function(modules, x, shapes)` for each NHWC view `x`. `function` must also accept packed views."""
    return [function(modules, x, PackedShapes.from_arrays([x])) for x in views]
