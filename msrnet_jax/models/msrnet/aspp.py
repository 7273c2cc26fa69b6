"""A small atrous spatial pyramid pooling (ASPP) module."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from msrnet_jax.models.layers import ConvNorm, spatial_mean


class ASPP(nnx.Module):
    """Reduces the backbone's coarsest feature map to `width` channels, adding dilated and global context."""

    def __init__(self, in_features: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.expand = ConvNorm(in_features, 2 * width, 1, rngs=rngs)
        self.dilated = nnx.List([ConvNorm(width, width, 3, dilation=3, rngs=rngs) for _ in range(3)])
        self.pooled = ConvNorm(width, width, 1, rngs=rngs)
        self.merge = ConvNorm(5 * width, width, 1, rngs=rngs)
        self.smooth = ConvNorm(width, width, 3, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        local_features, global_features = jnp.split(self.expand(x), 2, axis=-1)
        global_context = jnp.broadcast_to(self.pooled(spatial_mean(global_features)), local_features.shape)
        pyramid = [global_context, local_features]
        for conv in self.dilated:
            pyramid.append(conv(pyramid[-1]))
        return self.smooth(self.merge(jnp.concatenate(pyramid, axis=-1)))
