"""Numerical checks of a device against the float32 references: each op, the full model, and an all-reduce."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from msrnet_jax import ops
from msrnet_jax.config import Config
from msrnet_jax.config.autotuning import AutotuningResult
from msrnet_jax.config.build import get_abstract_model
from msrnet_jax.distributed import sharding
from msrnet_jax.doctor.result import CheckResult
from msrnet_jax.errors import get_first_line
from msrnet_jax.inference.forward import get_jitted_forward
from msrnet_jax.measurement import compute_relative_error
from msrnet_jax.models.abstract import Weights
from msrnet_jax.ops.autotuning import TOLERANCES, CompiledOp, compute_max_relative_error
from msrnet_jax.ops.dispatch import Call
from msrnet_jax.ops.precision import REFERENCE, Numerics
from msrnet_jax.ops.table import DEFAULT_REFERENCE_SWITCHES, SWITCHES, Check
from msrnet_jax.testing import make_sample_batch

MODEL_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
"""The maximum relative error of a full model's logits, by compute dtype."""
MODEL_REMEDIES = {
    "float32": "If no op failed above, pass --config.run.xla_options=False.",
    "bfloat16": "Pass --config.precision=float32.",
}


def check_ops(config: Config) -> Iterator[CheckResult]:
    """Run the op table's checks, on outputs and gradients, in each dtype that `config` may compute in."""
    reference_switches = (*DEFAULT_REFERENCE_SWITCHES, *config.run.plain_forms)
    for name, switch in SWITCHES.items():
        checks = [check for op in switch.ops.values() for check in op.checks]
        for dtype in _get_dtypes(config) if checks else ():
            compute_error = partial(_compute_op_error, checks, Numerics(jnp.dtype(dtype), reference_switches))
            remedy = f"Pass --config.run.plain_forms={name} to use the reference implementation."
            yield _run_check(f"{name} in {dtype}", compute_error, TOLERANCES[dtype], remedy)


def check_model(config: Config, weights: Weights, autotuning: AutotuningResult) -> Iterator[CheckResult]:
    """Compare the model's logits with the selected ops and XLA options against those without either."""
    model, views = get_abstract_model(config.model), make_sample_batch([], config.views, 1).views
    platform = jax.local_devices()[0].platform
    expected = get_jitted_forward(platform, False)(model, REFERENCE, weights, views)

    def compute_error(numerics: Numerics) -> float:
        actual = get_jitted_forward(platform, config.run.xla_options)(model, numerics, weights, views)
        return compute_relative_error(actual, expected)

    for dtype in _get_dtypes(config):
        numerics = autotuning.apply_to(Numerics(jnp.dtype(dtype)))
        yield _run_check(
            f"the model in {dtype}", partial(compute_error, numerics), MODEL_TOLERANCES[dtype], MODEL_REMEDIES[dtype]
        )


def check_all_reduce(mesh: Mesh) -> CheckResult:
    """Sum a different value from each device of `mesh`. Every host must call this."""
    local_values = np.array([1 + list(mesh.devices).index(device) for device in mesh.local_devices], np.float32)
    all_reduce = jax.jit(partial(jnp.sum, axis=0), out_shardings=sharding.make_replicated_sharding(mesh))
    actual = np.asarray(all_reduce(sharding.shard_batch(np.repeat(local_values[:, None], 2**16, axis=1), mesh)))
    is_correct = bool((actual == mesh.size * (mesh.size + 1) / 2).all())
    remedy = (
        "Set NCCL_DEBUG=INFO to see the transports. Disable a faulty one with NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1."
    )
    return CheckResult("a sum across all devices", is_correct, f"device count {mesh.size}", remedy)


def _run_check(name: str, compute_error: Callable[[], float], tolerance: float, remedy: str) -> CheckResult:
    """Return a failed result if `compute_error` raises, so that the remaining checks still run."""
    try:
        return CheckResult.from_error(name, compute_error(), tolerance, remedy)
    except Exception as error:
        return CheckResult(name, False, get_first_line(error), remedy)


def _get_dtypes(config: Config) -> list[str]:
    return ["float32"] if config.precision == "float32" else ["float32", "bfloat16"]


def _compute_op_error(checks: list[Check], numerics: Numerics) -> float:
    errors = []
    for check in checks:
        inputs = [jax.ShapeDtypeStruct(shape, numerics.dtype) for shape in check.input_shapes]
        parameters = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in check.parameter_shapes]
        call = Call.from_arguments(partial(_call_check, check), (inputs, parameters))
        actual, expected = (CompiledOp(call, x, {}).run() for x in (numerics, REFERENCE))
        errors.append(compute_max_relative_error(actual, expected))
    return float(np.max(errors))


def _call_check(check: Check, inputs: list[Any], parameters: list[Any]) -> Any:
    return check.call(ops, *inputs, *(x / 4 for x in parameters))  # Scaled to keep activations near 1.
