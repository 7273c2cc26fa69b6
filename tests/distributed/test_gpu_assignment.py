"""Discovery of GPUs and their assignment to processes."""

import json
from importlib import import_module
from types import SimpleNamespace

import jax
import pytest

from msrnet_jax import distributed
from msrnet_jax.distributed import gpus, launch
from msrnet_jax.distributed.gpus import VisibleGpus, assign_gpus, get_visible_gpus


@pytest.mark.parametrize(
    ("processes", "expected_indices"),
    [
        ([("a", "wxyz"), ("b", "wxyz")], [[0, 1, 2, 3]] * 2),  # One task per node.
        ([("a", "wx"), ("b", "yz"), ("a", "wx"), ("b", "yz")], [[0], [0], [1], [1]]),  # One task per GPU.
        ([("a", "w"), ("a", "x")], [[0], [0]]),  # --gpus-per-task=1
        ([("a", "wx"), ("a", "yz")], [[0, 1], [0, 1]]),
        ([("a", "wxy"), ("a", "wxy")], [[0], [1]]),
        ([("a", ""), ("a", "")], [[], []]),
    ],
)
def test_gpus_are_divided_among_processes(processes, expected_indices):
    """Each process is given as its machine's name and one letter per visible GPU."""
    visible_gpus = [VisibleGpus(machine, list(letters)) for machine, letters in processes]
    assert [assign_gpus(rank, visible_gpus) for rank in range(len(processes))] == expected_indices


def test_gpus_are_identified_by_uuid_and_idle_gpus_are_counted(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b; echo GPU-c\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    jax.devices()  # Initialize the backend before JAX_PLATFORMS is removed.
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert distributed.count_idle_gpus() == 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1")
    assert get_visible_gpus().gpus == ["GPU-c", "GPU-a"]


@pytest.fixture
def amd_environment(tmp_path, monkeypatch):
    """The environment variables of a mock machine with the ROCm plugin, whose accessible GPUs are nodes 2, 9 and 10."""
    for node, simd_count in {0: 0, 2: 304, 9: 304, 10: 304}.items():
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"cpu_cores_count 0\nsimd_count {simd_count}\n")
    (tmp_path / "3" / "properties").mkdir(parents=True)  # Reading it fails, as for a GPU outside the cgroup.
    environment = {"SLURMD_NODENAME": "a"}
    monkeypatch.setattr(gpus, "KFD_NODES_DIRECTORY", tmp_path)
    monkeypatch.setattr(gpus, "query_gpus", lambda field: [])
    mock_plugins(monkeypatch, "jax_plugins.xla_rocm7")
    for module in (gpus, launch):
        monkeypatch.setattr(module, "os", SimpleNamespace(environ=environment))
    return environment


def mock_plugins(monkeypatch, *module_names):
    plugins = [SimpleNamespace(value=name) for name in module_names]
    monkeypatch.setattr(gpus, "metadata", SimpleNamespace(entry_points=lambda group: plugins))


@pytest.mark.parametrize(
    ("variables", "expected_nodes"),
    [
        ({}, [2, 9, 10]),
        ({"ROCR_VISIBLE_DEVICES": "2,0"}, [10, 2]),
        ({"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"}, [9]),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "CUDA_VISIBLE_DEVICES": "1"}, [10]),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "CUDA_VISIBLE_DEVICES": "1,2"}, [9, 10]),
        ({"ROCR_VISIBLE_DEVICES": ""}, []),
    ],
)
def test_amd_gpus_are_listed_and_selected(variables, expected_nodes, amd_environment):
    amd_environment.update(variables)
    assert get_visible_gpus().gpus == [f"kfd-node-{node}" for node in expected_nodes]


def test_idle_amd_gpus_are_counted_only_with_rocm_plugin(amd_environment, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(platform="gpu")])
    assert distributed.count_idle_gpus() == 2
    mock_plugins(monkeypatch)
    assert distributed.count_idle_gpus() == 0


@pytest.mark.parametrize(
    ("variables", "peer_machine", "expected_selection"),
    [
        ({}, "b", "0,1,2"),
        ({"ROCR_VISIBLE_DEVICES": "0,1,2,3"}, "a", "2,3"),
        ({"ROCR_VISIBLE_DEVICES": ""}, "b", "all"),
        ({"ROCR_VISIBLE_DEVICES": ""}, "a", None),
        ({"JAX_LOCAL_DEVICE_IDS": "1"}, "b", None),
    ],
)
def test_gpu_selection_applies_to_every_vendor(
    variables, peer_machine, expected_selection, amd_environment, monkeypatch
):
    def all_gather_text(text):
        return 1, [json.dumps([peer_machine, json.loads(text)[1]]), text]

    amd_environment.update(variables)
    options = {}
    monkeypatch.setattr(launch.runtime, "all_gather_text", all_gather_text)
    monkeypatch.setattr(launch, "jax", SimpleNamespace(config=SimpleNamespace(update=options.__setitem__)))
    launch._select_local_gpus()
    assert options == (dict.fromkeys(launch.VISIBLE_DEVICES_OPTIONS, expected_selection) if expected_selection else {})


def test_version_probe_private_jax_distributed_names_exist():
    assert {"process_id", "num_processes", "client"} <= set(dir(import_module("jax._src.distributed").global_state))
    assert set(launch.VISIBLE_DEVICES_OPTIONS) == {name for name in jax.config.values if "visible_devices" in name}
