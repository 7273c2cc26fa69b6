"""Multi-host execution of one command. On a single host, these functions need no communication."""

from msrnet_jax.distributed.collective import (
    all_gather_object,
    broadcast_from_main_host,
    get_host_shard,
    is_main_host,
    map_across_hosts,
    run_on_main_host,
    synchronize_errors,
)
from msrnet_jax.distributed.launch import Launch, count_idle_gpus, initialize_cluster

__all__ = [
    "Launch",
    "all_gather_object",
    "broadcast_from_main_host",
    "count_idle_gpus",
    "get_host_shard",
    "initialize_cluster",
    "is_main_host",
    "map_across_hosts",
    "run_on_main_host",
    "synchronize_errors",
]
