"""Conversion between Flax weights and a PyTorch state dict. One table of rules serves both directions.

In this module a *name* is the dotted path of a Flax weight, and a *key* is that of a PyTorch tensor.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from msrnet_jax.errors import format_list

Shapes = Mapping[str, tuple[int, ...]]
Tensors = dict[str, np.ndarray]
Rule = tuple[str, str | Callable[..., str]]
"""A pattern that matches complete segments of a dotted name, and its replacement.

In the pattern, `#` matches an index and a leading `^` anchors the match to the start of the name. The replacement is
a format string or a function of the matched indices. In it, `<a|b>` denotes several PyTorch tensors, which are
concatenated along their first axis to form one Flax weight.
"""

BACKBONE_PREFIX = "backbone."
ENCODER_PREFIX = "encoder."
LEAF_KEYS = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
"""The PyTorch equivalent of the last segment of a name."""


def apply_rules(name: str, rules: Sequence[Rule]) -> str:
    """Return `name` after applying each rule, in order, to its first match."""
    for pattern, replacement in rules:
        start = "^" if pattern.startswith("^") else r"(?<![^.])"
        body = re.escape(pattern.lstrip("^")).replace(r"\#", r"(\d+)")
        if match := re.search(rf"{start}{body}(?![^.])", name):
            format_replacement = replacement.format if isinstance(replacement, str) else replacement
            name = name[: match.start()] + format_replacement(*map(int, match.groups())) + name[match.end() :]
    return name


class Mismatch(NamedTuple):
    """The differences between the expected tensors and the actual ones. `str()` formats them for an error message."""

    missing: list[str]
    unexpected: list[str]
    wrong_shape: list[str]

    @classmethod
    def from_shapes(cls, expected: Shapes, actual: Shapes) -> "Mismatch":
        """Compare two dictionaries of shapes."""
        return cls(
            missing=[key for key in expected if key not in actual],
            unexpected=[key for key in actual if key not in expected],
            wrong_shape=[
                f"{key} has shape {actual[key]}, expected {shape}"
                for key, shape in expected.items()
                if key in actual and actual[key] != shape
            ],
        )

    @property
    def size(self) -> int:
        """The total number of differences."""
        return sum(map(len, self))

    def __str__(self) -> str:
        sections = {"missing": self.missing, "unexpected": self.unexpected, "with the wrong shape": self.wrong_shape}
        return "".join(f"\n{len(keys)} {label}:{format_list(keys, 5)}" for label, keys in sections.items() if keys)


# The class name and the field names are part of the code digests of stored runs.
@dataclass(frozen=True)
class Layout:
    """The keys and axis order with which one PyTorch implementation stores a model's weights."""

    name: str
    """The name of the PyTorch implementation, for messages."""
    rules: Sequence[Rule]
    """The rules that rewrite a name to its key."""
    backbone: "Layout | None" = None
    """For a complete model, the layout of the keys under `encoder.`."""
    ignored: str = "(?!)"
    """A regular expression for the start of the keys that a state dict may have but that are not needed."""
    spare: Shapes = field(default_factory=dict)
    """The shapes of tensors that are unused here, but that the authors' code requires in a checkpoint."""
    spare_values: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The values of those `spare` tensors that the authors' code reads."""
    adapt: Callable[[Tensors], Tensors] = dict
    """A transformation of the state dict that runs before the rules, for differences that renaming cannot express."""

    def get_pytorch_keys(self, name: str) -> list[str]:
        """Return the keys of the PyTorch tensors that form the weight `name`. There is usually one."""
        if self.backbone and name.startswith(BACKBONE_PREFIX):
            return [ENCODER_PREFIX + key for key in self.backbone.get_pytorch_keys(name.removeprefix(BACKBONE_PREFIX))]
        *path, leaf = apply_rules(name, self.rules).split(".")
        key = ".".join([*path, LEAF_KEYS.get(leaf, leaf)])
        match = re.search("<(.*)>", key)
        return [key.replace(match[0], segment) for segment in match[1].split("|")] if match else [key]

    def find_mismatch(self, shapes: Shapes, tensors: Tensors) -> Mismatch:
        """Compare the state dict `tensors` with the one that Flax weights of the given `shapes` require."""
        placeholders = {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}
        expected = get_shapes(self.to_pytorch(placeholders))
        actual = {key: shape for key, shape in get_shapes(self.adapt(tensors)).items() if not self._is_unused(key)}
        return Mismatch.from_shapes(expected, actual)

    def from_pytorch(self, shapes: Shapes, tensors: Tensors) -> Tensors:
        """Convert a state dict to Flax weights.

        Args:
            shapes: The shape of each Flax weight, by name.
            tensors: A state dict for which `mismatch` reports no differences.

        Returns:
            A C-contiguous float32 array for each name in `shapes`.
        """
        tensors = self.adapt(tensors)
        weights = {}
        for keys, names in self._group_names_by_keys(shapes).items():
            chunks = np.split(np.concatenate([np.atleast_1d(tensors[key]) for key in keys]), len(names))
            for name, chunk in zip(names, chunks, strict=True):
                flax_axes = np.argsort(_get_pytorch_axes(name, chunk.ndim)).tolist()
                weights[name] = np.asarray(chunk.transpose(flax_axes).reshape(shapes[name]), np.float32, order="C")
        return weights

    def to_pytorch(self, weights: Tensors) -> Tensors:
        """Convert Flax weights to a state dict of NumPy arrays, without the `spare` tensors."""
        tensors: Tensors = {}
        for keys, names in self._group_names_by_keys(weights).items():
            merged = {name: _merge_heads(name, weights[name]) for name in names}
            chunks = [array.transpose(_get_pytorch_axes(name, array.ndim)) for name, array in merged.items()]
            joined = np.concatenate(chunks) if len(chunks) > 1 else chunks[0]
            tensors.update(zip(keys, np.split(joined, len(keys)) if len(keys) > 1 else [joined], strict=True))
        return tensors

    def get_unused_shapes(self) -> Shapes:
        """Return the shapes of the `spare` tensors of both the model and its backbone, by key."""
        backbone_shapes = self.backbone.spare if self.backbone else {}
        return {**self.spare, **{ENCODER_PREFIX + key: shape for key, shape in backbone_shapes.items()}}

    def _group_names_by_keys(self, names: Iterable[str]) -> dict[tuple[str, ...], list[str]]:
        """Group the names that map to the same keys. Within a group, the order is query, key, value."""
        groups = defaultdict(list)
        for name in names:
            groups[tuple(self.get_pytorch_keys(name))].append(name)
        return {keys: sorted(group, key=lambda name: ".query." not in f".{name}") for keys, group in groups.items()}

    def _is_unused(self, key: str) -> bool:
        if self.backbone and key.startswith(ENCODER_PREFIX):
            return self.backbone._is_unused(key.removeprefix(ENCODER_PREFIX))
        return key in self.spare or key.endswith(".num_batches_tracked") or bool(re.match(self.ignored, key))


def get_shapes(arrays: Mapping[str, np.ndarray]) -> Shapes:
    """Return the shape of each array, under the same key."""
    return {key: tuple(array.shape) for key, array in arrays.items()}


def _merge_heads(name: str, array: np.ndarray) -> np.ndarray:
    """Flatten the head axis of an `nnx.MultiHeadAttention` weight, which PyTorch's linear layers do not have."""
    ndim_with_heads = 3 if name.endswith("kernel") else 2
    if array.ndim == ndim_with_heads:
        if re.search(r"\b(query|key|value)\.(kernel|bias)$", name):
            return array.reshape(*array.shape[:-2], -1)
        if re.search(r"\bout\.kernel$", name):
            return array.reshape(-1, array.shape[-1])
    return array


def _get_pytorch_axes(name: str, ndim: int) -> Sequence[int]:
    """Return the permutation to PyTorch's axis order, which is (out_features, in_features, ...) for a kernel."""
    is_kernel = name.split(".")[-1] == "kernel" and ndim > 1
    return (ndim - 1, ndim - 2, *range(ndim - 2)) if is_kernel else range(ndim)
