"""The top-k dynamic mask: sparse attention between channels, following DRSformer (Chen et al., CVPR 2023)."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jax import Array, lax

from msrnet_jax.models.layers import Conv
from msrnet_jax.models.recompute import recomputable


class TopKAttention(nnx.Module):
    """Each channel attends to the k most similar channels of its head, and the results for several k are mixed.

    The output has the shape and dtype of the NHWC input. No residual connection or normalization is applied.

    Args:
        width: The number of input and output channels.
        heads: The number of attention heads.
        ratios: Each k, as a fraction of the channels in one head.
        bias: Whether the convolutions have biases.
        rngs: The source of the initial weights.
    """

    def __init__(
        self,
        width: int,
        *,
        heads: int = 4,
        ratios: Sequence[float] = (0.5, 0.7, 0.8),
        bias: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        self.query_key_value = Conv(width, 3 * width, 1, bias=bias, rngs=rngs)
        self.depthwise = Conv(3 * width, 3 * width, 3, depthwise=True, bias=bias, rngs=rngs)
        self.output = Conv(width, width, 1, bias=bias, rngs=rngs)
        self.temperature = nnx.Param(jnp.ones((heads, 1, 1)))
        self.mixture = nnx.Param(jnp.full(len(ratios), 0.2, jnp.float32))
        self.num_heads = heads
        # Round before taking the floor, because 0.7 * 90 is just below 63 in floating point.
        self.k_values = tuple(max(1, math.floor(round(ratio * (width // heads), 6))) for ratio in ratios)

    @recomputable
    def __call__(self, x: Array) -> Array:
        projected = self.depthwise(self.query_key_value(x))
        query, key, value = (
            rearrange(chunk, "b h w (n d) -> b (h w) n d", n=self.num_heads)
            for chunk in jnp.split(projected, 3, axis=-1)
        )
        # Accumulate in float32: the sums run over all positions, and rounding would create ties.
        dots = jnp.einsum("bpni,bpnj->bnij", query, key, preferred_element_type=jnp.float32)
        scores = self.temperature[...] * dots * _inverse_norm(query)[..., None] * _inverse_norm(key)[..., None, :]

        is_top_k = _compute_ranks(scores) < np.reshape(self.k_values, (-1, 1, 1, 1, 1))
        attention_per_k = jax.nn.softmax(jnp.where(is_top_k, scores, -jnp.inf))
        attention = (self.mixture[...].reshape(-1, 1, 1, 1, 1) * attention_per_k).sum(0).astype(x.dtype)
        return self.output(jnp.einsum("bnij,bpnj->bpni", attention, value).reshape(x.shape))


def _inverse_norm(x: Array) -> Array:
    """Return the reciprocal L2 norm of `x` over axis 1, in float32."""
    sum_of_squares = jnp.square(x.astype(jnp.float32)).sum(1)
    # Clamp before the square root: dividing by a clamped norm would have a NaN gradient at zero.
    return lax.rsqrt(jnp.where(sum_of_squares > 1e-24, sum_of_squares, 1e-24))


def _compute_ranks(scores: Array) -> Array:
    """Return descending ranks along the last axis. Ties go to the lower index, so exactly k ranks are below k."""
    score, other = scores[..., None], scores[..., None, :]
    is_lower_index = np.tri(scores.shape[-1], k=-1, dtype=bool)
    return ((other > score) | ((other == score) & is_lower_index)).sum(-1)
