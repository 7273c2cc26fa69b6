"""The attention-based scale integration unit (ABSIU), which merges the views' feature maps at one level."""

from collections.abc import Sequence

import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from msrnet_jax import ops
from msrnet_jax.models.layers import Conv, ConvNorm, softmax
from msrnet_jax.models.msrnet.scales import get_main_view_index
from msrnet_jax.models.recompute import recomputable


class ScaleAlignment(nnx.Module):
    """Resamples a view's feature map to the main view's size: a larger one by pooling, a smaller one by resizing."""

    def __init__(self, width: int, is_larger: bool, *, rngs: nnx.Rngs) -> None:
        self.prepare = ConvNorm(width, width, 3, rngs=rngs)
        self.is_larger = is_larger

    def __call__(self, x: Array, size: Sequence[int]) -> Array:
        x = self.prepare(x)
        if self.is_larger:
            return ops.adaptive_max_pool(x, size) + ops.adaptive_average_pool(x, size)
        return ops.resize(x, size)


class ABSIU(nnx.Module):
    """Computes a weighted sum of two or three views, with separate weights for each pixel and channel group."""

    def __init__(self, width: int, scales: Sequence[float], num_groups: int = 4, *, rngs: nnx.Rngs) -> None:
        num_views = len(scales)
        group_width = width // num_groups
        main = get_main_view_index(scales)
        self.align_first = ScaleAlignment(width, scales[0] > scales[main], rngs=rngs) if main > 0 else None
        self.align_last = ScaleAlignment(width, scales[-1] > scales[main], rngs=rngs) if main < num_views - 1 else None
        self.refine = nnx.List([ConvNorm(width, width, 3, rngs=rngs) for _ in scales])
        self.keys = ConvNorm(num_views * width, num_views * width, 1, rngs=rngs)
        self.values = ConvNorm(num_views * width, num_views * width, 1, rngs=rngs)
        self.score = nnx.Sequential(
            ConvNorm(num_views * group_width, group_width, 1, rngs=rngs),
            ConvNorm(group_width, group_width, 3, rngs=rngs),
            Conv(group_width, num_views, 1, rngs=rngs),
        )
        self.num_groups = num_groups
        self.main_view_index = main

    @recomputable
    def __call__(self, *feature_maps: Array) -> Array:
        """Merge one NHWC feature map per view into one with the shape of the main view's."""
        num_views = len(feature_maps)
        size = feature_maps[self.main_view_index].shape[1:3]
        aligned = list(feature_maps)
        for index, align in ((0, self.align_first), (-1, self.align_last)):
            if align:
                aligned[index] = align(feature_maps[index], size)
        views = jnp.concatenate([refine(x) for refine, x in zip(self.refine, aligned, strict=True)], axis=-1)

        axis_sizes = {"v": num_views, "g": self.num_groups}
        keys = rearrange(self.keys(views), "b h w (v g c) -> (b g) h w (v c)", **axis_sizes)
        attention = rearrange(softmax(self.score(keys)), "(b g) h w v -> v b h w g 1", **axis_sizes)
        values = rearrange(self.values(views), "b h w (v g c) -> v b h w g c", **axis_sizes)
        first, *rest = (attention[view] * values[view] for view in range(num_views))
        # The groups are concatenated, as in the released code. The paper says that they are summed.
        return rearrange(sum(rest, first), "b h w g c -> b h w (g c)")
