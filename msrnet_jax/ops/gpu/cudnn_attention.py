"""cuDNN's fused attention."""

import jax
import jax.numpy as jnp
from jax import Array

from msrnet_jax.ops.dispatch import get_target

MAX_SPLIT_HEADS = 16
MIN_QUERIES_PER_HEAD = 1152


def is_supported(query: Array, key: Array, value: Array, bias: Array | None) -> bool:
    return bias is None and query.dtype.itemsize == 2 and query.shape[-1] % 8 == 0 and get_target().has_cudnn_attention


def attention(query: Array, key: Array, value: Array, bias: None) -> Array:
    """Split a long query sequence into extra heads, each with a copy of the keys and values.

    cuDNN's backward pass runs one thread block per head and block of keys. PVTv2's first stages have one or two heads
    and few keys, which would leave most of the GPU idle.
    """
    batch_size, num_queries, num_heads, head_dim = query.shape
    max_split_count = min(MAX_SPLIT_HEADS // num_heads, num_queries // max(MIN_QUERIES_PER_HEAD, key.shape[1]))
    split_count = max((n for n in range(2, max_split_count + 1) if num_queries % (2 * n) == 0), default=1)
    key, value = (jnp.tile(x, (1, 1, split_count, 1)) for x in (key, value))
    return _attend_padded(query.reshape(batch_size, -1, split_count * num_heads, head_dim), key, value).reshape(
        query.shape
    )


def _attend_padded(query: Array, key: Array, value: Array) -> Array:
    """Pad odd sequence lengths and mask the padding, because cuDNN's backward pass can reject them."""
    batch_size, num_queries, num_keys = query.shape[0], query.shape[1], key.shape[1]
    if num_queries % 2 == 0 and num_keys % 2 == 0:
        return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")
    query, key, value = (jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in (query, key, value))
    key_lengths = jnp.full(batch_size, num_keys, jnp.int32)
    output = jax.nn.dot_product_attention(query, key, value, key_value_seq_lengths=key_lengths, implementation="cudnn")
    return output[:, :num_queries]
