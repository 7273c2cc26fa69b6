"""The Swin Transformer (Liu et al., 2021), for any image size, matching timm."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jax import Array

from msrnet_jax import ops
from msrnet_jax.models.backbones.transformer import MLP, Block, Stage, TransformerBackbone
from msrnet_jax.models.initializers import init_small_normal, sample_normal
from msrnet_jax.models.layers import LayerNorm, Linear, PatchEmbedding, iter_stochastic_depths
from msrnet_jax.models.layout import Layout, Rule

WINDOW = 7
HEAD_DIM = 32


@dataclass(frozen=True)
class SwinConfig:
    """The width of the first stage, and the number of blocks in each stage, of one variant."""

    width: int
    depths: tuple[int, ...]


VARIANTS = {
    "swin_tiny": SwinConfig(96, (2, 2, 6, 2)),
    "swin_small": SwinConfig(96, (2, 2, 18, 2)),
    "swin_base": SwinConfig(128, (2, 2, 18, 2)),
}


class WindowAttention(nnx.Module):
    """Self-attention within local, optionally shifted windows, with a relative position bias."""

    def __init__(self, width: int, is_shifted: bool, *, rngs: nnx.Rngs) -> None:
        self.num_heads = width // HEAD_DIM
        self.is_shifted = is_shifted
        self.query_key_value = Linear(width, 3 * width, init=init_small_normal, rngs=rngs)
        self.output = Linear(width, width, init=init_small_normal, rngs=rngs)
        self.offset_bias = nnx.Param(sample_normal(rngs, ((2 * WINDOW - 1) ** 2, self.num_heads), 0.02))

    def __call__(self, x: Array) -> Array:
        height, width = x.shape[1:3]
        # An axis that fits in one window is neither shifted nor padded.
        window_height, window_width = min(height, WINDOW), min(width, WINDOW)
        shift = [WINDOW // 2 if self.is_shifted and side > WINDOW else 0 for side in (height, width)]
        x = _pad_to_multiple(jnp.roll(x, np.negative(shift), (1, 2)), window_height, window_width)

        windows = rearrange(x, "b (h i) (w j) c -> b h w (i j) c", i=window_height, j=window_width)
        query, key, value = rearrange(
            self.query_key_value(windows), "... (three n d) -> three ... n d", three=3, n=self.num_heads
        )
        bias = self.offset_bias[...][_compute_relative_position_indices(window_height, window_width)].transpose(2, 0, 1)
        if any(shift):
            bias += _build_shift_mask(x.shape[1:3], (window_height, window_width), shift)
        attended = self.output(ops.attention(query, key, value, bias).reshape(windows.shape))

        x = rearrange(attended, "b h w (i j) c -> b (h i) (w j) c", i=window_height)
        return jnp.roll(x[:, :height, :width], shift, (1, 2))


def _pad_to_multiple(x: Array, height_multiple: int, width_multiple: int) -> Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % height_multiple), (0, -x.shape[2] % width_multiple), (0, 0)))


def _compute_relative_position_indices(window_height: int, window_width: int) -> np.ndarray:
    """Return the index into the bias table for each pair of positions in a window."""
    positions = np.indices((window_height, window_width)).reshape(2, -1)
    row_offsets, column_offsets = positions[:, :, None] - positions[:, None, :] + WINDOW - 1
    return row_offsets * (2 * WINDOW - 1) + column_offsets


def _build_shift_mask(size: tuple[int, ...], window: tuple[int, int], shift: list[int]) -> Array:
    """Return an attention bias that masks the pairs of positions that share a window only through wraparound."""
    is_wrapped = [jnp.arange(side) >= side - offset for side, offset in zip(size, shift, strict=True)]
    regions = rearrange(
        2 * is_wrapped[0][:, None] + is_wrapped[1], "(h i) (w j) -> h w 1 (i j)", i=window[0], j=window[1]
    )
    return jnp.where(regions[..., None] == regions[..., None, :], 0.0, -100.0)


class PatchMerging(nnx.Module):
    """Halves the height and width of a feature map, and doubles its channels."""

    def __init__(self, in_features: int, *, rngs: nnx.Rngs) -> None:
        self.norm = LayerNorm(4 * in_features)
        self.reduce = Linear(4 * in_features, 2 * in_features, bias=False, init=init_small_normal, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        patches = rearrange(_pad_to_multiple(x, 2, 2), "b (h i) (w j) c -> b h w (j i c)", i=2, j=2)
        return self.reduce(self.norm(patches))


class Swin(TransformerBackbone):
    """Four stages of blocks that alternate between regular and shifted windows."""

    def __init__(self, config: SwinConfig, *, drop_path: float = 0.0, rngs: nnx.Rngs) -> None:
        self.widths = tuple(config.width * 2**stage for stage in range(4))
        drops = iter_stochastic_depths(drop_path, sum(config.depths), rngs)
        self.stages = nnx.List()
        for stage, (width, depth) in enumerate(zip(self.widths, config.depths, strict=True)):
            embed = PatchMerging(width // 2, rngs=rngs) if stage else PatchEmbedding(3, width, 4, 4, rngs=rngs)
            blocks = [
                Block(
                    WindowAttention(width, is_shifted=index % 2 == 1, rngs=rngs),
                    MLP(width, rngs=rngs),
                    next(drops),
                    width,
                    eps=1e-5,
                )
                for index in range(depth)
            ]
            self.stages.append(Stage(embed, blocks))

    def pytorch_layouts(self) -> list[Layout]:
        # The authors' code downsamples at the end of a stage, and timm at the start of the next.
        downsample_rule: Rule = ("layers.#.embed", lambda stage: f"layers.{stage - 1}.downsample")
        return [
            Layout("timm", [*COMMON_RULES, ("embed", "downsample")], ignored=UNUSED_KEY_PATTERN),
            Layout("original", [*COMMON_RULES, downsample_rule], ignored=UNUSED_KEY_PATTERN),
        ]


# The state dict keys that timm and the authors' code have in common.
COMMON_RULES: list[Rule] = [
    ("attention_norm", "norm1"),
    ("attention.query_key_value", "attn.qkv"),
    ("attention.output", "attn.proj"),
    ("attention.offset_bias", "attn.relative_position_bias_table"),
    ("mlp_norm", "norm2"),
    ("mlp.expand", "mlp.fc1"),
    ("mlp.project", "mlp.fc2"),
    ("embed.reduce", "embed.reduction"),
    ("embed.conv", "embed.proj"),
    ("stages.0.embed", "patch_embed"),
    ("stages", "layers"),
]
UNUSED_KEY_PATTERN = r"(norm|head)\.|.*\.(relative_position_index|attn_mask)$"
