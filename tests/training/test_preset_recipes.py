"""Tests that the presets' learning rates and schedules are those of the papers."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from msrnet_jax.config import resolve_config
from msrnet_jax.config.build import get_abstract_model
from msrnet_jax.training.recipe import compute_lr_factor, get_recipe, get_trainable_names, make_hyperparams


def test_default_preset_uses_msrnet_recipe():
    config = resolve_config("msrnet_pvt_v2_b4")
    recipe = get_recipe(config)
    hyperparams = make_hyperparams(config, 4040)
    assert hyperparams.total_steps == 75_750
    assert hyperparams.lr == 1e-4
    assert hyperparams.backbone_lr == pytest.approx(1e-5)
    factors = compute_lr_factor(recipe, jnp.array([0, 50_498, 50_499, 75_749]), hyperparams)
    np.testing.assert_allclose(factors, [1, 1, 0.1, 0.1], rtol=1e-6)
    assert np.isfinite(compute_lr_factor(recipe, jnp.array(0), hyperparams._replace(total_steps=1)))


def test_random_initialization_uses_one_learning_rate_and_freezes_nothing():
    config = resolve_config("msrnet_pvt_v2_nano")
    abstract = get_abstract_model(config.model)
    assert make_hyperparams(config, 8).backbone_lr == 1e-4
    assert get_trainable_names(get_recipe(config), abstract) == abstract.parameters


def test_atdmnet_schedule_matches_pytorch_cosine_annealing():
    config = resolve_config("atdmnet_res2net50")
    hyperparams = make_hyperparams(config, 80)
    steps_per_epoch = 10
    optimizer = torch.optim.SGD([torch.zeros(1)], 5e-5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, 1e-5)
    expected = []
    for _ in range(60):
        expected += scheduler.get_last_lr() * steps_per_epoch
        optimizer.step()
        scheduler.step()
    actual = hyperparams.lr * compute_lr_factor(get_recipe(config), jnp.arange(600), hyperparams)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
