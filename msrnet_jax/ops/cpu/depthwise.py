"""Depthwise convolution as a sum of shifted products. XLA's grouped convolution is dozens of times slower on a CPU."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from msrnet_jax.ops.arguments import Padding
from msrnet_jax.ops.cpu.bfloat16 import bits_to_float32


def depthwise_convolve(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    # Few layers have a stride, so they subsample the dense result and need no backward pass of their own.
    dense = _convolve_dense(x.astype(jnp.float32), kernel[:, :, 0].astype(jnp.float32), padding)
    return dense[:, ::stride, ::stride].astype(x.dtype)


def pad_spatial(x: Array, padding: Padding) -> Array:
    """Pad the height and width of NHWC `x` with zeros."""
    return jnp.pad(x, ((0, 0), padding, padding, (0, 0)))


def sum_shifts(padded: Array, kernel: Array) -> Array:
    """Return the float32 convolution of `padded` (float32 or bfloat16 bits) with a (size, size, channels) kernel."""
    size = len(kernel)
    height, width = padded.shape[1] - size + 1, padded.shape[2] - size + 1
    first_term, *other_terms = (
        bits_to_float32(padded[:, i : i + height, j : j + width]) * kernel[i, j]
        for i in range(size)
        for j in range(size)
    )
    return sum(other_terms, first_term)


def compute_depthwise_grads(padded: Array, output_grad: Array, size: int, margin: int = 0) -> tuple[Array, Array]:
    """Return the gradients of the kernel, of shape (size, size, channels), and of the bias.

    Rows are accumulated a few at a time, so that they stay in the cache. Sums over the full arrays would read them from
    memory once per tap.

    Args:
        padded: The padded NHWC input, in float32 or bfloat16 bits.
        output_grad: The gradient of the output, in float32 or bfloat16 bits.
        size: The kernel size.
        margin: The zero padding that `output_grad` has on each side.
    """
    batch_size, channels = len(padded), padded.shape[3]
    height, width = (side - size + 1 for side in padded.shape[1:3])
    rows_per_step = math.gcd(height, 4)

    def accumulate_rows(step: Array, sums: list[Array]) -> list[Array]:
        for row in (step * rows_per_step + offset for offset in range(rows_per_step)):
            # The kernel's rows move next to the channels, so that they share each load of the gradient.
            inputs = lax.dynamic_slice_in_dim(padded, row, size, axis=1).swapaxes(1, 2)
            grads = lax.dynamic_slice_in_dim(output_grad, row + margin, 1, axis=1).swapaxes(1, 2)
            grads = bits_to_float32(grads[:, margin : margin + width])
            terms = [bits_to_float32(inputs[:, j : j + width]) * grads for j in range(size)] + [grads]
            sums = [total + term for total, term in zip(sums, terms, strict=True)]
        return sums

    zeros = [jnp.zeros((batch_size, width, row_count, channels)) for row_count in [size] * size + [1]]
    sums = lax.fori_loop(0, height // rows_per_step, accumulate_rows, zeros)
    *column_grads, bias_grad = (total.sum((0, 1)) for total in sums)
    return jnp.stack(column_grads, axis=1), bias_grad[0]


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_dense(x: Array, kernel: Array, padding: Padding) -> Array:
    return _forward(x, kernel, padding)[0]


def _forward(x: Array, kernel: Array, padding: Padding) -> tuple[Array, tuple[Array, Array]]:
    return sum_shifts(pad_spatial(x, padding), kernel), (x, kernel)


def _backward(padding: Padding, residuals: tuple[Array, Array], output_grad: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    size = len(kernel)
    transposed_padding = (size - 1 - padding[0], size - 1 - padding[1])
    x_grad = sum_shifts(pad_spatial(output_grad, transposed_padding), kernel[::-1, ::-1])
    return x_grad, compute_depthwise_grads(pad_spatial(x, padding), output_grad, size)[0]


_convolve_dense.defvjp(_forward, _backward)
