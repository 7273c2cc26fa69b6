"""Tests of adding LoRA factors to a model, and of merging them into its weights."""

import numpy as np
import pytest
from flax import nnx

import third_family
from msrnet_jax.config.build import get_abstract_backbone
from msrnet_jax.inference.forward import compute_logits
from msrnet_jax.models.abstract import AbstractModel, get_weights
from msrnet_jax.models.lora import add_lora, merge_lora
from msrnet_jax.ops.precision import Numerics
from msrnet_jax.testing import make_random_weights


@pytest.mark.parametrize("backbone_name", ["resnet50", "efficientnet_b1", "swin_tiny", "dinov2_nano"])
def test_backbone_layers_cover_all_weights_and_accept_lora(backbone_name):
    backbone = get_abstract_backbone(backbone_name)
    layers = backbone.module.layers()
    assert backbone.get_weight_names(layers) == set(backbone.shapes)
    adapted_layer = nnx.clone(layers[-2])
    add_lora([adapted_layer], 2, nnx.Rngs(0))
    assert any(name.endswith("lora_b") for name in get_weights(adapted_layer))


def test_merged_lora_weights_give_same_logits():
    def build_lora_model(rngs):
        model = third_family.Stack(8, 1, rngs)
        add_lora([model], 2, rngs)
        return model

    lora_model = AbstractModel(build_lora_model)
    base_model = AbstractModel(lambda rngs: third_family.Stack(8, 1, rngs))
    views = [np.random.default_rng(0).integers(256, size=(1, 8, 8, 3))]
    weights = make_random_weights(lora_model)
    assert weights.keys() - base_model.shapes.keys() == {"head.lora_a", "head.lora_b"}
    expected = compute_logits(lora_model, Numerics(), weights, views)
    np.testing.assert_allclose(compute_logits(base_model, Numerics(), merge_lora(weights), views), expected, atol=1e-6)
    assert not np.allclose(compute_logits(base_model, Numerics(), weights, views), expected, atol=1e-3)
