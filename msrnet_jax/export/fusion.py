"""Forms of a DINOv2 model's layers that run faster in ONNX Runtime and quantize better, for an int8 export.

Beside integer matmuls, the copies and elementwise operators of timm's blocks take a noticeable part of the time.
"""

from typing import Any

import torch
from timm.layers import Attention, DropPath, LayerNorm, LayerScale, Mlp
from timm.models.vision_transformer import Block
from torch import Tensor, nn

MIN_NORM_SCALE, MIN_WEIGHT_NORM = 1e-3, 1e-6
TIMM_BLOCK_TYPES = {Block, Attention, LayerScale, Mlp, LayerNorm, DropPath, nn.Linear, nn.GELU, nn.Dropout, nn.Identity}


class FusedAttention(nn.Module):
    """timm's `attention` as ONNX's `Attention` operator, which splits the heads without transposing them."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        weights, (query_bias, _, value_bias) = attention.qkv.weight.chunk(3), attention.qkv.bias.chunk(3)
        # The softmax cancels the key's bias. Its weights sum to 1, so the value's bias moves to the projection.
        self.inputs = nn.ModuleList(map(_make_linear, weights, (query_bias, None, None)))
        self.proj = _make_linear(attention.proj.weight, attention.proj(value_bias))
        self.head_count = attention.num_heads

    def forward(self, x: Tensor, **mask_options: Any) -> Tensor:
        query, key, value = (layer(x) for layer in self.inputs)
        outputs = torch.onnx.ops.attention(query, key, value, q_num_heads=self.head_count, kv_num_heads=self.head_count)
        return self.proj(outputs[0])


class PointwiseLinear(nn.Module):
    """A 1x1 `convolution` as a linear layer, which can be quantized per token."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.linear = _make_linear(convolution.weight.flatten(1), convolution.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x.flatten(2).mT).mT.unflatten(2, x.shape[2:])


@torch.no_grad()
def fuse_layers(network: Any) -> None:
    """Rewrite `network`, whose `encoder` is a built-in DINOv2, in place. A block with custom layers is kept."""
    for block in network.encoder.blocks:
        if {type(module) for module in block.modules()} <= TIMM_BLOCK_TYPES:
            _balance_channels(block.norm1, block.attn.qkv)
            _balance_channels(block.norm2, block.mlp.fc1)
            block.attn = FusedAttention(block.attn)
            block.attn.proj = _fold_scale(block.attn.proj, block.ls1)
            block.mlp.fc2 = _fold_scale(block.mlp.fc2, block.ls2)
            block.ls1 = block.ls2 = nn.Identity()
            block.mlp.act = nn.GELU("tanh")  # It differs by under 5e-4, far less than the quantization that follows.
    token_kernel_shape = (4 * network.encoder.embed_dim, 1, 1)  # It reads the four concatenated token maps.
    for name, layer in list(network.named_modules()):
        is_plain_convolution = type(layer) is nn.Conv2d and (*layer.stride, layer.groups) == (1, 1, 1)
        if is_plain_convolution and layer.padding == (0, 0) and layer.weight.shape[1:] == token_kernel_shape:
            network.set_submodule(name, PointwiseLinear(layer))


def _balance_channels(norm: Any, layer: Any) -> None:
    """Rescale each channel between `norm` and `layer`, so that neither has outliers that coarsen the quantization.

    The norm's scale stands for the range of each activation channel, so no calibration data is needed.
    """
    scales = (norm.weight.abs().clamp(MIN_NORM_SCALE) / layer.weight.norm(dim=0).clamp(MIN_WEIGHT_NORM)).sqrt()
    layer.bias.copy_(layer(norm.bias))
    layer.weight.mul_(scales)
    norm.weight.div_(scales)
    norm.bias.zero_()


def _fold_scale(layer: Any, layer_scale: Any) -> nn.Linear:
    return _make_linear(layer.weight * layer_scale.gamma[:, None], layer.bias * layer_scale.gamma)


def _make_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.clone())
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias.clone()))
    return layer
