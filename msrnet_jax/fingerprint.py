"""Names and digests of a config's custom functions and classes. A run stores both to detect changed code on resume.

Stored runs depend on the exact token sequence that this module hashes: any change to it stops them from resuming.
"""

import functools
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

EXTERNAL_PREFIX = "external:"
"""The prefix of the stored name of custom code. The name is only a label, and is never imported."""


def get_external_name(code: Any) -> str:
    """Return the name that is stored for a custom function, class or callable object, such as `external:my_loss`."""
    function = getattr(code, "func", code)  # Unwrap `functools.partial`.
    return EXTERNAL_PREFIX + getattr(function, "__name__", type(function).__name__)


def is_external(value: object) -> bool:
    """Return whether `value` is a name from `get_external_name`."""
    return isinstance(value, str) and value.startswith(EXTERNAL_PREFIX)


def compute_code_digest(code: Any) -> str:
    """Return a 16-digit hexadecimal hash of a custom function, class or object.

    The hash covers the user's bytecode and the values and helpers that it references, but not comments, formatting or
    library code. Bytecode differs between minor versions of Python, so digests do too.
    """
    return hashlib.sha256("\0".join(_iter_tokens(code, {})).encode()).hexdigest()[:16]


def _iter_tokens(value: Any, ancestors: dict[int, Any]) -> Iterator[str]:
    """Yield the strings that represent `value`, depth first. `ancestors` breaks reference cycles."""
    if isinstance(value, str | bytes | int | float | complex | range | slice | None):
        yield repr(value)
    elif id(value) not in ancestors:
        yield type(value).__name__
        for child in _get_children(value):
            yield from _iter_tokens(child, ancestors | {id(value): value})


def _get_children(value: Any) -> list[Any]:
    """Return the values that determine the behavior of `value`."""
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(compute_code_digest, value))
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, FunctionType):
        return _get_function_children(value)
    if isinstance(value, type):
        return _get_class_children(value)
    if hasattr(value, "__array__"):
        return [value.__array__().tobytes()]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    fields = dict(getattr(value, "__dict__", {}))
    if _is_library_module(type(value).__module__):  # Hash a library object's settings, but not its internal state.
        fields = {
            name: field for name, field in fields.items() if not name.startswith("_") and not hasattr(field, "__dict__")
        }
    return [type(value), fields]


def _get_class_children(cls: type) -> list[Any]:
    if _is_library_module(cls.__module__):
        return [cls.__qualname__]
    members = [
        (name, member)
        for name, member in sorted(vars(cls).items())
        if not name.startswith("_") or _is_custom_function(member)
    ]
    return [cls.__bases__, members]


def _get_function_children(function: FunctionType) -> list[Any]:
    closure_values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is still empty.
            closure_values.append(cell.cell_contents)
    if not _is_custom_function(function):
        return [function.__qualname__, closure_values]
    code = function.__code__
    constants = [None if constant is function.__doc__ else constant for constant in code.co_consts]
    return [
        code.co_code,
        code.co_names,
        constants,
        function.__defaults__,
        function.__kwdefaults__,
        closure_values,
        _find_referenced_globals(function),
    ]


def _find_referenced_globals(function: FunctionType) -> dict[str, Any]:
    """Return the globals that `function` references by name, including attributes of the user's modules."""
    names = sorted(_collect_names(function.__code__))
    values = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for module in list(values.values()):
        if inspect.ismodule(module) and not _is_library_module(module.__name__):
            values |= {f"{module.__name__}.{name}": vars(module)[name] for name in names if name in vars(module)}
    return values


def _collect_names(code: CodeType) -> set[str]:
    """Return the global and attribute names that `code` and its nested functions use."""
    nested_code = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_collect_names, nested_code))


def _is_custom_function(value: Any) -> bool:
    return isinstance(value, FunctionType) and not _is_library_module(value.__globals__.get("__name__", ""))


@functools.cache
def _is_library_module(module_name: str) -> bool:
    """Return whether a module belongs to the standard library, an installed package or this package."""
    path = getattr(sys.modules.get(module_name), "__file__", None) or ""
    is_installed = path.startswith(sysconfig.get_path("stdlib")) or "site-packages" in path or "dist-packages" in path
    return is_installed or module_name.partition(".")[0] in (__package__, *sys.builtin_module_names)
