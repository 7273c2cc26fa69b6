"""The multi-granularity fusion unit (MGFU), which refines the feature map at one level of the decoder."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from msrnet_jax.models.layers import Conv, ConvNorm, softmax, spatial_mean
from msrnet_jax.models.recompute import recomputable


class MGFU(nnx.Module):
    """Refines channel groups in sequence, each passing a carry to the next, then gates the channels.

    The output has the shape of the NHWC input, which has `width` channels.
    """

    def __init__(self, width: int, num_groups: int = 6, *, rngs: nnx.Rngs) -> None:
        group_width = width // 2
        hidden_width = num_groups * group_width
        self.expand = ConvNorm(width, hidden_width, 1, rngs=rngs)
        # A group maps (input, carry) to (output, carry, gate). The first takes no carry and the last returns none.
        self.groups = nnx.List(
            ConvNorm(
                (2 if index else 1) * group_width, (3 if index < num_groups - 1 else 2) * group_width, 3, rngs=rngs
            )
            for index in range(num_groups)
        )
        self.squeeze = Conv(hidden_width, group_width, 1, rngs=rngs)
        self.excite = Conv(group_width, hidden_width, 1, rngs=rngs)
        self.merge = ConvNorm(hidden_width, width, 3, activation=None, rngs=rngs)

    @recomputable
    def __call__(self, x: Array) -> Array:
        outputs, gates = [], []
        carry: list[Array] = []
        for group, chunk in zip(self.groups, jnp.split(self.expand(x), len(self.groups), axis=-1), strict=True):
            mixed = group(jnp.concatenate([chunk, *carry], axis=-1))
            output, *carry, gate = jnp.split(mixed, mixed.shape[-1] // chunk.shape[-1], axis=-1)
            outputs.append(output)
            gates.append(spatial_mean(gate))
        gate = softmax(self.excite(nnx.relu(self.squeeze(jnp.concatenate(gates, axis=-1)))))
        return nnx.relu(x + self.merge(jnp.concatenate(outputs, axis=-1) * gate))
