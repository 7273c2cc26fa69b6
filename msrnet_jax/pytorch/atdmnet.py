"""The PyTorch reference model of ATDMNet. Submodules have the names of their Flax counterparts."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from msrnet_jax.models.atdmnet.config import ATDMNetConfig
from msrnet_jax.models.atdmnet.network import ATDMNetOptions
from msrnet_jax.pytorch.backbones import compute_feature_pyramid
from msrnet_jax.pytorch.layers import FeatureMaps, NetworkOutputs, resize_like

LEVEL_COUNT = 4


def make_depthwise_conv(width: int, bias: bool = True) -> nn.Module:
    """Return a 3x3 depthwise convolution that preserves the input's shape."""
    return nn.Conv2d(width, width, 3, padding=1, groups=width, bias=bias)


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channel axis of an NCHW tensor."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)


class GFM(nn.Sequential):
    """Projects one backbone level from `in_features` channels to the decoder's `width`."""

    def __init__(self, in_features: int, width: int) -> None:
        super().__init__()
        self.norm = ChannelNorm(in_features, eps=1e-6)
        self.mix = nn.Conv2d(in_features, in_features, 1, bias=False)
        self.depthwise = make_depthwise_conv(in_features, bias=False)
        self.gelu = nn.GELU()
        self.project = nn.Conv2d(in_features, width, 1, bias=False)


class GridBias(nn.Module):
    """A learned attention bias between agents and positions: a 7x7 grid plus row and column terms."""

    def __init__(self, num_heads: int, num_agents: int, grid_size: Sequence[int]) -> None:
        super().__init__()
        self.coarse, self.rows, self.columns = (
            nn.Parameter(0.02 * torch.randn(num_heads, num_agents, *shape))
            for shape in ((7, 7), grid_size[:1], grid_size[1:])
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return the bias at the size of `x`, with shape (num_heads, num_agents, height * width)."""
        coarse = resize_like(self.coarse, x)
        axial = resize_like(self.rows[..., None] + self.columns[..., None, :], x)
        return (coarse + axial).flatten(2)


class AgentAttention(nn.Module):
    """Spatial attention through pooled agent tokens: agents attend to all positions, then positions to agents."""

    def __init__(self, width: int, grid_size: Sequence[int], num_heads: int, num_agents: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width, bias=False)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.position_bias = GridBias(num_heads, num_agents, grid_size)
        self.agent_bias = GridBias(num_heads, num_agents, grid_size)
        self.local = make_depthwise_conv(width)
        self.output = nn.Linear(width, width)
        self.num_heads = num_heads
        # The agents form the grid that is closest to a square.
        row_count = next(count for count in range(int(num_agents**0.5), 0, -1) if num_agents % count == 0)
        self.agent_grid = (row_count, num_agents // row_count)

    def forward(self, x: Tensor) -> Tensor:
        query = self.query(x.movedim(1, -1))
        key, value = self.key_value(x.movedim(1, -1)).chunk(2, -1)
        agents = F.adaptive_avg_pool2d(query.movedim(-1, 1), self.agent_grid).movedim(1, -1)
        q, k, v, agent_tokens = map(self._split_heads, (query, key, value, agents))
        agent_values = F.scaled_dot_product_attention(agent_tokens, k, v, self.position_bias(x)[None].to(q.dtype))
        attended = F.scaled_dot_product_attention(
            q, agent_tokens, agent_values, self.agent_bias(x).mT[None].to(q.dtype)
        )
        local = self.local(value.movedim(-1, 1)).movedim(1, -1)
        return self.output(torch.cat(attended.unbind(1), -1).view_as(local) + local).movedim(-1, 1)

    def _split_heads(self, x: Tensor) -> Tensor:
        """Reshape NHWC to (batch, num_heads, height * width, head_dim)."""
        return x.flatten(1, 2).unflatten(2, (self.num_heads, -1)).transpose(1, 2)


class TopKAttention(nn.Module):
    """Channel attention with a learned mixture of top-k softmaxes, one for each fraction in `ratios`."""

    def __init__(self, width: int, num_heads: int, ratios: Sequence[float]) -> None:
        super().__init__()
        self.query_key_value = nn.Conv2d(width, 3 * width, 1)
        self.depthwise = make_depthwise_conv(3 * width)
        self.output = nn.Conv2d(width, width, 1)
        self.temperature = nn.Parameter(torch.ones(num_heads, 1, 1))
        self.mixture = nn.Parameter(torch.full((len(ratios),), 0.2))
        self.num_heads = num_heads
        head_dim = width // num_heads
        self.topk_counts = [max(1, int(Fraction(ratio).limit_denominator(1000) * head_dim)) for ratio in ratios]

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.depthwise(self.query_key_value(x)).flatten(2).unflatten(1, (3, self.num_heads, -1)).unbind(1)
        scores = self.temperature * (F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT)
        attention = torch.zeros_like(scores)
        for weight, count in zip(self.mixture, self.topk_counts, strict=True):
            top = scores.topk(count)
            attention = attention + weight * torch.zeros_like(scores).scatter(-1, top.indices, top.values.softmax(-1))
        return self.output((attention @ v).reshape(x.shape))


class Level(nn.Module):
    """One decoder level, with its prediction head."""

    def __init__(self, in_features: int, stride: int, options: ATDMNetOptions) -> None:
        super().__init__()
        width = options.width
        grid_size = [side // stride for side in options.bias_size]
        self.narrow = GFM(in_features, width) if options.gfm else nn.Conv2d(in_features, width, 1, bias=False)
        if options.agent_attention:
            self.attention = AgentAttention(width, grid_size, options.agent_heads, options.agents)
            self.attention_norm = ChannelNorm(width)
        if options.topk:
            self.topk = TopKAttention(width, options.topk_heads, options.topk_ratios)
        self.head = nn.Conv2d(width, 1, 1)
        self.options = options

    def forward(self, features: Tensor, coarser_levels: FeatureMaps) -> tuple[Tensor, Tensor]:
        """Return the fused and the decoded feature map, given the decoded maps of the coarser levels."""
        x = self.narrow(features)
        if self.options.agent_attention:
            x = self.attention_norm(x + self.attention(x) if self.options.residuals else self.attention(x))
        y = x + resize_like(coarser_levels[0], x, align_corners=True) if coarser_levels else x
        if self.options.topk:
            y = y + self.topk(y) if self.options.residuals else self.topk(y)
        return x, y


class Network(nn.Module):
    """ATDMNet on the last four levels of a timm `encoder`. Takes one normalized NCHW view."""

    def __init__(self, encoder: Any, config: ATDMNetConfig) -> None:
        super().__init__()
        self.encoder = encoder
        self.levels: Any = nn.ModuleList(
            Level(info["num_chs"], info["reduction"], config.get_options())
            for info in encoder.feature_info[-LEVEL_COUNT:]
        )

    def forward(self, views: Sequence[Tensor]) -> NetworkOutputs:
        features = compute_feature_pyramid(self.encoder, views[0])[-LEVEL_COUNT:]
        fused: FeatureMaps = []
        decoded: FeatureMaps = []
        for index in reversed(range(LEVEL_COUNT)):
            fused_map, decoded_map = self.levels[index](features[index], decoded)
            fused = [fused_map, *fused]
            decoded = [decoded_map, *decoded]
        return features, fused, decoded, [level.head(x) for level, x in zip(self.levels, decoded, strict=True)]
