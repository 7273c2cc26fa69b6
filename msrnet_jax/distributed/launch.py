"""Initialization of a multi-host cluster, and selection of this process's GPUs."""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from msrnet_jax.distributed import runtime
from msrnet_jax.distributed.collective import all_gather_object, is_main_host
from msrnet_jax.distributed.gpus import VisibleGpus, assign_gpus, get_visible_gpus
from msrnet_jax.errors import InputError

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "[::1]")
VISIBLE_DEVICES_OPTIONS = ("jax_cuda_visible_devices", "jax_rocm_visible_devices", "jax_oneapi_visible_devices")
"""Under Slurm, `jax.distributed.initialize` restricts each of these to one GPU."""


@dataclass(frozen=True)
class Launch:
    """Options for connecting the hosts of a job. Each field has a command-line flag of the same name.

    Attributes:
        cluster: "none", "slurm", "tpu", or "auto" to detect `srun` and GKE from environment variables.
        coordinator: The `HOST:PORT` at which process 0 listens, for a job without a scheduler.
        num_processes: The total number of processes. Required with `coordinator`.
        process_id: This process's rank, starting at 0. Required with `coordinator`.
        host_timeout: The number of seconds without a heartbeat after which a host is considered failed.
    """

    cluster: str = "auto"
    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    host_timeout: int = 100


def initialize_cluster(launch: Launch) -> None:
    """Connect to the other hosts, if there are any, and limit all hosts but the main one to error messages.

    An existing connection is reused. Only `launch` and the scheduler's environment variables are read, because JAX's
    automatic detection may query a cloud metadata server.

    Raises:
        InputError: If `launch` is invalid, the connection fails, or a TPU pod's host runs without the others.
    """
    if not jax.distributed.is_initialized() and (options := _get_initialize_options(launch)):
        # JAX's preemption service would intercept SIGTERM even when no training loop handles it.
        jax.config.update("jax_enable_preemption_service", False)
        try:
            jax.distributed.initialize(**options, heartbeat_timeout_seconds=launch.host_timeout)
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"The hosts could not connect. Check --cluster and --coordinator on every host: {error}"
            ) from None
        _select_local_gpus()
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise InputError("This machine is one host of a TPU pod. Run the command on every host with --cluster tpu.")
    if not is_main_host():
        logging.getLogger("msrnet_jax").setLevel(logging.ERROR)


def count_idle_gpus() -> int:
    """Return the number of GPUs that are visible to a host but unused by JAX. Every host must call this."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return 0
    visible_gpus = {(host.machine, gpu) for host in all_gather_object(get_visible_gpus()) for gpu in host.gpus}
    used_count = sum(device.platform == "gpu" for device in jax.devices())
    return max(0, len(visible_gpus) - used_count)


def _select_local_gpus() -> None:
    """Override JAX's default of one GPU per Slurm task, and of all GPUs for each manually started process."""
    rank, texts = runtime.all_gather_text(json.dumps(get_visible_gpus()))
    gpus_by_rank = [VisibleGpus(*json.loads(text)) for text in texts]
    selection = ",".join(map(str, assign_gpus(rank, gpus_by_rank)))
    if not selection and [peer.machine for peer in gpus_by_rank].count(gpus_by_rank[rank].machine) == 1:
        selection = "all"  # A machine's only process also gets the GPUs that `get_visible_gpus` cannot list.
    if selection and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        for option in VISIBLE_DEVICES_OPTIONS:
            jax.config.update(option, selection)


def _get_initialize_options(launch: Launch) -> dict[str, Any]:
    if (launch.coordinator, launch.num_processes, launch.process_id) != (None, None, None):
        return _get_explicit_options(launch)
    cluster = _detect_cluster() if launch.cluster == "auto" else launch.cluster
    if cluster == "tpu":
        return {"cluster_detection_method": "gketpu" if _read_gke_addresses() else "gcetpu"}
    return {"none": {}, "slurm": {"cluster_detection_method": "slurm"}}[cluster]


def _get_explicit_options(launch: Launch) -> dict[str, Any]:
    if launch.coordinator is None or launch.num_processes is None or launch.process_id is None:
        raise InputError(
            "--coordinator, --num-processes and --process-id must be given together, but are "
            f"{launch.coordinator}, {launch.num_processes} and {launch.process_id}."
        )
    host, _, port = launch.coordinator.rpartition(":")
    if not host or not port.isdigit():
        raise InputError(f"--coordinator must have the format HOST:PORT, but is {launch.coordinator}.")
    return {
        "coordinator_address": launch.coordinator,
        "num_processes": launch.num_processes,
        "process_id": launch.process_id,
        "cluster_detection_method": "deactivate",
        # The coordinator listens on every interface by default, which is unnecessary on a single machine.
        "coordinator_bind_address": launch.coordinator if host in LOOPBACK_HOSTS else None,
    }


def _detect_cluster() -> str:
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return "slurm"
    return "tpu" if "," in _read_gke_addresses() else "none"


def _read_gke_addresses() -> str:
    """Return the comma-separated hosts of a GKE TPU slice, from the same source as JAX, or "" outside GKE."""
    if not (path := os.environ.get("TPU_PROCESS_ADDRESSES_PATH")):
        return os.environ.get("TPU_PROCESS_ADDRESSES", os.environ.get("TPU_WORKER_HOSTNAMES", ""))
    remedy = "Correct the variable, or pass --cluster none to run on one host."
    try:
        addresses = Path(path).read_text(encoding="utf-8").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"TPU_PROCESS_ADDRESSES_PATH={path} cannot be read: {error}. {remedy}") from None
    if not addresses:
        raise InputError(f"TPU_PROCESS_ADDRESSES_PATH={path} is an empty file. {remedy}")
    return addresses
