"""JAX transforms for a model's repeated blocks: shared tracing, and rematerialization (gradient checkpointing)."""

import functools
from collections.abc import Callable
from typing import Any, Literal, cast

from flax import nnx


def recomputable[Method: Callable[..., Any]](call: Method) -> Method:
    """Decorate a block's `__call__` so that `set_block_transform` applies to it. Its arguments must be arrays."""
    transformed: dict[str | None, Callable[..., Any]] = {
        None: call,
        "jit": nnx.jit(call),
        "remat": nnx.jit(nnx.remat(call)),
    }

    @functools.wraps(call)
    def call_transformed(self: nnx.Module, *inputs: Any) -> Any:
        return transformed[getattr(self, "block_transform", None)](self, *inputs)

    return cast(Method, call_transformed)


def set_block_transform(transform: Literal["jit", "remat"], model: nnx.Module) -> None:
    """Select how every `recomputable` block of `model` runs.

    Args:
        transform: `jit` traces identical blocks only once. `remat` also recomputes each block in the backward pass.
        model: A module that was created inside the current trace. Flax's transforms reject one from a closure.
    """
    for _, module in list(nnx.iter_modules(model)):
        setattr(module, "block_transform", transform)  # noqa: B010
