"""The two operations that need JAX's private distributed runtime API. No other module imports `jax._src`."""

import jax
from jax._src.distributed import global_state

GATHER_TIMEOUT_MS = 300_000


def all_gather_text(text: str) -> tuple[int, list[str]]:
    """Return this process's rank, and every process's `text` in rank order.

    This uses the coordinator's key-value store, so it works before any device is initialized.
    """
    client = global_state.client
    rank = global_state.process_id
    assert client is not None
    client.key_value_set(f"msrnet_jax/{rank}", text)
    texts = [
        client.blocking_key_value_get(f"msrnet_jax/{peer_rank}", GATHER_TIMEOUT_MS)
        for peer_rank in range(global_state.num_processes)
    ]
    return rank, texts


def align_process_id() -> None:
    """Set the distributed runtime's process ID to `jax.process_index()`.

    A TPU pod numbers its hosts by chip topology, not by launch order. Orbax compares the two numbers, and fails to
    save if they differ.
    """
    global_state.process_id = jax.process_index()
