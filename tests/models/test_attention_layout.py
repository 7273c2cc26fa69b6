"""Tests that `Layout` converts between Flax's attention layer and timm's fused QKV projection."""

import numpy as np
import timm
import torch
from flax import nnx

from msrnet_jax.models.abstract import AbstractModel
from msrnet_jax.models.backbones import Layout


def test_flax_attention_loads_timm_weights():
    reference = timm.layers.Attention(16, 2, qkv_bias=True)
    model = AbstractModel(lambda rngs: nnx.MultiHeadAttention(2, 16, decode=False, keep_rngs=False, rngs=rngs))
    layout = Layout("timm", [("query", "qkv"), ("key", "qkv"), ("value", "qkv"), ("out", "proj")])
    tensors = {key: tensor.numpy() for key, tensor in reference.state_dict().items()}
    x = np.random.default_rng(0).standard_normal((1, 5, 16), np.float32)

    assert not layout.find_mismatch(model.shapes, tensors).size
    weights = layout.from_pytorch(model.shapes, tensors)

    np.testing.assert_allclose(model.bind(weights)(x), reference(torch.tensor(x)).detach(), atol=1e-5)
    np.testing.assert_equal(layout.to_pytorch(weights), tensors)
