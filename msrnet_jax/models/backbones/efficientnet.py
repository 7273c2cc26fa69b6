"""EfficientNet (Tan and Le, 2019), with the same padding as the EfficientNet-PyTorch package."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from flax import nnx
from jax import Array

from msrnet_jax.models.backbones.base import Backbone
from msrnet_jax.models.initializers import init_he_fan_out
from msrnet_jax.models.layers import Conv, ConvNorm, spatial_mean, stochastic_depth
from msrnet_jax.models.layout import Layout, Rule
from msrnet_jax.models.recompute import recomputable
from msrnet_jax.ops import Padding

KERNEL_SIZES = (3, 3, 5, 3, 5, 5, 3)
STAGE_STRIDES = (1, 2, 2, 2, 1, 2, 1)
STEM_PADDING = (0, 1)

conv_norm = partial(ConvNorm, eps=1e-3, activation=nnx.silu, init=init_he_fan_out)


class BlockSpec(NamedTuple):
    """The hyperparameters of one `InvertedBottleneck`."""

    in_features: int
    out_features: int
    expansion: int
    kernel_size: int
    stride: int
    padding: Padding | None


@dataclass(frozen=True)
class EfficientNetConfig:
    """The stem width, and the width and number of blocks of each stage, of one variant."""

    stem: int
    widths: tuple[int, ...]
    repeats: tuple[int, ...]
    paddings: tuple[Padding, ...]
    """The `SAME` padding of each strided block at the ImageNet size. It is used at every size; timm recomputes it."""

    def iter_block_specs(self) -> Iterator[BlockSpec]:
        """Yield the hyperparameters of each block, from input to output."""
        in_features = self.stem
        paddings = iter(self.paddings)
        for stage, (width, repeats) in enumerate(zip(self.widths, self.repeats, strict=True)):
            for stride in [STAGE_STRIDES[stage]] + [1] * (repeats - 1):
                padding = next(paddings) if stride == 2 else None
                yield BlockSpec(in_features, width, 6 if stage else 1, KERNEL_SIZES[stage], stride, padding)
                in_features = width


VARIANTS = {
    "efficientnet_b1": EfficientNetConfig(
        32, (16, 24, 40, 80, 112, 192, 320), (2, 3, 3, 4, 4, 5, 2), ((0, 1), (1, 2), (0, 1), (2, 2))
    ),
    "efficientnet_b4": EfficientNetConfig(
        48, (24, 32, 56, 112, 160, 272, 448), (2, 4, 4, 6, 6, 8, 2), ((0, 1), (2, 2), (0, 1), (1, 2))
    ),
}


class InvertedBottleneck(nnx.Module):
    """An MBConv block with squeeze-and-excitation. It is residual if its input and output widths are equal."""

    def __init__(self, spec: BlockSpec, drop: nnx.Dropout, *, rngs: nnx.Rngs) -> None:
        hidden_features = spec.in_features * spec.expansion
        self.expand = conv_norm(spec.in_features, hidden_features, 1, rngs=rngs) if spec.expansion > 1 else None
        self.depthwise = conv_norm(
            hidden_features,
            hidden_features,
            spec.kernel_size,
            stride=spec.stride,
            padding=spec.padding,
            depthwise=True,
            rngs=rngs,
        )
        self.squeeze = Conv(hidden_features, spec.in_features // 4, 1, rngs=rngs)
        self.excite = Conv(spec.in_features // 4, hidden_features, 1, rngs=rngs)
        self.project = conv_norm(hidden_features, spec.out_features, 1, activation=None, rngs=rngs)
        self.drop = drop if spec.in_features == spec.out_features else None

    @recomputable
    def __call__(self, x: Array) -> Array:
        y = self.depthwise(self.expand(x) if self.expand else x)
        y = self.project(y * nnx.sigmoid(self.excite(nnx.silu(self.squeeze(spatial_mean(y))))))
        return x + self.drop(y) if self.drop else y


class EfficientNet(Backbone):
    """EfficientNet without its final convolution and classifier."""

    strides = (2, 4, 8, 16, 32)

    def __init__(self, config: EfficientNetConfig, *, drop_path: float = 0.2, rngs: nnx.Rngs) -> None:
        self.config = config
        specs = list(config.iter_block_specs())
        self.stem = conv_norm(3, config.stem, 3, stride=2, padding=STEM_PADDING, rngs=rngs)
        self.blocks = nnx.List(
            InvertedBottleneck(spec, stochastic_depth(drop_path * index / len(specs), rngs), rngs=rngs)
            for index, spec in enumerate(specs)
        )
        self.widths = (*(spec.in_features for spec in specs if spec.stride == 2), specs[-1].out_features)

    def __call__(self, images: Array) -> list[Array]:
        """Return the output of the last block at each stride."""
        feature_maps = []
        x = self.stem(images)
        for block in self.blocks:
            if block.depthwise.conv.stride == 2:
                feature_maps.append(x)
            x = block(x)
        return [*feature_maps, x]

    def layers(self) -> list[nnx.Module]:
        return [self.stem, *self.blocks]

    def pytorch_layouts(self) -> list[Layout]:
        return _make_layouts(self.config)


# The state dict keys of the EfficientNet-PyTorch package.
ORIGINAL_RULES: list[Rule] = [
    ("stem.conv", "_conv_stem"),
    ("stem.norm", "_bn0"),
    ("blocks", "_blocks"),
    ("expand.conv", "_expand_conv"),
    ("expand.norm", "_bn0"),
    ("depthwise.conv", "_depthwise_conv"),
    ("depthwise.norm", "_bn1"),
    ("squeeze", "_se_reduce"),
    ("excite", "_se_expand"),
    ("project.conv", "_project_conv"),
    ("project.norm", "_bn2"),
]


def _make_layouts(config: EfficientNetConfig) -> list[Layout]:
    block_keys = [f"blocks.{stage}.{index}" for stage, repeats in enumerate(config.repeats) for index in range(repeats)]
    timm_rules: list[Rule] = [
        ("stem.conv", "conv_stem"),
        ("stem.norm", "bn1"),
        ("blocks.#", lambda block: block_keys[block]),
        # The first stage has no expansion layer, so timm numbers its layers differently.
        ("blocks.0.#.depthwise.norm", "blocks.0.{}.bn1"),
        ("blocks.0.#.project.conv", "blocks.0.{}.conv_pw"),
        ("blocks.0.#.project.norm", "blocks.0.{}.bn2"),
        ("expand.conv", "conv_pw"),
        ("expand.norm", "bn1"),
        ("depthwise.conv", "conv_dw"),
        ("depthwise.norm", "bn2"),
        ("squeeze", "se.conv_reduce"),
        ("excite", "se.conv_expand"),
        ("project.conv", "conv_pwl"),
        ("project.norm", "bn3"),
    ]
    last_width = config.widths[-1]
    head_shapes: dict[str, tuple[int, ...]] = {"_conv_head.weight": (4 * last_width, last_width, 1, 1)}
    head_shapes |= {f"_bn1.{leaf}": (4 * last_width,) for leaf in ("weight", "bias", "running_mean", "running_var")}
    return [
        Layout("EfficientNet-PyTorch", ORIGINAL_RULES, ignored=r"_fc\.", spare=head_shapes),
        Layout("timm", timm_rules, ignored=r"(conv_head|bn2|classifier)\."),
    ]
