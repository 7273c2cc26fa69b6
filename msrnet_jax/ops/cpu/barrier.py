"""A barrier against harmful fusions in the XLA CPU backend."""

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.custom_jvp
def fusion_barrier(x: Array) -> Array:
    """Return `x` unchanged. On a CPU, prevent XLA from fusing the producer of `x` with its consumers.

    The CPU backend passes each reduction to a library, together with all the arithmetic that feeds it. After a
    depthwise convolution, that materializes nine shifted copies of the largest activation. XLA removes
    `lax.optimization_barrier` before that pass, but keeps a `reduce_precision` that changes no value.
    """
    if x.dtype == jnp.bfloat16:
        return x
    info = jnp.finfo(x.dtype)
    return lax.platform_dependent(x, cpu=lambda x: lax.reduce_precision(x, info.nexp, info.nmant), default=lambda x: x)


@fusion_barrier.defjvp
def _skip_barrier(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Drop the barrier under differentiation: training stores these activations anyway, and is faster without it."""
    return primals[0], tangents[0]
