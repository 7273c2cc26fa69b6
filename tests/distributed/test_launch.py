"""Cluster detection, with `jax.distributed.initialize` mocked."""

from types import SimpleNamespace

import jax
import pytest

from msrnet_jax import InputError, distributed


@pytest.fixture
def get_detection_methods(monkeypatch):
    """A function that initializes a cluster in a mock environment, and returns the methods that JAX was given."""

    def initialize_mock_cluster(launch, environment):
        calls = []
        monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
        monkeypatch.setattr("msrnet_jax.distributed.launch.os", SimpleNamespace(environ=environment))
        monkeypatch.setattr("msrnet_jax.distributed.launch._select_local_gpus", lambda: None)
        distributed.initialize_cluster(launch)
        return [call["cluster_detection_method"] for call in calls]

    return initialize_mock_cluster


@pytest.mark.parametrize(
    ("launch", "environment", "expected_method"),
    [
        (distributed.Launch(), {}, None),
        (distributed.Launch(), {"SLURM_NTASKS": "4"}, None),
        (distributed.Launch(), {"SLURM_STEP_NUM_TASKS": "1", "TPU_WORKER_HOSTNAMES": "localhost"}, None),
        (distributed.Launch("none"), {"SLURM_STEP_NUM_TASKS": "4"}, None),
        (distributed.Launch(), {"SLURM_STEP_NUM_TASKS": "4"}, "slurm"),
        (distributed.Launch(), {"TPU_WORKER_HOSTNAMES": "a,b"}, "gketpu"),
        (distributed.Launch(), {"TPU_PROCESS_ADDRESSES": "a:8471,b:8471"}, "gketpu"),
        (distributed.Launch(), {"TPU_PROCESS_ADDRESSES": "a:8471", "TPU_WORKER_HOSTNAMES": "a,b"}, None),
        (distributed.Launch(), {"TPU_PROCESS_ADDRESSES_PATH": "", "TPU_WORKER_HOSTNAMES": "a,b"}, "gketpu"),
        (distributed.Launch("tpu"), {"TPU_PROCESS_ADDRESSES": "a:8471"}, "gketpu"),
        (distributed.Launch("tpu"), {}, "gcetpu"),
        (distributed.Launch("auto", "127.0.0.1:1", 2, 0), {}, "deactivate"),
    ],
)
def test_cluster_is_initialized_only_when_detected_or_requested(
    launch, environment, expected_method, get_detection_methods
):
    assert get_detection_methods(launch, environment) == ([expected_method] if expected_method else [])


@pytest.mark.parametrize(
    ("cluster", "file_addresses", "variable_addresses", "expected_methods"),
    [("auto", "a:1,b:1\n", "a:1", ["gketpu"]), ("auto", "a:1\n", "a:1,b:1", []), ("tpu", "a:1\n", "", ["gketpu"])],
)
def test_tpu_address_file_has_precedence(
    cluster, file_addresses, variable_addresses, expected_methods, get_detection_methods, tmp_path
):
    path = tmp_path / "addresses"
    path.write_text(file_addresses)
    environment = {"TPU_PROCESS_ADDRESSES_PATH": str(path), "TPU_PROCESS_ADDRESSES": variable_addresses}
    assert get_detection_methods(distributed.Launch(cluster), environment) == expected_methods


@pytest.mark.parametrize(("content", "message"), [(None, "cannot be read"), ("\n", "is an empty file")])
def test_invalid_tpu_address_file_is_reported(content, message, get_detection_methods, tmp_path):
    path = tmp_path / "addresses"
    if content:
        path.write_text(content)
    environment = {"TPU_PROCESS_ADDRESSES_PATH": str(path)}
    with pytest.raises(InputError, match=f"TPU_PROCESS_ADDRESSES_PATH=.* {message}"):
        get_detection_methods(distributed.Launch(), environment)
    assert get_detection_methods(distributed.Launch("none"), environment) == []


def test_incomplete_coordinator_flags_are_rejected():
    with pytest.raises(InputError, match="must be given together"):
        distributed.initialize_cluster(distributed.Launch(coordinator="127.0.0.1:1"))
