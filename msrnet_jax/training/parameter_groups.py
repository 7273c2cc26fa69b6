"""Grouping of small parameters into shared arrays, so that the optimizer launches a few kernels and not a thousand."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from msrnet_jax.models.abstract import Weights

MAX_GROUPED_PARAM_SIZE = 2**14
"""In elements. Updating a larger parameter takes longer than launching its kernel, so grouping gains nothing."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class ParameterGroups:
    """The names of the parameters in each group.

    A group is the concatenation of its members along axis 0, stored under the name of its first member. Groups exist
    only in memory: checkpoints and weight files hold the individual parameters.
    """

    members: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def from_params(cls, params: Weights, lr_scales: Mapping[str, Hashable]) -> "ParameterGroups":
        """Group small parameters that have equal shapes, equal `lr_scales`, and names that differ only in digits."""
        names_by_key = defaultdict(list)
        for name, param in sorted(params.items()):
            if param.ndim and param.size <= MAX_GROUPED_PARAM_SIZE:
                names_by_key[re.sub(r"\d+", "", name), param.shape, lr_scales[name]].append(name)
        return cls(tuple(tuple(names) for names in names_by_key.values() if len(names) > 1))

    def join(self, tree: Any) -> Any:
        """Return a copy of the pytree `tree` in which every parameter dictionary has its groups concatenated."""

        def join_group(weights: Weights, names: tuple[str, ...]) -> None:
            arrays = [weights.pop(name) for name in names]
            weights[names[0]] = _get_array_library(arrays[0]).concatenate(arrays)

        return self._map_groups(tree, join_group)

    def split(self, tree: Any) -> Any:
        """Return a copy of the pytree `tree` with each group split into its members. This is the inverse of `join`."""

        def split_group(weights: Weights, names: tuple[str, ...]) -> None:
            group = weights[names[0]]
            weights.update(zip(names, _get_array_library(group).split(group, len(names)), strict=True))

        return self._map_groups(tree, split_group)

    def _map_groups(self, tree: Any, update_in_place: Callable[[Weights, tuple[str, ...]], None]) -> Any:
        def update_node(node: Any) -> Any:
            if isinstance(node, dict):
                node = dict(node)
                for names in self.members:
                    update_in_place(node, names)
            return node

        return jax.tree.map(update_node, tree, is_leaf=lambda node: isinstance(node, dict)) if self.members else tree


def _get_array_library(array: Any) -> Any:
    return jnp if isinstance(array, jax.core.Tracer) else np
