"""PyTorch's `interpolate`, as one constant matrix per axis.

`jax.image.resize` has no `align_corners`, and its cubic kernel is not PyTorch's default.
"""

from collections.abc import Sequence

import numpy as np
from jax import Array

from msrnet_jax.ops.api import apply_axis_matrix


def resize(x: Array, size: Sequence[int], align_corners: bool = False) -> Array:
    """Resize NHWC `x` to `size` = (height, width), bilinearly and without antialiasing."""
    return resize_axis(resize_axis(x, 2, size[1], align_corners), 1, size[0], align_corners)


def resize_axis(x: Array, axis: int, length: int, align_corners: bool = False) -> Array:
    """Resize one axis of `x` linearly to `length`, with half-pixel centers unless `align_corners` is set."""
    in_length = x.shape[axis]
    if in_length == length:
        return x
    if align_corners:
        centers = np.linspace(0, in_length - 1, length)
    else:
        centers = np.clip((np.arange(length) + 0.5) * in_length / length - 0.5, 0, in_length - 1)
    return apply_axis_matrix(x, axis, np.maximum(0, 1 - np.abs(centers[:, None] - np.arange(in_length))))


def resize_bicubic(x: Array, size: Sequence[int], antialias: bool = False) -> Array:
    """Resize NHWC `x` to `size` = (height, width), bicubically."""
    for axis, length in enumerate(size, start=1):
        if x.shape[axis] != length:
            x = apply_axis_matrix(x, axis, _make_bicubic_matrix(x.shape[axis], length, antialias))
    return x


def _make_bicubic_matrix(in_length: int, out_length: int, antialias: bool) -> np.ndarray:
    """Return the (out_length, in_length) weights. `antialias` changes the kernel and the borders at any scale."""
    taps = np.arange(in_length) if antialias else np.arange(-2, in_length + 2)
    a, support = (-0.5, max(in_length / out_length, 1)) if antialias else (-0.75, 1)
    d = np.abs((np.arange(out_length)[:, None] + 0.5) * in_length / out_length - 0.5 - taps) / support
    # Keys' cubic convolution kernel with parameter `a`, at distance `d`.
    weights = np.select([d < 1, d < 2], [((a + 2) * d - a - 3) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4)])
    return weights / weights.sum(1, keepdims=True) @ np.eye(in_length)[taps.clip(0, in_length - 1)]
