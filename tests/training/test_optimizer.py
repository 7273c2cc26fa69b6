"""Tests of the training step against plain Optax, and of each optimizer setting."""

import decimal
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from msgspec.structs import replace

import third_family
from helpers import SMALL_CONFIG
from msrnet_jax import InputError
from msrnet_jax.config import resolve_config
from msrnet_jax.config.build import get_abstract_model
from msrnet_jax.distributed import sharding
from msrnet_jax.models import normalise
from msrnet_jax.testing import make_sample_batch
from msrnet_jax.training.compiled import compile_step, get_abstract_state, make_trainer, trace_step
from msrnet_jax.training.initialization import make_initial_weights
from msrnet_jax.training.recipe import compute_lr_factor, get_recipe, make_hyperparams, make_optimizer
from msrnet_jax.training.step import compute_ema_weight

LR = 1e-2
pytestmark = pytest.mark.usefixtures("grouped_parameters")


def compute_squared_error(outputs, batch, progress):
    return {"loss": jnp.mean((outputs.logits[0] - batch.target) ** 2)}


def make_stack_config(**train_fields):
    train_fields["loss"] = compute_squared_error
    return resolve_config(third_family.get_config(), {f"train.{name}": value for name, value in train_fields.items()})


def run_five_steps(config):
    """Return the initial state and the state after each step as one list, and the batch that all steps used."""
    trainer = make_trainer(config, sharding.make_mesh())
    hyperparams = make_hyperparams(config, 40)
    states = [jax.device_get(trainer.init(make_initial_weights(config), hyperparams))]
    batch = make_sample_batch([], config.views, 4)
    for _ in range(5):
        state, _ = compile_step(trainer, config).run(jax.tree.map(jnp.array, states[-1]), batch, hyperparams)
        states.append(jax.device_get(state))
    return states, batch


def make_decay_mask(params):
    return {name: x.ndim > 1 for name, x in params.items()}


def halve_each_step(step, total_steps):
    return 0.5**step


@pytest.mark.parametrize(
    ("train_fields", "reference_optimizer"),
    [
        ({"optimizer": optax.adagrad}, optax.adagrad(LR)),
        ({"optimizer": optax.adamw}, optax.adamw(LR)),
        ({"optimizer": "adamw", "weight_decay": 0.5}, optax.adamw(LR, weight_decay=0.5, mask=make_decay_mask)),
        ({"weight_decay": 0.5}, optax.chain(optax.add_decayed_weights(0.5, make_decay_mask), optax.adam(LR))),
        ({"optimizer": optax.sgd, "clip_norm": 0.1}, optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(LR))),
        (
            {"optimizer": lambda lr: optax.inject_hyperparams(optax.sgd)(lr), "schedule": halve_each_step},
            optax.sgd(lambda step: LR * 0.5**step),
        ),
    ],
)
def test_five_steps_match_plain_optax_loop(train_fields, reference_optimizer):
    config = make_stack_config(**train_fields)
    states, batch = run_five_steps(config)

    @jax.jit
    @jax.grad
    def compute_gradients(params):
        model = get_abstract_model(config.model).bind(states[0].buffers | params)
        return compute_squared_error(model([normalise(batch.views[0])]), batch, 0)["loss"]

    initial, actual = (state.groups.split(state.params) for state in (states[0], states[-1]))
    assert bool(states[0].groups.members) != callable(train_fields.get("optimizer"))
    expected, opt_state = initial, reference_optimizer.init(initial)
    for _ in range(5):
        updates, opt_state = reference_optimizer.update(compute_gradients(expected), opt_state, expected)
        expected = optax.apply_updates(expected, updates)

    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6), actual, expected)
    assert not np.allclose(expected["head.kernel"], initial["head.kernel"], atol=1e-4)


inject_sgd = optax.inject_hyperparams(optax.sgd)
LABELS = {"head.bias": "bias", "head.kernel": "kernel"}


def compute_halved_lr(step):
    return LR * 0.5**step


def make_nested_optimizer(lr):
    return optax.inject_hyperparams(lambda norm: optax.chain(optax.clip_by_global_norm(norm), inject_sgd(3 * lr)))(1e3)


