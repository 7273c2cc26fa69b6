"""Launching of Pallas kernels: compiled by Mosaic GPU, or interpreted on a CPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jax.sharding import PartitionSpec

WARPS_PER_BLOCK = 4
THREADS_PER_WARP = 32


class KernelContext(NamedTuple):
    """A kernel's first argument. It hides the differences between Mosaic GPU and the interpreter."""

    block_index: Array
    load: Callable[[Any], Array]
    """Reads a reference as float32."""
    broadcast: Callable[[Array, Sequence[int], Sequence[int]], Array]
    """Has the signature of `lax.broadcast_in_dim`."""


def launch_kernel(
    kernel: Callable[..., None],
    block_count: int,
    layouts: Mapping[int, Any],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
) -> Sequence[Array]:
    """Run `kernel` once per thread block, and return its output arrays.

    Args:
        kernel: Takes a `KernelContext`, then references to the full inputs and outputs. It must not read what it
            writes, because the threads are not synchronized.
        block_count: The grid size. The grid has one axis, because CUDA limits the other two to 65,535 blocks.
        layouts: The Mosaic layout that distributes an array over the threads, by array rank.
        inputs: The input arrays.
        outputs: The shape and dtype of each output.
    """

    def run_interpreted(*refs: Any) -> None:
        kernel(KernelContext(pl.program_id(0), lambda x: x[...].astype(jnp.float32), lax.broadcast_in_dim), *refs)

    def load(x: Any) -> Array:
        return mosaic_gpu.load(x, layout=layouts[len(x.shape)], optimized=False).astype(jnp.float32)

    def broadcast(x: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
        return mosaic_gpu.layout_cast(lax.broadcast_in_dim(x, shape, axes), layouts[len(shape)])

    def run_compiled(*refs: Any) -> None:
        kernel(KernelContext(lax.axis_index("block"), load, broadcast), *refs)

    # The default lowering semantics infer the layouts, which compiles ten times slower.
    options = mosaic_gpu.CompilerParams(
        approx_math=True, unsafe_no_auto_barriers=True, lowering_semantics=mosaic_gpu.LoweringSemantics.Lane
    )
    return lax.platform_dependent(
        *inputs,
        cpu=pl.pallas_call(run_interpreted, tuple(outputs), grid=(block_count,), interpret=True),
        default=mosaic_gpu.kernel(
            run_compiled, out_type=tuple(outputs), grid=(block_count,), grid_names=("block",), compiler_params=options
        ),
    )


def map_batch_shards(function: Callable[..., Any], parameters: Sequence[Array], activations: Sequence[Array]) -> Any:
    """Run `function(*parameters, *activations)` on each device's shard of the batch.

    XLA cannot partition a custom kernel, and would otherwise gather the full batch on every device.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1 or mesh.manual_axes:
        return function(*parameters, *activations)
    # A custom model may normalize an array without a batch axis, such as a learned token.
    has_batch_axis = activations[0].ndim > 1 and len(activations[0]) % mesh.size == 0
    spec = PartitionSpec(mesh.axis_names) if has_batch_axis else PartitionSpec()
    in_specs = (*[PartitionSpec()] * len(parameters), *[spec] * len(activations))
    return jax.shard_map(function, in_specs=in_specs, out_specs=spec, check_vma=False)(*parameters, *activations)
