"""Parsing of the models or prediction directories of an experiment into methods and seeds."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msrnet_jax.datasets.examples import deduplicate_names
from msrnet_jax.errors import InputError
from msrnet_jax.files import as_path, make_absolute, split_name


class MethodEntry(NamedTuple):
    """One seed of one method."""

    method: str
    """The method's name, which all its seeds share."""
    label: str
    """A unique name: `method`, with a number appended from the second seed on."""
    seed: str
    """The seed's name, which is derived from the path of `source`."""
    source: Any
    """A path or a loaded model."""
    is_model: bool
    """False if `source` is a directory of saved predictions."""


def parse_method_entries(**sources_by_parameter: Any) -> list[MethodEntry]:
    """Return one entry per source, in order.

    Args:
        **sources_by_parameter: `model`, `pred` or both. Each is one source, a sequence of sources, or a mapping from
            method names to either. Outside a mapping, a string may have the form `NAME=SOURCE`. Only sources with the
            same explicit name are seeds of one method; a source without a name is named after its path.
    """
    named_sources = [
        (name, source, parameter == "model")
        for parameter, sources in sources_by_parameter.items()
        for name, source in _split_names(sources, parameter)
    ]
    names, flat_sources, model_flags = zip(*named_sources, strict=True)
    seed_names = _make_names_from_paths(flat_sources)
    methods = [name or seed_name for name, seed_name in zip(names, seed_names, strict=True)]
    return list(map(MethodEntry, methods, deduplicate_names(methods), seed_names, flat_sources, model_flags))


def _split_names(sources: Any, parameter: str) -> list[tuple[str, Any]]:
    """Return `(name, source)` for each of `sources`, with an empty name where none is given."""
    if isinstance(sources, Mapping):
        named = [(str(name), source) for name, group in sources.items() for source in _as_source_list(group)]
    else:
        named = [split_name(source) if isinstance(source, str) else ("", source) for source in _as_source_list(sources)]
    accepts_models = parameter == "model"
    if not named or not all(
        isinstance(source, str | os.PathLike) or (accepts_models and hasattr(source, "source")) for _, source in named
    ):
        raise InputError(
            f"{parameter} must be a path, or a nonempty sequence or mapping of paths; got {sources!r:.200}."
        )
    return named


def _as_source_list(sources: Any) -> list[Any]:
    return list(sources) if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]


def _make_names_from_paths(sources: Sequence[Any]) -> list[str]:
    """Name each source by the shortest suffix of its path that distinguishes it from the other paths."""
    paths = [_get_path_parts(source) for source in sources]

    def find_unique_suffix(path: tuple[str, ...]) -> tuple[str, ...]:
        other_paths = set(paths) - {path}
        suffixes = (path[-length:] for length in range(1, len(path) + 1))
        return next(suffix for suffix in suffixes if all(other[-len(suffix) :] != suffix for other in other_paths))

    return deduplicate_names(["/".join(find_unique_suffix(path)).removesuffix(".safetensors") for path in paths])


def _get_path_parts(source: Any) -> tuple[str, ...]:
    location = os.fspath(source) if isinstance(source, str | os.PathLike) else source.source
    return make_absolute(as_path(location)).parts
