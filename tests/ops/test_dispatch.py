"""The op table, and the selection of implementations from it."""

import inspect
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradients import make_normal
from helpers import list_imported_modules
from msrnet_jax import ops
from msrnet_jax.ops import dispatch
from msrnet_jax.ops.precision import REFERENCE, Numerics
from msrnet_jax.ops.table import SWITCH_BY_OP, SWITCHES, get_op
from msrnet_jax.ops.target import Target

WORKAROUND_PRIMITIVES = r"custom_vjp|custom_jvp|platform_index|reduce_precision|bitcast|optimization_barrier|pallas"
CALLS = [
    (check.call, [*check.input_shapes], check.parameter_shapes)
    for name in SWITCH_BY_OP
    for check in get_op(name).checks
]
CALLS.append((lambda ops, *inputs: ops.layer_norm(*inputs, 1e-5), [(2, 32)], [(32,), (32,)]))


@pytest.mark.parametrize("name", SWITCH_BY_OP)
def test_implementations_and_predicates_have_reference_parameters(name):
    def get_parameter_names(path):
        return list(inspect.signature(dispatch.import_function(path)).parameters)

    op = get_op(name)
    assert op.reference.startswith(("reference:", "composites:"))
    for path in filter(None, (path for x in op.implementations for path in (x.function, x.predicate))):
        assert get_parameter_names(path) == get_parameter_names(op.reference)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("call", "input_shapes", "parameter_shapes"), CALLS)
def test_references_use_no_workaround(call, input_shapes, parameter_shapes, dtype):
    arguments = [jax.ShapeDtypeStruct(shape, dtype) for shape in input_shapes]
    arguments += [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in parameter_shapes]
    with REFERENCE.activate():
        jaxpr = jax.make_jaxpr(partial(call, ops))(*arguments)
    assert re.findall(WORKAROUND_PRIMITIVES, str(jaxpr)) == []


def test_unknown_names_raise():
    with pytest.raises(ValueError, match=r"Unknown op 'atention'\. Did you mean attention"):
        dispatch.get_implementation("atention")
    with pytest.raises(ValueError, match="Unknown op switch 'atention'"):
        dispatch.uses_reference("atention")
    with pytest.raises(ValueError, match="Unknown op switch 'gelu'"), Numerics(reference_switches=("gelu",)).activate():
        pass


def test_switch_names_are_the_documented_config_values():
    assert list(SWITCHES) == ["attention", "mlp", "layer_norm", "packing", "convolution", "depthwise", "resize", "norm"]


def test_table_imports_without_jax():
    assert "jax" not in list_imported_modules("-m", "msrnet_jax.ops.table")


@pytest.mark.parametrize("has_target", [False, True])
@pytest.mark.parametrize(("platform", "is_grouped"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_implementation_follows_lowering_platform(platform, is_grouped, has_target):
    convolve = jax.jit(partial(ops.depthwise_convolve, stride=1, padding=(1, 1)))
    with Numerics(target=Target(platform, 1, False) if has_target else None).activate():
        traced = convolve.trace(make_normal(1, 4, 4, 8), make_normal(3, 3, 1, 8))
    assert ("feature_group_count = 8" in traced.lower(lowering_platforms=(platform,)).as_text()) == is_grouped


@pytest.mark.parametrize(("device_count", "has_loop"), [(1, True), (4, False)])
def test_cpu_attention_follows_target_device_count(device_count, has_loop):
    x = make_normal(2, 2048, 2, 8)
    with Numerics(target=Target("cpu", device_count, False)).activate():
        assert ("scan" in str(jax.make_jaxpr(ops.attention)(x, x, x))) == has_loop


def test_numpy_scalars_are_static_arguments():
    x, kernel = make_normal(1, 4, 4, 2), make_normal(3, 3, 2, 2)
    assert np.array_equal(ops.convolve(x, kernel, np.int64(2), (1, 1)), ops.convolve(x, kernel, 2, (1, 1)))


def test_recording_counts_nested_calls_every_time():
    x, scale = make_normal(2, 8), make_normal(8)
    ops.layer_norm(x, scale, scale, 1e-5)  # Fills the trace cache.
    with dispatch.record_calls() as calls:
        jax.eval_shape(lambda x: [ops.layer_norm(x, scale, scale, 1e-5) for _ in range(3)], x)
    assert {name: count for (name, _), count in calls.items()} == {"layer_norm": 3, "standardize": 3}
