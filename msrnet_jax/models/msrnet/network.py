"""The MSRNet model, with its decoder and prediction head."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array

from msrnet_jax import ops
from msrnet_jax.models.backbones.base import Backbone
from msrnet_jax.models.layers import Conv, ConvNorm
from msrnet_jax.models.msrnet.absiu import ABSIU
from msrnet_jax.models.msrnet.aspp import ASPP
from msrnet_jax.models.msrnet.mgfu import MGFU
from msrnet_jax.models.msrnet.scales import get_main_view_index
from msrnet_jax.models.recompute import recomputable
from msrnet_jax.models.segmentation import Outputs, SegmentationModel

DECODINGS: dict[str, Callable[[list[Array], list[Array]], list[Array]]] = {
    "recursive_feedback": lambda fused, decoded: decoded,
    "progressive": lambda fused, decoded: decoded[:1],
    "dense_progressive": lambda fused, decoded: decoded[:1] + fused,
    "dense_recursive_feedback": lambda fused, decoded: decoded + fused,
}
"""Each selects, from the feature maps of the coarser levels (finest first), those that are added to a level's input."""


class Decoder(nnx.Module):
    """A top-down decoder with one MGFU per level."""

    def __init__(self, num_levels: int, width: int, decoding: str, *, rngs: nnx.Rngs) -> None:
        self.units = nnx.List([MGFU(width, rngs=rngs) for _ in range(num_levels)])
        self.decoding = decoding

    def __call__(self, fused: list[Array]) -> list[Array]:
        """Decode from coarse to fine. The input and the output have the same shapes, ordered from fine to coarse."""
        decoded: list[Array] = []
        for level, features in reversed(list(enumerate(fused))):
            feedback = DECODINGS[self.decoding](fused[level + 1 :], decoded)
            features = sum((ops.resize(coarser, features.shape[1:3]) for coarser in feedback), features)
            decoded.insert(0, self.units[level](features))
        return decoded


class Head(nnx.Module):
    """Upsamples a feature map at `stride` 2 or 4 to the image size, and returns one float32 logit per pixel."""

    def __init__(self, width: int, stride: int, *, rngs: nnx.Rngs) -> None:
        self.bridge = ConvNorm(width, width, 3, rngs=rngs) if stride == 4 else None
        self.narrow = ConvNorm(width, width // 2, 3, rngs=rngs)
        self.classify = Conv(width // 2, 1, 1, rngs=rngs)

    @recomputable
    def __call__(self, x: Array) -> Array:
        if self.bridge:
            x = self.bridge(_upsample_2x(x))
        return self.classify(self.narrow(_upsample_2x(x))).astype(jnp.float32)


def _upsample_2x(x: Array) -> Array:
    return ops.resize(x, (2 * x.shape[1], 2 * x.shape[2]))


class MSRNet(SegmentationModel):
    """Encodes an image at several scales with one backbone, merges the scales at each level, and decodes them.

    Args:
        backbone: The encoder that all views share.
        scales: The size of each of one to three views, relative to the image size. The main view, which sets the
            output size, is the middle one of three, or else the one closest to scale 1.
        decoding: A key of `DECODINGS`.
        width: The number of channels in the decoder.
        rngs: The source of the initial weights.
    """

    def __init__(
        self,
        backbone: Backbone,
        *,
        scales: Sequence[float] = (2.0, 1.0, 1.5),
        decoding: str = "recursive_feedback",
        width: int = 64,
        rngs: nnx.Rngs,
    ) -> None:
        *finer_widths, coarsest_width = backbone.widths
        self.backbone = backbone
        self.main_view_index = get_main_view_index(scales)
        self.reduce: nnx.List[ConvNorm | ASPP] = nnx.List(
            [ConvNorm(in_features, width, 3, rngs=rngs) for in_features in finer_widths]
        )
        self.reduce.append(ASPP(coarsest_width, width, rngs=rngs))
        self.integrate = nnx.List([ABSIU(width, scales, rngs=rngs) for _ in backbone.widths if len(scales) > 1])
        self.decoder = Decoder(len(backbone.widths), width, decoding, rngs=rngs)
        self.head = Head(width, backbone.strides[0], rngs=rngs)

    def __call__(self, views: Sequence[Array]) -> Outputs:
        """Take one (batch, height, width, 3) array per scale, and return logits at the size of the main view."""
        features = self.backbone.encode_views(views)
        # `reduce` runs once per view, so that each view is normalized with its own batch statistics.
        levels = [list(map(reduce, level)) for reduce, *level in zip(self.reduce, *features, strict=True)]
        # With a single view there is nothing to integrate.
        fused = [self.integrate[index](*level) if len(level) > 1 else level[0] for index, level in enumerate(levels)]
        decoded = self.decoder(fused)
        return Outputs(features[self.main_view_index], fused, decoded, [self.head(decoded[0])])
