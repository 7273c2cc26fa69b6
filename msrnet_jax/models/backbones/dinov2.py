"""DINOv2 (Oquab et al., 2023) and its variant with registers (Darcet et al., 2023), matching `transformers`."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jax import Array

from msrnet_jax import ops
from msrnet_jax.models.backbones.base import Backbone
from msrnet_jax.models.backbones.transformer import MLP, Block
from msrnet_jax.models.initializers import init_small_normal, sample_normal
from msrnet_jax.models.layers import Conv, LayerNorm, Linear, iter_stochastic_depths
from msrnet_jax.models.layout import Layout, Rule, Tensors

PATCH_SIZE = 14
HEAD_DIM = 64


@dataclass(frozen=True)
class DINOv2Config:
    """The embedding width, the number of blocks and the number of register tokens of one variant."""

    width: int
    depth: int
    registers: int = 0
    grid: int = 37
    """The side length of the patch grid for which position embeddings are stored."""


VARIANTS = {
    # A small variant for tests, without pretrained weights.
    "dinov2_nano": DINOv2Config(64, 4, grid=5),
    **{
        f"dinov2_{size}{'_registers' if registers else ''}": DINOv2Config(width, depth, registers)
        for size, width, depth in (("small", 384, 12), ("base", 768, 12), ("large", 1024, 24))
        for registers in (0, 4)
    },
}


class Embedding(nnx.Module):
    """Embeds images as the class token, the registers and the patch tokens, in shape (batch, 1, tokens, width)."""

    def __init__(self, config: DINOv2Config, *, rngs: nnx.Rngs) -> None:
        width = config.width
        num_registers = config.registers
        self.patches = Conv(3, width, PATCH_SIZE, stride=PATCH_SIZE, padding=(0, 0), init=init_small_normal, rngs=rngs)
        self.class_token = nnx.Param(sample_normal(rngs, (1, 1, width), 0.02))
        self.registers = nnx.Param(sample_normal(rngs, (1, num_registers, width), 0.02)) if num_registers else None
        # As in timm, the first position embedding is the class token's. With registers, it is folded into that token.
        num_positions = config.grid**2 + (0 if num_registers else 1)
        self.positions = nnx.Param(sample_normal(rngs, (1, num_positions, width), 0.02))
        self.grid = config.grid

    def __call__(self, images: Array) -> Array:
        patches = self.patches(images)
        embeddings = self.positions[...]
        positions = embeddings[:, -(self.grid**2) :].reshape(1, self.grid, self.grid, -1)
        positions = ops.resize_bicubic(positions, patches.shape[1:3], antialias=self.registers is not None)
        tokens = rearrange(patches + positions.astype(patches.dtype), "b h w c -> b (h w) c")
        if self.registers is None:
            prefix = self.class_token[...] + embeddings[:, :1]
        else:
            prefix = jnp.concatenate([self.class_token[...], self.registers[...]], axis=1)
        prefix = jnp.broadcast_to(prefix.astype(tokens.dtype), (tokens.shape[0], *prefix.shape[1:]))
        return jnp.concatenate([prefix, tokens], axis=1)[:, None]


class SelfAttention(nnx.Module):
    """Multi-head self-attention over tokens of shape (batch, 1, tokens, width)."""

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.query_key_value = Linear(width, 3 * width, init=init_small_normal, rngs=rngs)
        self.output = Linear(width, width, init=init_small_normal, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        chunks = jnp.split(self.query_key_value(x), 3, axis=-1)
        query, key, value = (rearrange(chunk, "b 1 t (n d) -> b t n d", d=HEAD_DIM) for chunk in chunks)
        return self.output(ops.attention(query, key, value).reshape(x.shape))


class LayerScale(nnx.Module):
    """Multiplies the output of a residual branch by a learned scale per channel."""

    def __init__(self, branch: SelfAttention | MLP, width: int) -> None:
        self.branch = branch
        self.gain = nnx.Param(jnp.ones(width))

    def __call__(self, x: Array) -> Array:
        return self.branch(x) * ops.broadcast_and_cast(self.gain[...], x)


class DINOv2(Backbone):
    """A vision transformer with 14 x 14 patches, whose features are read after each quarter of its blocks."""

    strides = (4, 8, 16, 32)

    def __init__(self, config: DINOv2Config, *, drop_path: float = 0.0, rngs: nnx.Rngs) -> None:
        width = config.width
        self.widths = (width,) * 4
        self.embed = Embedding(config, rngs=rngs)
        self.blocks = nnx.List(
            Block(
                LayerScale(SelfAttention(width, rngs=rngs), width),
                LayerScale(MLP(width, rngs=rngs), width),
                drop,
                width,
                eps=1e-6,
            )
            for drop in iter_stochastic_depths(drop_path, config.depth, rngs)
        )
        self.norm = LayerNorm(width, eps=1e-6)

    def __call__(self, images: Array) -> list[Array]:
        """Return a feature pyramid: resize `images` to a multiple of the patch size, and each map to its stride."""
        size = images.shape[1:3]
        images = ops.resize(images, [max(1, round(side / PATCH_SIZE)) * PATCH_SIZE for side in size])
        return [
            ops.resize(feature_map, [math.ceil(side / stride) for side in size])
            for feature_map, stride in zip(self.compute_token_maps(images), self.strides, strict=True)
        ]

    def compute_token_maps(self, images: Array) -> list[Array]:
        """Return the normalized patch tokens after each quarter of the blocks.

        Args:
            images: Normalized images of shape (batch, height, width, 3).

        Returns:
            Four feature maps of shape (batch, height // 14, width // 14, channels).
        """
        grid_height, grid_width = (side // PATCH_SIZE for side in images.shape[1:3])
        x = self.embed(images)
        feature_maps = []
        for depth, block in enumerate(self.blocks, 1):
            x = block(x)
            if depth % (len(self.blocks) // 4) == 0:
                patch_tokens = self.norm(x[:, :, -grid_height * grid_width :])
                feature_maps.append(rearrange(patch_tokens, "b 1 (h w) c -> b h w c", h=grid_height))
        return feature_maps

    def layers(self) -> list[nnx.Module]:
        return [self.embed, *self.blocks, self.norm]

    def frozen_parts(self) -> list[nnx.Module]:
        return [self.embed]

    def pytorch_layouts(self) -> list[Layout]:
        return [
            Layout("timm", TIMM_RULES),
            Layout("transformers", TRANSFORMERS_RULES, ignored=r"embeddings\.mask_token", adapt=_fold_class_position),
            Layout("original", [*TIMM_RULES, ("reg_token", "register_tokens")], adapt=_fold_class_position),
        ]


BLOCK_RULES: list[Rule] = [
    ("attention_norm", "norm1"),
    ("mlp_norm", "norm2"),
    ("mlp.branch.expand", "mlp.fc1"),
    ("mlp.branch.project", "mlp.fc2"),
]
TIMM_RULES: list[Rule] = [
    *BLOCK_RULES,
    ("attention.branch.query_key_value", "attn.qkv"),
    ("attention.branch.output", "attn.proj"),
    ("attention.gain", "ls1.gamma"),
    ("mlp.gain", "ls2.gamma"),
    ("embed.patches", "patch_embed.proj"),
    ("embed.class_token", "cls_token"),
    ("embed.registers", "reg_token"),
    ("embed.positions", "pos_embed"),
]
TRANSFORMERS_RULES: list[Rule] = [
    *BLOCK_RULES,
    ("branch.query_key_value", "attention.<query|key|value>"),
    ("branch.output", "output.dense"),
    ("attention.gain", "layer_scale1.lambda1"),
    ("mlp.gain", "layer_scale2.lambda1"),
    ("embed.patches", "embeddings.patch_embeddings.projection"),
    ("embed.class_token", "embeddings.cls_token"),
    ("embed.registers", "embeddings.register_tokens"),
    ("embed.positions", "embeddings.position_embeddings"),
    ("^blocks", "encoder.layer"),
    ("^norm", "layernorm"),
]


def _fold_class_position(tensors: Tensors) -> Tensors:
    """Add the class token's position embedding to that token if the model has registers, as timm does."""
    prefix, positions_key = (
        ("", "pos_embed") if "pos_embed" in tensors else ("embeddings.", "embeddings.position_embeddings")
    )
    token_key = f"{prefix}cls_token"
    if not {token_key, positions_key, f"{prefix}register_tokens"} <= tensors.keys():
        return tensors
    class_position, patch_positions = np.split(tensors[positions_key], [1], axis=1)
    return tensors | {token_key: tensors[token_key] + class_position, positions_key: patch_positions}
