"""Adds a block that was ported from PyTorch to a trained Scout: `--config configs/own_block.py --init-partial`.

`msrnet compare` checks the port. With `--config.model.same_padding=True` it has a bug, which `compare` locates.
"""

from typing import Any, ClassVar

import jax
import torch
import torch.nn.functional as F
from flax import nnx
from ml_collections import ConfigDict

from msrnet_jax.models import Scout, ScoutConfig
from msrnet_jax.pytorch.scout import Network
from msrnet_jax.weights import get_fine_tuning_config


class TorchBlock(torch.nn.Module):
    """The original: a residual branch that mixes features at half the resolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = torch.nn.Sequential(
            torch.nn.Conv2d(width, width, 3, stride=2, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(width, width, 1)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + F.interpolate(self.body(x), x.shape[2:], mode="bilinear")


class Block(nnx.Module):
    """The port. `project` starts at zero, so the trained model's predictions are unchanged at step 0."""

    def __init__(self, width: int, same_padding: bool, rngs: nnx.Rngs) -> None:
        # The planted bug: at stride 2, Flax's default "SAME" pads an even side by (0, 1), and PyTorch by (1, 1).
        self.downsample = nnx.Conv(width, width, (3, 3), 2, padding="SAME" if same_padding else 1, rngs=rngs)
        self.project = nnx.Conv(width, width, (1, 1), kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        branch = self.project(nnx.relu(self.downsample(x)))
        # Flax layers promote to float32. Cast back, because the decoder computes in the dtype of its input.
        return x + jax.image.resize(branch, x.shape, "bilinear").astype(x.dtype)


class BlockScout(Scout):
    def __init__(self, config: "BlockScoutConfig", rngs: nnx.Rngs) -> None:
        super().__init__(config.build_backbone(rngs), width=config.width, rngs=rngs)
        self.block = Block(config.width, config.same_padding, rngs)

    def add_context(self, tokens: jax.Array) -> jax.Array:
        return self.block(super().add_context(tokens))


class TorchBlockScout(Network):
    def __init__(self, encoder: Any, config: "BlockScoutConfig") -> None:
        super().__init__(encoder, config)
        self.block = TorchBlock(config.width)

    def add_context(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.block(super().add_context(tokens))


class BlockScoutConfig(ScoutConfig, frozen=True, kw_only=True):
    same_padding: bool = False

    pytorch_rules: ClassVar = (("block.downsample", "block.body.0"), ("block.project", "block.body.2"))
    compared_modules: ClassVar = ("block.downsample", "block.project", "block")

    def build(self, rngs: nnx.Rngs) -> BlockScout:
        return BlockScout(self, rngs)

    def build_pytorch(self, encoder: Any) -> TorchBlockScout:
        return TorchBlockScout(encoder, self)


def get_config(weights: str = "camo_small") -> ConfigDict:
    config = get_fine_tuning_config(weights)
    config.name += "_block"
    config.model = BlockScoutConfig.from_section(config.model)
    return config
