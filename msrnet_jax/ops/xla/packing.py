"""Processing of all views as one token sequence, so that each per-token layer launches its kernels once."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from msrnet_jax.ops.arguments import PackedShapes, pack_views

MAX_PACKED_TOKENS = 8192
"""Per image. Attention must copy the views out of the sequence, which in larger stages costs more than it saves."""


def is_supported(function: Callable[..., Array], modules: Any, views: Sequence[Array]) -> bool:
    return len(views) > 1 and sum(x.shape[1] * x.shape[2] for x in views) <= MAX_PACKED_TOKENS


def map_views(function: Callable[..., Array], modules: Any, views: Sequence[Array]) -> list[Array]:
    shapes = PackedShapes.from_arrays(views)
    return shapes.unpack(function(modules, pack_views(views), shapes))
