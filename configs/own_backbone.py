"""MSRNet with a custom backbone, which is built from standard Flax layers."""

from flax import nnx
from jax import Array
from ml_collections import ConfigDict

from msrnet_jax.config import get_preset
from msrnet_jax.models.backbones import Backbone


class PlainCNN(Backbone):
    """Four stages, each a strided convolution with BatchNorm and ReLU."""

    widths = (16, 24, 32, 48)
    strides = (4, 8, 16, 32)

    def __init__(self, *, rngs: nnx.Rngs) -> None:
        self.stages = nnx.List(
            nnx.Sequential(
                nnx.Conv(in_features, width, (stride + 1, stride + 1), stride, rngs=rngs),
                nnx.BatchNorm(width, momentum=0.9, rngs=rngs),
                nnx.relu,
            )
            for in_features, width, stride in zip((3, *self.widths[:-1]), self.widths, (4, 2, 2, 2), strict=True)
        )

    def __call__(self, images: Array) -> list[Array]:
        feature_maps = [images]
        for stage in self.stages:
            # Flax layers promote to float32. Cast back, because the decoder computes in the dtype of its input.
            feature_maps.append(stage(feature_maps[-1]).astype(images.dtype))
        return feature_maps[1:]


def get_config() -> ConfigDict:
    config = get_preset("msrnet_pvt_v2_b0")
    config.name = "msrnet_plain_cnn"
    config.model.backbone = PlainCNN
    config.backbone_weights = "none"
    return config
