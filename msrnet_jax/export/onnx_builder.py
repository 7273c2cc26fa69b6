"""Helpers for writing ONNX nodes with `onnxscript.GraphBuilder`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import OpBuilder

OPSET_VERSIONS = {"float32": 20, "int8": 23}
"""By precision. An int8 graph has blocked quantization and the `Attention` operator, which fewer runtimes support."""


def add_constant(op: OpBuilder, array: Any) -> ir.Value:
    """Return a constant with the values and the dtype of `array`."""
    return op.Constant(value=ir.tensor(np.asarray(array)))


def add_loop(
    op: OpBuilder,
    name: str,
    body: Callable[..., Sequence[ir.Value]],
    max_count: ir.Value | int,
    state: Sequence[ir.Value] = (),
    condition: ir.Value | bool = True,
    stacked_output_count: int = 0,
) -> Sequence[ir.Value]:
    """Add a `Loop` node, and return its final state, followed by its stacked outputs.

    Args:
        op: The builder of the enclosing graph.
        name: The prefix of the names in the loop's body.
        body: Maps `(op, index, condition, *state)` to `(condition, *state, *outputs_to_stack)`.
        max_count: The maximum number of iterations.
        state: The initial state. Its shapes may change between iterations.
        condition: Whether the first iteration runs.
        stacked_output_count: The number of the body's float32 outputs that are stacked along a new axis 0.
    """
    state_inputs = [ir.val(f"{name}.state_{index}", value.dtype) for index, value in enumerate(state)]
    inputs = [ir.val(f"{name}.index", ir.DataType.INT64, []), ir.val(f"{name}.condition", ir.DataType.BOOL, [])]
    dtypes = [ir.DataType.BOOL, *(value.dtype for value in state), *[ir.DataType.FLOAT] * stacked_output_count]
    op.builder.push_module(name)
    graph = op.builder.subgraph(
        lambda op, *arguments: [op.Identity(value) for value in body(op, *arguments)],
        [*inputs, *state_inputs],
        [ir.val("", dtype) for dtype in dtypes],
        name=name,
    )
    op.builder.pop_module()
    outputs = op.Loop(max_count, condition, *state, body=graph, _outputs=len(dtypes) - 1)
    outputs = [outputs] if isinstance(outputs, ir.Value) else outputs
    for value, dtype in zip(outputs, dtypes[1:], strict=True):
        value.dtype = dtype
    return outputs


def inline_graph(op: OpBuilder, name: str, graph: ir.Graph, inputs: Sequence[ir.Value]) -> ir.Value:
    """Move the nodes of `graph` into the builder's graph, and its initializers into the main graph.

    Returns:
        The first output of `graph`, now computed from `inputs`.
    """
    nodes, initializers, output = list(graph), list(graph.initializers.values()), graph.outputs[0]
    ir.convenience.replace_all_uses_with(list(graph.inputs), inputs)
    graph.outputs.clear()
    graph.initializers.clear()
    graph.remove(nodes)
    for value in [*initializers, *(value for node in nodes for value in node.outputs)]:
        value.name = f"{name}.{value.name}"
    for value in initializers:
        op.builder.root.graph.register_initializer(value)
    op.builder.graph.extend(nodes)
    return output
