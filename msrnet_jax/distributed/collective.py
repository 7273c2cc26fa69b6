"""Collective operations that distribute work, results and errors across hosts. Every host must make the same calls."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from msrnet_jax.errors import InputError, TrainingError


def is_main_host() -> bool:
    """Return whether this is host 0, the only host that writes shared files and prints results."""
    return jax.process_index() == 0


def get_host_shard() -> tuple[int, int]:
    """Return `(rank, host_count)` for this host."""
    return jax.process_index(), jax.process_count()


@contextmanager
def synchronize_errors() -> Iterator[None]:
    """Wait for all hosts at the end of the block, and raise one host's error on all of them.

    Otherwise, the other hosts would hang in their next collective operation. This covers `InputError`,
    `TrainingError` and `OSError`. If several hosts fail, the error of the lowest rank is raised.
    """
    local_error = None
    try:
        yield
    except (InputError, TrainingError, OSError) as error:
        local_error = error
    for host_error in all_gather_object(local_error):
        if host_error is not None:
            raise host_error


def run_on_main_host[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on the main host only, and return its result or raise its error on every host."""
    with synchronize_errors():
        result = function() if is_main_host() else None
    return all_gather_object(result)[0]


def broadcast_from_main_host[Result](arrays: Result) -> Result:
    """Return the main host's values of a pytree of arrays. Every host must pass arrays of the same shapes."""
    return multihost_utils.broadcast_one_to_all(arrays) if jax.process_count() > 1 else arrays


def map_across_hosts[Item, Result](
    function: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item], chunk_size: int = 1
) -> Iterable[Result]:
    """Distribute `items` round-robin across hosts, and return all results on every host, in the order of `items`.

    Args:
        function: Maps this host's items to one picklable result each. It must use only this host's devices.
        items: The same sequence on every host.
        chunk_size: The number of consecutive items that stay together on one host.
    """
    rank, host_count = get_host_shard()
    if host_count == 1:
        return function(items)
    item_ranks = [index // chunk_size % host_count for index in range(len(items))]
    local_items = [item for item, item_rank in zip(items, item_ranks, strict=True) if item_rank == rank]
    with synchronize_errors():
        local_results = list(function(local_items))
    results_by_rank: list[Iterator[Result]] = [iter(results) for results in all_gather_object(local_results)]
    return [next(results_by_rank[item_rank]) for item_rank in item_ranks]


def all_gather_object(value: Any) -> list[Any]:
    """Return every host's picklable `value`, in rank order."""
    if jax.process_count() == 1:
        return [value]
    payload = np.frombuffer(pickle.dumps(value), np.uint8)
    max_length = multihost_utils.process_allgather(np.int32(len(payload))).max()
    # Pad to a power of two, because each distinct length needs a compilation.
    padded_payload = np.pad(payload, (0, 2 ** int(max_length).bit_length() - len(payload)))
    # Unpickling is safe, because only this job's processes send these bytes.
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded_payload)]
