"""LayerNorm as two Pallas kernels. The backward kernel also adds the residual's gradient; XLA needs four passes.

Each token stays within one warp, so its sums need no shared memory. On a GPU, the number of features must be a
multiple of 32.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

from msrnet_jax.ops.gpu.pallas import THREADS_PER_WARP, WARPS_PER_BLOCK, KernelContext, launch_kernel, map_batch_shards

MAX_VECTOR_SIZE = 4
ELEMENTS_PER_TILE = 2048
"""A tile is the rows of tokens that a thread block loads together."""
MAX_BACKWARD_TILES_PER_BLOCK = 8
"""Each block writes partial parameter gradients, so fewer and larger blocks write less."""

ThreeArrays = tuple[Array, Array, Array]


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> tuple[Array, Array]:
    return _forward(x, scale, bias, epsilon)[0]


def _forward(x: Array, scale: Array, bias: Array, epsilon: float) -> tuple[tuple[Array, Array], ThreeArrays]:
    (y,) = map_batch_shards(partial(_launch, epsilon), [scale, bias], [x])
    return (x, y), (x, scale, bias)


@partial(jax.jit, static_argnums=0)
def _backward(epsilon: float, residuals: ThreeArrays, output_grads: tuple[Array, Array]) -> ThreeArrays:
    x, scale, bias = residuals
    x_grad, partial_grads = map_batch_shards(partial(_launch, epsilon), [scale, bias], [x, *output_grads])
    scale_grad, bias_grad = partial_grads.sum(0)
    return x_grad, scale_grad, bias_grad


layer_norm.defvjp(_forward, _backward)


def _forward_kernel(
    epsilon: float, context: KernelContext, scale_ref: Any, bias_ref: Any, x_ref: Any, y_ref: Any
) -> None:
    block = context.block_index
    scale, bias = _load_parameter(context, scale_ref, x_ref), _load_parameter(context, bias_ref, x_ref)
    for row, x in enumerate([context.load(x_ref.at[block, 0, row]) for row in range(x_ref.shape[2])]):
        y_ref[block, 0, row] = (_normalize_tokens(context, x, epsilon)[0] * scale + bias).astype(y_ref.dtype)


def _backward_kernel(epsilon: float, context: KernelContext, *refs: Any) -> None:
    scale_ref, _, x_ref, residual_grad_ref, y_grad_ref, x_grad_ref, partial_grads_ref = refs
    block, mean = context.block_index, partial(_mean_features, context)
    scale = _load_parameter(context, scale_ref, x_ref)

    def process_tile(tile: Array, parameter_grads: tuple[Array, Array]) -> tuple[Array, Array]:
        scale_grad, bias_grad = parameter_grads
        input_refs = (x_ref, residual_grad_ref, y_grad_ref)
        rows = [[context.load(ref.at[block, tile, row]) for ref in input_refs] for row in range(x_ref.shape[2])]
        for row, (x, residual_grad, y_grad) in enumerate(rows):
            normalized, inverse_std = _normalize_tokens(context, x, epsilon)
            normalized_grad = y_grad * scale
            x_grad = (
                normalized_grad - mean(normalized_grad) - normalized * mean(normalized_grad * normalized)
            ) * inverse_std
            x_grad_ref[block, tile, row] = (residual_grad + x_grad).astype(x_grad_ref.dtype)
            scale_grad, bias_grad = scale_grad + y_grad * normalized, bias_grad + y_grad
        return scale_grad, bias_grad

    # Multiplying by 0 gives zeros that have the layout of `scale`.
    for index, grad in enumerate(lax.fori_loop(0, x_ref.shape[1], process_tile, (0 * scale, 0 * scale))):
        partial_grads_ref[block, index] = grad.sum(0)


def _normalize_tokens(context: KernelContext, x: Array, epsilon: float) -> tuple[Array, Array]:
    """Return the normalized tokens, and the reciprocal of their standard deviations."""
    centered = x - _mean_features(context, x)
    inverse_std = lax.rsqrt(_mean_features(context, centered * centered) + epsilon)
    return centered * inverse_std, inverse_std


def _mean_features(context: KernelContext, x: Array) -> Array:
    return context.broadcast(x.sum(1) * (1 / x.shape[1]), x.shape, (0,))


def _load_parameter(context: KernelContext, parameter_ref: Any, x_ref: Any) -> Array:
    return context.broadcast(context.load(parameter_ref), x_ref.shape[-2:], (1,))


def _make_row_layout(num_features: int) -> tuple[int, Any]:
    """Return the tokens per row, and their layout. Narrow tokens share a warp, so that loads stay vectorized."""
    threads_per_token = math.gcd(
        num_features // 2, THREADS_PER_WARP, 2 ** (num_features // (4 * MAX_VECTOR_SIZE)).bit_length()
    )
    vector_size = math.gcd(num_features // threads_per_token, MAX_VECTOR_SIZE)
    tokens_per_warp = THREADS_PER_WARP // threads_per_token
    warp_tile = (tokens_per_warp, threads_per_token * vector_size)
    block_tile = (WARPS_PER_BLOCK * tokens_per_warp, threads_per_token * vector_size)
    if tokens_per_warp == 1:
        layout = mosaic_gpu.Layout.TILED(mosaic_gpu.Tiling((block_tile, (vector_size,))), (-3,), (-2,), -1)
    else:
        layout = mosaic_gpu.Layout.TILED(
            mosaic_gpu.Tiling((block_tile, warp_tile, (vector_size,))), (-5,), (-3, -2), -1
        )
    return block_tile[0], layout


def _launch(epsilon: float, scale: Array, bias: Array, x: Array, *output_grads: Array) -> Sequence[Array]:
    """Run the forward kernel or, given `output_grads`, the backward kernel."""
    num_features = len(scale)
    token_count = x.size // num_features
    tokens_per_row, layout = _make_row_layout(num_features)
    row_count = pl.cdiv(token_count, tokens_per_row)
    rows_per_tile = math.gcd(
        row_count, 2 ** max(0, round(math.log2(ELEMENTS_PER_TILE / tokens_per_row / num_features)))
    )
    tiles_per_block = math.gcd(row_count // rows_per_tile, MAX_BACKWARD_TILES_PER_BLOCK) if output_grads else 1
    block_count = row_count // rows_per_tile // tiles_per_block
    shape = (block_count, tiles_per_block, rows_per_tile, tokens_per_row, num_features)

    padding = ((0, -token_count % tokens_per_row), (0, 0))
    tiled = [jnp.pad(array.reshape(-1, num_features), padding).reshape(shape) for array in (x, *output_grads)]
    outputs = [jax.ShapeDtypeStruct(shape, x.dtype)]
    if output_grads:
        outputs.append(jax.ShapeDtypeStruct((block_count, 2, num_features), jnp.float32))
    kernel = partial(_backward_kernel if output_grads else _forward_kernel, epsilon)
    result, *partial_grads = launch_kernel(
        kernel, block_count, {2: layout, 1: layout.reduce(0)}, [scale, bias, *tiled], outputs
    )
    return [result.reshape(-1, num_features)[:token_count].reshape(x.shape), *partial_grads]
