"""Checking and timing of optimized implementations against their references, at a model's own shapes."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from msrnet_jax.measurement import compute_relative_error, measure_seconds
from msrnet_jax.ops.dispatch import Call
from msrnet_jax.ops.precision import REFERENCE, Numerics
from msrnet_jax.parallel import get_worker_count

TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
"""The maximum relative error of each output and gradient, by compute dtype."""
ROUND_COUNT = 3
RUNS_PER_ROUND = 5
RANDOM_POOL_SIZE = 100_003
"""Inputs repeat this many random values. It is prime, so that the repetition aligns with no axis."""


class OpSelection(NamedTuple):
    """Whether a switch uses its optimized implementations, and why. `forms.json` stores these fields."""

    is_fast: bool
    reason: str


class CompiledOp:
    """The forward and backward pass of one call under `numerics`. The constructor lowers it, and does not compile."""

    def __init__(self, call: Call, numerics: Numerics, compiler_options: Mapping[str, Any]) -> None:
        def forward(arrays: list[Any]) -> list[Any]:
            return jax.tree.leaves(call.function(*call.get_arguments(arrays)))

        def forward_and_backward(arrays: list[Any], output_grads: list[Any]) -> list[Any]:
            outputs, backward = jax.vjp(forward, arrays)
            return outputs + backward(output_grads)[0]

        inputs = [x.update(dtype=jnp.float32) if numerics.dtype == jnp.float32 else x for x in call.arrays]
        with numerics.activate():
            self._shapes = inputs, jax.eval_shape(forward, inputs)
            self._lowered = jax.jit(forward_and_backward, compiler_options=dict(compiler_options)).lower(*self._shapes)
        paths = [
            path
            for path, x in jax.tree.leaves_with_path(call.get_arguments(inputs))
            if isinstance(x, jax.ShapeDtypeStruct)
        ]
        self._scales = [_get_input_scale(path, x.shape) for path, x in zip(paths, inputs, strict=True)]
        self._compiled: Any = None

    def compile(self) -> "CompiledOp":
        """Compile unless that is already done. XLA releases the GIL, so threads can call this concurrently."""
        self._compiled = self._compiled or self._lowered.compile()
        return self

    def make_inputs(self) -> Any:
        """Return random inputs and output gradients on the device. Their values are the same in every dtype."""
        shapes, structure = jax.tree.flatten(self._shapes)
        scales = self._scales + [1] * len(self._shapes[1])
        return jax.device_put(
            jax.tree.unflatten(structure, map(_make_random_array, shapes, scales, range(len(shapes))))
        )

    def run(self, inputs: Any = None) -> list[np.ndarray]:
        """Return the outputs and then the input gradients, on the host."""
        return jax.device_get(self.compile()._compiled(*(inputs or self.make_inputs())))

    def measure_seconds(self, inputs: Any) -> float:
        """Return the mean time of one run."""
        return measure_seconds(lambda: self._compiled(*inputs), RUNS_PER_ROUND)


def benchmark_op(
    calls: Mapping[Call, int],
    optimized: Numerics,
    baseline: Numerics,
    compiler_options: Mapping[str, Any],
    is_timed: bool,
) -> OpSelection:
    """Select `optimized` if it is accurate for every call and, in total, faster than `baseline`.

    Errors from compiling or running either side propagate, so nothing is selected without having been checked.

    Args:
        calls: The calls to check, and how often the model makes each.
        optimized: The settings with the switch under test on its optimized implementations.
        baseline: The same settings with that switch on its references.
        compiler_options: XLA options for all programs.
        is_timed: If false, accuracy alone decides.
    """
    programs = [CompiledOp(call, numerics, compiler_options) for call in calls for numerics in (optimized, baseline)]
    with ThreadPoolExecutor(get_worker_count()) as pool:
        list(pool.map(CompiledOp.compile, programs))

    total_seconds = np.zeros(2)
    for (call, count), candidate, fallback in zip(calls.items(), programs[::2], programs[1::2], strict=True):
        inputs = candidate.make_inputs()
        actual, expected = candidate.run(inputs), fallback.run(inputs)
        error, tolerance = compute_max_relative_error(actual, expected), TOLERANCES[optimized.dtype.name]
        if not error <= tolerance:  # The baseline has rounding errors too, so float32 decides.
            exact = CompiledOp(call, REFERENCE._replace(target=baseline.target), compiler_options).run()
            error = compute_max_relative_error(actual, exact)
            tolerance = max(tolerance, 2 * compute_max_relative_error(expected, exact))
        if not error <= tolerance:
            return OpSelection(False, f"its relative error is {error:.1e}, above the tolerance of {tolerance:.1e}")
        if is_timed:
            rounds = [(candidate.measure_seconds(inputs), fallback.measure_seconds(inputs)) for _ in range(ROUND_COUNT)]
            total_seconds += count * np.min(rounds, axis=0)

    if not is_timed:
        return OpSelection(True, "it is accurate, and run.deterministic disables selection by time")
    optimized_ms, baseline_ms = 1000 * total_seconds
    return OpSelection(
        bool(optimized_ms < baseline_ms), f"{optimized_ms:.2f} ms optimized, {baseline_ms:.2f} ms reference"
    )


def compute_max_relative_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """Return the largest relative error among pairs of arrays, or NaN if any error is NaN."""
    return float(np.max([compute_relative_error(x, y) for x, y in zip(actual, expected, strict=True)]))


def _get_input_scale(path: tuple[Any, ...], shape: tuple[int, ...]) -> float:
    """Scale weights, which are reached by attribute, by their fan-in. A power of two adds no rounding error."""
    is_weight = any(isinstance(key, jax.tree_util.GetAttrKey) for key in path)
    return 2.0 ** -math.ceil(math.log2(2 * math.prod(shape[:-1])) / 2) if is_weight else 1


def _make_random_array(like: jax.ShapeDtypeStruct, scale: float, seed: int) -> np.ndarray:
    pool = (scale * np.random.default_rng(seed).standard_normal(RANDOM_POOL_SIZE)).astype(jnp.bfloat16)
    return np.resize(pool.astype(like.dtype), like.shape)
