"""Convolutions whose windows do not overlap, as a reshape and a matmul. Their gradients are much cheaper."""

from einops import rearrange
from jax import Array

from msrnet_jax.ops.api import matmul
from msrnet_jax.ops.arguments import Padding


def is_supported(x: Array, kernel: Array, stride: int, padding: Padding, dilation: int) -> bool:
    size = kernel.shape[0]
    return padding == (0, 0) and (size == 1 or (size == stride and dilation == 1))


def convolve(x: Array, kernel: Array, stride: int, padding: Padding, dilation: int) -> Array:
    size = kernel.shape[0]
    windows = x[:, ::stride, ::stride] if size == 1 else extract_patches(x, size)
    return matmul(windows, kernel.reshape(-1, kernel.shape[-1]))


def extract_patches(x: Array, size: int) -> Array:
    """Return shape (batch, height // size, width // size, size * size * channels). Incomplete patches are dropped."""
    cropped = x[:, : x.shape[1] // size * size, : x.shape[2] // size * size]
    return rearrange(cropped, "b (h i) (w j) c -> b h w (i j c)", i=size, j=size)
