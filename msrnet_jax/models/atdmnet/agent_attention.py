"""Multi-head agent attention (Han et al., ECCV 2024), whose cost is linear in the number of positions."""

import math

import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from msrnet_jax import ops
from msrnet_jax.models.initializers import sample_normal
from msrnet_jax.models.layers import Conv, Linear, PatchEmbedding
from msrnet_jax.models.recompute import recomputable

COARSE_BIAS_SIZE = 7


class GridBias(nnx.Module):
    """A learned attention bias per head, agent and position: the sum of a coarse grid, a row term and a column term."""

    def __init__(self, num_heads: int, num_agents: int, size: tuple[int, int], *, rngs: nnx.Rngs) -> None:
        self.coarse = nnx.Param(sample_normal(rngs, (num_heads, num_agents, COARSE_BIAS_SIZE, COARSE_BIAS_SIZE), 0.02))
        self.rows = nnx.Param(sample_normal(rngs, (num_heads, num_agents, size[0]), 0.02))
        self.columns = nnx.Param(sample_normal(rngs, (num_heads, num_agents, size[1]), 0.02))

    def __call__(self, height: int, width: int) -> Array:
        """Return the bias, of shape (num_heads, num_agents, height * width). Each term is resized to that grid."""
        coarse = ops.resize_axis(ops.resize_axis(self.coarse[...], 2, height), 3, width)
        rows = ops.resize_axis(self.rows[...], 2, height)
        columns = ops.resize_axis(self.columns[...], 2, width)
        return rearrange(coarse + rows[..., None] + columns[..., None, :], "n a h w -> n a (h w)")


class AgentAttention(nnx.Module):
    """Agent tokens, pooled from the queries, attend to all positions; then each position attends to the agents.

    The output has the shape and dtype of the NHWC input. No residual connection or output normalization is applied.

    Args:
        width: The number of input and output channels.
        size: The (height, width) for which the row and column biases are stored. The input may have any size.
        heads: The number of attention heads.
        agents: The number of agent tokens.
        reduction: The factor by which the input is downsampled before computing keys and values.
        qkv_bias: Whether the query, key and value projections have biases.
        rngs: The source of the initial weights.
    """

    def __init__(
        self,
        width: int,
        size: tuple[int, int],
        *,
        heads: int = 8,
        agents: int = 16,
        reduction: int = 1,
        qkv_bias: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.query = Linear(width, width, bias=qkv_bias, rngs=rngs)
        self.key_value = Linear(width, 2 * width, bias=qkv_bias, rngs=rngs)
        self.reduce = PatchEmbedding(width, width, reduction, reduction, rngs=rngs) if reduction > 1 else None
        self.position_bias = GridBias(heads, agents, (size[0] // reduction, size[1] // reduction), rngs=rngs)
        self.agent_bias = GridBias(heads, agents, size, rngs=rngs)
        self.local = Conv(width, width, 3, depthwise=True, rngs=rngs)
        self.output = Linear(width, width, rngs=rngs)
        self.num_heads = heads
        # Use the grid that is closest to a square: 4 x 4 for 16 agents, and 2 x 4 for 8.
        num_rows = max(divisor for divisor in range(1, math.isqrt(agents) + 1) if agents % divisor == 0)
        self.agent_grid = (num_rows, agents // num_rows)

    @recomputable
    def __call__(self, x: Array) -> Array:
        def split_heads(y: Array) -> Array:
            return rearrange(y, "b h w (n d) -> b (h w) n d", n=self.num_heads)

        query = self.query(x)
        key, value = jnp.split(self.key_value(self.reduce(x) if self.reduce else x), 2, axis=-1)
        agents = split_heads(ops.adaptive_average_pool(query, self.agent_grid))

        agent_values = ops.attention(agents, split_heads(key), split_heads(value), self.position_bias(*key.shape[1:3]))
        y = ops.attention(split_heads(query), agents, agent_values, self.agent_bias(*x.shape[1:3]).swapaxes(1, 2))
        return self.output(y.reshape(x.shape) + self.local(ops.resize(value, x.shape[1:3])))
