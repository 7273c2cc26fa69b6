"""Checks that an optimizer update stores no NaN or infinity, without a reduction for each tensor."""

import functools
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from msrnet_jax.config.schema import TrainConfig
from msrnet_jax.models.abstract import Weights
from msrnet_jax.training.recipe import get_weight_decay

MAX_GRADIENT_NORM = 1.8e19
"""Its square is 95% of the largest float32, which leaves a margin for rounding in Adam's second moment."""
MAX_LR = 1e29
MIN_DECAY_FRACTION = -1e-8
"""Below 0, because a custom schedule that ends at 0 may round to a negative value."""


def has_update_bound(recipe: TrainConfig, params: Weights) -> bool:
    """Return whether `is_update_bounded` applies: to Adam without an L2 penalty and to AdamW, on float32 `params`."""
    is_decoupled = recipe.optimizer == "adamw" or (recipe.optimizer == "adam" and not get_weight_decay(recipe))
    return is_decoupled and all(x.dtype == jnp.float32 for x in params.values())


def is_update_bounded(recipe: TrainConfig, gradient_norm: Array, max_lr: Array) -> Array:
    """Return whether the built-in optimizer is certain to turn a finite state into a finite state.

    This reads no tensor, so each update stays fused with the selection between the new and the previous state.

    - The moments and `TrainState.ema` are weighted means of finite values.
    - Adam changes a parameter by less than 7.3 times `max_lr`, for any sequence of gradients. Adding less than 2**103
      (about 1e31) to a finite float32 cannot overflow.
    - Weight decay does not enlarge a parameter if it subtracts a fraction from 0 to 1 of it.

    Args:
        recipe: A recipe for which `has_update_bound` is true.
        gradient_norm: The global L2 norm of the gradients, before clipping.
        max_lr: The highest learning rate of any parameter at this step.
    """
    decay_fraction = max_lr * get_weight_decay(recipe)
    is_decay_bounded = (decay_fraction >= MIN_DECAY_FRACTION) & (decay_fraction <= 1)
    return (gradient_norm <= MAX_GRADIENT_NORM) & (jnp.abs(max_lr) <= MAX_LR) & is_decay_bounded


def is_state_finite(weights: Any, opt_state: Any, initial_opt_state: Any) -> Array:
    """Return whether all floating-point values in the pytrees `weights` and `opt_state` are finite.

    A value of `opt_state` is also accepted if it equals its value in `initial_opt_state`, because an optimizer may use
    infinity or NaN as a sentinel, as `optax.contrib.reduce_on_plateau` does for its best loss.
    """
    masks = [jnp.isfinite(x) for x in jax.tree.leaves(weights) if _is_inexact(x)]
    for x, initial in zip(jax.tree.leaves(opt_state), jax.tree.leaves(initial_opt_state), strict=True):
        if _is_inexact(x):
            masks.append(jnp.isfinite(x) | (x == initial) | (jnp.isnan(x) & jnp.isnan(initial)))
    # Masks of equal shape are combined elementwise, which fuses, so there is only one reduction for each shape.
    masks_by_shape = defaultdict(list)
    for mask in masks:
        masks_by_shape[mask.shape].append(mask)
    return jnp.array([functools.reduce(jnp.logical_and, group).all() for group in masks_by_shape.values()]).all()


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)
