"""Doctor checks of hosts, devices, drivers and installed libraries."""

import platform
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from typing import Any

import jax

from msrnet_jax import distributed
from msrnet_jax.distributed.gpus import get_visible_gpus, query_gpus
from msrnet_jax.doctor.result import CheckResult
from msrnet_jax.parallel import get_worker_count

REPORTED_LIBRARIES = re.compile(r"jax.*|flax|optax|orbax-checkpoint|grain|libtpu|torch|nvidia-(cudnn|nccl|cublas).*")
MIN_DRIVER_BY_CUDA_VERSION = {13: 580, 12: 525}
MIN_CUDA_13_COMPUTE_CAPABILITY = 7.5
REINSTALL_HINT = (
    "Create a new environment with either the cuda or the cuda12 extra, and with PyTorch's CPU build or no PyTorch."
)


def describe_host() -> dict[str, Any]:
    """Return this host's devices, driver and library versions, as one entry of `hosts` in the doctor's report."""
    visible_gpus = get_visible_gpus()
    device = jax.local_devices()[0]
    versions = {
        package.name.lower().replace("_", "-"): package.version for package in metadata.distributions() if package.name
    }
    return {
        "name": visible_gpus.machine,
        "python": platform.python_version(),
        "input_threads": get_worker_count(),
        "platform": device.platform,
        "devices": Counter(local_device.device_kind for local_device in jax.local_devices()),
        "runtime": " ".join(device.client.platform_version.split()),
        "visible_gpus": len(visible_gpus.gpus),
        "driver": next(iter(query_gpus("driver_version")), None),
        "compute_capability": next(iter(query_gpus("compute_cap")), None),
        "libraries": {name: versions[name] for name in sorted(versions) if REPORTED_LIBRARIES.fullmatch(name)},
    }


def check_hosts(hosts: Sequence[Mapping[str, Any]]) -> Iterator[CheckResult]:
    """Check for idle GPUs, differences between hosts and library conflicts. All hosts must call this function.

    Args:
        hosts: The result of `describe_host` on each host, ordered by rank.
    """
    idle_gpu_count = distributed.count_idle_gpus()
    remedy = (
        "Install the cuda or cuda12 extra."
        if hosts[0]["platform"] == "cpu"
        else "Start one process per GPU or per machine, or hide the idle GPUs with CUDA_VISIBLE_DEVICES."
    )
    yield CheckResult("GPU usage", not idle_gpu_count, f"{idle_gpu_count} visible GPUs are idle", remedy)

    environment_count = len({str((host["libraries"], dict(host["devices"]))) for host in hosts})
    is_uniform = environment_count == 1
    detail = "identical on all hosts" if is_uniform else f"{environment_count} different environments"
    remedy = "Give every process the same library versions, and the same number and type of devices."
    yield CheckResult("host environments", is_uniform, detail, remedy)

    remedies = dict(problem for host in hosts for problem in find_library_problems(host))
    detail = "; ".join(remedies) or "no conflicts"
    yield CheckResult("drivers and libraries", not remedies, detail, " ".join(remedies.values()))


def find_library_problems(host: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield `(problem, remedy)` for each conflict among the CUDA libraries, driver and GPU in a host description."""
    libraries = host["libraries"]
    cuda_versions = [version for version in MIN_DRIVER_BY_CUDA_VERSION if f"jax-cuda{version}-plugin" in libraries]
    builds_by_library = defaultdict(list)
    for name in libraries:
        if match := re.fullmatch(r"(nvidia-(?:cudnn|nccl))-cu\d+|(jax-cuda)\d+-plugin", name):
            builds_by_library[match[1] or match[2]].append(name)
    for builds in builds_by_library.values():
        if len(builds) > 1 and cuda_versions:
            yield f"{' and '.join(builds)} are both installed and conflict with each other", REINSTALL_HINT
    for cuda_version in cuda_versions:
        remedy = "Install the cuda12 extra instead of cuda." if cuda_version == 13 else "Update the driver."
        min_driver = MIN_DRIVER_BY_CUDA_VERSION[cuda_version]
        if host["driver"] and _parse_version(host["driver"]) < min_driver:
            yield (
                f"CUDA {cuda_version} requires driver {min_driver} or later, but {host['driver']} is installed",
                remedy,
            )
        capability = _parse_version(host["compute_capability"] or "")
        if cuda_version == 13 and 0 < capability < MIN_CUDA_13_COMPUTE_CAPABILITY:
            yield f"CUDA 13 does not support GPUs of compute capability {capability}", remedy
        if cuda_version == 13 and capability >= 10 and 13 <= _parse_version(libraries.get("nvidia-cublas", "")) < 13.2:
            yield "cuBLAS before 13.2, which PyTorch pins, is unsafe on this GPU", REINSTALL_HINT


def _parse_version(version: str) -> float:
    """Return `major.minor` as a float, or 0 if `version` does not start with a number."""
    return float(match[0]) if (match := re.match(r"\d+(\.\d+)?", version)) else 0
