"""A config whose training step compiles in seconds: ATDMNet on a toy backbone with BatchNorm and stochastic depth."""

from flax import nnx

from msrnet_jax.config import get_preset
from msrnet_jax.models.backbones import Backbone
from msrnet_jax.models.layers import ConvNorm, stochastic_depth
from msrnet_jax.models.recompute import recomputable


class Toy(Backbone):
    widths, strides = (4, 4, 4, 4), (4, 8, 16, 32)

    def __init__(self, *, drop_path=0.2, rngs):
        self.stages = nnx.List([ConvNorm(i, 4, 3, stride=s, rngs=rngs) for i, s in ((3, 4), (4, 2), (4, 2), (4, 2))])
        self.drop = stochastic_depth(drop_path, rngs)

    @recomputable
    def __call__(self, images):
        levels = [images]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        return [self.drop(levels[1]), *levels[2:]]


def get_config():
    config = get_preset("atdmnet_resnet50")
    config.update(name="small", image_size=64, backbone_weights="none")
    config.model.update(backbone=Toy, width=8, gfm=False, agent_attention=False, topk=False)
    config.train.update(batch_size=4, steps=8, lr=1e-2)
    config.run.checkpoint_every = 2
    return config
