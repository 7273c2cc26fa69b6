"""The device's description and peak matmul throughput, and the FLOP count of a workload."""

import platform
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.cases import Workload
from msrnet_jax.inference.forward import count_forward_flops
from msrnet_jax.measurement import measure_seconds
from msrnet_jax.ops.precision import resolve_dtype
from msrnet_jax.parallel import get_worker_count


def describe_machine() -> dict[str, Any]:
    """Return the `machine` entry of the JSON report: hardware, library versions and measured matmul FLOP/s."""
    device = jax.devices()[0]
    dtype = resolve_dtype("auto", device)
    matrix_size = 2048 if device.platform == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (matrix_size, matrix_size), dtype)
    matmul = jax.jit(jnp.matmul)
    matmul_seconds = min(measure_seconds(lambda: matmul(matrix, matrix)) for _ in range(10))
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    versions = {name: installed.get(name) for name in ("jax", "flax", "torch", "timm")}
    return {
        "platform": device.platform,
        "device": device.device_kind,
        "machine": platform.machine(),
        "cores": get_worker_count(),
        "precision": dtype.name,
        "matrix_flops": 2 * matrix_size**3 / matmul_seconds,
        "versions": {"python": platform.python_version(), **versions},
    }


def count_flops(workload: Workload) -> float:
    """Return XLA's FLOP count for the forward pass, or three times that for a training step."""
    with jax.default_device(jax.devices("cpu")[0]):
        config = workload.resolve_config()
        flops = count_forward_flops(config, config.views)
    if flops is None:
        raise RuntimeError(f"XLA returned no FLOP count for '{workload}'.")
    return workload.batch_size * flops * (3 if workload.kind == "train" else 1)
