"""Dynamic int8 quantization of an ONNX graph's linear layers, with one activation scale per token.

A vision transformer has a few tokens with very large activations. With one scale per tensor, as in ONNX Runtime's
`quantize_dynamic`, they leave too few levels for all other tokens.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import RewriteRule, RewriteRuleSet

from msrnet_jax.errors import InputError
from msrnet_jax.export.onnx_builder import add_constant

MAX_PAIR_SUM = 127
"""AVX2 adds two adjacent uint8 x int8 products in 16 bits. Two weights of one sign saturate if they exceed 128."""
MAX_ACTIVATION = 127
ZERO_POINT = 128
MIN_RANGE = 1e-12
"""Avoids a division by zero for a token or an output channel that is all zeros."""


def quantize_linear_layers(model: ir.Model) -> None:
    """Replace, in place, each `MatMul` of `model` whose second input is a constant matrix.

    Raises:
        InputError: If there is no such node.
    """
    rule = RewriteRule(lambda op, x, weight: op.MatMul(x, weight), _make_quantized_matmul, _has_constant_matrix)
    if not RewriteRuleSet([rule]).apply_to_model(model):
        raise InputError(
            "--precision int8 quantizes the linear layers of a transformer, and this model has none. "
            "Export it in float32."
        )


def _has_constant_matrix(context: Any, x: ir.Value, weight: ir.Value) -> bool:
    return weight.const_value is not None and weight.const_value.shape.rank() == 2


def _compute_channel_scales(matrix: np.ndarray) -> np.ndarray:
    """Return the finest scale for each column of `matrix` with which no pair of adjacent rows can saturate."""
    pair_starts = np.arange(0, len(matrix), 2)
    ranges = [np.add.reduceat(values.clip(0), pair_starts).max(0) for values in (matrix, -matrix)]
    return np.maximum(*ranges).clip(MIN_RANGE) / MAX_PAIR_SUM


def _make_quantized_matmul(op: Any, x: ir.Value, weight: ir.Value) -> ir.Value:
    assert weight.const_value is not None
    matrix = weight.const_value.numpy()
    channel_scales = _compute_channel_scales(matrix)
    quantized_matrix = add_constant(op, np.rint(matrix / channel_scales).astype(np.int8))

    last_axis, zero_point = add_constant(op, [-1]), add_constant(op, np.uint8(ZERO_POINT))
    bounds = op.ReduceMax(x, last_axis), op.Neg(op.ReduceMin(x, last_axis)), add_constant(op, np.float32(MIN_RANGE))
    token_scales = op.Div(op.Max(*bounds), add_constant(op, np.float32(MAX_ACTIVATION)))
    zero_points = op.Expand(zero_point, op.Shape(token_scales))
    quantized_tokens = op.QuantizeLinear(x, token_scales, zero_points, axis=-1, block_size=len(matrix))

    # ONNX Runtime fuses these three nodes into an integer matmul, but only if the activations have one scale.
    product = op.MatMul(
        op.DequantizeLinear(quantized_tokens, add_constant(op, np.float32(1)), zero_point),
        op.DequantizeLinear(quantized_matrix, add_constant(op, channel_scales), axis=1),
    )
    return op.Mul(product, token_scales)
