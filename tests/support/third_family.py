"""A custom model family built from standard Flax layers, with no backbone and a running statistic of rank 2."""

import jax.numpy as jnp
from flax import nnx

from msrnet_jax.config import get_preset
from msrnet_jax.models import ModelConfig, Outputs, SegmentationModel


class Stack(SegmentationModel):
    def __init__(self, width, depth, rngs):
        self.layers = nnx.List([nnx.Conv(width if i else 3, width, (3, 3), rngs=rngs) for i in range(depth)])
        self.head = nnx.Linear(width, 1, rngs=rngs)
        self.calls = nnx.BatchStat(jnp.zeros((2, 2)))

    def __call__(self, views):
        (x,) = views
        self.calls[...] += 1
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        return Outputs(logits=[self.head(x)])


class StackConfig(ModelConfig, frozen=True, kw_only=True):
    depth: int = 2

    size_multiple = 8

    def build(self, rngs):
        return Stack(self.width, self.depth, rngs)


def get_config():
    config = get_preset("msrnet_pvt_v2_nano")
    config.update(name="stack", image_size=24, backbone_weights="none")
    config.model = StackConfig(width=8)
    config.train.update(batch_size=4, steps=6, lr=1e-2, schedule="constant", augmentation="none")
    config.run.checkpoint_every = 2
    return config
