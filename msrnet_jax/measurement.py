"""Measurement of time, memory and numerical error, shared by autotuning, `doctor`, `compare` and the benchmarks."""

import math
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

ERROR_CHUNK_SIZE = 2**16
"""Float64 copies of this many elements stay in the CPU cache."""


def measure_seconds(
    function: Callable[[], Any], call_count: int = 1, wait: Callable[[Any], object] = jax.block_until_ready
) -> float:
    """Return the mean wall-clock time of `call_count` consecutive calls of `function`.

    Devices run asynchronously, so the timer stops only after `wait` returns for the last call's result.
    """
    start_time = time.perf_counter()
    for _ in range(call_count):
        result = function()
    wait(result)
    return (time.perf_counter() - start_time) / call_count


def compute_relative_error(actual: Any, expected: Any) -> float:
    """Return `norm(actual - expected) / norm(expected)` in float64, over all leaves of two arrays or pytrees."""
    squared_error = squared_norm = 0.0
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        actual_values, expected_values = map(np.ravel, map(np.asarray, leaves))
        if actual_values.size != expected_values.size:
            raise ValueError(f"actual has {actual_values.size} elements, but expected has {expected_values.size}.")
        for start in range(0, expected_values.size, ERROR_CHUNK_SIZE):
            x, y = (
                values[start : start + ERROR_CHUNK_SIZE].astype(float) for values in (actual_values, expected_values)
            )
            squared_error += np.square(x - y).sum()
            squared_norm += np.square(y).sum()
    return math.sqrt(squared_error) / max(math.sqrt(squared_norm), sys.float_info.min)


def get_peak_memory_bytes() -> int:
    """Return the highest peak memory among this host's accelerators, or that of the process on a CPU."""
    peaks = [stats["peak_bytes_in_use"] for device in jax.local_devices() if (stats := device.memory_stats())]
    return max(peaks) if peaks else get_process_peak_bytes()


def get_process_peak_bytes() -> int:
    """Return the peak resident memory of this process."""
    import resource  # Windows lacks this module.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
