"""The device mesh and data-parallel shardings: state is replicated, and batches are sharded along their first axis."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

BATCH_AXIS = "batch"


def make_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """Return a one-dimensional mesh over `devices`, or over all devices.

    Devices are sorted by host, so that each host holds a contiguous slice of a batch.
    """
    sorted_devices = sorted(devices or jax.devices(), key=lambda device: device.process_index)
    # With explicit axes, every reshape of a batch would have to specify its output sharding.
    return Mesh(np.array(sorted_devices), (BATCH_AXIS,), axis_types=(AxisType.Auto,))


def make_replicated_sharding(mesh: Mesh) -> NamedSharding:
    """Return the sharding that puts a full copy of an array on every device."""
    return NamedSharding(mesh, PartitionSpec())


def make_batch_sharding(mesh: Mesh) -> NamedSharding:
    """Return the sharding that splits an array's first axis across the devices."""
    return NamedSharding(mesh, PartitionSpec(BATCH_AXIS))


def replicate[Tree](tree: Tree, mesh: Mesh) -> Tree:
    """Copy a pytree of arrays to every device of `mesh`. Every host must pass the same values."""
    return _put_on_devices(tree, make_replicated_sharding(mesh))


def shard_batch[Tree](batch: Tree, mesh: Mesh) -> Tree:
    """Return the global batch, sharded along its first axis. Each host passes only its local slice as `batch`."""
    return _put_on_devices(batch, make_batch_sharding(mesh))


def make_host_zeros[Tree](abstract: Tree) -> Tree:
    """Return NumPy zeros with the shapes and dtypes of `abstract`. `jnp.zeros` would compile once per shape."""
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), abstract)


def _put_on_devices[Tree](tree: Tree, sharding: NamedSharding) -> Tree:
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x)), tree)
