"""PyTorch's pooling functions, on NHWC feature maps."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from msrnet_jax.ops.api import apply_axis_matrix
from msrnet_jax.ops.arguments import Padding


def max_pool(x: Array, size: int, stride: int, padding: Padding) -> Array:
    """Return the maximum of each `size` x `size` window of `x`."""
    return _reduce_windows(_select_first_maximum, x, size, stride, padding, pad_value=-np.inf)


def average_pool(x: Array, size: int, stride: int, padding: Padding, count_padding: bool = True) -> Array:
    """Return the mean of each `size` x `size` window of `x`. `count_padding` is PyTorch's `count_include_pad`."""
    count = (
        size * size if count_padding else _reduce_windows(sum, jnp.ones((1, *x.shape[1:3], 1)), size, stride, padding)
    )
    return (_reduce_windows(sum, x.astype(jnp.float32), size, stride, padding) / count).astype(x.dtype)


def box_blur(x: Array, size: int) -> Array:
    """Return `average_pool` with stride 1 and the shape of `x`. Two matmuls are faster for a large odd `size`."""
    for axis in (1, 2):
        positions = np.arange(x.shape[axis])
        x = apply_axis_matrix(x, axis, (np.abs(positions[:, None] - positions) <= size // 2) / size)
    return x


def adaptive_max_pool(x: Array, size: Sequence[int]) -> Array:
    """Max-pool `x` to the output `size` = (height, width)."""
    return _max_pool_axis(_max_pool_axis(x, 2, size[1]), 1, size[0])


def adaptive_average_pool(x: Array, size: Sequence[int]) -> Array:
    """Average-pool `x` to the output `size` = (height, width)."""
    for axis, length in enumerate(size, start=1):
        starts, stops = _get_bin_edges(x.shape[axis], length)
        positions = np.arange(x.shape[axis])
        x = apply_axis_matrix(x, axis, ((starts <= positions) & (positions < stops)) / (stops - starts))
    return x


def _get_bin_edges(in_length: int, out_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop indices, each of shape (out_length, 1). Bins overlap unless the lengths divide."""
    index = np.arange(out_length)[:, None]
    return index * in_length // out_length, -(-(index + 1) * in_length // out_length)


def _max_pool_axis(x: Array, axis: int, length: int) -> Array:
    leading_shape, trailing_shape = x.shape[:axis], x.shape[axis + 1 :]
    period_count = math.gcd(x.shape[axis], length)
    if length // period_count <= 2:
        # For ratios such as 2 and 1.5 the bins are periodic, so slices suffice and the gradient needs no scatter.
        periods = x.reshape(*leading_shape, period_count, -1, *trailing_shape)
        starts, stops = _get_bin_edges(periods.shape[axis + 1], length // period_count)
        maxima = [
            _select_first_maximum([lax.index_in_dim(periods, index, axis + 1) for index in range(start, stop)])
            for start, stop in zip(starts.flat, stops.flat, strict=True)
        ]
        return jnp.concatenate(maxima, axis + 1).reshape(*leading_shape, length, *trailing_shape)
    starts, stops = _get_bin_edges(x.shape[axis], length)
    bin_indices = np.minimum(starts + np.arange((stops - starts).max()), stops - 1)
    return _select_first_maximum([jnp.take(x, indices, axis, mode="clip") for indices in bin_indices.T])


def _select_first_maximum(candidates: list[Array]) -> Array:
    """Return the elementwise maximum. Ties go to the first candidate, as in PyTorch.

    The gradient of `jnp.max` searches for the input that equals the result. XLA may compute an input twice with
    different rounding; then no input matches, and the gradient is wrong or NaN.
    """
    return functools.reduce(lambda maximum, x: jnp.where(x > maximum, x, maximum), candidates)


def _reduce_windows(
    reduce: Callable[[list[Array]], Any], x: Array, size: int, stride: int, padding: Padding, pad_value: float = 0
) -> Array:
    """Reduce small windows as strided slices. On a CPU, the gradient is ten times faster than `reduce_window`'s."""
    x = jnp.pad(x, ((0, 0), padding, padding, (0, 0)), constant_values=pad_value)
    for axis in (2, 1):
        window_count = x.shape[axis] - size + 1
        x = reduce([lax.slice_in_dim(x, offset, offset + window_count, stride, axis) for offset in range(size)])
    return x
