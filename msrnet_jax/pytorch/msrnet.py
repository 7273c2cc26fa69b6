"""The PyTorch reference model of MSRNet. Submodules have the names of their Flax counterparts."""

import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from msrnet_jax.models.msrnet.config import MSRNetConfig
from msrnet_jax.models.msrnet.scales import get_main_view_index
from msrnet_jax.pytorch.backbones import compute_feature_pyramid
from msrnet_jax.pytorch.layers import FeatureMaps, NetworkOutputs, make_conv_norm, resize_like

"""The parts of weight names that differ between the two frameworks, as (Flax, PyTorch) pairs."""


def adaptive_max_pool(x: Tensor, size: tuple[int, int]) -> Tensor:
    """Compute `F.adaptive_max_pool2d`. ONNX lacks that op, so an export gathers the elements of each bin instead."""
    if not torch.onnx.is_in_onnx_export():  # In PyTorch 2.11, `is_exporting` is also true under `torch.compile`.
        return F.adaptive_max_pool2d(x, size)
    for axis, bin_count in enumerate(size, start=2):
        length = x.shape[axis]
        bins = [range(i * length // bin_count, -(-(i + 1) * length // bin_count)) for i in range(bin_count)]
        # A shorter bin repeats its last element.
        gather_indices = [
            [indices[min(offset, len(indices) - 1)] for indices in bins] for offset in range(max(map(len, bins)))
        ]
        x = functools.reduce(torch.maximum, [x.index_select(axis, torch.tensor(index)) for index in gather_indices])
    return x


class ASPP(nn.Module):
    """Atrous spatial pyramid pooling, applied to the coarsest backbone level."""

    def __init__(self, in_features: int, width: int) -> None:
        super().__init__()
        self.expand = make_conv_norm(in_features, 2 * width, 1)
        self.pooled = make_conv_norm(width, width, 1)
        self.dilated = nn.ModuleList(make_conv_norm(width, width, 3, dilation=3) for _ in range(3))
        self.merge = make_conv_norm(5 * width, width, 1)
        self.smooth = make_conv_norm(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        local_features, global_features = self.expand(x).chunk(2, 1)
        pyramid = [self.pooled(global_features.mean((2, 3), keepdim=True)).expand_as(local_features), local_features]
        for layer in self.dilated:
            pyramid.append(layer(pyramid[-1]))
        return self.smooth(self.merge(torch.cat(pyramid, 1)))


class Align(nn.Module):
    """Resamples a view's feature map to the main view's size: by pooling if `is_larger`, otherwise bilinearly."""

    def __init__(self, width: int, is_larger: bool) -> None:
        super().__init__()
        self.prepare = make_conv_norm(width, width, 3)
        self.is_larger = is_larger

    def forward(self, x: Tensor, main_view: Tensor) -> Tensor:
        x = self.prepare(x)
        if not self.is_larger:
            return resize_like(x, main_view)
        size = (main_view.shape[2], main_view.shape[3])
        return adaptive_max_pool(x, size) + F.adaptive_avg_pool2d(x, size)


class ABSIU(nn.Module):
    """Fuses one level of all views with per-pixel attention over the views, in four channel groups."""

    def __init__(self, width: int, scales: Sequence[float]) -> None:
        super().__init__()
        group_width = width // 4
        view_count = len(scales)
        total_width = view_count * width
        self.main_index = get_main_view_index(scales)
        main_scale = scales[self.main_index]
        self.align_first: Any = Align(width, scales[0] > main_scale) if self.main_index > 0 else None
        self.align_last: Any = Align(width, scales[-1] > main_scale) if self.main_index < view_count - 1 else None
        self.refine = nn.ModuleList(make_conv_norm(width, width, 3) for _ in scales)
        self.keys = make_conv_norm(total_width, total_width, 1)
        self.values = make_conv_norm(total_width, total_width, 1)
        self.score = nn.Sequential(
            make_conv_norm(view_count * group_width, group_width, 1),
            make_conv_norm(group_width, group_width, 3),
            nn.Conv2d(group_width, view_count, 1),
        )

    def forward(self, *views: Tensor) -> Tensor:
        main_view = views[self.main_index]
        aligned = [
            *(self.align_first(view, main_view) for view in views[: self.main_index]),
            main_view,
            *(self.align_last(view, main_view) for view in views[self.main_index + 1 :]),
        ]
        x = torch.cat([refine(view) for refine, view in zip(self.refine, aligned, strict=True)], 1)
        # Both have shape (batch, group, view, channel, height, width).
        keys, values = (
            layer(x).unflatten(1, (len(views), 4, -1)).transpose(1, 2) for layer in (self.keys, self.values)
        )
        attention = self.score(keys.flatten(2, 3).flatten(0, 1)).softmax(1).unflatten(0, (-1, 4))
        return (attention.unsqueeze(3) * values).sum(2).flatten(1, 2)


class MGFU(nn.Module):
    """A decoder unit: six chained channel groups, with a channel gate and a residual connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.group_width = group_width = width // 2
        self.expand = make_conv_norm(width, 6 * group_width, 1)
        self.groups = nn.ModuleList(
            make_conv_norm(in_chunks * group_width, out_chunks * group_width, 3)
            for in_chunks, out_chunks in [(1, 3), *[(2, 3)] * 4, (2, 2)]
        )
        self.squeeze = nn.Conv2d(6 * group_width, group_width, 1)
        self.excite = nn.Conv2d(group_width, 6 * group_width, 1)
        self.merge = make_conv_norm(6 * group_width, width, 3, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        # A group's output splits into its features, an input to the next group (if any) and an input to the gate.
        group_outputs: list[FeatureMaps] = []
        for group, chunk in zip(self.groups, self.expand(x).split(self.group_width, 1), strict=True):
            group_input = torch.cat([chunk, group_outputs[-1][1]], 1) if group_outputs else chunk
            group_outputs.append(group(group_input).split(self.group_width, 1))
        gate_input = torch.cat([chunks[-1].mean((2, 3), keepdim=True) for chunks in group_outputs], 1)
        gate = self.excite(self.squeeze(gate_input).relu()).softmax(1)
        return F.relu(x + self.merge(torch.cat([chunks[0] for chunks in group_outputs], 1) * gate))


class Network(nn.Module):
    """MSRNet on a timm `encoder`. Takes one normalized NCHW view per scale."""

    def __init__(self, encoder: Any, config: MSRNetConfig) -> None:
        super().__init__()
        encoder_widths = [info["num_chs"] for info in encoder.feature_info]
        width = config.width
        self.encoder = encoder
        self.decoding = config.decoding
        self.main_index = get_main_view_index(config.scales)
        self.reduce = nn.ModuleList(make_conv_norm(in_features, width, 3) for in_features in encoder_widths[:-1])
        self.reduce.append(ASPP(encoder_widths[-1], width))
        self.integrate = nn.ModuleList(ABSIU(width, config.scales) for _ in encoder_widths if len(config.scales) > 1)
        self.decoder = nn.ModuleList(MGFU(width) for _ in encoder_widths)
        head: OrderedDict[str, nn.Module] = OrderedDict()
        if len(encoder_widths) == 4:
            head["double_first"] = nn.Upsample(scale_factor=2, mode="bilinear")
            head["bridge"] = make_conv_norm(width, width, 3)
        head["double_last"] = nn.Upsample(scale_factor=2, mode="bilinear")
        head["narrow"] = make_conv_norm(width, width // 2, 3)
        head["classify"] = nn.Conv2d(width // 2, 1, 1)
        self.head = nn.Sequential(head)

    def forward(self, views: Sequence[Tensor]) -> NetworkOutputs:
        pyramids = [compute_feature_pyramid(self.encoder, view) for view in views]
        levels = range(len(self.reduce))
        reduced = [[self.reduce[level](pyramid[level]) for pyramid in pyramids] for level in levels]
        fused = [self.integrate[level](*reduced[level]) if len(views) > 1 else reduced[level][0] for level in levels]
        decoded: FeatureMaps = []
        for level in reversed(levels):
            x = fused[level]
            decoded_inputs = decoded if "recursive" in self.decoding else decoded[:1]
            fused_inputs = fused[level + 1 :] if "dense" in self.decoding else []
            for coarser_map in decoded_inputs + fused_inputs:
                x = x + resize_like(coarser_map, x)
            decoded = [self.decoder[level](x), *decoded]
        return pyramids[self.main_index], fused, decoded, [self.head(decoded[0])]
