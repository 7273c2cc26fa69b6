"""Tests of ATDMNet's modules, decoder and loss against tensors recorded from the authors' and upstream code.

`Numerics.activate` keeps matmuls in float32 on a GPU, where the default is TF32.
"""

import jax
import numpy as np
import pytest

from helpers import to_nchw, to_nhwc
from msrnet_jax.config import resolve_config
from msrnet_jax.models import AgentAttention, ATDMNet, TopKAttention
from msrnet_jax.models.abstract import AbstractModel
from msrnet_jax.models.atdmnet import keys
from msrnet_jax.models.atdmnet.network import GFM
from msrnet_jax.models.backbones import Backbone
from msrnet_jax.models.layout import Layout
from msrnet_jax.ops.precision import Numerics
from msrnet_jax.training.losses import compute_bce_iou
from reference import RECORDS_DIRECTORY

UPSTREAM_AGENT_ATTENTION_LAYOUT = Layout(
    "Agent-Attention",
    [
        ("query", "q"),
        ("key_value", "kv"),
        ("reduce.conv", "sr"),
        ("reduce.norm", "norm"),
        ("local", "dwc"),
        ("output", "proj"),
        ("position_bias.coarse", "an_bias"),
        ("position_bias.rows", "ah_bias"),
        ("position_bias.columns", "aw_bias"),
        ("agent_bias.coarse", "na_bias"),
        ("agent_bias.rows", "ha_bias"),
        ("agent_bias.columns", "wa_bias"),
    ],
)
RELEASE_LAYOUT = keys.make_layout(None, num_masks=4)


def load_record(name):
    return dict(np.load(RECORDS_DIRECTORY / f"atdmnet/{name}.npz"))


def get_tensors(record, prefix):
    """Return the recorded tensors under `prefix`, without that prefix."""
    tensors = {key.removeprefix(prefix): value for key, value in record.items() if key.startswith(prefix)}
    # Upstream stores the row and column biases with extra singleton axes, and two of them with the agent axis last.
    for key in tensors.keys() & {"ah_bias", "aw_bias"}:
        tensors[key] = tensors[key].squeeze()
    for key in tensors.keys() & {"ha_bias", "wa_bias"}:
        tensors[key] = tensors[key].squeeze().swapaxes(1, 2)
    return tensors


def check_module(record, build, layout, to_flax, prefixes=("", "")):
    """Assert that the output and all gradients of the module that `build` returns match `record`."""
    abstract = AbstractModel(build)
    flax_prefix, pytorch_prefix = prefixes
    shapes = {flax_prefix + name: shape for name, shape in abstract.shapes.items()}

    def read_weights(prefix):
        tensors = {pytorch_prefix + key: value for key, value in get_tensors(record, prefix).items()}
        assert not layout.find_mismatch(shapes, tensors).size
        return {name.removeprefix(flax_prefix): value for name, value in layout.from_pytorch(shapes, tensors).items()}

    @jax.jit
    def run_forward_backward(weights, x, cotangent):
        output, backward = jax.vjp(lambda weights, x: abstract.bind(weights)(x), weights, x)
        return output, *backward(cotangent)

    with Numerics().activate():
        output, weight_grads, input_grad = run_forward_backward(
            read_weights("param/"), to_flax(record["input"]), to_flax(record["cotangent"])
        )

    np.testing.assert_allclose(output, to_flax(record["output"]), rtol=0, atol=1e-5)
    np.testing.assert_allclose(input_grad, to_flax(record["grad_input"]), rtol=0, atol=1e-5)
    for name, expected in read_weights("grad_param/").items():
        tolerance = 1e-5 * max(1, np.abs(expected).max())
        np.testing.assert_allclose(weight_grads[name], expected, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(("name", "side", "reduction"), [("sr1", 12, 1), ("sr2", 12, 2), ("14x14", 14, 1)])
def test_agent_attention_matches_record(name, side, reduction):
    check_module(
        load_record(f"agent_attention_{name}"),
        lambda rngs: AgentAttention(32, (side, side), heads=4, reduction=reduction, qkv_bias=reduction > 1, rngs=rngs),
        UPSTREAM_AGENT_ATTENTION_LAYOUT,
        lambda tokens: tokens.reshape(2, side, side, 32),
    )


@pytest.mark.parametrize(("name", "width", "heads", "bias"), [("", 48, 2, False), ("_bias", 64, 4, True)])
def test_topk_attention_matches_record(name, width, heads, bias):
    def build(rngs):
        return TopKAttention(width, heads=heads, ratios=(1 / 2, 2 / 3, 3 / 4, 4 / 5), bias=bias, rngs=rngs)

    check_module(load_record(f"topk_attention{name}"), build, RELEASE_LAYOUT, to_nhwc, ("levels.0.topk.", "at1."))


def test_gfm_matches_record():
    check_module(
        load_record("gfm"), lambda rngs: GFM(24, 16, rngs=rngs), RELEASE_LAYOUT, to_nhwc, ("levels.0.narrow.", "GFM1.")
    )


class IdentityBackbone(Backbone):
    """Takes precomputed feature maps as its input."""

    widths = (8, 12, 16, 24)
    strides = (4, 8, 16, 32)

    def __call__(self, features):
        return features


def test_released_decoder_matches_record():
    record = load_record("released_decoder")
    options = resolve_config("atdmnet_released_res2net50").model.get_options()
    abstract = AbstractModel(lambda rngs: ATDMNet(IdentityBackbone(), options, rngs=rngs))
    tensors = get_tensors(record, "param/")
    assert not RELEASE_LAYOUT.find_mismatch(abstract.shapes, tensors).size

    @jax.jit
    def run_forward_backward(weights, features, cotangents):
        logits, backward = jax.vjp(lambda x: abstract.bind(weights)([x]).logits, features)
        return logits, *backward(cotangents)

    inputs = ([to_nhwc(record[f"{prefix}/{level}"]) for level in range(4)] for prefix in ("input", "cotangent"))
    with Numerics().activate():
        logits, gradients = run_forward_backward(RELEASE_LAYOUT.from_pytorch(abstract.shapes, tensors), *inputs)

    for level in range(4):
        np.testing.assert_allclose(to_nchw(logits[level]), record[f"output/{level}"], rtol=0, atol=1e-5)
        np.testing.assert_allclose(to_nchw(gradients[level]), record[f"grad_input/{level}"], rtol=0, atol=2e-4)


@pytest.mark.parametrize("variant", ["weighted", "as_released"])
def test_structure_loss_matches_record(variant):
    record = load_record("structure_loss")

    def compute_loss(logits):
        return compute_bce_iou(logits, to_nhwc(record["mask"]), weigh_bce=variant == "weighted")["loss"]

    with Numerics().activate():
        value, gradient = jax.jit(jax.value_and_grad(compute_loss))(to_nhwc(record["input"]))

    np.testing.assert_allclose(value, record[f"output_{variant}"], rtol=0, atol=1e-5)
    # The gradients are tiny, so an absolute tolerance of 1e-5 would not distinguish the two variants.
    np.testing.assert_allclose(to_nchw(gradient), record[f"grad_input_{variant}"], rtol=1e-4, atol=1e-9)
