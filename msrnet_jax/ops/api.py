"""The public functions of the ops in `table.py`. They only define the interface and dispatch."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from msrnet_jax.ops.arguments import MLPWeights, PackedShapes, Padding, StaticMatrix
from msrnet_jax.ops.dispatch import get_implementation


def attention(query: Array, key: Array, value: Array, bias: Array | None = None) -> Array:
    """Compute scaled dot-product attention with a float32 softmax.

    Args:
        query: Shape (batch, num_queries, num_heads, head_dim). With `bias`, there may be several batch axes.
        key: Shape (batch, num_keys, num_heads, head_dim).
        value: The same shape as `key`.
        bias: Added to the scores. Broadcasts to (batch, num_heads, num_queries, num_keys).

    Returns:
        An array with the shape and dtype of `query`.
    """
    return get_implementation("attention")(query, key, value, bias)


def matmul(x: Array, matrix: Array) -> Array:
    """Return `x @ matrix`, for `x` of shape (..., in_features) and `matrix` of shape (in_features, out_features)."""
    return get_implementation("matmul")(x, matrix)


def convolve(x: Array, kernel: Array, stride: int, padding: Padding, dilation: int = 1) -> Array:
    """Apply a dense 2D convolution.

    Args:
        x: Shape (batch, height, width, in_features).
        kernel: Shape (size, size, in_features, out_features), with the dtype of `x`.
        stride: The stride on both spatial axes.
        padding: Explicit zero padding, because XLA's `SAME` pads strided convolutions differently from PyTorch.
        dilation: The spacing between the kernel's taps.

    Returns:
        An array of shape (batch, out_height, out_width, out_features).
    """
    return get_implementation("convolve")(x, kernel, stride, padding, dilation)


def depthwise_convolve(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """Convolve each channel of NHWC `x` separately. `kernel` has shape (size, size, 1, channels); see `convolve`."""
    return get_implementation("depthwise_convolve")(x, kernel, stride, padding)


def gelu(x: Array) -> Array:
    """Apply the exact GELU elementwise, as PyTorch does, computing in float32. Returns the dtype of `x`."""
    return get_implementation("gelu")(x)


def standardize(
    x: Array, scale: Array, bias: Array, axes: tuple[int, ...], epsilon: float
) -> tuple[Array, Array, Array]:
    """Normalize `x` over `axes` in float32, then scale and shift each channel: the core of LayerNorm and BatchNorm.

    Args:
        x: Shape (..., channels).
        scale: Shape (channels,).
        bias: Shape (channels,).
        axes: Either the last axis, or all the other axes.
        epsilon: Added to the variance.

    Returns:
        The result, with the shape and dtype of `x`, and the float32 mean and biased variance over `axes`. The two
        statistics have no gradient.
    """
    y, mean, variance = get_implementation("standardize")(x, scale, bias, axes, epsilon)
    return y, mean.squeeze(axes), variance.squeeze(axes)


def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> tuple[Array, Array]:
    """Normalize `x` over its last axis, accumulating in float32.

    Args:
        x: Shape (..., num_features).
        scale: Shape (num_features,).
        bias: Shape (num_features,).
        epsilon: Added to the variance.

    Returns:
        `x` and the normalized `x`. Use the first for a residual connection: the fused kernel then computes the
        gradients of both in one pass.
    """
    return get_implementation("layer_norm")(x, scale, bias, epsilon)


def convolutional_mlp(x: Array, weights: MLPWeights, shapes: PackedShapes | None = None) -> Array:
    """Apply PVTv2's MLP: a linear layer, a 3x3 depthwise convolution, GELU and a second linear layer.

    Args:
        x: Shape (batch, height, width, features), or the result of `pack_views`.
        weights: The parameters of the three layers.
        shapes: The sizes of the views, if `x` is packed.

    Returns:
        An array with the shape and dtype of `x`.
    """
    y = get_implementation("packed_mlp")(x, weights, shapes or PackedShapes.from_arrays([x]))
    return y + broadcast_and_cast(weights.project_bias, y)


def apply_axis_matrix(x: Array, axis: int, matrix: np.ndarray) -> Array:
    """Apply a constant linear map along one axis, as resizing and average pooling do.

    Args:
        x: An array whose `axis` has length `in_length`.
        axis: A non-negative axis index.
        matrix: Shape (out_length, in_length).

    Returns:
        An array like `x` whose `axis` has length `out_length`.
    """
    return get_implementation("apply_axis_matrix")(x, axis, StaticMatrix(matrix))


def broadcast_and_cast(parameter: Array, like: Array) -> Array:
    """Return a bias or scale in the dtype of `like`, ready to be added to it or multiplied by it.

    Broadcasting before the cast makes the backward pass sum the gradient in float32.
    """
    if parameter.dtype == like.dtype:
        return parameter
    return jnp.broadcast_to(parameter, like.shape).astype(like.dtype)
