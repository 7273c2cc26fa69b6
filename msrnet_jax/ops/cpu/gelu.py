"""GELU with a fusion barrier and fast rounding."""

import jax
from jax import Array

from msrnet_jax.ops import reference
from msrnet_jax.ops.cpu.barrier import fusion_barrier
from msrnet_jax.ops.cpu.bfloat16 import round_to_dtype


@jax.checkpoint  # The backward pass stores the input in its own dtype.
def gelu(x: Array) -> Array:
    return round_to_dtype(fusion_barrier(reference.gelu_in_float32(x)), x.dtype)
