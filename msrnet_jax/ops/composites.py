"""The reference implementations of the fused ops, written as sequences of other ops.

Each inner op follows its own switch. With every switch on its reference, only the code of `reference.py` runs.
"""

from jax import Array

from msrnet_jax.ops.api import broadcast_and_cast, depthwise_convolve, gelu, matmul, standardize
from msrnet_jax.ops.arguments import MLPWeights, PackedShapes, pack_views
from msrnet_jax.ops.dispatch import get_implementation


def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> tuple[Array, Array]:
    return x, standardize(x, scale, bias, (x.ndim - 1,), epsilon)[0]


def packed_mlp(x: Array, weights: MLPWeights, shapes: PackedShapes) -> Array:
    """Apply `single_view_mlp` to each view that is packed in `x`."""
    return pack_views([get_implementation("single_view_mlp")(view, weights) for view in shapes.unpack(x)])


def single_view_mlp(x: Array, weights: MLPWeights) -> Array:
    """Apply PVTv2's MLP to one NHWC feature map. The caller adds `weights.project_bias`."""
    hidden = matmul(x, weights.expand_kernel.astype(x.dtype))
    hidden += broadcast_and_cast(weights.expand_bias, hidden)
    hidden = depthwise_convolve(hidden, weights.depthwise_kernel.astype(x.dtype), stride=1, padding=(1, 1))
    hidden += broadcast_and_cast(weights.depthwise_bias, hidden)
    return matmul(gelu(hidden), weights.project_kernel.astype(x.dtype))
