"""The scalar bound on built-in updates, at its limits, and the elementwise check of other updates."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import third_family
from msrnet_jax.config import resolve_config
from msrnet_jax.config.build import get_abstract_model
from msrnet_jax.config.schema import TrainConfig
from msrnet_jax.training.finiteness import (
    MAX_GRADIENT_NORM,
    MAX_LR,
    MIN_DECAY_FRACTION,
    has_update_bound,
    is_state_finite,
    is_update_bounded,
)
from msrnet_jax.training.recipe import make_hyperparams, make_optimizer

MAX_FLOAT = np.finfo(np.float32).max
STEP_COUNT = 20_000


@pytest.mark.parametrize(
    ("max_lr", "weight_decay", "clip_norm"),
    [(MAX_LR, 0.0, None), (MAX_LR, 0.99 / MAX_LR, None), (-MAX_LR, -0.99 * MIN_DECAY_FRACTION / MAX_LR, 1e-50)],
)
def test_accepted_updates_keep_largest_parameters_finite(max_lr, weight_decay, clip_norm):
    """The gradients are zero, at their limit, or growing at the rate that maximizes Adam's update."""
    config = resolve_config(third_family.get_config())
    recipe = TrainConfig(
        optimizer="adamw", weight_decay=weight_decay, clip_norm=clip_norm, schedule=lambda step, total_steps: max_lr
    )
    hyperparams = make_hyperparams(config, 40)._replace(lr=1.0)
    optimizer = make_optimizer(recipe, get_abstract_model(config.model), 0, hyperparams)
    params = {"head.kernel": jnp.array([[MAX_FLOAT, -MAX_FLOAT]])}
    growth = (0.999 / 0.9) ** np.arange(1.0 - STEP_COUNT, 1)

    def run_step(opt_state, gradient):
        updates, opt_state = optimizer.update({"head.kernel": jnp.full((1, 2), gradient)}, opt_state, params)
        return opt_state, (optax.apply_updates(params, updates), opt_state)

    run_steps = jax.jit(lambda gradients: jax.lax.scan(run_step, optimizer.init(params), gradients)[1])
    assert is_update_bounded(recipe, jnp.array(MAX_GRADIENT_NORM), jnp.array(max_lr))
    for factors in (np.zeros(STEP_COUNT), np.ones(STEP_COUNT), growth):
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(run_steps(MAX_GRADIENT_NORM * factors)))


def test_moving_average_of_largest_parameters_is_finite():
    weights = np.concatenate([np.geomspace(1e-12, 1, 10**5), 0.5 ** np.arange(40)]).astype(np.float32)
    assert np.isfinite(jax.jit(optax.incremental_update)(MAX_FLOAT, MAX_FLOAT, weights)).all()


@pytest.mark.parametrize(
    ("gradient_norm", "max_lr", "weight_decay"),
    [(np.nan, 1, 0), (1.84e19, 1, 0), (1, np.nan, 0), (1, 1e31, 0), (1, -1e31, 0), (1, 3, 1), (1, -1e-3, 1)],
)
def test_unbounded_update_is_rejected(gradient_norm, max_lr, weight_decay):
    recipe = TrainConfig(optimizer="adamw", weight_decay=weight_decay)
    assert not is_update_bounded(recipe, jnp.float32(gradient_norm), jnp.float32(max_lr))


@pytest.mark.parametrize(
    ("recipe", "dtype", "expected"),
    [
        (TrainConfig(), np.float32, True),
        (TrainConfig(optimizer="adamw"), np.float32, True),
        (TrainConfig(), np.float16, False),
        (TrainConfig(weight_decay=0.1), np.float32, False),
        (TrainConfig(optimizer=optax.adam), np.float32, False),
    ],
)
def test_bound_applies_only_where_it_is_proven(recipe, dtype, expected):
    assert has_update_bound(recipe, {"kernel": np.ones(1, dtype)}) == expected


@pytest.mark.parametrize(
    ("weight", "value", "initial_value", "expected"),
    [
        (MAX_FLOAT, MAX_FLOAT, 0, True),
        (np.inf, 0, 0, False),
        (np.nan, 0, 0, False),
        (0, np.inf, 0, False),
        (0, np.nan, 0, False),
        (0, np.inf, np.inf, True),
        (0, np.nan, np.nan, True),
        (0, -np.inf, np.inf, False),
        (0, np.nan, np.inf, False),
        (0, np.inf, np.nan, False),
    ],
)
def test_non_finite_value_is_accepted_only_as_initial_sentinel(weight, value, initial_value, expected):
    def make_state(x):
        return {"count": jnp.array(1), "key": jax.random.key(0), "moment": jnp.array([1, x], jnp.float32)}

    weights = {"bias": jnp.ones(2), "kernel": jnp.array([[1, weight]], jnp.float32)}
    assert is_state_finite(weights, make_state(value), make_state(initial_value)) == expected
