"""The training step, as a pure function of the training state and a batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from msrnet_jax.compilation import pause_garbage_collection
from msrnet_jax.config.schema import TrainConfig
from msrnet_jax.data.batch import Batch
from msrnet_jax.distributed.sharding import BATCH_AXIS
from msrnet_jax.models.abstract import AbstractModel, Weights, get_weights
from msrnet_jax.models.recompute import set_block_transform
from msrnet_jax.models.segmentation import SegmentationModel, normalise
from msrnet_jax.ops.precision import Numerics
from msrnet_jax.training.finiteness import has_update_bound, is_state_finite, is_update_bounded
from msrnet_jax.training.losses import compute_loss
from msrnet_jax.training.parameter_groups import ParameterGroups
from msrnet_jax.training.recipe import (
    Hyperparams,
    compute_lr_factor,
    get_layer_decays,
    get_max_lr,
    get_trainable_names,
    make_optimizer,
    set_training_mode,
)

Metrics = dict[str, Array]


class TrainState(NamedTuple):
    """Everything that is carried from one training step to the next."""

    params: Weights
    """The trainable parameters, concatenated according to `groups`, as are the moments in `opt_state`."""
    buffers: Weights
    """The frozen parameters and the running statistics."""
    opt_state: Any
    ema: Weights
    """The exponential moving average of the parameters and running statistics. Empty unless `train.ema` is set."""
    counters: dict[str, Any]
    """Int32 step counts: `step` (completed), `skipped` (in total) and `skipped_in_a_row` (consecutive, up to now)."""
    groups: ParameterGroups

    @property
    def weights(self) -> Weights:
        """All weights of the model by name, with parameter groups split."""
        return self.buffers | self.groups.split(self.params)


def fetch_inference_weights(state: TrainState) -> Weights:
    """Return the weights to validate and export as NumPy arrays, using their moving averages if there are any."""
    state = jax.device_get(state._replace(opt_state=None))
    return state.weights | state.ema


class Gradients(NamedTuple):
    """The results of one forward and backward pass."""

    grads: Weights
    losses: Metrics
    statistics: Weights
    """The running statistics, updated with the batch."""


GradientFunction = Callable[[Weights, Weights, Batch, Array, Array], Gradients]
"""Takes the parameters, the buffers, a batch, the completed fraction of the run and a random key."""


@dataclass(frozen=True)
class Trainer:
    """The pure functions of training, with their static settings. Equal trainers share one compiled step."""

    model: AbstractModel[SegmentationModel]
    recipe: TrainConfig
    numerics: Numerics
    mesh: Mesh
    xla_options: tuple[tuple[str, Any], ...] = ()
    recompute: bool = False
    group_parameters: bool = False

    def split_weights(self, weights: Weights) -> tuple[Weights, Weights]:
        """Split `weights` into the trainable parameters and the buffers."""
        params = {name: weights[name] for name in get_trainable_names(self.recipe, self.model)}
        return params, {name: x for name, x in weights.items() if name not in params}

    def init(self, weights: Weights, hyperparams: Hyperparams) -> TrainState:
        """Return the state at step 0, given all weights of the model."""
        params, buffers = self.split_weights(weights)
        counters: dict[str, Any] = {name: np.zeros((), np.int32) for name in ("step", "skipped", "skipped_in_a_row")}
        ema = params | self.model.select_statistics(weights) if self.recipe.ema else {}
        groups = ParameterGroups()
        if self.group_parameters:
            groups = ParameterGroups.from_params(params, get_layer_decays(self.recipe, self.model))
        params = groups.join(params)
        opt_state = make_optimizer(self.recipe, self.model, counters["step"], hyperparams).init(params)
        return TrainState(params, buffers, opt_state, ema, counters, groups)

    def loss_fn(
        self, params: Weights, buffers: Weights, batch: Batch, progress: Array, key: Array
    ) -> tuple[Array, Any]:
        """Run the model in training mode and compute its loss.

        Args:
            params: The trainable parameters, not grouped.
            buffers: The frozen parameters and the running statistics.
            batch: Uint8 views of shape (batch, height, width, 3) and a float32 target of (batch, height, width, 1).
            progress: The completed fraction of the run, a scalar from 0 to 1.
            key: The random key for stochastic layers.

        Returns:
            The scalar loss, and a tuple of the loss terms, the updated running statistics and the main head's logits.
        """
        model = self.model.bind(buffers | params, key)
        set_training_mode(self.recipe, model)
        set_block_transform("remat" if self.recompute else "jit", model)
        outputs = model([normalise(view, self.numerics.dtype) for view in batch.views])
        losses = compute_loss(self.recipe, outputs, batch, progress)
        return losses["loss"], (losses, self.model.select_statistics(get_weights(model)), outputs.logits[0])

    def compute_gradients(
        self, params: Weights, buffers: Weights, batch: Batch, progress: Array, key: Array
    ) -> Gradients:
        """Return the gradients of `loss_fn` with respect to `params`, with the loss terms and updated statistics."""
        with self.numerics.activate():
            grads, (losses, statistics, _) = jax.grad(self.loss_fn, has_aux=True)(params, buffers, batch, progress, key)
        return Gradients(grads, losses, statistics)

    @pause_garbage_collection()
    def step(self, state: TrainState, batch: Batch, hyperparams: Hyperparams) -> tuple[TrainState, Metrics]:
        """Apply one optimizer update. If it could store a non-finite value, skip it and change only the counters.

        Returns:
            The new state, and scalar metrics: the loss terms, `gradient_norm`, `lr` and the new counters.
        """
        step, skipped = state.counters["step"], state.counters["skipped"]
        groups = state.groups
        key = jax.random.fold_in(jax.random.key(hyperparams.seed), step)
        compute_gradients = accumulate_gradients(self.compute_gradients, self.recipe.accumulate)
        if self.recipe.parallelism == "pmap":
            compute_gradients = average_across_devices(compute_gradients, self.mesh)
        optimizer = make_optimizer(self.recipe, self.model, step, hyperparams)

        grads, losses, statistics = compute_gradients(
            groups.split(state.params), state.buffers, batch, step / hyperparams.total_steps, key
        )
        grads = groups.join(grads)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params, value=losses["loss"])
        params: Any = optax.apply_updates(state.params, updates)
        ema: Any = {}
        if decay := self.recipe.ema:
            ema_weight = compute_ema_weight(decay, step - skipped + 1)
            ema = optax.incremental_update(groups.split(params) | statistics, state.ema, ema_weight)

        lr_factor = compute_lr_factor(self.recipe, step, hyperparams)
        lr = hyperparams.lr * lr_factor
        gradient_norm = optax.tree.norm(grads)
        # A single non-finite value would corrupt the state permanently.
        checked_values = jnp.hstack([losses["loss"], gradient_norm, lr, *map(jnp.ravel, statistics.values())])
        is_finite = jnp.isfinite(checked_values).all()
        select: Callable[[Array, Any, Any], Any] = optax.tree.where
        if has_update_bound(self.recipe, state.params):
            is_finite &= is_update_bounded(self.recipe, gradient_norm, get_max_lr(hyperparams) * lr_factor)
        else:
            is_finite &= is_state_finite((params, ema), opt_state, optimizer.init(state.params))
            if self.mesh.local_devices[0].platform == "cpu":
                select = _select_with_branch
        previous = (state.params, self.model.select_statistics(state.buffers), state.opt_state, state.ema)
        params, statistics, opt_state, ema = select(is_finite, (params, statistics, opt_state, ema), previous)
        counters = {
            "step": step + 1,
            "skipped": skipped + ~is_finite,
            "skipped_in_a_row": jnp.where(is_finite, 0, state.counters["skipped_in_a_row"] + 1),
        }
        metrics = {**losses, "gradient_norm": gradient_norm, "lr": lr, **counters}
        return TrainState(params, state.buffers | statistics, opt_state, ema, counters, groups), metrics


def compute_ema_weight(decay: float, update_count: Array) -> Array:
    """Return the weight of the newest value in a debiased moving average of `update_count` values.

    This is `(1 - decay) / (1 - decay**update_count)`, evaluated without rounding `decay` to float32, where it may be 1.
    The first weight is exactly 1, so that the initial weights do not contribute to the average.
    """
    weight = (1 - decay) / -jnp.expm1(update_count * math.log(decay))
    return jnp.where(update_count == 1, 1, jnp.minimum(weight, 1))


def accumulate_gradients(compute_gradients: GradientFunction, microbatch_count: int) -> GradientFunction:
    """Wrap `compute_gradients` to average over `microbatch_count` microbatches, run in sequence to save memory.

    BatchNorm normalizes each microbatch separately, and updates its running statistics after each one.
    """

    def scan_microbatches(params: Weights, buffers: Weights, batch: Batch, progress: Array, key: Array) -> Gradients:
        def add_microbatch(total: Gradients, inputs: tuple[Batch, Array]) -> tuple[Gradients, None]:
            microbatch, microbatch_key = inputs
            result = compute_gradients(params, buffers | total.statistics, microbatch, progress, microbatch_key)
            grads, losses = jax.tree.map(
                lambda partial_mean, x: partial_mean + x / microbatch_count,
                (total.grads, total.losses),
                (result.grads, result.losses),
            )
            return Gradients(grads, losses, result.statistics), None

        # Microbatches are strided slices of the batch, so that every image stays on its device.
        microbatches = jax.tree.map(lambda x: x.reshape(-1, microbatch_count, *x.shape[1:]).swapaxes(0, 1), batch)
        first_microbatch = jax.tree.map(lambda x: x[0], microbatches)
        shapes = jax.eval_shape(compute_gradients, params, buffers, first_microbatch, progress, key)
        zeros = jax.tree.map(jnp.zeros_like, shapes)
        initial = zeros._replace(statistics={name: buffers[name] for name in shapes.statistics})
        return lax.scan(add_microbatch, initial, (microbatches, jax.random.split(key, microbatch_count)))[0]

    return scan_microbatches if microbatch_count > 1 else compute_gradients


def average_across_devices(compute_gradients: GradientFunction, mesh: Mesh) -> GradientFunction:
    """Wrap `compute_gradients` to run on each device's shard of the batch and average the results, as `pmap` does.

    BatchNorm therefore uses per-device statistics. This calls `shard_map`, on which `jax.pmap` is built, because it
    takes the same global arrays as the default step.
    """

    def compute_on_shard(params: Weights, buffers: Weights, batch: Batch, progress: Array, key: Array) -> Any:
        if mesh.size > 1:
            key = jax.random.fold_in(key, lax.axis_index(BATCH_AXIS))
        return lax.pmean(compute_gradients(params, buffers, batch, progress, key), BATCH_AXIS)

    replicated, sharded = PartitionSpec(), PartitionSpec(BATCH_AXIS)
    in_specs = (replicated, replicated, sharded, replicated, replicated)
    return jax.shard_map(compute_on_shard, mesh=mesh, in_specs=in_specs, out_specs=replicated, check_vma=False)


def _select_with_branch(condition: Array, on_true: Any, on_false: Any) -> Any:
    """Return one of two pytrees that are both in memory already, without compiling a kernel for each leaf.

    This is for a CPU only: on a GPU, a branch makes the host wait for `condition`.
    """
    return lax.cond(condition, lambda: on_true, lambda: on_false)
