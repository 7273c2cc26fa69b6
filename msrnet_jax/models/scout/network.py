"""The Scout model."""

from collections.abc import Sequence
from itertools import pairwise

import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from msrnet_jax import ops
from msrnet_jax.models.backbones.dinov2 import DINOv2
from msrnet_jax.models.layers import Conv, ConvNorm
from msrnet_jax.models.segmentation import Outputs, SegmentationModel


def pixel_shuffle(x: Array) -> Array:
    """Rearrange (batch, height, width, 4 * channels) to (batch, 2 * height, 2 * width, channels)."""
    return rearrange(x, "b h w (c i j) -> b (h i) (w j) c", i=2, j=2)


def combine_logits(coarse_logits: Array, subpixel_corrections: Array) -> list[Array]:
    """Return the float32 logits of both heads: the upsampled `coarse_logits` plus a correction, and `coarse_logits`."""
    coarse_logits = coarse_logits.astype(jnp.float32)
    correction = pixel_shuffle(subpixel_corrections).astype(jnp.float32)
    return [ops.resize(coarse_logits, correction.shape[1:3]) + correction, coarse_logits]


class UpsamplingStage(nnx.Module):
    """Doubles the resolution of a feature map, and refines it with image features of that resolution."""

    def __init__(self, in_features: int, out_features: int, *, rngs: nnx.Rngs) -> None:
        self.spread = Conv(in_features, 4 * out_features, 1, rngs=rngs)
        self.merge = ConvNorm(2 * out_features, out_features, 3, rngs=rngs)
        self.refine = ConvNorm(out_features, out_features, 3, rngs=rngs)

    def __call__(self, x: Array, detail: Array) -> Array:
        x = self.merge(jnp.concatenate([pixel_shuffle(self.spread(x)), detail], axis=-1))
        return x + self.refine(x)


class Scout(SegmentationModel):
    """Locates objects on DINOv2's token grid, then traces their outlines in a feature pyramid of the image.

    Args:
        backbone: The encoder.
        width: The number of decoder channels on the token grid.
        rngs: The source of the initial weights.
    """

    backbone: DINOv2

    def __init__(self, backbone: DINOv2, *, width: int = 128, rngs: nnx.Rngs) -> None:
        # The channels at 8, 4 and 2 times the token grid's resolution.
        fine, middle, low = width // 4, 3 * width // 8, 3 * width // 4
        self.backbone = backbone
        self.narrow = ConvNorm(sum(backbone.widths), width, 1, rngs=rngs)
        self.context = nnx.List([ConvNorm(width, width, 3, rngs=rngs) for _ in range(2)])
        self.side = Conv(width, 1, 1, rngs=rngs)
        self.subpatch = ConvNorm(sum(backbone.widths), 2 * width, 1, rngs=rngs)
        self.pyramid = nnx.List(
            ConvNorm(in_features, out_features, 3, stride=2, rngs=rngs)
            for in_features, out_features in pairwise((3, fine, middle, low))
        )
        self.stages = nnx.List(
            UpsamplingStage(in_features, out_features, rngs=rngs)
            for in_features, out_features in pairwise((3 * width, low, middle, fine))
        )
        self.classify = Conv(fine, 4, 3, rngs=rngs)

    def __call__(self, views: Sequence[Array]) -> Outputs:
        """Take one view of shape (batch, height, width, 3), and return logits at 16 and 1 times the token grid."""
        (images,) = views
        return self.decode(self.backbone.compute_token_maps(images), images)

    def add_context(self, tokens: Array) -> Array:
        """Return the coarsest decoded feature map. It has the shape of `tokens`: `width` channels on the token grid."""
        return tokens + self.context[1](self.context[0](tokens))

    def decode(self, features: Sequence[Array], images: Array) -> Outputs:
        """Compute the outputs from the backbone's four token maps and the normalized `images`."""
        all_tokens = jnp.concatenate(features, axis=-1)
        tokens = self.narrow(all_tokens)
        coarse = self.add_context(tokens)

        details = [ops.resize(images, [16 * side for side in tokens.shape[1:3]])]
        for layer in self.pyramid:
            details.append(layer(details[-1]))
        # A token also encodes where the object lies within its patch, which `coarse` is too narrow to keep.
        x = jnp.concatenate([coarse, self.subpatch(all_tokens)], axis=-1)
        decoded = [coarse]
        for stage in self.stages:
            x = stage(x, details.pop())
            decoded.insert(0, x)
        return Outputs(features, [tokens], decoded, combine_logits(self.side(coarse), self.classify(x)))


class ShallowScout(SegmentationModel):
    """Scout with `decoder=shallow`: one refinement stage, which predicts at 8 times the token grid's resolution.

    Args:
        backbone: The encoder.
        width: The number of decoder channels on the token grid.
        rngs: The source of the initial weights.
    """

    backbone: DINOv2

    def __init__(self, backbone: DINOv2, *, width: int = 128, rngs: nnx.Rngs) -> None:
        half_width, quarter_width = width // 2, width // 4
        self.backbone = backbone
        self.narrow = ConvNorm(sum(backbone.widths), width, 1, rngs=rngs)
        self.context = nnx.List([ConvNorm(width, width, 3, rngs=rngs) for _ in range(2)])
        self.side = Conv(width, 1, 1, rngs=rngs)
        self.spread = Conv(width, 4 * half_width, 1, rngs=rngs)
        self.smooth = ConvNorm(half_width, quarter_width, 3, rngs=rngs)
        self.stem = nnx.List(
            [ConvNorm(3, quarter_width, 3, stride=2, rngs=rngs), ConvNorm(quarter_width, quarter_width, 3, rngs=rngs)]
        )
        self.refine = ConvNorm(2 * quarter_width, quarter_width, 3, rngs=rngs)
        self.classify = Conv(quarter_width, 4, 3, rngs=rngs)

    def __call__(self, views: Sequence[Array]) -> Outputs:
        """Take one view of shape (batch, height, width, 3), and return logits at two resolutions."""
        (images,) = views
        features = self.backbone.compute_token_maps(images)
        grid_height, grid_width = features[0].shape[1:3]
        tokens = self.narrow(jnp.concatenate(features, axis=-1))
        coarse = tokens + self.context[1](self.context[0](tokens))
        middle = self.smooth(pixel_shuffle(self.spread(coarse)))
        edges = self.stem[1](self.stem[0](ops.resize(images, (8 * grid_height, 8 * grid_width))))
        fine = self.refine(jnp.concatenate([ops.resize(middle, edges.shape[1:3]), edges], axis=-1))
        logits = combine_logits(self.side(coarse), self.classify(fine))
        return Outputs(features, [tokens], [fine, middle, coarse], logits)