@pytest.mark.parametrize(
    ("optimizer_factory", "reference_optimizer"),
    [
        (lambda lr: inject_sgd(10 * lr), optax.sgd(lambda step: 10 * compute_halved_lr(step))),
        (lambda lr: inject_sgd(0.3), optax.sgd(0.3)),
        (lambda lr: inject_sgd(lambda step: 0.1 * step), optax.sgd(lambda step: 0.1 * step)),
        (lambda lr: inject_sgd(lambda step: lr * step), optax.sgd(lambda step: compute_halved_lr(step) * step)),
        (lambda lr: optax.inject_hyperparams(optax.scale)(-lr), optax.sgd(compute_halved_lr)),
        (lambda lr: optax.inject_hyperparams(optax.adam)(lr), optax.adam(compute_halved_lr)),
        (make_nested_optimizer, optax.sgd(lambda step: 3 * compute_halved_lr(step))),
        (
            lambda lr: optax.partition({"bias": inject_sgd(lr), "kernel": inject_sgd(lr / 10)}, LABELS),
            optax.partition(
                {"bias": optax.sgd(compute_halved_lr), "kernel": optax.sgd(lambda step: compute_halved_lr(step) / 10)},
                LABELS,
            ),
        ),
    ],
    ids=["multiple", "constant", "schedule", "derived_schedule", "step_size", "moments", "nested", "partition"],
)
def test_injected_learning_rates_match_plain_optax(optimizer_factory, reference_optimizer):
    config = make_stack_config(optimizer=optimizer_factory, schedule=halve_each_step)
    arguments, hyperparams = (get_recipe(config), get_abstract_model(config.model)), make_hyperparams(config, 40)
    params = dict.fromkeys(LABELS, jnp.ones(()))
    state, reference_state = make_optimizer(*arguments, 0, hyperparams).init(params), reference_optimizer.init(params)
    for step in range(4):
        grads = dict.fromkeys(LABELS, jnp.array(step + 1.0))
        actual, state = make_optimizer(*arguments, step, hyperparams).update(grads, state, params)
        expected, reference_state = reference_optimizer.update(grads, reference_state, params)
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5), actual, expected)


def test_stored_state_with_overwritten_learning_rate_resumes_at_custom_rate():
    """Earlier versions stored plain Optax's leaves, with `train.lr` in place of each injected learning rate."""
    config = make_stack_config(optimizer=lambda lr: inject_sgd(0.3, momentum=0.5))
    optimizer = make_optimizer(get_recipe(config), get_abstract_model(config.model), 1, make_hyperparams(config, 40))
    params = {"head.bias": jnp.ones(())}
    stored_optimizer = inject_sgd(LR, momentum=0.5)
    _, stored_state = stored_optimizer.update(params, stored_optimizer.init(params), params)

    state = jax.tree.unflatten(jax.tree.structure(optimizer.init(params)), jax.tree.leaves(stored_state))
    updates, _ = optimizer.update(params, state, params)

    assert updates["head.bias"] == pytest.approx(-0.3 * 1.5)


def test_ema_matches_debiased_optax_ema():
    states, _ = run_five_steps(make_stack_config(ema=0.9))
    ema = optax.ema(0.9)
    ema_state = ema.init(states[0].weights)
    for state in states[1:]:
        expected, ema_state = ema.update(state.weights, ema_state)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-7), states[-1].ema, expected)


def test_ema_with_decay_that_rounds_to_one_is_mean_of_steps():
    states, _ = run_five_steps(make_stack_config(ema=0.99999999))
    assert states[-1].counters["skipped"] == 0
    expected = jax.tree.map(lambda *values: np.mean(values, axis=0), *(state.weights for state in states[1:]))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-7), states[-1].ema, expected)


@pytest.mark.parametrize("decay", [1e-300, 1e-9, 0.5, 0.999, 0.99999999, 1 - 2**-53])
def test_ema_weight_matches_high_precision_value(decay):
    counts = [1, 2, 3, 1000, 10**6, 2**31 - 1]
    with decimal.localcontext(prec=60):
        expected = [float((1 - Decimal(decay)) / (1 - Decimal(decay) ** count)) for count in counts]
    actual = jax.jit(compute_ema_weight, static_argnums=0)(decay, jnp.array(counts))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert actual[0] == actual.max() == 1


def make_zero_division_optimizer(lr):
    return optax.chain(optax.set_to_zero(), optax.adam(lr, eps=0.0))


def make_overflowing_state_optimizer(lr):
    """Return SGD whose updates stay finite, with a state that overflows in the third step."""
    growth = optax.GradientTransformation(lambda _: jnp.ones(3), lambda updates, state, _: (updates, state * 1e15))
    return optax.chain(growth, optax.sgd(lr))


@pytest.mark.parametrize(
    ("train_fields", "applied_count"),
    [
        ({"optimizer": make_zero_division_optimizer, "ema": 0.9}, 0),
        ({"optimizer": make_overflowing_state_optimizer}, 2),
        ({"weight_decay": 1e30}, 0),
        ({"optimizer": "adamw", "weight_decay": 1e30, "lr": 1e10}, 0),
        ({"schedule": lambda step, total_steps: 1e35, "lr": 0.0, "backbone_lr": 1e6}, 0),
    ],
    ids=["zero_division", "state_overflow", "l2_penalty", "decoupled_decay", "infinite_backbone_lr"],
)
def test_non_finite_update_of_finite_gradients_is_skipped(train_fields, applied_count):
    config = make_stack_config()
    states, _ = run_five_steps(replace(config, train=replace(config.train, **train_fields)))  # Beyond the valid ranges.
    skipped_count = 5 - applied_count
    assert states[-1].counters == {"step": 5, "skipped": skipped_count, "skipped_in_a_row": skipped_count}
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(states[-1]))
    actual, expected = (state._replace(counters=None) for state in (states[-1], states[applied_count]))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_infinite_initial_optimizer_state_does_not_skip_steps():
    def make_plateau_optimizer(lr):
        return optax.chain(optax.sgd(lr), optax.contrib.reduce_on_plateau(accumulation_size=3))

    states, _ = run_five_steps(make_stack_config(optimizer=make_plateau_optimizer))
    assert states[-1].counters["skipped"] == 0
    assert [np.isinf(optax.tree.get(state.opt_state, "best_value")) for state in states] == [True] * 3 + [False] * 3


