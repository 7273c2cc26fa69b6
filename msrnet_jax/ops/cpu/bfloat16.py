"""bfloat16 arrays as uint16 bit patterns. Every function passes float32 arrays through unchanged.

The XLA CPU backend pads, slices and loops over bfloat16 by converting the whole array to float32 and back. It keeps
integers at 16 bits.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def to_bits(x: Array) -> Array:
    """Reinterpret bfloat16 as uint16."""
    return x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x


def from_bits(x: Array) -> Array:
    """Reinterpret uint16 as bfloat16."""
    return x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x


def bits_to_float32(bits: Array) -> Array:
    """Convert bfloat16 bit patterns to float32."""
    return (bits.astype(jnp.uint32) << 16).view(jnp.float32) if bits.dtype == jnp.uint16 else bits


def round_to_bits(x: Array, dtype: DTypeLike) -> Array:
    """Round float32 `x` to the bit patterns of `dtype`. Ties go away from zero, which is much faster than to even."""
    if dtype != jnp.bfloat16:
        return x
    # Half an ulp is added as a float. An integer addition could overflow a NaN into a zero.
    sign_and_exponent = (x.view(jnp.uint32) >> 23 << 23).view(jnp.float32)
    return ((x + sign_and_exponent * 2.0**-8).view(jnp.uint32) >> 16).astype(jnp.uint16)


def round_to_dtype(x: Array, dtype: DTypeLike) -> Array:
    """Return float32 `x` as `dtype`, using `round_to_bits` on a CPU and `astype` elsewhere."""
    return _round_to_bfloat16(x) if dtype == jnp.bfloat16 else x.astype(dtype)


@jax.custom_jvp
@jax.jit
def _round_to_bfloat16(x: Array) -> Array:
    return lax.platform_dependent(
        cpu=lambda: from_bits(round_to_bits(x, jnp.bfloat16)), default=lambda: x.astype(jnp.bfloat16)
    )


@_round_to_bfloat16.defjvp
def _round_with_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _round_to_bfloat16(*primals), tangents[0].astype(jnp.bfloat16)
