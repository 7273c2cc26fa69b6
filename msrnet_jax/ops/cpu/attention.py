"""Attention as a loop over a few heads at a time, whose scores stay in the CPU cache and are never stored."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax

from msrnet_jax.ops import reference
from msrnet_jax.ops.cpu.barrier import fusion_barrier
from msrnet_jax.ops.cpu.bfloat16 import from_bits, round_to_bits, round_to_dtype, to_bits
from msrnet_jax.ops.cpu.matmul import compute_linear_grads, matmul_to_float32
from msrnet_jax.ops.dispatch import get_target

MIN_SCORES_FOR_LOOP = 2**15
MAX_SCORES_PER_ITERATION = 2**21

HeadArrays = tuple[Array, ...]
"""Arrays of shape (batch * num_heads, tokens, head_dim), with bfloat16 as bit patterns."""


def attention(query: Array, key: Array, value: Array, bias: Array | None) -> Array:
    """Loop over the heads where that is faster, and otherwise run the reference without rematerialization."""
    if bias is not None:
        return reference.attention(query, key, value, bias)
    num_queries, num_keys = query.shape[1], key.shape[1]
    # In float32 a loop over few keys gains nothing. On several devices it would gather the batch.
    is_loop_faster = query.dtype == jnp.bfloat16 or num_keys >= num_queries
    if not is_loop_faster or get_target().device_count > 1 or num_queries * num_keys < MIN_SCORES_FOR_LOOP:
        return fusion_barrier(reference.attention(fusion_barrier(query), key, value))

    # If one head has too many scores, its queries are split into chunks along the batch axis.
    chunk_count = math.gcd(num_queries, 2 ** (num_queries * num_keys // MAX_SCORES_PER_ITERATION).bit_length())
    key, value = (jnp.repeat(x, chunk_count, axis=0) for x in (key * key.shape[-1] ** -0.5, value))
    return _attend_by_head(query.reshape(len(query) * chunk_count, -1, *query.shape[2:]), key, value).reshape(
        query.shape
    )


@jax.custom_vjp
def _attend_by_head(query: Array, key: Array, value: Array) -> Array:
    return _forward(query, key, value)[0]


def _forward(query: Array, key: Array, value: Array) -> tuple[Array, HeadArrays]:
    heads = _split_heads(query, key, value)
    output, log_sum_exp = _map_heads(_forward_head, heads)
    return _merge_heads(output, like=query), (*heads, output, log_sum_exp)


def _backward(residuals: HeadArrays, output_grad: Array) -> tuple[Array, ...]:
    grads = _map_heads(_backward_head, (*residuals, *_split_heads(output_grad)))
    return tuple(_merge_heads(grad, like=output_grad) for grad in grads)


_attend_by_head.defvjp(_forward, _backward)


def _forward_head(inputs: HeadArrays) -> tuple[Array, Array]:
    """Return one head's output, and the log-sum-exp of each query's scores."""
    query, key, value = map(from_bits, inputs)
    scores = matmul_to_float32(query, key, transpose_matrix=True)
    max_score = scores.max(-1, keepdims=True)
    weights = round_to_dtype(jnp.exp(scores - max_score), value.dtype)
    weight_sum = weights.sum(-1, jnp.float32, keepdims=True)
    return round_to_bits(matmul_to_float32(weights, value) / weight_sum, value.dtype), max_score + jnp.log(weight_sum)


def _backward_head(inputs: HeadArrays) -> HeadArrays:
    """Return the gradients of one head's query, key and value."""
    query, key, value, output, log_sum_exp, output_grad = map(from_bits, inputs)
    weights = round_to_dtype(jnp.exp(matmul_to_float32(query, key, transpose_matrix=True) - log_sum_exp), value.dtype)
    mean_weights_grad = (output_grad.astype(jnp.float32) * output).sum(-1, keepdims=True)
    weights_grad = matmul_to_float32(output_grad, value, transpose_matrix=True)
    scores_grad = round_to_dtype(weights * (weights_grad - mean_weights_grad), value.dtype)
    key_grad = fusion_barrier(compute_linear_grads(query, scores_grad)[0].T)
    value_grad = fusion_barrier(compute_linear_grads(output_grad, weights)[0].T)
    return tuple(round_to_bits(x, value.dtype) for x in (matmul_to_float32(scores_grad, key), key_grad, value_grad))


def _map_heads(function: Callable[[HeadArrays], Any], heads: HeadArrays) -> Any:
    """Apply `function` to each head. Small heads are batched, which keeps several cores busy."""
    query, key = heads[:2]
    max_batch_size = max(MAX_SCORES_PER_ITERATION // (query.shape[1] * key.shape[1]), 1)
    batch_size = max(n for n in range(1, max_batch_size + 1) if len(query) % n == 0)
    return lax.map(function, heads, batch_size=batch_size if batch_size > 1 else None)


def _split_heads(*arrays: Array) -> HeadArrays:
    return tuple(rearrange(to_bits(x), "b t n d -> (b n) t d") for x in arrays)


def _merge_heads(heads: Array, like: Array) -> Array:
    return from_bits(heads.reshape(-1, like.shape[2], *heads.shape[1:]).swapaxes(1, 2))
