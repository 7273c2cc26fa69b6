"""PVTv2's MLP around the fused depthwise and GELU kernel. It stores one hidden activation instead of three."""

from functools import partial
from typing import Any

import jax
from jax import Array

from msrnet_jax.ops.api import matmul
from msrnet_jax.ops.arguments import MLPWeights, PackedShapes
from msrnet_jax.ops.gpu.depthwise_gelu import depthwise_gelu, depthwise_gelu_backward


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def packed_mlp(x: Array, weights: MLPWeights, shapes: PackedShapes) -> Array:
    return _forward(x, weights, shapes)[0]


def _forward(x: Array, weights: MLPWeights, shapes: PackedShapes) -> tuple[Array, Any]:
    expand_kernel, project_kernel = weights.expand_kernel.astype(x.dtype), weights.project_kernel.astype(x.dtype)
    hidden = matmul(x, expand_kernel) + weights.expand_bias.astype(x.dtype)
    activated = depthwise_gelu(hidden, weights.depthwise_kernel, weights.depthwise_bias, shapes)
    return matmul(activated, project_kernel), (x, hidden, weights, expand_kernel, project_kernel)


def _backward(shapes: PackedShapes, residuals: Any, output_grad: Array) -> tuple[Array, Any]:
    x, hidden, weights, expand_kernel, project_kernel = residuals
    activated_grad = matmul(output_grad, project_kernel.T)
    activated, grads = depthwise_gelu_backward(
        hidden, weights.depthwise_kernel, weights.depthwise_bias, activated_grad, shapes
    )
    x_grad, expand_kernel_grad = jax.vjp(matmul, x, expand_kernel)[1](grads.x)
    _, project_kernel_grad = jax.vjp(matmul, activated, project_kernel)[1](output_grad)
    return x_grad, weights._replace(
        expand_kernel=expand_kernel_grad.astype(weights.expand_kernel.dtype),
        expand_bias=grads.x_bias,
        depthwise_kernel=grads.kernel,
        depthwise_bias=grads.bias,
        project_kernel=project_kernel_grad.astype(weights.project_kernel.dtype),
        project_bias=None,  # The caller adds this bias.
    )


packed_mlp.defvjp(_forward, _backward)
