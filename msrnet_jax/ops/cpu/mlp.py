"""PVTv2's MLP for a CPU, where the memory traffic of the hidden activations dominates the time.

Each hidden activation is computed in one pass, from a float32 matmul result or from nine shifts of the previous
activation, and is stored once.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from msrnet_jax.ops.arguments import MLPWeights
from msrnet_jax.ops.cpu.barrier import fusion_barrier
from msrnet_jax.ops.cpu.bfloat16 import round_to_bits, round_to_dtype
from msrnet_jax.ops.cpu.depthwise import compute_depthwise_grads, pad_spatial, sum_shifts
from msrnet_jax.ops.cpu.gelu import gelu
from msrnet_jax.ops.cpu.matmul import compute_linear_grads, compute_matrix_grad, matmul_to_float32


@jax.custom_vjp
def single_view_mlp(x: Array, weights: MLPWeights) -> Array:
    return _forward(x, weights)[0]


def _forward(x: Array, weights: MLPWeights) -> tuple[Array, Any]:
    hidden = _materialize_padded(matmul_to_float32(x, weights.expand_kernel) + weights.expand_bias, x.dtype)
    activated = round_to_dtype(gelu(_convolve_hidden(hidden, weights)), x.dtype)
    return round_to_dtype(matmul_to_float32(activated, weights.project_kernel), x.dtype), (
        x,
        weights,
        hidden,
        activated,
    )


def _backward(residuals: Any, output_grad: Array) -> tuple[Array, Any]:
    x, weights, hidden, activated = residuals
    hidden, output_grad = lax.optimization_barrier((hidden, output_grad))
    gelu_derivative = _compute_gelu_derivative(_convolve_hidden(hidden, weights))
    activated_grad = matmul_to_float32(output_grad, weights.project_kernel, transpose_matrix=True)
    convolved_grad = _materialize_padded(activated_grad * gelu_derivative, x.dtype)
    hidden_grad = sum_shifts(convolved_grad, weights.depthwise_kernel[::-1, ::-1, 0])
    hidden_grad = round_to_dtype(fusion_barrier(hidden_grad), x.dtype)
    depthwise_kernel_grad, depthwise_bias_grad = compute_depthwise_grads(hidden, convolved_grad, size=3, margin=1)
    x_grad = round_to_dtype(matmul_to_float32(hidden_grad, weights.expand_kernel, transpose_matrix=True), x.dtype)
    project_kernel_grad = compute_matrix_grad(activated, output_grad)
    expand_kernel_grad, expand_bias_grad = compute_linear_grads(x, hidden_grad)
    return x_grad, weights._replace(
        expand_kernel=expand_kernel_grad,
        expand_bias=expand_bias_grad,
        depthwise_kernel=depthwise_kernel_grad[:, :, None],
        depthwise_bias=depthwise_bias_grad,
        project_kernel=project_kernel_grad,
        project_bias=None,  # The caller adds this bias.
    )


single_view_mlp.defvjp(_forward, _backward)


def _convolve_hidden(hidden: Array, weights: MLPWeights) -> Array:
    return sum_shifts(hidden, weights.depthwise_kernel[:, :, 0]) + weights.depthwise_bias


def _materialize_padded(x: Array, dtype: DTypeLike) -> Array:
    """Pad and store `x`. Without the barrier, XLA would read the center tap from the unpadded `x`, computed twice."""
    return lax.optimization_barrier(pad_spatial(round_to_bits(x, dtype), (1, 1)))


def _compute_gelu_derivative(x: Array) -> Array:
    # The argument of erf is negated, because XLA would otherwise store the forward pass's erf(x) to reuse it.
    return 0.5 * (1 - lax.erf(x * -math.sqrt(0.5))) + x * jnp.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
