"""Tests of the modules as standalone Flax modules, and of behavior that the recorded tensors do not cover."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

from helpers import compute_array_error, to_nchw, to_nhwc
from msrnet_jax.config import resolve_config
from msrnet_jax.config.build import get_abstract_model
from msrnet_jax.models import AgentAttention, TopKAttention, initializers, normalise
from msrnet_jax.models.abstract import AbstractModel, get_weights
from msrnet_jax.models.atdmnet.topk_attention import _compute_ranks
from msrnet_jax.models.layers import BatchNorm, stochastic_depth
from msrnet_jax.models.msrnet.network import Decoder
from reference import make_seeded_weights

RNG = np.random.default_rng(0)


def test_batch_norm_matches_pytorch_with_large_mean():
    x = 1000 + RNG.standard_normal((2, 2, 1, 3), np.float32)
    batch_norm = BatchNorm(3)
    torch_batch_norm = torch.nn.BatchNorm2d(3).double()
    expected = torch_batch_norm(torch.tensor(to_nchw(x)).double()).detach()
    np.testing.assert_allclose(batch_norm(x), to_nhwc(expected), atol=1e-3)
    np.testing.assert_allclose(batch_norm.mean[...], torch_batch_norm.running_mean, rtol=1e-6)
    np.testing.assert_allclose(batch_norm.var[...], torch_batch_norm.running_var, rtol=1e-5)


def test_batch_norm_rejects_one_value_per_channel():
    with pytest.raises(ValueError, match=r"BatchNorm.*(two|2) (images|values)"):
        BatchNorm(3)(jnp.ones((1, 1, 1, 3)))


@pytest.mark.parametrize(
    ("initializer", "shape", "expected_stddev"),
    [
        (initializers.init_pytorch_default, (3, 3, 16, 64), (3 * 144) ** -0.5),
        (initializers.init_small_normal, (64, 128), 0.02),
        (initializers.init_he_fan_out, (3, 3, 16, 64), (2 / 576) ** 0.5),
        (initializers.init_he_fan_out, (3, 3, 1, 1024), (2 / 9) ** 0.5),
    ],
)
def test_initializer_matches_pytorch_distribution(initializer, shape, expected_stddev):
    kernel, _ = initializer(nnx.Rngs(0), shape)
    assert np.std(kernel) == pytest.approx(expected_stddev, rel=0.03)
    assert abs(np.mean(kernel)) < 0.05 * expected_stddev


def test_stochastic_depth_drops_entire_images_reproducibly():
    abstract = AbstractModel(lambda rngs: stochastic_depth(0.5, rngs))
    first, same_seed, other_seed = (
        abstract.bind({}, jax.random.key(seed))(jnp.ones((64, 2, 2, 3))) for seed in (0, 0, 1)
    )
    assert set(np.asarray(first).mean((1, 2, 3))) == {0, 2}
    assert np.array_equal(first, same_seed)
    assert not np.array_equal(first, other_seed)


@pytest.mark.parametrize(
    ("decoding", "expected_finest"),
    [("progressive", 111), ("recursive_feedback", 211), ("dense_progressive", 321), ("dense_recursive_feedback", 421)],
)
def test_decoding_selects_feedback_feature_maps(decoding, expected_finest):
    decoder = AbstractModel(lambda rngs: Decoder(3, 8, decoding, rngs=rngs)).module
    decoder.units = nnx.List([lambda x: x] * 3)
    decoded = decoder([jnp.full((1, side, side, 1), value) for side, value in ((4, 1.0), (2, 10.0), (1, 100.0))])
    np.testing.assert_allclose(decoded[0], expected_finest)


@pytest.mark.parametrize(("agents", "expected_grid"), [(8, (2, 4)), (32, (4, 8))])
def test_attention_modules_are_differentiable_standalone_at_any_size(agents, expected_grid):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(AgentAttention(16, (8, 8), agents=agents, rngs=rngs), TopKAttention(16, rngs=rngs))
    gradients = nnx.jit(nnx.grad(lambda model, x: jnp.square(model(x)).sum()))(model, RNG.random((1, 9, 12, 16)))
    assert model.layers[0].agent_grid == expected_grid
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradients))


def test_topk_attention_keeps_exactly_k_and_has_finite_gradient_at_zero():
    assert _compute_ranks(jnp.array([1.0, 3, 1, 1])).tolist() == [1, 0, 2, 3]
    module = TopKAttention(90, heads=1, ratios=(0.7, 2 / 3, 0.001), bias=False, rngs=nnx.Rngs(0))
    assert module.k_values == (63, 60, 1)
    assert np.isfinite(jax.jit(jax.grad(lambda x: module(x).sum()))(jnp.zeros((1, 2, 2, 90)))).all()


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["msrnet_pvt_v2_nano", "atdmnet_pvt_v2_nano"])
def test_bfloat16_propagates_through_model_and_is_close_to_float32(preset):
    config = resolve_config(preset, {"image_size": 64, "model.width": 16, "model.drop_path": 0.0})
    views = [RNG.integers(256, size=(2, *shape, 3), dtype=np.uint8) for shape in config.views.shapes]

    def run_model(weights, views, dtype):
        model = get_abstract_model(config.model).bind(weights)
        model.eval()
        return model([normalise(view, dtype) for view in views])

    float32_outputs, bfloat16_outputs = (
        jax.jit(run_model, static_argnums=2)(make_seeded_weights(config), views, dtype)
        for dtype in ("float32", "bfloat16")
    )
    feature_maps = bfloat16_outputs.features + bfloat16_outputs.fused + bfloat16_outputs.decoded
    assert {x.dtype.name for x in feature_maps} == {"bfloat16"}
    assert bfloat16_outputs.logits[0].dtype == jnp.float32
    assert 0 < compute_array_error(bfloat16_outputs.logits[0], float32_outputs.logits[0]) < 0.1


@pytest.mark.parametrize(
    ("scales", "size"),
    [
        ((1.7, 1.0, 1.5), (96, 64)),
        ((0.75, 1.0, 0.5), (64, 160)),
        ((1,), (32, 64)),
        ((1, 2), (64, 32)),
        ((2, 1), (32, 32)),
    ],
)
def test_logits_have_image_size_for_any_scales(scales, size):
    config = resolve_config("msrnet_pvt_v2_nano", {"image_size": size, "model.scales": scales})
    abstract = get_abstract_model(config.model)
    views = [jax.ShapeDtypeStruct((2, *shape, 3), jnp.float32) for shape in config.views.shapes]
    outputs = jax.eval_shape(lambda weights, views: abstract.bind(weights)(views), get_weights(abstract.module), views)
    assert outputs.logits[0].shape == (2, *size, 1)
