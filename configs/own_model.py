"""A custom model: a feature pyramid on any built-in backbone, with that backbone's pretrained weights."""

from collections.abc import Sequence

import jax
from flax import nnx
from ml_collections import ConfigDict

from msrnet_jax.config import get_preset
from msrnet_jax.models import ModelConfig, Outputs, SegmentationModel
from msrnet_jax.models.backbones import Backbone


class Pyramid(SegmentationModel):
    def __init__(self, backbone: Backbone, width: int, head_size: int, rngs: nnx.Rngs) -> None:
        self.backbone = backbone
        self.lateral = nnx.List(nnx.Linear(in_features, width, rngs=rngs) for in_features in backbone.widths)
        self.head = nnx.Conv(width, 1, (head_size, head_size), rngs=rngs)

    def __call__(self, views: Sequence[jax.Array]) -> Outputs:
        levels = [lateral(x) for lateral, x in zip(self.lateral, self.backbone(views[0]), strict=True)]
        merged = sum(jax.image.resize(x, levels[0].shape, "bilinear") for x in levels)
        return Outputs(logits=[self.head(nnx.relu(merged))])


class PyramidConfig(ModelConfig, frozen=True, kw_only=True):
    head_size: int = 3

    def build(self, rngs: nnx.Rngs) -> Pyramid:
        return Pyramid(self.build_backbone(rngs), self.width, self.head_size, rngs)


def get_config(backbone: str = "resnet50") -> ConfigDict:
    config = get_preset(f"msrnet_{backbone}")
    config.name = f"pyramid_{backbone}"
    config.model = PyramidConfig(backbone=backbone)
    return config
