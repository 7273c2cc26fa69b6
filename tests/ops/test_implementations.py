"""The optimized implementations against the references, in outputs and gradients, and the CPU workarounds."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradients import assert_relative_errors_below, compute_outputs_and_grads, make_normal
from msrnet_jax import ops
from msrnet_jax.ops import reference
from msrnet_jax.ops.cpu.barrier import fusion_barrier
from msrnet_jax.ops.cpu.bfloat16 import round_to_dtype
from msrnet_jax.ops.gpu import cudnn_attention
from msrnet_jax.ops.precision import REFERENCE


def assert_matches_reference(function, *inputs, expected_function=None):
    actual = compute_outputs_and_grads(function, *inputs)
    expected = compute_outputs_and_grads(expected_function or function, *inputs, numerics=REFERENCE)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("size", [(9, 6), (1, 2)])
def test_3x3_convolution(size):
    convolve = partial(ops.convolve, stride=1, padding=(1, 1))
    assert_matches_reference(convolve, make_normal(2, *size, 4), make_normal(3, 3, 4, 5))


@pytest.mark.parametrize("out_features", [2, 8])
def test_matmul(out_features):
    assert_matches_reference(
        ops.matmul, make_normal(2, 3, 5, 8), make_normal(8, out_features), expected_function=jnp.matmul
    )


@pytest.mark.parametrize("height", [7, 8, 10])
@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(3, 1, (1, 1)), (5, 1, (2, 2)), (3, 2, (0, 1)), (5, 2, (1, 2))]
)
def test_depthwise_convolution(height, size, stride, padding):
    convolve = partial(ops.depthwise_convolve, stride=stride, padding=padding)
    assert_matches_reference(convolve, make_normal(2, height, 6, 4), make_normal(size, size, 1, 4))


@pytest.mark.parametrize("axes", [(3,), (0, 1, 2)])
def test_standardize(axes):
    inputs = make_normal(2, 3, 4, 5), make_normal(5), make_normal(5) + 1
    assert_matches_reference(lambda *inputs: ops.standardize(*inputs, axes, 1e-5), *inputs)


@pytest.mark.parametrize(("num_queries", "num_keys"), [(9, 5), (131, 257)])
def test_attention_matches_jax_dot_product_attention(num_queries, num_keys):
    inputs = make_normal(2, num_queries, 3, 8), *make_normal(2, 2, num_keys, 3, 8)
    assert_matches_reference(ops.attention, *inputs, expected_function=jax.nn.dot_product_attention)


@pytest.mark.parametrize(
    ("num_queries", "num_keys", "expected_heads"), [(9, 5, 2), (8, 5, 2), (9, 4, 2), (8, 4, 2), (48, 5, 16), (12, 4, 6)]
)
def test_cudnn_padding_and_head_splitting_preserve_attention(num_queries, num_keys, expected_heads, monkeypatch):
    """XLA's implementation replaces cuDNN's behind the same interface."""
    dot_product_attention = jax.nn.dot_product_attention

    def mock_cudnn(query, key, value, implementation, **lengths):
        assert implementation == "cudnn"
        assert query.shape[2] == expected_heads
        assert query.shape[1] % 2 == 0
        assert key.shape[1] % 2 == 0
        return dot_product_attention(query, key, value, **lengths)

    monkeypatch.setattr(jax.nn, "dot_product_attention", mock_cudnn)
    monkeypatch.setattr(cudnn_attention, "MIN_QUERIES_PER_HEAD", 4 if expected_heads > 2 else 16)
    inputs = make_normal(2, num_queries, 2, 8), *make_normal(2, 2, num_keys, 2, 8)
    assert_matches_reference(
        partial(cudnn_attention.attention, bias=None), *inputs, expected_function=reference.attention
    )


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_accelerator_attention_recomputes_scores(platform, has_bias):
    """The exponential is computed a second time, behind a barrier that prevents XLA from merging the two."""
    x = np.zeros((1, 8, 1, 4), np.float32)
    bias = np.zeros((1, 1, 8, 8), np.float32) if has_bias else None
    traced = jax.jit(jax.value_and_grad(lambda *x: ops.attention(*x, bias).sum(), (0, 1, 2))).trace(x, x, x)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count("stablehlo.exponential") == 2
    assert "optimization_barrier" in text


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (ops.attention, [(1, 4098, 2, 8), (1, 513, 2, 8), (1, 513, 2, 8)]),  # Two chunks of queries.
        (ops.attention, [(2, 190, 3, 8)] * 3),  # Several heads per iteration.
        (ops.gelu, [(30, 8)]),
        (ops.matmul, [(2, 30, 8), (8, 5)]),
        (ops.matmul, [(2, 30, 5), (5, 8)]),
        (partial(ops.convolve, stride=1, padding=(1, 1)), [(2, 9, 6, 4), (3, 3, 4, 5)]),
        (partial(ops.resize, size=(14, 4)), [(2, 7, 6, 16)]),
        (lambda x, bias: x + ops.broadcast_and_cast(bias.astype("float32"), x), [(4, 150, 150, 3), (3,)]),
    ],
)
def test_bfloat16_differs_from_float32_only_by_rounding(function, shapes):
    inputs = [make_normal(index + 1, *shape)[0].astype(jnp.bfloat16) for index, shape in enumerate(shapes)]
    expected = compute_outputs_and_grads(function, *(x.astype("float32") for x in inputs), numerics=REFERENCE)
    assert_relative_errors_below(compute_outputs_and_grads(function, *inputs), expected, 8e-3)


def test_bfloat16_rounding_matches_xla_except_for_ties():
    finite = make_normal(1000) * 10.0 ** np.arange(-20, 20, 0.04)
    cuda_nans = np.uint32([0x7FFFFFFF, 0xFFFFFFFF]).view("float32")
    x = np.append(np.append(finite, [0, np.inf, -np.inf, np.nan, 3.4e38]).astype("float32"), cuda_nans)
    actual = round_to_dtype(jnp.asarray(x), jnp.bfloat16)
    np.testing.assert_array_equal(actual.astype("float32"), x.astype(jnp.bfloat16).astype("float32"))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_fusion_barrier_preserves_values_and_gradients(dtype):
    x = jnp.asarray(make_normal(4, 5), dtype)
    assert np.array_equal(jax.jit(fusion_barrier)(x), x)
    assert np.array_equal(jax.jit(lambda x: jax.vjp(fusion_barrier, x)[1](x)[0])(x), x)


def test_fusion_barrier_survives_cpu_compilation_and_is_absent_on_gpus():
    traced = jax.jit(lambda x: fusion_barrier(x * x).sum(-1)).trace(make_normal(64, 64))
    with jax.default_device(jax.devices("cpu")[0]):
        assert "reduce-precision" in traced.lower().compile().as_text()
    assert "reduce_precision" not in traced.lower(lowering_platforms=("cuda",)).as_text()