def test_warmup_and_cosine_decay_match_optax():
    config = make_stack_config(schedule="cosine_decay", warmup_steps=10, steps=100)
    factors = compute_lr_factor(get_recipe(config), jnp.arange(100), make_hyperparams(config, 40))
    np.testing.assert_allclose(factors[:10], np.arange(1, 11) / 10, rtol=1e-6)
    np.testing.assert_allclose(factors[10:], optax.cosine_decay_schedule(1.0, 90)(jnp.arange(90)), atol=1e-6)


@pytest.mark.parametrize("lr", [1.0, 0.0])
def test_layer_decay_scales_learning_rate_per_layer(lr):
    overrides = {"train.optimizer": optax.sgd, "train.lr": lr, "train.backbone_lr": 0.5, "train.layer_decay": 0.5}
    config = resolve_config("atdmnet_pvt_v2_nano", overrides | {"train.clip": None})
    names = ["levels.0.head.bias", "backbone.stages.3.norm.bias", "backbone.stages.3.embed.conv.bias"]
    grads = dict.fromkeys(names, jnp.ones(()))
    optimizer = make_optimizer(get_recipe(config), get_abstract_model(config.model), 0, make_hyperparams(config, 8))
    updates, _ = optimizer.update(grads, optimizer.init(grads), grads)
    assert [updates[name] for name in names] == pytest.approx([-lr, -0.5, -0.125])


def test_only_parameters_with_equal_learning_rates_are_grouped():
    def are_blocks_grouped(layer_decay):
        config = resolve_config("atdmnet_pvt_v2_b0", {"train.layer_decay": layer_decay})
        names = {f"backbone.stages.1.blocks.{block}.mlp_norm.scale" for block in (0, 1)}
        groups = get_abstract_state(make_trainer(config, sharding.make_mesh())).groups
        return any(names <= set(members) for members in groups.members)

    assert are_blocks_grouped(layer_decay=1.0)
    assert not are_blocks_grouped(layer_decay=0.9)


@pytest.mark.parametrize(
    ("overrides", "is_trainable"),
    [
        ({"train.freeze": "backbone"}, lambda name: False),
        ({"train.lora_rank": 2}, lambda name: "lora" in name),
        ({"train.lora_rank": 2, "train.frozen_layers": 9}, lambda name: "lora" in name),
        ({"train.frozen_layers": 9}, lambda name: "stages.3" in name),
    ],
)
def test_frozen_weights_have_no_optimizer_state(overrides, is_trainable):
    state = get_abstract_state(make_trainer(resolve_config("atdmnet_pvt_v2_nano", overrides), sharding.make_mesh()))
    params = jax.eval_shape(state.groups.split, state.params)
    expected = {name for name in state.buffers | params if not name.startswith("backbone.") or is_trainable(name)}
    assert set(params) == expected
    assert len(jax.tree.leaves(state.opt_state)) == 1 + 2 * len(state.params)
    if "train.frozen_layers" in overrides:
        assert not any("stages.2" in name for name in params)


@pytest.mark.slow
def test_frozen_weights_reduce_step_flops():
    def count_flops(**train_fields):
        overrides = {f"model.{name}": False for name in ("gfm", "agent_attention", "topk")}
        overrides |= {f"train.{name}": value for name, value in train_fields.items()}
        config = resolve_config("atdmnet_pvt_v2_b0", overrides)
        traced = trace_step(make_trainer(config, sharding.make_mesh()), config.model.views(64), 8)
        return traced.lower().cost_analysis()["flops"]

    baseline_flops = count_flops()
    assert count_flops(freeze="backbone") < 0.4 * baseline_flops
    assert count_flops(lora_rank=1) < 0.75 * baseline_flops


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.layer_decay": 0.5}, r"Toy.*layers\(\)"),
        ({"train.lora_rank": 4}, "no linear layer"),
        ({"train.loss": lambda outputs, batch, progress: 0.0}, "dictionary of scalars"),
        ({"train.loss": lambda outputs, batch, progress: {"loss": 0.0, "step": 1}}, "'step', which is reserved"),
        ({"train.optimizer": lambda lr: None}, "GradientTransformation"),
        ({"train.schedule": optax.constant_schedule(1.0)}, r"train\.schedule.*\(step, total_steps\)"),
        ({"train.optimizer": optax.adam(1.0)}, "adam, adamw, or a function"),
    ],
)
def test_invalid_training_setting_is_reported(overrides, message):
    def resolve_and_trace():
        config = resolve_config(SMALL_CONFIG, overrides)
        trace_step(make_trainer(config, sharding.make_mesh()), config.views, 4)

    with pytest.raises(InputError, match=message):
        resolve_and_trace()
