"""The fused MLP and LayerNorm against their references. On a CPU, the Pallas kernels run in the interpreter."""

import math
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu

from gradients import assert_relative_errors_below, compute_outputs_and_grads, make_normal
from helpers import ROOT
from msrnet_jax import ops
from msrnet_jax.ops.arguments import PackedShapes, pack_views
from msrnet_jax.ops.gpu import depthwise_gelu, layer_norm
from msrnet_jax.ops.precision import REFERENCE, Numerics


def make_mlp_weights(features, hidden_features):
    rng = np.random.default_rng(0)
    shapes = (features, hidden_features), (3, 3, 1, hidden_features), (hidden_features, features)
    weights = []
    for shape, divisor in zip(shapes, (3, 3, math.sqrt(hidden_features)), strict=True):
        weights += [rng.standard_normal(shape, np.float32) / divisor, rng.standard_normal(shape[-1], np.float32)]
    return ops.MLPWeights(*weights)


@pytest.mark.parametrize(
    ("sizes", "hidden_features", "dtype", "tolerance"),
    [
        ([(7, 9), (51, 3), (1, 13)], 24, "float32", 2e-6),  # A partial strip, two strips down, and three across.
        pytest.param([(5, 7)], 512, "bfloat16", 1e-2, marks=pytest.mark.slow),  # Two channel slices.
        pytest.param([(1, 1), (6, 6), (97, 2)], 7, "float32", 2e-6, marks=pytest.mark.sweep),
    ],
)
@pytest.mark.parametrize("reference_switches", [(), ("mlp",)], ids=["pallas", "cpu"])
def test_fused_mlp_matches_reference(sizes, hidden_features, dtype, tolerance, reference_switches):
    views = [make_normal(2, *size, 8).astype(dtype) for size in sizes]
    x, weights = pack_views(views), make_mlp_weights(8, hidden_features)

    def apply_mlp(x, weights):
        return ops.convolutional_mlp(x, weights, PackedShapes.from_arrays(views))

    actual = compute_outputs_and_grads(apply_mlp, x, weights, numerics=Numerics(jnp.dtype(dtype), reference_switches))
    expected = compute_outputs_and_grads(apply_mlp, x.astype("float32"), weights, numerics=REFERENCE)
    assert_relative_errors_below(actual, expected, tolerance)


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"), [((2, 7, 11, 320), "float32", 2e-6), ((1, 3, 1, 8), "bfloat16", 1e-2)]
)
def test_fused_layer_norm_matches_reference(shape, dtype, tolerance):
    x, weights = (3 + make_normal(*shape)).astype(dtype), make_normal(2, shape[-1])

    def add_normalized(x, weights):
        x, normalized = ops.layer_norm(x, *weights, 1e-6)
        return x + normalized[::-1, ::-1]

    actual = compute_outputs_and_grads(add_normalized, x, weights, numerics=Numerics(jnp.dtype(dtype), ()))
    expected = compute_outputs_and_grads(add_normalized, x.astype("float32"), weights, numerics=REFERENCE)
    assert_relative_errors_below(actual, expected, tolerance)


def test_forced_kernels_lower_to_references_on_tpu():
    def apply_both(x, weights):
        return ops.convolutional_mlp(ops.layer_norm(x, weights.project_bias, weights.project_bias, 1e-6)[1], weights)

    with Numerics(reference_switches=()).activate():
        traced = jax.jit(apply_both).trace(make_normal(1, 2, 2, 32), make_mlp_weights(32, 128))
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
        assert "custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_mlp_kernel_uses_only_the_unbounded_grid_axis(monkeypatch):
    """CUDA limits the other axes to 65,535 blocks, which 512 images of size 384 exceed."""
    grids, make_kernel = [], mosaic_gpu.kernel

    def record_grid(*arguments, grid, **options):
        grids.append(grid)
        return make_kernel(*arguments, grid=grid, **options)

    monkeypatch.setattr(mosaic_gpu, "kernel", record_grid)
    x, shapes = jax.ShapeDtypeStruct((512, 192, 192, 512), jnp.bfloat16), PackedShapes(((192, 192),))
    jax.eval_shape(depthwise_gelu.depthwise_gelu, x, make_normal(3, 3, 1, 512), make_normal(512), shapes)
    assert grids == [(2 * 65536,)]


@pytest.mark.sweep
def test_kernels_match_in_mosaic_simulator(monkeypatch):
    """The simulator runs the GPU code path. It rejects out-of-bounds reads, and leaves NaN in unwritten outputs."""
    shapes = PackedShapes(((2, 7), (1, 3)))
    x, output_grad = make_normal(2, 1, 1, 17, 128)
    kernel, (scale, bias) = make_normal(3, 3, 1, 128), make_normal(2, 128)

    def run_kernels():
        return jax.tree.leaves(
            [
                layer_norm._launch(1e-6, scale, bias, x),
                layer_norm._launch(1e-6, scale, bias, x, x, output_grad),
                depthwise_gelu.depthwise_gelu(x, kernel, bias, shapes),
                depthwise_gelu.depthwise_gelu_backward(x, kernel, bias, output_grad, shapes),
            ]
        )

    expected = run_kernels()
    monkeypatch.setattr("jax.lax.platform_dependent", lambda *inputs, cpu, default: default(*inputs))
    with mosaic_gpu.force_gpu_interpret_mode():
        assert_relative_errors_below(run_kernels(), expected, 1e-6)


@pytest.mark.sweep
def test_kernel_gradients_match_on_two_devices():
    command = [sys.executable, ROOT / "tests/support/print_sharded_kernel_error.py"]
    assert 0 < float(subprocess.check_output(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"})) < 1e-5
