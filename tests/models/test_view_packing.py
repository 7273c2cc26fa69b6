"""PVTv2 on packed views against PVTv2 on each view."""

import jax
import numpy as np
import pytest
from flax import nnx

from gradients import assert_relative_errors_below, compute_outputs_and_grads, make_normal
from msrnet_jax.models.backbones.pvt_v2 import ConvolutionalMLP, PVTv2, PVTv2Config
from msrnet_jax.models.lora import add_lora
from msrnet_jax.ops.dispatch import record_calls
from msrnet_jax.ops.precision import Numerics

CONFIG = PVTv2Config((2, 1), (8, 16), (2, 2), (1, 2), (2, 1))
PACKED = Numerics(reference_switches=("layer_norm", "mlp"))
VIEWS = [make_normal(2, 16, 16, 3), make_normal(2, 20, 12, 3)]  # The reduction does not divide the second view.


class NegatedMLP(ConvolutionalMLP):
    def __call__(self, x):
        return -super().__call__(x)


def is_packed(model):
    with PACKED.activate(), record_calls() as calls:
        nnx.eval_shape(lambda model: model.encode_views(VIEWS), model)
    return any(name == "map_views" for name, _ in calls)


@pytest.mark.parametrize("has_lora", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_packed_views_match_separate_views(has_lora):
    model, rng = PVTv2(CONFIG, rngs=nnx.Rngs(0)), np.random.default_rng(0)
    if has_lora:
        add_lora([model], 2, nnx.Rngs(1))
    model = jax.tree.map(lambda x: x + 0.2 * rng.standard_normal(x.shape, np.float32), model)
    assert is_packed(model)
    actual = compute_outputs_and_grads(PVTv2.encode_views, model, VIEWS, numerics=PACKED)
    assert_relative_errors_below(actual, compute_outputs_and_grads(PVTv2.encode_views, model, VIEWS), 2e-5)


def test_stochastic_depth_disables_packing():
    assert not is_packed(PVTv2(CONFIG, drop_path=0.1, rngs=nnx.Rngs(0)))


def test_custom_submodule_disables_packing():
    model = PVTv2(CONFIG, rngs=nnx.Rngs(0))
    model.stages[0].blocks[1].mlp = NegatedMLP(8, 16, rngs=nnx.Rngs(1))
    assert not is_packed(model)
