"""The table of ops. Config validation, dispatch, autotuning, `msrnet doctor` and the exports all derive from it.

Functions are named as `module:function` relative to this package and imported on first use. The table therefore
loads without JAX, and Pallas is imported only when a kernel is selected.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msrnet_jax.errors import suggest_closest

Shapes = Sequence[tuple[int, ...]]


class Implementation(NamedTuple):
    """An optimized implementation. It has the same signature as the op's reference."""

    function: str
    platforms: tuple[str, ...] = ()
    """The JAX lowering platforms that it runs on. Empty means all."""
    predicate: str | None = None
    """Takes the op's arguments, and returns whether the implementation supports them."""


class Check(NamedTuple):
    """A call that `msrnet doctor` compares with the reference."""

    call: Callable[..., Any]
    """Takes the `ops` package, then the inputs in the compute dtype, then the parameters in float32."""
    input_shapes: Shapes
    parameter_shapes: Shapes = ()


class Op(NamedTuple):
    """A function with a reference implementation and at least one optimized implementation."""

    reference: str
    implementations: tuple[Implementation, ...]
    """The first one that supports the platform and the arguments runs. If none does, the reference runs."""
    checks: tuple[Check, ...] = ()


class Switch(NamedTuple):
    """Ops that use their optimized or their reference implementations together.

    `run.plain_forms` and `run.fast_forms` take the names of switches.
    """

    ops: Mapping[str, Op]
    is_optimized_by_default: bool = True
    """If false, the optimized implementations run only after autotuning selects them or the config forces them."""
    max_autotuned_calls: int | None = None
    """Portable XLA code has many shapes in a model, and only the largest are autotuned. None means all."""
    is_pallas_kernel: bool = False
    is_exportable: bool = True
    """Whether the optimized implementations support a symbolic batch size and every export platform."""


CPU = ("cpu",)
PALLAS = ("cuda", "cpu")
"""A CPU runs Pallas kernels in the interpreter, which is slow and meant for tests."""
FEATURE_MAP = (2, 24, 22, 64)

# Switches are autotuned in this order.
SWITCHES: Mapping[str, Switch] = {
    "attention": Switch(
        {
            "attention": Op(
                "reference:rematerialized_attention",
                (
                    Implementation("cpu.attention:attention", CPU),
                    Implementation("gpu.cudnn_attention:attention", ("cuda",), "gpu.cudnn_attention:is_supported"),
                ),
                # cuDNN has separate code paths for odd sequence lengths.
                tuple(
                    Check(lambda ops, *inputs: ops.attention(*inputs), [(2, queries, 5, 64), *[(2, keys, 5, 64)] * 2])
                    for queries, keys in ((576, 144), (484, 121), (1089, 289))
                ),
            ),
        },
        is_exportable=False,
    ),
    "mlp": Switch(
        {"packed_mlp": Op("composites:packed_mlp", (Implementation("gpu.mlp:packed_mlp", PALLAS),))},
        is_optimized_by_default=False,
        is_pallas_kernel=True,
        is_exportable=False,
    ),
    "layer_norm": Switch(
        {"layer_norm": Op("composites:layer_norm", (Implementation("gpu.layer_norm:layer_norm", PALLAS),))},
        is_optimized_by_default=False,
        is_pallas_kernel=True,
        is_exportable=False,
    ),
    "packing": Switch(
        {
            "map_views": Op(
                "reference:map_views", (Implementation("xla.packing:map_views", (), "xla.packing:is_supported"),)
            ),
        },
        is_optimized_by_default=False,
        is_exportable=False,
    ),
    "convolution": Switch(
        {
            "convolve": Op(
                "reference:convolve",
                (
                    Implementation("xla.convolution:convolve", (), "xla.convolution:is_supported"),
                    Implementation("cpu.convolution:convolve", CPU, "cpu.convolution:is_supported"),
                ),
                (
                    Check(lambda ops, *inputs: ops.convolve(*inputs, 1, (1, 1)), [FEATURE_MAP, (3, 3, 64, 32)]),
                    Check(lambda ops, *inputs: ops.convolve(*inputs, 4, (0, 0)), [FEATURE_MAP, (4, 4, 64, 64)]),
                ),
            ),
            "matmul": Op(
                "reference:matmul",
                (Implementation("cpu.matmul:matmul", CPU, "cpu.matmul:is_supported"),),
                (Check(lambda ops, *inputs: ops.matmul(*inputs), [FEATURE_MAP, (64, 16)]),),
            ),
        },
        max_autotuned_calls=4,
    ),
    "depthwise": Switch(
        {
            "depthwise_convolve": Op(
                "reference:depthwise_convolve",
                (Implementation("cpu.depthwise:depthwise_convolve", CPU),),
                (
                    Check(
                        lambda ops, *inputs: ops.depthwise_convolve(*inputs, 1, (1, 1)),
                        [(2, 24, 22, 256), (3, 3, 1, 256)],
                    ),
                ),
            ),
            "gelu": Op(
                "reference:gelu",
                (Implementation("cpu.gelu:gelu", CPU),),
                (Check(lambda ops, x: ops.gelu(x), [FEATURE_MAP]),),
            ),
            "single_view_mlp": Op(
                "composites:single_view_mlp",
                (Implementation("cpu.mlp:single_view_mlp", CPU),),
                (
                    Check(
                        lambda ops, x, *weights: ops.convolutional_mlp(x, ops.MLPWeights(*weights)),
                        [(2, 24, 22, 16)],
                        [(16, 64), (64,), (3, 3, 1, 64), (64,), (64, 16), (16,)],
                    ),
                ),
            ),
        },
        max_autotuned_calls=4,
    ),
    "resize": Switch(
        {
            "apply_axis_matrix": Op(
                "reference:apply_axis_matrix",
                (Implementation("xla.resize:apply_axis_matrix", (), "xla.resize:is_supported"),),
                (Check(lambda ops, x: ops.resize(x, (48, 15)), [FEATURE_MAP]),),
            ),
        },
        max_autotuned_calls=4,
        is_exportable=False,
    ),
    "norm": Switch(
        {
            "standardize": Op(
                "reference:standardize",
                (Implementation("xla.normalization:standardize"),),
                (
                    Check(lambda ops, *inputs: ops.standardize(*inputs, (3,), 1e-5)[0], [FEATURE_MAP], [(64,)] * 2),
                    Check(
                        lambda ops, *inputs: ops.standardize(*inputs, (0, 1, 2), 1e-5)[0], [FEATURE_MAP], [(64,)] * 2
                    ),
                ),
            ),
        },
        max_autotuned_calls=4,
    ),
}

SWITCH_BY_OP = {op_name: switch_name for switch_name, switch in SWITCHES.items() for op_name in switch.ops}
DEFAULT_REFERENCE_SWITCHES = tuple(sorted(name for name, x in SWITCHES.items() if not x.is_optimized_by_default))


def get_op(name: str) -> Op:
    """Return the table entry of the op `name`, or raise `ValueError` if there is none."""
    _check_name("op", name, SWITCH_BY_OP)
    return SWITCHES[SWITCH_BY_OP[name]].ops[name]


def get_switch(name: str) -> Switch:
    """Return the table entry of the switch `name`, or raise `ValueError` if there is none."""
    _check_name("op switch", name, SWITCHES)
    return SWITCHES[name]


def _check_name(kind: str, name: str, known: Mapping[str, Any]) -> None:
    if name not in known:
        raise ValueError(f"Unknown {kind} {name!r}.{suggest_closest(name, known)} Choose from: {', '.join(known)}.")
