"""The structure of a model, separated from its weights, which are passed around as a flat dictionary of arrays."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from msrnet_jax.compilation import pause_garbage_collection

Weights = dict[str, Any]
"""Parameters and BatchNorm statistics as NumPy or JAX arrays, keyed by dotted path."""


def join_path(path: tuple[Any, ...]) -> str:
    """Return the dotted form of an NNX path, such as `stages.0.kernel`."""
    return ".".join(map(str, path))


def get_weights(model: nnx.Module) -> Weights:
    """Return every variable of `model` except its RNG state."""
    state = nnx.state(model, nnx.Not(nnx.RngState))
    return {join_path(path): variable.get_value() for path, variable in nnx.to_flat_state(state)}


class AbstractModel[Model: nnx.Module]:
    """The graph and weight shapes of a model, obtained without allocating or initializing any weights.

    Attributes:
        module: The model, with a `jax.ShapeDtypeStruct` for each array.
        shapes: The shape of each weight, keyed by dotted path.
        parameters: The dotted paths of the weights that are `nnx.Param`s.
    """

    @pause_garbage_collection()
    def __init__(self, build: Callable[[nnx.Rngs], Model]) -> None:
        self._build = build
        self.module: Model = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
        self._graph, state = nnx.split(self.module)
        self._variables = list(nnx.to_flat_state(state))
        self.shapes = {name: array.shape for name, array in get_weights(self.module).items()}
        self.parameters = [join_path(path) for path, variable in self._variables if isinstance(variable, nnx.Param)]

    def select_statistics(self, weights: Mapping[str, Any]) -> Weights:
        """Return the entries of `weights` that are not parameters, such as BatchNorm's running statistics."""
        parameters = set(self.parameters)
        return {name: value for name, value in weights.items() if name not in parameters}

    def get_weight_names(self, submodules: Iterable[nnx.Module]) -> set[str]:
        """Return the dotted paths of all weights in the given submodules of `self.module`."""
        ids = set(map(id, submodules))
        prefixes = tuple(f"{join_path(path)}." for path, module in nnx.iter_modules(self.module) if id(module) in ids)
        return {name for name in self.shapes if name.startswith(prefixes)}

    def initialize(self, seed: int) -> Weights:
        """Return randomly initialized weights."""
        return get_weights(self._build(nnx.Rngs(seed)))

    def bind(self, weights: Mapping[str, Any], key: jax.Array | None = None) -> Model:
        """Return a new model that holds `weights`. This also works under `jax.jit` and `jax.grad`.

        Args:
            weights: An array for every name in `self.shapes`.
            key: The PRNG key from which stochastic layers derive theirs. Defaults to `jax.random.key(0)`.
        """
        key = jax.random.key(0) if key is None else key

        def get_value(index: int, path: tuple[Any, ...], variable: nnx.Variable) -> jax.Array:
            if isinstance(variable, nnx.RngKey):
                return jax.random.fold_in(key, index)
            if isinstance(variable, nnx.RngCount):
                return jnp.zeros((), jnp.uint32)
            return jnp.asarray(weights[join_path(path)])

        state = [
            (path, variable.replace(get_value(index, path, variable)))
            for index, (path, variable) in enumerate(self._variables)
        ]
        return nnx.merge(self._graph, nnx.from_flat_state(state), copy=True)
