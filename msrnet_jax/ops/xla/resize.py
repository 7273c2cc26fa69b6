"""A sparse axis matrix as a weighted sum of gathers, which avoids the transposes of a matmul."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from msrnet_jax.ops import reference
from msrnet_jax.ops.arguments import StaticMatrix
from msrnet_jax.ops.cpu.bfloat16 import bits_to_float32, round_to_dtype, to_bits

MAX_TAPS = 8
MIN_CHANNELS = 16


def is_supported(x: Array, axis: int, matrix: StaticMatrix) -> bool:
    return x.shape[-1] >= MIN_CHANNELS


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def apply_axis_matrix(x: Array, axis: int, matrix: StaticMatrix) -> Array:
    return _sum_taps(x, axis, matrix.values)


def _forward(x: Array, axis: int, matrix: StaticMatrix) -> tuple[Array, None]:
    return _sum_taps(x, axis, matrix.values), None


def _backward(axis: int, matrix: StaticMatrix, residuals: None, output_grad: Array) -> tuple[Array]:
    """Gather with the transposed matrix. Autodiff would use a scatter, which is slower."""
    return (_sum_taps(output_grad, axis, matrix.values.T),)


apply_axis_matrix.defvjp(_forward, _backward)


def _sum_taps(x: Array, axis: int, matrix: np.ndarray) -> Array:
    tap_count = np.count_nonzero(matrix, axis=1).max()
    if tap_count > MAX_TAPS:
        return reference.apply_axis_matrix(x, axis, StaticMatrix(matrix))
    indices = np.argsort(matrix == 0, axis=1, kind="stable")[:, :tap_count]
    weights = np.take_along_axis(matrix, indices, 1).T.astype(np.float32)
    weights = weights.reshape(tap_count, -1, *[1] * (x.ndim - axis - 1))
    first_term, *other_terms = (
        bits_to_float32(jnp.take(to_bits(x), index, axis, mode="clip")) * weight
        for index, weight in zip(indices.T, weights, strict=True)
    )
    return round_to_dtype(sum(other_terms, first_term), x.dtype)
