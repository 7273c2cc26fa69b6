"""The number of input workers that a machine's cores and memory can support."""

import math
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msrnet_jax.data.workers import BATCHES_PER_WORKER
from msrnet_jax.parallel import get_usable_cores

MAX_WORKERS_PER_DEVICE = 16
MIN_CORES_TO_RESERVE_ONE = 5
"""With at least this many cores, one is left to the training process. With fewer, input needs them all."""
MAX_MEMORY_FRACTION = 0.25
WORKER_BASE_BYTES = 200_000_000
"""An allowance for a worker's interpreter, libraries and decoded image."""
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


class ProcessResources(NamedTuple):
    """The resources that one process may use. The other processes on its machine may share them."""

    machine: str
    cores: frozenset[int]
    cpu_quota: float
    """The number of cores' worth of CPU time that a container allows, or infinity."""
    memory_bytes: float


def get_process_resources() -> ProcessResources:
    """Return the resources of this process on Linux, within the limits of its cgroups (version 1 or 2)."""
    cpu_quotas = [math.inf]
    memory_limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for directory in _iter_cgroup_directories():
        for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if values := _read_limit(directory, file_names):
                cpu_quotas.append(values[0] / values[1])
        for file_name in ("memory.max", "memory.limit_in_bytes"):
            memory_limits += _read_limit(directory, [file_name])
    return ProcessResources(socket.gethostname(), get_usable_cores(), min(cpu_quotas), min(memory_limits))


def choose_worker_count(
    local: ProcessResources, processes: Sequence[ProcessResources], device_count: int, batch_bytes: int
) -> int:
    """Return the number of workers for one training process, or 0 if not even one fits in memory.

    Args:
        local: The resources of the process.
        processes: The resources of every process of the job, including `local`.
        device_count: The number of devices that the process drives.
        batch_bytes: The size of the process's slice of a batch.
    """
    peers = [process for process in processes if process.machine == local.machine]
    core_share = math.fsum(1 / sum(core in peer.cores for peer in peers) for core in local.cores)
    core_count = max(1, round(min(core_share, local.cpu_quota / len(peers))))
    if core_count >= MIN_CORES_TO_RESERVE_ONE:
        core_count -= 1
    memory_budget = MAX_MEMORY_FRACTION * local.memory_bytes / len(peers)
    max_count_in_memory = int(memory_budget / (WORKER_BASE_BYTES + BATCHES_PER_WORKER * batch_bytes))
    return min(core_count, max_count_in_memory, MAX_WORKERS_PER_DEVICE * device_count)


def _iter_cgroup_directories() -> Iterator[Path]:
    """Yield the directory of each cgroup of this process, and of its ancestors, whose limits also apply."""
    with suppress(OSError):
        for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            relative_path = Path(group.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / path for path in (relative_path, *relative_path.parents))


def _read_limit(directory: Path, file_names: Sequence[str]) -> list[int]:
    """Return the numbers in the files, or an empty list if a file is missing or means "unlimited" (`max` or -1)."""
    try:
        values = [int(word) for name in file_names for word in (directory / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return [] if -1 in values else values
