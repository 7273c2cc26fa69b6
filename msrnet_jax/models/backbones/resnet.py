"""ResNet-50 (He et al., 2016), and Res2Net-50 v1b (Gao et al., 2019), which has a different stem and block."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from msrnet_jax import ops
from msrnet_jax.models.backbones.base import Backbone
from msrnet_jax.models.initializers import init_he_fan_out
from msrnet_jax.models.layers import ConvNorm, iter_stochastic_depths
from msrnet_jax.models.layout import Layout, Rule
from msrnet_jax.models.recompute import recomputable

DEPTHS = (3, 4, 6, 3)

conv_norm = partial(ConvNorm, init=init_he_fan_out)


class Bottleneck(nnx.Module):
    """ResNet's bottleneck block. The first block of a stage changes the width, so it has a projection shortcut."""

    def __init__(self, in_features: int, out_features: int, stride: int, drop: nnx.Dropout, *, rngs: nnx.Rngs) -> None:
        hidden_features = out_features // 4
        self.narrow = conv_norm(in_features, hidden_features, 1, rngs=rngs)
        self.spatial = conv_norm(hidden_features, hidden_features, 3, stride=stride, rngs=rngs)
        self.widen = conv_norm(hidden_features, out_features, 1, activation=None, rngs=rngs)
        is_first = in_features != out_features
        self.shortcut = (
            conv_norm(in_features, out_features, 1, stride=stride, activation=None, rngs=rngs) if is_first else None
        )
        self.drop = drop

    @recomputable
    def __call__(self, x: Array) -> Array:
        residual = self.drop(self.widen(self.spatial(self.narrow(x))))
        return nnx.relu(residual + (self.shortcut(x) if self.shortcut else x))


class Res2Block(nnx.Module):
    """Res2Net's block. Of four channel groups, three pass through chained 3x3 convolutions and one is skipped."""

    def __init__(self, in_features: int, out_features: int, stride: int, drop: nnx.Dropout, *, rngs: nnx.Rngs) -> None:
        group_width = 26 * out_features // 256
        self.narrow = conv_norm(in_features, 4 * group_width, 1, rngs=rngs)
        self.parts = nnx.List([conv_norm(group_width, group_width, 3, stride=stride, rngs=rngs) for _ in range(3)])
        self.widen = conv_norm(4 * group_width, out_features, 1, activation=None, rngs=rngs)
        self.shortcut = (
            conv_norm(in_features, out_features, 1, activation=None, rngs=rngs) if in_features != out_features else None
        )
        self.stride = stride
        self.drop = drop

    @recomputable
    def __call__(self, x: Array) -> Array:
        *groups, last_group = jnp.split(self.narrow(x), 4, axis=-1)
        outputs: list[Array] = []
        # The first block of a stage does not chain its convolutions, and pools its last group even at stride 1.
        for conv, group in zip(self.parts, groups, strict=True):
            outputs.append(conv(group + outputs[-1] if outputs and not self.shortcut else group))
        if self.shortcut:
            last_group = ops.average_pool(last_group, 3, self.stride, (1, 1))
            x = self.shortcut(ops.average_pool(x, self.stride, self.stride, (0, self.stride - 1), count_padding=False))
        return nnx.relu(self.drop(self.widen(jnp.concatenate([*outputs, last_group], axis=-1))) + x)


class ResidualNetwork(Backbone):
    """A stem and four stages of `block`s. The feature maps are the outputs of the stem and of each stage."""

    widths = (64, 256, 512, 1024, 2048)
    strides = (2, 4, 8, 16, 32)

    def __init__(self, stem: nnx.Module, block: Callable[..., nnx.Module], drop_path: float, rngs: nnx.Rngs) -> None:
        drops = iter_stochastic_depths(drop_path, sum(DEPTHS), rngs)
        self.stem = stem
        self.stages: nnx.List[nnx.Sequential] = nnx.List()
        for stage, depth in enumerate(DEPTHS):
            in_features, out_features = self.widths[stage : stage + 2]
            blocks = [block(in_features, out_features, 2 if stage else 1, next(drops), rngs=rngs)]
            blocks += [block(out_features, out_features, 1, next(drops), rngs=rngs) for _ in range(depth - 1)]
            self.stages.append(nnx.Sequential(*blocks))

    def __call__(self, images: Array) -> list[Array]:
        feature_maps = [self.stem(images)]
        x = ops.max_pool(feature_maps[0], 3, 2, (1, 1))
        for stage in self.stages:
            x = stage(x)
            feature_maps.append(x)
        return feature_maps

    def layers(self) -> list[Any]:
        return [self.stem, *(block for stage in self.stages for block in stage.layers)]

    def pytorch_layouts(self) -> list[Layout]:
        if isinstance(self.stem, ConvNorm):
            return [Layout("timm", RESNET_RULES, ignored=r"fc\.")]
        return [Layout("timm", RES2NET_RULES, spare={"fc.weight": (1000, 2048), "fc.bias": (1000,)})]


def resnet50(*, drop_path: float = 0.0, rngs: nnx.Rngs) -> ResidualNetwork:
    """Return a ResNet-50 whose last block has the stochastic depth rate `drop_path`."""
    return ResidualNetwork(conv_norm(3, 64, 7, stride=2, rngs=rngs), Bottleneck, drop_path, rngs)


def res2net50(*, drop_path: float = 0.0, rngs: nnx.Rngs) -> ResidualNetwork:
    """Return a Res2Net-50 v1b whose last block has the stochastic depth rate `drop_path`."""
    stem = nnx.Sequential(
        conv_norm(3, 32, 3, stride=2, rngs=rngs), conv_norm(32, 32, 3, rngs=rngs), conv_norm(32, 64, 3, rngs=rngs)
    )
    return ResidualNetwork(stem, Res2Block, drop_path, rngs)


# The state dict keys of ResNet-50 in timm and torchvision, and of Res2Net-50 v1b in timm and the authors' code.

STAGE_RULES: list[Rule] = [
    ("stages.#.layers", lambda stage: f"layer{stage + 1}"),
    ("narrow.conv", "conv1"),
    ("narrow.norm", "bn1"),
    ("widen.conv", "conv3"),
    ("widen.norm", "bn3"),
]

RESNET_RULES: list[Rule] = [
    *STAGE_RULES,
    ("stem.conv", "conv1"),
    ("stem.norm", "bn1"),
    ("spatial.conv", "conv2"),
    ("spatial.norm", "bn2"),
    ("shortcut.conv", "downsample.0"),
    ("shortcut.norm", "downsample.1"),
]

RES2NET_RULES: list[Rule] = [
    *STAGE_RULES,
    ("stem.layers.2.norm", "bn1"),
    ("stem.layers.#.conv", lambda index: f"conv1.{3 * index}"),
    ("stem.layers.#.norm", lambda index: f"conv1.{3 * index + 1}"),
    ("parts.#.conv", "convs.{}"),
    ("parts.#.norm", "bns.{}"),
    ("shortcut.conv", "downsample.1"),
    ("shortcut.norm", "downsample.2"),
]
