"""Matmuls and their gradients, arranged for the CPU backend.

XLA uses a CPU's bfloat16 instructions only if the result is float32 and the left operand is row-major.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from msrnet_jax.ops.cpu.barrier import fusion_barrier
from msrnet_jax.ops.cpu.bfloat16 import from_bits, round_to_dtype, to_bits
from msrnet_jax.ops.dispatch import get_target

MAX_NARROW_FEATURES = 128
MIN_CHUNK_ROWS_PER_FEATURE = 6
"""Keeps the partial result of each chunk of rows much smaller than its operands."""


def is_supported(x: Array, matrix: Array) -> bool:
    """Return whether this beats autodiff: always in bfloat16, and in float32 for a matrix with few outputs."""
    in_features, out_features = matrix.shape
    return x.dtype == jnp.bfloat16 or out_features <= min(in_features // 4, MAX_NARROW_FEATURES)


@jax.custom_vjp
def matmul(x: Array, matrix: Array) -> Array:
    return _forward(x, matrix)[0]


def _forward(x: Array, matrix: Array) -> tuple[Array, tuple[Array, Array]]:
    rows = _flatten_rows(x)
    return round_to_dtype(matmul_to_float32(rows, matrix), x.dtype).reshape(*x.shape[:-1], -1), (rows, matrix)


def _backward(residuals: tuple[Array, Array], output_grad: Array) -> tuple[Array, Array]:
    rows, matrix = residuals
    rows_grad = _flatten_rows(output_grad)
    x_grad = round_to_dtype(matmul_to_float32(rows_grad, matrix, transpose_matrix=True), rows.dtype)
    matrix_grad = round_to_dtype(compute_matrix_grad(rows, rows_grad), rows.dtype)
    return x_grad.reshape(*output_grad.shape[:-1], -1), matrix_grad


matmul.defvjp(_forward, _backward)


def matmul_to_float32(x: Array, matrix: Array, transpose_matrix: bool = False) -> Array:
    """Return `x @ matrix` or `x @ matrix.T` in float32, with both operands in the dtype of `x`."""
    dimension_numbers = (((1,), (int(transpose_matrix),)), ((), ()))
    y = lax.dot_general(_flatten_rows(x), matrix.astype(x.dtype), dimension_numbers, preferred_element_type=jnp.float32)
    return y.reshape(*x.shape[:-1], -1)


def compute_linear_grads(x: Array, output_grad: Array) -> tuple[Array, Array]:
    """Return the float32 gradients of a linear layer's matrix and bias: `x.T @ output_grad` and `output_grad.sum(0)`.

    Leading axes are flattened into rows. This is fastest if `x` is the operand with fewer features.
    """
    x, output_grad = _flatten_rows(x), _flatten_rows(output_grad)
    if x.dtype == jnp.float32:
        return _contract_rows_in_chunks(x, output_grad), output_grad.sum(0)
    # The row of ones gives the bias gradient, and also keeps XLA from folding the transpose into the matmul.
    one = to_bits(jnp.ones((), x.dtype))
    grads = matmul_to_float32(from_bits(jnp.pad(to_bits(x).T, ((0, 1), (0, 0)), constant_values=one)), output_grad)
    return grads[:-1], grads[-1]


def compute_matrix_grad(x: Array, output_grad: Array) -> Array:
    """Return `x.T @ output_grad` in float32. With many rows, the operand with fewer features goes on the left."""
    row_count, in_features, out_features = math.prod(x.shape[:-1]), x.shape[-1], output_grad.shape[-1]
    if in_features <= out_features or row_count <= 3 * out_features:
        return compute_linear_grads(x, output_grad)[0]
    return fusion_barrier(compute_linear_grads(output_grad, x)[0].T)


def _contract_rows_in_chunks(x: Array, y: Array) -> Array:
    """Return `x.T @ y`. XLA parallelizes a batch of row chunks much better than one matmul with a small result."""
    max_chunk_count = max(1, len(x) // (MIN_CHUNK_ROWS_PER_FEATURE * min(x.shape[1], y.shape[1])))
    chunk_count = max(n for n in range(1, max_chunk_count + 1) if len(x) % n == 0)
    if chunk_count == 1 or get_target().device_count > 1:  # Chunks would cross the batch's shards.
        return fusion_barrier(x.T @ y)
    # Without the barrier, XLA recomputes an operand for its other consumers.
    x, y = (operand.reshape(chunk_count, -1, operand.shape[1]) for operand in lax.optimization_barrier((x, y)))
    return fusion_barrier(jnp.einsum("pri,prj->pij", x, y)).sum(0)


def _flatten_rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])
