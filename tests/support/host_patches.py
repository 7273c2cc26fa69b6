"""Patches that multi-host tests apply in each CLI process, through `start_cli(patch=...)`.

They set attributes with `mock.patch.object`, which raises if the attribute has been renamed.
"""

import itertools
from unittest import mock

import jax
from jax._src.distributed import global_state

from msrnet_jax import InputError
from msrnet_jax.distributed import launch
from msrnet_jax.training import compiled, loop


def swap_process_indices():
    """Make `jax.process_index()` differ from the distributed process ID, as on a TPU pod."""

    def initialize_devices_with_swapped_id():
        global_state.process_id = 1 - global_state.process_id
        jax.devices()
        global_state.process_id = 1 - global_state.process_id
        assert jax.process_index() != global_state.process_id

    mock.patch.object(launch, "_select_local_gpus", initialize_devices_with_swapped_id).start()


def degrade_second_host():
    """Give host 1 a memory limit of one byte, and a missing file after five batches."""
    make_training_batches = loop.make_training_batches

    def get_memory_limit(mesh):
        return 1 if jax.process_index() else 1e12

    def iter_batches_until_failure(*args, **kwargs):
        yield from itertools.islice(make_training_batches(*args, **kwargs), 5 if jax.process_index() else None)
        raise InputError("x.png is missing.")

    mock.patch.object(compiled, "get_device_memory_limit", get_memory_limit).start()
    mock.patch.object(loop, "make_training_batches", iter_batches_until_failure).start()
