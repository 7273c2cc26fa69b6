"""The numerical settings of a model: its compute dtype, its matmul precision and its op implementations."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from msrnet_jax.ops.dispatch import use_implementations
from msrnet_jax.ops.table import DEFAULT_REFERENCE_SWITCHES, SWITCHES
from msrnet_jax.ops.target import Target, cpu_has_bfloat16, is_ampere_or_later


class Numerics(NamedTuple):
    """Hashable settings under which a model is traced."""

    dtype: jnp.dtype = jnp.dtype("float32")
    reference_switches: tuple[str, ...] = DEFAULT_REFERENCE_SWITCHES
    """The switches whose ops use their reference implementations."""
    mesh: AbstractMesh | None = None
    """The mesh that the batch is sharded over. Pallas kernels need it."""
    target: Target | None = None

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Apply these settings to everything that is traced inside the block."""
        uses_kernels = any(x.is_pallas_kernel and name not in self.reference_switches for name, x in SWITCHES.items())
        mesh = self.mesh if uses_kernels and jax.sharding.get_abstract_mesh().empty else None
        with (
            set_matmul_precision(self.dtype),
            use_implementations(self.reference_switches, self.target),
            jax.sharding.use_abstract_mesh(mesh) if mesh else nullcontext(),
        ):
            yield


REFERENCE = Numerics(reference_switches=tuple(SWITCHES))
"""Float32 with every reference implementation: what the optimized implementations are checked against."""


def resolve_dtype(precision: str, device: Any, use_bfloat16_on_cpu: bool = False) -> jnp.dtype:
    """Return the compute dtype for `precision`. `auto` is bfloat16 if `device` has native bfloat16 matmuls."""
    if precision != "auto":
        return jnp.dtype(precision)
    if device.platform == "cpu":
        return jnp.dtype("bfloat16" if use_bfloat16_on_cpu and cpu_has_bfloat16() else "float32")
    return jnp.dtype("bfloat16" if device.platform == "tpu" or is_ampere_or_later(device) else "float32")


def set_matmul_precision(dtype: jnp.dtype) -> AbstractContextManager[Any]:
    """Return a context in which float32 matmuls use full float32. JAX defaults to TF32 on GPUs and bfloat16 on TPUs."""
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default")
