"""PVTv2 on packed views: an optimization that runs each per-token layer once for all the views of a batch.

It uses the layers of `pvt_v2.py` and computes the same function. Only attention and the convolutions see single views.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from flax import nnx
from jax import Array

from msrnet_jax import ops
from msrnet_jax.models.layers import get_fusable_weights
from msrnet_jax.models.recompute import recomputable
from msrnet_jax.ops import dispatch, reference
from msrnet_jax.ops.arguments import PackedShapes, pack_views
from msrnet_jax.ops.xla.convolution import extract_patches


def encode_views(backbone: Any, views: Sequence[Array]) -> list[list[Array]]:
    """Return `[backbone(view) for view in views]`, packing the stages for which the `packing` switch selects it."""
    if dispatch.uses_reference("packing") or not _supports_packing(backbone):
        return [backbone(view) for view in views]
    levels = [list(views)]
    for stage in backbone.stages:
        embedded = [stage.embed(x) for x in levels[-1]]
        # The blocks are identical in shape, so autotuning compiles only the first.
        dispatch.record_call("map_views", (_apply_blocks, ([stage.blocks[0]], stage.norm), embedded), len(stage.blocks))
        arguments = (_apply_blocks, (stage.blocks, stage.norm), embedded)
        map_views = dispatch.find_optimized("map_views", arguments, platform=None) or reference.map_views
        levels.append(map_views(*arguments))
    return [list(feature_maps) for feature_maps in zip(*levels[1:], strict=True)]


def _supports_packing(backbone: nnx.Module) -> bool:
    """Return False with stochastic depth, which samples per view, or a custom module, which packing would bypass."""
    return all(
        module.rate == 0
        if isinstance(module, nnx.Dropout)
        else isinstance(module, nnx.List) or type(module).__module__.startswith("msrnet_jax.models.")
        for _, module in nnx.iter_modules(backbone)
    )


def _apply_blocks(modules: Any, x: Array, shapes: PackedShapes) -> Array:
    blocks, norm = modules
    for block in blocks:
        x = _apply_block(block, x, shapes)
    return norm(x)


@recomputable
def _apply_block(block: Any, x: Array, shapes: PackedShapes) -> Array:
    return block.apply_branches(
        x, partial(_apply_attention, block.attention, shapes), partial(_apply_mlp, block.mlp, shapes)
    )


def _apply_attention(attention: Any, shapes: PackedShapes, x: Array) -> Array:
    reduced, reduced_shapes = _reduce_views(attention.reduce, shapes, x) if attention.reduce else (x, shapes)
    queries, key_values = shapes.unpack(attention.query(x)), reduced_shapes.unpack(attention.key_value(reduced))
    return attention.output(pack_views(list(map(attention.attend, queries, key_values))))


def _reduce_views(reduce: Any, shapes: PackedShapes, x: Array) -> tuple[Array, PackedShapes]:
    """Apply the spatial reduction's strided convolution to all views as one matmul."""
    if len(shapes.sizes) == 1:
        reduced = reduce(x)
        return reduced, PackedShapes.from_arrays([reduced])
    patches = [extract_patches(view, reduce.conv.stride) for view in shapes.unpack(x)]
    kernel, bias = reduce.conv.kernel[...].astype(x.dtype), reduce.conv.bias[...].astype(x.dtype)
    convolved = ops.matmul(pack_views(patches), kernel.reshape(-1, x.shape[-1])) + bias
    return reduce.norm(convolved), PackedShapes.from_arrays(patches)


def _apply_mlp(mlp: Any, shapes: PackedShapes, x: Array) -> Array:
    if weights := get_fusable_weights(mlp.expand, mlp.depthwise, mlp.project):
        return ops.convolutional_mlp(x, ops.MLPWeights(*weights), shapes)
    return pack_views([mlp(view) for view in shapes.unpack(x)])
