"""Weight initializers that match PyTorch's. The last axis of a kernel is its output features."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

Shape = tuple[int, ...]
Initializer = Callable[[nnx.Rngs, Shape], tuple[Array, Array]]
"""Returns a float32 kernel of the given shape and a bias of shape (out_features,)."""


def init_pytorch_default(rngs: nnx.Rngs, shape: Shape) -> tuple[Array, Array]:
    """Return a kernel and a bias that are uniform in +-1/sqrt(fan_in), as in `nn.Linear` and `nn.Conv2d`."""
    bound = math.prod(shape[:-1]) ** -0.5
    return sample_uniform(rngs, shape, bound), sample_uniform(rngs, shape[-1:], bound)


def init_small_normal(rngs: nnx.Rngs, shape: Shape) -> tuple[Array, Array]:
    """Return a normal kernel with a standard deviation of 0.02 and a zero bias, as in vision transformers.

    timm truncates the distribution at 100 standard deviations, which has no effect.
    """
    return sample_normal(rngs, shape, 0.02), jnp.zeros(shape[-1])


def init_he_fan_out(rngs: nnx.Rngs, shape: Shape) -> tuple[Array, Array]:
    """Return a He-normal convolution kernel, scaled by the fan-out of one group, and a zero bias."""
    height, width, in_features, out_features = shape
    # A depthwise kernel has one input feature and one output feature per group.
    fan_out = height * width * (1 if in_features == 1 else out_features)
    return sample_normal(rngs, shape, math.sqrt(2 / fan_out)), jnp.zeros(out_features)


def sample_uniform(rngs: nnx.Rngs, shape: Shape, bound: float) -> Array:
    """Return a float32 array of `shape` that is uniform in [-bound, bound)."""
    return _reshape_and_scale(_sample_padded(jax.random.uniform, rngs, shape), shape, 2 * bound, -bound)


def sample_normal(rngs: nnx.Rngs, shape: Shape, stddev: float) -> Array:
    """Return a float32 array of `shape` that is normal with mean 0 and standard deviation `stddev`."""
    return _reshape_and_scale(_sample_padded(jax.random.normal, rngs, shape), shape, stddev, 0.0)


def _sample_padded(distribution: Callable[..., Array], rngs: nnx.Rngs, shape: Shape) -> Array:
    """Return a vector with at least as many samples as `shape` has elements."""
    # A sampler is slow to compile, so all shapes share a few lengths.
    length = 4 ** max(7, math.ceil(math.log(math.prod(shape), 4)))
    return distribution(rngs.params(), (length,))


@partial(jax.jit, static_argnames="shape")
def _reshape_and_scale(samples: Array, shape: Shape, scale: float, offset: float) -> Array:
    return samples[: math.prod(shape)].reshape(shape) * scale + offset
