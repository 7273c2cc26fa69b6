"""`benchmark_op`, on mock ops and with an injected timer."""

import threading

import jax
import jax.numpy as jnp
import pytest

from gradients import make_normal
from msrnet_jax.ops import autotuning
from msrnet_jax.ops.dispatch import Call, uses_reference
from msrnet_jax.ops.precision import Numerics


@jax.custom_vjp
def identity_with_wrong_grad(x):
    return x


identity_with_wrong_grad.defvjp(lambda x: (x, None), lambda _, grad: (1.01 * grad,))


def run_benchmark(optimized, is_timed=True):
    """Benchmark `optimized` against the identity, at two shapes that are called twice and once."""

    def mock_op(x):
        return x if uses_reference("norm") else optimized(x)

    calls = {Call.from_arguments(mock_op, [make_normal(rows, 3)]): count for rows, count in ((4, 2), (5, 1))}
    return autotuning.benchmark_op(
        calls, Numerics(reference_switches=()), Numerics(reference_switches=("norm",)), {}, is_timed
    )


def inject_timings(monkeypatch, *seconds_by_call):
    """Each argument is one call's (optimized, reference) time."""
    timings = iter([seconds for pair in seconds_by_call for seconds in pair * autotuning.ROUND_COUNT])
    monkeypatch.setattr(autotuning, "measure_seconds", lambda *_: next(timings))


@pytest.mark.parametrize(
    ("timings", "expected"),
    [
        ([(0.001, 0.003), (0.004, 0.001)], (True, "6.00 ms optimized, 7.00 ms reference")),
        ([(0.003, 0.001), (0.001, 0.004)], (False, "7.00 ms optimized, 6.00 ms reference")),
    ],
)
def test_selection_weights_timings_by_call_count(timings, expected, monkeypatch):
    inject_timings(monkeypatch, *timings)
    assert run_benchmark(jnp.positive) == expected


def test_deterministic_selection_measures_no_time(monkeypatch):
    inject_timings(monkeypatch)
    selection = run_benchmark(jnp.positive, is_timed=False)
    assert selection.is_fast
    assert "deterministic" in selection.reason


@pytest.mark.parametrize(
    ("optimized", "error"),
    [
        (lambda x: 1.01 * x, "1.0e-02"),
        (lambda x: x.at[0, 0].set(jnp.nan), "nan"),
        (lambda x: x if len(x) == 4 else -x, "2.0e+00"),
        (identity_with_wrong_grad, "1.0e-02"),
    ],
)
def test_inaccurate_candidate_is_rejected(optimized, error, monkeypatch):
    inject_timings(monkeypatch, (0.001, 0.002), (0.001, 0.002))
    selection = run_benchmark(optimized)
    assert not selection.is_fast
    assert f"relative error is {error}" in selection.reason


def test_candidates_compile_concurrently(monkeypatch):
    barrier, compile_op = threading.Barrier(4, timeout=60), autotuning.CompiledOp.compile

    def wait_and_compile(program):
        if not program._compiled:
            barrier.wait()
        return compile_op(program)

    monkeypatch.setattr(autotuning, "get_worker_count", lambda: 4)
    monkeypatch.setattr(autotuning.CompiledOp, "compile", wait_and_compile)
    assert run_benchmark(jnp.positive, is_timed=False).is_fast
