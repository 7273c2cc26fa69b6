"""The 3x3 convolution, with its kernel gradient as one matmul.

For that gradient, XLA would transpose both activations and then convolve at a third of the CPU's matmul throughput.
"""

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import Array, lax

from msrnet_jax.ops import reference
from msrnet_jax.ops.arguments import Padding
from msrnet_jax.ops.cpu.bfloat16 import from_bits, to_bits
from msrnet_jax.ops.cpu.matmul import compute_linear_grads


def is_supported(x: Array, kernel: Array, stride: int, padding: Padding, dilation: int) -> bool:
    return kernel.shape[0] == 3 and stride == 1 and padding == (1, 1) and dilation == 1


def convolve(x: Array, kernel: Array, stride: int, padding: Padding, dilation: int) -> Array:
    return _convolve_3x3(x, kernel)


@jax.custom_vjp
def _convolve_3x3(x: Array, kernel: Array) -> Array:
    return _forward(x, kernel)[0]


def _forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return reference.convolve(x, kernel, stride=1, padding=(1, 1), dilation=1), (x, kernel)


def _backward(residuals: tuple[Array, Array], output_grad: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    (x_grad,) = jax.vjp(lambda x: _forward(x, kernel)[0], x)[1](output_grad)
    # Three shifts of each operand give all nine taps, with a third of the copies that im2col makes.
    taps = compute_linear_grads(_concatenate_neighbors(x, 2), _concatenate_neighbors(output_grad, 1))[0]
    return x_grad, rearrange(taps, "(j c) (i k) -> i j c k", i=3, j=3)[::-1].astype(x.dtype)


_convolve_3x3.defvjp(_forward, _backward)


def _concatenate_neighbors(x: Array, axis: int) -> Array:
    """Concatenate the channels of the previous, current and next position along `axis`."""
    padded = jnp.pad(to_bits(x), [(1, 1) if index == axis else (0, 0) for index in range(x.ndim)])
    if x.dtype == jnp.float32:  # A gather is faster only for 16-bit values.
        return jnp.concatenate([lax.slice_in_dim(padded, i, i + x.shape[axis], axis=axis) for i in range(3)], axis=-1)
    windows = jnp.take(padded, np.arange(x.shape[axis])[:, None] + np.arange(3), axis, mode="clip")
    return from_bits(jnp.moveaxis(windows, axis + 1, -2).reshape(*x.shape[:-1], -1))
