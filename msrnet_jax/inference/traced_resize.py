"""`images.views.resize` in JAX, between boxes whose positions and sizes may be traced values."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from msrnet_jax.images.views import Views


def make_full_box(shape: Sequence[int] | Array) -> Array:
    """Return the box of a complete image. A box is an int32 array [[top, left], [bottom, right]]."""
    return jnp.stack([jnp.zeros(2, jnp.int32), jnp.asarray(shape, jnp.int32)])


def resize_to_views(images: Array, box: Array, views: Views) -> list[Array]:
    """Return `views.resize_image` of the part `box` of uint8 `images`, of shape (batch, height, width, 3)."""
    resized_views = []
    for shape in views.shapes:
        x = images
        for axis in (1, 0):  # Pillow resizes the width first, and rounds after each axis.
            x = _resize_axis(x, axis + 1, box[:, axis], make_full_box(shape)[:, axis], shape[axis], views.antialias)
            x = jnp.floor(x + 0.5) if views.antialias or axis == 0 else x
        resized_views.append(x.astype(jnp.uint8))
    return resized_views


def resize_box(x: Array, source_box: Array, target_box: Array, shape: Sequence[int]) -> Array:
    """Resize `source_box` of the 2-D `x` bilinearly to `target_box` of an array of `shape`, and replicate its edges."""
    for axis in (1, 0):
        x = _resize_axis(x, axis, source_box[:, axis], target_box[:, axis], shape[axis], antialias=False)
    return x


def _resize_axis(x: Array, axis: int, source: Array, target: Array, length: int, antialias: bool) -> Array:
    """Map the span `source` of `axis` to the span `target` of an axis of `length`, with a triangle filter.

    Positions are integers in units of `1 / (2 * target_length)` source pixels, so that the weights are exact.
    """
    source_length, target_length = source[1] - source[0], target[1] - target[0]
    centers = (2 * (jnp.arange(length)[:, None] - target[0]) + 1) * source_length
    centers = centers.clip(target_length, (2 * source_length - 1) * target_length)
    radius = 2 * (jnp.maximum(source_length, target_length) if antialias else target_length)
    tap_count = math.ceil(2 * max(x.shape[axis] / length, 1)) if antialias else 2
    indices = (centers - radius + target_length) // (2 * target_length) + jnp.arange(tap_count)
    weights = (radius - abs((2 * indices + 1) * target_length - centers)).clip(0)
    weights *= (indices >= 0) & (indices < source_length)
    weights = (weights / weights.sum(1, keepdims=True)).T.reshape(tap_count, length, *[1] * (x.ndim - axis - 1))
    first_term, *other_terms = (
        jnp.take(x, source[0] + tap_indices, axis, mode="clip") * tap_weights
        for tap_indices, tap_weights in zip(indices.T, weights, strict=True)
    )
    return sum(other_terms, first_term)
