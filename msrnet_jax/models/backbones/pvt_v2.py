"""PVTv2, the Pyramid Vision Transformer (Wang et al., 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from msrnet_jax import ops
from msrnet_jax.models.backbones import view_packing
from msrnet_jax.models.backbones.transformer import Block, Stage, TransformerBackbone
from msrnet_jax.models.initializers import init_he_fan_out, init_small_normal
from msrnet_jax.models.layers import (
    Conv,
    LayerNorm,
    Linear,
    PatchEmbedding,
    get_fusable_weights,
    iter_stochastic_depths,
)
from msrnet_jax.models.layout import Layout, Rule


@dataclass(frozen=True)
class PVTv2Config:
    """Per stage: the blocks, channels, MLP expansion ratio, attention heads and spatial reduction ratio."""

    depths: tuple[int, ...]
    widths: tuple[int, ...] = (64, 128, 320, 512)
    mlp_ratios: tuple[int, ...] = (8, 8, 4, 4)
    heads: tuple[int, ...] = (1, 2, 5, 8)
    reductions: tuple[int, ...] = (8, 4, 2, 1)


VARIANTS = {
    # This variant exists only for the demo and the tests, and has no pretrained weights.
    "pvt_v2_nano": PVTv2Config((1, 1, 1, 1), (16, 32, 40, 64), mlp_ratios=(4, 4, 2, 2)),
    "pvt_v2_b0": PVTv2Config((2, 2, 2, 2), (32, 64, 160, 256)),
    "pvt_v2_b1": PVTv2Config((2, 2, 2, 2)),
    "pvt_v2_b2": PVTv2Config((3, 4, 6, 3)),
    "pvt_v2_b3": PVTv2Config((3, 4, 18, 3)),
    "pvt_v2_b4": PVTv2Config((3, 8, 27, 3)),
    "pvt_v2_b5": PVTv2Config((3, 6, 40, 3), mlp_ratios=(4, 4, 4, 4)),
}


class SpatialReductionAttention(nnx.Module):
    """Attention whose keys and values come from the feature map downsampled by `reduction` on each axis."""

    def __init__(self, width: int, num_heads: int, reduction: int, *, rngs: nnx.Rngs) -> None:
        self.query = Linear(width, width, init=init_small_normal, rngs=rngs)
        self.key_value = Linear(width, 2 * width, init=init_small_normal, rngs=rngs)
        self.output = Linear(width, width, init=init_small_normal, rngs=rngs)
        self.reduce = (
            PatchEmbedding(width, width, reduction, reduction, init=init_he_fan_out, rngs=rngs)
            if reduction > 1
            else None
        )
        self.num_heads = num_heads

    def __call__(self, x: Array) -> Array:
        reduced = self.reduce(x) if self.reduce else x
        return self.output(self.attend(self.query(x), self.key_value(reduced)))

    def attend(self, query: Array, key_value: Array) -> Array:
        """Apply multi-head attention to the projected NHWC feature maps, and return the shape of `query`."""
        inputs = (query, *jnp.split(key_value, 2, axis=-1))
        heads = (rearrange(x, "b h w (n d) -> b (h w) n d", n=self.num_heads) for x in inputs)
        return ops.attention(*heads).reshape(query.shape)


class ConvolutionalMLP(nnx.Module):
    """An MLP with a 3x3 depthwise convolution before its activation, which encodes position."""

    def __init__(self, width: int, hidden_width: int, *, rngs: nnx.Rngs) -> None:
        self.expand = Linear(width, hidden_width, init=init_small_normal, rngs=rngs)
        self.depthwise = Conv(hidden_width, hidden_width, 3, depthwise=True, init=init_he_fan_out, rngs=rngs)
        self.project = Linear(hidden_width, width, init=init_small_normal, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        if weights := get_fusable_weights(self.expand, self.depthwise, self.project):
            return ops.convolutional_mlp(x, ops.MLPWeights(*weights))
        return self.project(ops.gelu(self.depthwise(self.expand(x))))


class PVTv2(TransformerBackbone):
    """The PVTv2 backbone. `drop_path` is the stochastic depth rate of the last block."""

    def __init__(self, config: PVTv2Config, *, drop_path: float = 0.0, rngs: nnx.Rngs) -> None:
        self.widths = config.widths
        drop_layers = iter_stochastic_depths(drop_path, sum(config.depths), rngs)
        self.stages = nnx.List()
        for index, width in enumerate(config.widths):
            in_features, patch_size, stride = (config.widths[index - 1], 3, 2) if index else (3, 7, 4)
            embed = PatchEmbedding(in_features, width, patch_size, stride, init=init_he_fan_out, rngs=rngs)
            blocks = [
                Block(
                    SpatialReductionAttention(width, config.heads[index], config.reductions[index], rngs=rngs),
                    ConvolutionalMLP(width, width * config.mlp_ratios[index], rngs=rngs),
                    next(drop_layers),
                    width,
                    eps=1e-6,
                )
                for _ in range(config.depths[index])
            ]
            self.stages.append(Stage(embed, blocks, LayerNorm(width, eps=1e-6)))

    def encode_views(self, views: Sequence[Array]) -> list[list[Array]]:
        return view_packing.encode_views(self, views)

    def pytorch_layouts(self) -> list[Layout]:
        return [
            ORIGINAL,
            TIMM,
            Layout("transformers", [*TRANSFORMERS_ENCODER, ("encoder", "pvt_v2.encoder")], ignored=r"classifier\."),
            Layout("transformers, without a classifier", TRANSFORMERS_ENCODER),
        ]


# The state dict keys of the original release, of timm and of transformers.

BLOCK: list[Rule] = [
    ("attention_norm", "norm1"),
    ("attention.query", "attn.q"),
    ("attention.key_value", "attn.kv"),
    ("attention.output", "attn.proj"),
    ("attention.reduce.conv", "attn.sr"),
    ("attention.reduce.norm", "attn.norm"),
    ("mlp_norm", "norm2"),
    ("mlp.expand", "mlp.fc1"),
    ("mlp.project", "mlp.fc2"),
]

ORIGINAL = Layout(
    "original",
    [
        *BLOCK,
        ("mlp.depthwise", "mlp.dwconv.dwconv"),
        ("embed.conv", "embed.proj"),
        ("stages.#.embed", lambda stage: f"patch_embed{stage + 1}"),
        ("stages.#.blocks", lambda stage: f"block{stage + 1}"),
        ("stages.#.norm", lambda stage: f"norm{stage + 1}"),
    ],
    ignored=r"head\.",
)

TIMM = Layout(
    "timm",
    [
        *BLOCK,
        ("mlp.depthwise", "mlp.dwconv"),
        ("embed.conv", "embed.proj"),
        ("stages.0.embed", "patch_embed"),
        ("embed", "downsample"),
    ],
    ignored=r"head\.",
)

TRANSFORMERS_ENCODER: list[Rule] = [
    ("attention_norm", "layer_norm_1"),
    ("attention.key_value", "attention.<key|value>"),
    ("attention.output", "attention.proj"),
    ("attention.reduce.conv", "attention.spatial_reduction"),
    ("attention.reduce.norm", "attention.layer_norm"),
    ("mlp_norm", "layer_norm_2"),
    ("mlp.expand", "mlp.dense1"),
    ("mlp.depthwise", "mlp.dwconv.dwconv"),
    ("mlp.project", "mlp.dense2"),
    ("embed.conv", "embed.proj"),
    ("embed", "patch_embedding"),
    ("norm", "layer_norm"),
    ("stages", "encoder.layers"),
]
