"""Normalization with a custom backward pass, which stores only the input, in its own dtype, and needs four sums."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from msrnet_jax.ops import reference
from msrnet_jax.ops.cpu.barrier import fusion_barrier
from msrnet_jax.ops.cpu.bfloat16 import round_to_dtype

ThreeArrays = tuple[Array, Array, Array]
Residuals = tuple[Array, Array, Array, Array]


def standardize(x: Array, scale: Array, bias: Array, axes: tuple[int, ...], epsilon: float) -> ThreeArrays:
    y, mean, variance = _standardize(fusion_barrier(x), scale, bias, axes, epsilon)
    return fusion_barrier(y), lax.stop_gradient(mean), lax.stop_gradient(variance)


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _standardize(x: Array, scale: Array, bias: Array, axes: tuple[int, ...], epsilon: float) -> ThreeArrays:
    return _forward(x, scale, bias, axes, epsilon)[0]


def _forward(
    x: Array, scale: Array, bias: Array, axes: tuple[int, ...], epsilon: float
) -> tuple[ThreeArrays, Residuals]:
    y, mean, variance = reference.standardize_to_float32(x, scale, bias, axes, epsilon)
    return (round_to_dtype(y, x.dtype), mean, variance), (x, scale, mean, lax.rsqrt(variance + epsilon))


def _backward(axes: tuple[int, ...], epsilon: float, residuals: Residuals, output_grads: ThreeArrays) -> ThreeArrays:
    x, scale, mean, inverse_std = residuals
    y_grad = output_grads[0].astype(jnp.float32)
    normalized = (x - mean) * inverse_std
    batch_axes = tuple(range(x.ndim - 1))
    scale_grad = (y_grad * normalized).sum(batch_axes)
    bias_grad = y_grad.sum(batch_axes)
    normalized_grad = y_grad * scale
    if axes == batch_axes:  # In BatchNorm, both means follow from the two sums above.
        count = x.size // x.shape[-1]
        grad_mean = bias_grad * scale / count
        grad_projection = scale_grad * scale / count
    else:
        grad_mean = normalized_grad.mean(axes, keepdims=True)
        grad_projection = (normalized_grad * normalized).mean(axes, keepdims=True)
    x_grad = (normalized_grad - grad_mean - normalized * grad_projection) * inverse_std
    return round_to_dtype(x_grad, x.dtype), scale_grad, bias_grad


_standardize.defvjp(_forward, _backward)
