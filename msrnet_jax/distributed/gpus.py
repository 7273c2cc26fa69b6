"""Assignment of a machine's GPUs to the processes that run on it."""

import os
import re
import shutil
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

KFD_NODES_DIRECTORY = Path("/sys/class/kfd/kfd/topology/nodes")
"""AMD's kernel driver describes each CPU and GPU in a numbered subdirectory."""


class VisibleGpus(NamedTuple):
    """The GPUs that are visible to one process, and the name of its machine."""

    machine: str
    gpus: Sequence[str]
    """Unique IDs in device order. Indices are ambiguous: under a scheduler, each process may see a different GPU 0."""


def query_gpus(field: str) -> list[str]:
    """Return an `nvidia-smi` field for each GPU that this process can access, or an empty list if the query fails."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True)
    return [] if result.returncode else result.stdout.splitlines()


def get_visible_gpus() -> VisibleGpus:
    """Return the accessible NVIDIA or AMD GPUs that the vendor's `*_VISIBLE_DEVICES` variables select."""
    machine = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    selections = [os.environ.get("CUDA_VISIBLE_DEVICES")]
    if not (gpus := query_gpus("uuid")):
        gpus = _list_amd_gpus()
        # HIP selects among the GPUs that ROCR exposes, and accepts CUDA's variable as an alias of its own.
        selections = [os.environ.get("ROCR_VISIBLE_DEVICES"), os.environ.get("HIP_VISIBLE_DEVICES", selections[0])]
    for selection in dict.fromkeys(selections):  # Slurm exports one selection in the variables of all vendors.
        if selection is not None:
            gpus = _select_gpus(gpus, selection)
    return VisibleGpus(machine, gpus)


def assign_gpus(rank: int, gpus_by_rank: Sequence[VisibleGpus]) -> list[int]:
    """Return the device indices that process `rank` should use.

    Processes with the same visible GPUs split them evenly, in rank order. If there are fewer GPUs than processes, each
    process gets all of them.
    """
    visible_gpus = gpus_by_rank[rank]
    peer_ranks = [peer_rank for peer_rank, peer_gpus in enumerate(gpus_by_rank) if peer_gpus == visible_gpus]
    device_indices = list(range(len(visible_gpus.gpus)))
    gpus_per_process = len(device_indices) // len(peer_ranks)
    if gpus_per_process == 0:
        return device_indices
    start = peer_ranks.index(rank) * gpus_per_process
    return device_indices[start : start + gpus_per_process]


def _select_gpus(gpus: Sequence[str], selection: str) -> list[str]:
    """Return the IDs for a comma-separated `selection`. An entry that is not an index of `gpus` is its own ID."""
    entries = [entry for entry in map(str.strip, selection.split(",")) if entry not in ("", "-1", "NoDevFiles")]
    return [gpus[int(entry)] if entry.isdigit() and int(entry) < len(gpus) else entry for entry in entries]


def _list_amd_gpus() -> list[str]:
    """Return an ID for each accessible AMD GPU.

    The list is empty without JAX's ROCm plugin, so that a CPU run does not report integrated graphics as an idle GPU.
    """
    nodes = sorted(KFD_NODES_DIRECTORY.glob("[0-9]*"), key=lambda node: int(node.name))
    if not nodes or not any("rocm" in plugin.value for plugin in metadata.entry_points(group="jax_plugins")):
        return []
    gpus = []
    for node in nodes:
        with suppress(OSError):  # The driver denies access to a GPU outside this process's cgroup.
            if re.search(r"^simd_count [1-9]", (node / "properties").read_text(), re.MULTILINE):
                gpus.append(f"kfd-node-{node.name}")
    return gpus
