"""The building blocks that the vision transformers share."""

from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx
from jax import Array

from msrnet_jax import ops
from msrnet_jax.models.backbones.base import Backbone
from msrnet_jax.models.initializers import init_small_normal
from msrnet_jax.models.layers import LayerNorm, Linear
from msrnet_jax.models.recompute import recomputable

Layer = Callable[..., Array]


class MLP(nnx.Module):
    """Two linear layers around GELU, with an expansion ratio of 4."""

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.expand = Linear(width, 4 * width, init=init_small_normal, rngs=rngs)
        self.project = Linear(4 * width, width, init=init_small_normal, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.project(ops.gelu(self.expand(x)))


class Block(nnx.Module):
    """A pre-norm transformer block on NHWC feature maps. `drop` is its stochastic depth layer."""

    def __init__(self, attention: Layer, mlp: Layer, drop: Layer, width: int, eps: float) -> None:
        self.attention_norm = LayerNorm(width, eps)
        self.attention = attention
        self.mlp_norm = LayerNorm(width, eps)
        self.mlp = mlp
        self.drop = drop

    @recomputable
    def __call__(self, x: Array) -> Array:
        return self.apply_branches(x, self.attention, self.mlp)

    def apply_branches(self, x: Array, attention: Layer, mlp: Layer) -> Array:
        """Add the two residual branches to `x`, computed by `attention` and `mlp`."""
        x, normalized = self.attention_norm.normalize_with_residual(x)
        x = x + self.drop(attention(normalized))
        x, normalized = self.mlp_norm.normalize_with_residual(x)
        return x + self.drop(mlp(normalized))


class Stage(nnx.Module):
    """A downsampling layer, blocks at one resolution, and an optional final norm."""

    def __init__(self, embed: Any, blocks: Sequence[Block], norm: LayerNorm | None = None) -> None:
        self.embed = embed
        self.blocks = nnx.List(blocks)
        self.norm = norm

    def __call__(self, x: Array) -> Array:
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.norm(x) if self.norm else x


class TransformerBackbone(Backbone):
    """A hierarchical transformer, whose feature maps are the outputs of its stages."""

    stages: nnx.List[Stage]
    strides = (4, 8, 16, 32)

    def __call__(self, images: Array) -> list[Array]:
        levels = [images]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        return levels[1:]

    def layers(self) -> list[nnx.Module]:
        return [x for stage in self.stages for x in (stage.embed, *stage.blocks, stage.norm) if x is not None]

    def frozen_parts(self) -> list[nnx.Module]:
        return [self.stages[0].embed]
