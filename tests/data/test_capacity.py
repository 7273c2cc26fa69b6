"""The automatic number of input workers."""

import math
import sys

import pytest

from msrnet_jax.data import capacity
from msrnet_jax.data.capacity import ProcessResources, choose_worker_count

BATCH_BYTES = 30_000_000


def make_resources(cores, machine="a", cpu_quota=math.inf, memory_bytes=1e12):
    return ProcessResources(machine, frozenset(cores), cpu_quota, memory_bytes)


@pytest.mark.parametrize(
    ("processes", "device_count", "expected"),
    [
        pytest.param([make_resources(range(1))], 1, 1, id="one_core"),
        pytest.param([make_resources(range(2))], 1, 2, id="two_cores"),
        pytest.param([make_resources(range(96))], 8, 95, id="eight_devices"),
        pytest.param([make_resources(range(96))], 1, 16, id="one_device"),
        pytest.param([make_resources(range(96))] * 8, 1, 11, id="shared_cores"),
        pytest.param([make_resources(range(2))] * 8, 1, 1, id="fewer_cores_than_processes"),
        pytest.param([make_resources(range(12)), make_resources(range(12, 24))], 1, 11, id="bound_cores"),
        pytest.param([make_resources(range(12)), make_resources(range(12), "b")], 1, 11, id="two_machines"),
        pytest.param([make_resources(range(96), cpu_quota=8)], 8, 7, id="cpu_quota"),
        pytest.param([make_resources(range(96), memory_bytes=16e9)] * 2, 8, 5, id="shared_memory_limit"),
        pytest.param([make_resources(range(96), memory_bytes=1e9)], 8, 0, id="no_memory"),
    ],
)
def test_worker_count_fits_cores_and_memory(processes, device_count, expected):
    assert choose_worker_count(processes[0], processes, device_count, BATCH_BYTES) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups exist only on Linux")
@pytest.mark.parametrize(
    ("membership", "files"),
    [
        pytest.param(
            "0::/job/step",
            {"job/step/cpu.max": "max 100000", "job/cpu.max": "250000 100000"}
            | {"job/step/memory.max": "max", "job/memory.max": "4096"},
            id="version_2",
        ),
        pytest.param(
            "4:memory:/docker/1\n1:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "250000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
            | {"cpu,cpuacct/docker/cpu.cfs_quota_us": "-1", "cpu,cpuacct/docker/cpu.cfs_period_us": "100000"}
            | {"memory/memory.limit_in_bytes": "4096"},
            id="version_1",
        ),
    ],
)
def test_cgroup_limits_are_read(membership, files, tmp_path, monkeypatch):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(capacity, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(capacity, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    resources = capacity.get_process_resources()
    assert (resources.cpu_quota, resources.memory_bytes) == (2.5, 4096)
