"""The fused forms of DINOv2's blocks."""

import torch

from msrnet_jax.config import resolve_config
from msrnet_jax.export.fusion import FusedAttention, PointwiseLinear, fuse_layers
from msrnet_jax.pytorch.backbones import create_backbone
from msrnet_jax.pytorch.scout import Network


def test_fused_layers_compute_the_same_function_and_custom_blocks_are_kept():
    torch.manual_seed(0)
    config = resolve_config("scout_dinov2_nano", {"model.width": 16}).pin_shapes().model
    network = Network(create_backbone("dinov2_nano", 0.1), config).double().eval()
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    blocks, views = network.encoder.blocks, [torch.randn(2, 3, 28, 42, dtype=torch.float64)]
    for block in blocks:
        block.mlp.act = torch.nn.GELU("tanh")
    blocks[0].mlp.act = torch.nn.SiLU()
    expected = network(views)
    fuse_layers(network)
    assert [isinstance(block.attn, FusedAttention) for block in blocks] == [False] + [True] * (len(blocks) - 1)
    assert isinstance(network.narrow.conv, PointwiseLinear)
    torch.testing.assert_close(network(views), expected)
