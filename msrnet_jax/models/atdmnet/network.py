"""The ATDMNet model and the levels of its decoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jax import Array

from msrnet_jax import ops
from msrnet_jax.models.atdmnet.agent_attention import AgentAttention
from msrnet_jax.models.atdmnet.topk_attention import TopKAttention
from msrnet_jax.models.backbones.base import Backbone
from msrnet_jax.models.layers import Conv, LayerNorm
from msrnet_jax.models.recompute import recomputable
from msrnet_jax.models.segmentation import Outputs, SegmentationModel

NUM_LEVELS = 4


# The class name and the field names are part of the code digests of stored runs.
@dataclass(frozen=True)
class ATDMNetOptions:
    """The architecture options of `ATDMNet`. The defaults give the model in the paper."""

    width: int = 64
    """The number of channels in the decoder."""
    gfm: bool = True
    """Whether a `GFM`, rather than a 1x1 convolution, projects each backbone feature map to `width` channels."""
    agent_attention: bool = True
    """Whether each level applies `AgentAttention` and a LayerNorm after that projection."""
    agents: int = 16
    """The number of agent tokens."""
    agent_heads: int = 8
    """The number of heads in agent attention."""
    topk: bool = True
    """Whether each level applies `TopKAttention` after adding the coarser level's output."""
    topk_ratios: tuple[float, ...] = (0.5, 0.7, 0.8)
    """The fraction of a head's channels that each top-k mask keeps."""
    topk_heads: int = 4
    """The number of heads in top-k attention."""
    residuals: bool = True
    """Whether both attention layers have residual connections."""
    bias_size: tuple[int, int] = (448, 448)
    """The image size for which agent attention stores its row and column biases."""


class GFM(nnx.Module):
    """The paper's GFM block, which projects a backbone feature map from `in_features` to `width` channels."""

    def __init__(self, in_features: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.norm = LayerNorm(in_features, eps=1e-6)
        self.mix = Conv(in_features, in_features, 1, bias=False, rngs=rngs)
        self.depthwise = Conv(in_features, in_features, 3, depthwise=True, bias=False, rngs=rngs)
        self.project = Conv(in_features, width, 1, bias=False, rngs=rngs)

    @recomputable
    def __call__(self, x: Array) -> Array:
        return self.project(ops.gelu(self.depthwise(self.mix(self.norm(x)))))


class DecoderLevel(nnx.Module):
    """The layers and the prediction head for the backbone feature map at one `stride`."""

    def __init__(self, in_features: int, stride: int, options: ATDMNetOptions, *, rngs: nnx.Rngs) -> None:
        width = options.width
        bias_grid = (options.bias_size[0] // stride, options.bias_size[1] // stride)
        self.narrow = (
            GFM(in_features, width, rngs=rngs) if options.gfm else Conv(in_features, width, 1, bias=False, rngs=rngs)
        )
        self.attention = (
            AgentAttention(width, bias_grid, heads=options.agent_heads, agents=options.agents, rngs=rngs)
            if options.agent_attention
            else None
        )
        self.attention_norm = LayerNorm(width) if options.agent_attention else None
        self.topk = (
            TopKAttention(width, heads=options.topk_heads, ratios=options.topk_ratios, rngs=rngs)
            if options.topk
            else None
        )
        self.head = Conv(width, 1, 1, rngs=rngs)
        self.residuals = options.residuals

    def project_features(self, features: Array) -> Array:
        """Project a backbone feature map to the decoder's width, and apply agent attention if it is enabled."""
        x = self.narrow(features)
        if self.attention and self.attention_norm:
            return self.attention_norm(self._apply_layer(self.attention, x))
        return x

    def decode_features(self, x: Array) -> Array:
        """Apply top-k attention if it is enabled."""
        return self._apply_layer(self.topk, x) if self.topk else x

    def _apply_layer(self, layer: AgentAttention | TopKAttention, x: Array) -> Array:
        return x + layer(x) if self.residuals else layer(x)


class ATDMNet(SegmentationModel):
    """Decodes a backbone's four coarsest feature maps top-down, with a head at each level for deep supervision.

    Args:
        backbone: The encoder.
        options: The architecture options. Defaults to the model in the paper.
        rngs: The source of the initial weights.
    """

    def __init__(self, backbone: Backbone, options: ATDMNetOptions | None = None, *, rngs: nnx.Rngs) -> None:
        self.backbone = backbone
        self.levels = nnx.List(
            DecoderLevel(in_features, stride, options or ATDMNetOptions(), rngs=rngs)
            for in_features, stride in zip(backbone.widths[-NUM_LEVELS:], backbone.strides[-NUM_LEVELS:], strict=True)
        )

    def __call__(self, views: Sequence[Array]) -> Outputs:
        """Take one view of shape (batch, height, width, 3), and return logits at strides 4, 8, 16 and 32."""
        (images,) = views
        features = self.backbone(images)[-NUM_LEVELS:]
        fused = [level.project_features(x) for level, x in zip(self.levels, features, strict=True)]
        decoded: list[Array] = []
        for level, x in reversed(list(zip(self.levels, fused, strict=True))):
            if decoded:
                x += ops.resize(decoded[0], x.shape[1:3], align_corners=True)
            decoded.insert(0, level.decode_features(x))
        logits = [level.head(x).astype(jnp.float32) for level, x in zip(self.levels, decoded, strict=True)]
        return Outputs(features, fused, decoded, logits)
