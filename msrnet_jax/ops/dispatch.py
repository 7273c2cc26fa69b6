"""Selection of an op's implementation while tracing, and recording of op calls for autotuning."""

import functools
import pkgutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from msrnet_jax.ops.table import DEFAULT_REFERENCE_SWITCHES, SWITCH_BY_OP, get_op, get_switch
from msrnet_jax.ops.target import Target

# A user context is part of the key of every cached trace, so a change of context traces again.
_reference_switches = jax.make_user_context(default_value=DEFAULT_REFERENCE_SWITCHES)
_target = jax.make_user_context(default_value=None)


class Call(NamedTuple):
    """A hashable description of a function call: its static arguments, and the shapes and dtypes of its arrays."""

    function: Callable[..., Any]
    structure: Any
    leaves: tuple[Any, ...]

    @classmethod
    def from_arguments(cls, function: Callable[..., Any], arguments: Sequence[Any]) -> "Call":
        leaves, structure = jax.tree.flatten(tuple(arguments))
        return cls(
            function, structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) if _is_array(x) else x for x in leaves)
        )

    @property
    def arrays(self) -> list[jax.ShapeDtypeStruct]:
        return list(filter(_is_array, self.leaves))

    def get_arguments(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """Return the positional arguments, with `arrays` substituted for `self.arrays`."""
        remaining = iter(arrays)
        return jax.tree.unflatten(self.structure, [next(remaining) if _is_array(x) else x for x in self.leaves])


RecordedCalls = Counter[tuple[str, Call]]
"""The number of calls, by op name and arguments."""

_recorded_calls: ContextVar[RecordedCalls | None] = ContextVar("recorded_calls", default=None)


@contextmanager
def use_implementations(reference_switches: tuple[str, ...], target: Target | None = None) -> Iterator[None]:
    """Trace the ops of `reference_switches` with their references, and the others optimized for `target`.

    Raises:
        ValueError: If a name is not in the table.
    """
    for name in reference_switches:
        get_switch(name)
    with _reference_switches(reference_switches), _target(target):
        yield


def uses_reference(switch: str) -> bool:
    """Return whether the current context selects the references for `switch`. An unknown name raises `ValueError`."""
    get_switch(switch)
    return switch in _reference_switches.value


def get_target() -> Target:
    """Return the target of the current trace. The default covers all of this job's devices, and any platform."""
    return _target.value or Target.from_devices(jax.local_devices())._replace(
        platform=None, device_count=jax.device_count()
    )


@functools.cache
def get_implementation(name: str) -> Callable[..., Any]:
    """Return a function that runs the op `name` with the implementation that the current context selects.

    Raises:
        ValueError: If `name` is not in the table.
    """
    get_op(name)

    def run_op(*arguments: Any) -> Any:
        if _recorded_calls.get() is not None:  # A cached trace would hide the calls of nested ops.
            record_call(name, arguments)
            return _run_selected(name, arguments)
        return run_jitted(Call.from_arguments(run_op, arguments), list(filter(_is_array, jax.tree.leaves(arguments))))

    def run_call(call: Call, arrays: list[Any]) -> Any:
        return _run_selected(name, call.get_arguments(arrays))

    run_call.__name__ = name  # Shown in profiles.
    run_jitted = jax.jit(run_call, static_argnums=0)
    return run_op


def find_optimized(name: str, arguments: Sequence[Any], platform: str | None) -> Callable[..., Any] | None:
    """Return the optimized implementation of the op `name` that applies, or None if the reference applies."""
    implementations = get_op(name).implementations
    if uses_reference(SWITCH_BY_OP[name]):
        return None
    for function, platforms, predicate in implementations:
        if (not platforms or platform in platforms) and (not predicate or import_function(predicate)(*arguments)):
            return import_function(function)
    return None


def import_function(path: str) -> Callable[..., Any]:
    """Return the function that the table names as `module:function`."""
    return pkgutil.resolve_name(f"{__package__}.{path}")


@contextmanager
def record_calls() -> Iterator[RecordedCalls]:
    """Count the op calls that are traced inside the block."""
    calls = RecordedCalls()
    token = _recorded_calls.set(calls)
    try:
        yield calls
    finally:
        _recorded_calls.reset(token)


def record_call(name: str, arguments: Sequence[Any], count: int = 1) -> None:
    """Add `count` calls of the op `name` to the enclosing `record_calls` block, if there is one."""
    if (calls := _recorded_calls.get()) is not None:
        calls[name, Call.from_arguments(get_implementation(name), arguments)] += count


def _run_selected(name: str, arguments: Sequence[Any]) -> Any:
    op, target_platform = get_op(name), get_target().platform

    def select(platform: str | None) -> Callable[..., Any]:
        return find_optimized(name, arguments, platform) or import_function(op.reference)

    if target_platform:
        return select(target_platform)(*arguments)
    # Without a target platform, JAX picks one of the traced branches when it lowers the program.
    default = select(None)
    selected = {platform: select(platform) for x in op.implementations for platform in x.platforms}
    branches = {platform: functools.partial(x, *arguments) for platform, x in selected.items() if x is not default}
    if not branches:
        return default(*arguments)
    return lax.platform_dependent(**branches, default=functools.partial(default, *arguments))


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and not isinstance(leaf, np.generic)
