"""The structured arguments of the ops, which all their implementations share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Padding = tuple[int, int]
"""The number of zeros before and after each of the two spatial axes."""


class MLPWeights(NamedTuple):
    """The float32 parameters of PVTv2's MLP."""

    expand_kernel: Array
    """Shape (features, hidden_features)."""
    expand_bias: Array
    depthwise_kernel: Array
    """Shape (3, 3, 1, hidden_features)."""
    depthwise_bias: Array
    project_kernel: Array
    """Shape (hidden_features, features)."""
    project_bias: Array


@jax.tree_util.register_static
class StaticMatrix:
    """A NumPy matrix that is a compile-time constant, and is hashed by value."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self._key = (values.shape, values.astype(float).tobytes())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticMatrix) and self._key == other._key


@jax.tree_util.register_static
@dataclass(frozen=True)
class PackedShapes:
    """The (height, width) of each view in an array that `pack_views` returned."""

    sizes: tuple[tuple[int, int], ...]

    @classmethod
    def from_arrays(cls, views: Sequence[Array]) -> "PackedShapes":
        return cls(tuple((x.shape[1], x.shape[2]) for x in views))

    def unpack(self, x: Array) -> list[Array]:
        """Split the packed array `x` into one (batch, height, width, channels) array per view."""
        if len(self.sizes) == 1:
            return [x]
        parts = lax.split(x, [height * width for height, width in self.sizes], axis=2)
        return [part.reshape(x.shape[0], *size, -1) for part, size in zip(parts, self.sizes, strict=True)]


def pack_views(views: Sequence[Array]) -> Array:
    """Concatenate NHWC feature maps into shape (batch, 1, tokens, channels). A single view is returned unchanged."""
    if len(views) == 1:
        return views[0]
    return jnp.concatenate([x.reshape(x.shape[0], 1, -1, x.shape[3]) for x in views], axis=2)
