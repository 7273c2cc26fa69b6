"""The optimizer, the learning rate schedule and the selection of trainable parameters.

A recipe is a `TrainConfig` reduced to the settings that are compiled into the training step; see `get_recipe`.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from msgspec.structs import replace

from msrnet_jax.config import Config
from msrnet_jax.config.build import get_backbone
from msrnet_jax.config.schema import TrainConfig
from msrnet_jax.errors import InputError
from msrnet_jax.models.abstract import AbstractModel
from msrnet_jax.models.backbones.base import find_batch_norms
from msrnet_jax.models.layout import BACKBONE_PREFIX
from msrnet_jax.models.lora import LORA_SUFFIXES
from msrnet_jax.models.segmentation import SegmentationModel

MIN_COSINE_FACTOR = 0.2
DEFAULT_ADAMW_WEIGHT_DECAY = 0.01
MIN_DIVISOR = float(jnp.finfo(jnp.float32).tiny)
"""XLA flushes a smaller float32 to zero."""
RUNTIME_FIELDS = (
    *("epochs", "steps", "warmup_steps", "lr", "backbone_lr", "pretrained_lr_scale"),
    *("batch_size", "augmentation", "mosaic", "best_by", "split_seed"),
)
"""The fields of `TrainConfig` that the training step does not read from its recipe."""


class Hyperparams(NamedTuple):
    """Scalar arguments of the training step. Runs that differ only in these share one compiled program."""

    total_steps: Any
    steps_per_epoch: Any
    warmup_steps: Any
    lr: Any
    backbone_lr: Any
    seed: Any


def make_hyperparams(config: Config, example_count: int) -> Hyperparams:
    """Return the hyperparameters of `config` for a training set of `example_count` examples."""
    train = config.train
    steps_per_epoch = example_count // train.batch_size
    if not steps_per_epoch:
        raise InputError(
            f"There are {example_count} training pairs, fewer than one batch of {train.batch_size}. "
            "Add data, or lower --config.train.batch_size or --val-fraction."
        )
    backbone_lr = train.backbone_lr
    if backbone_lr is None:  # LoRA factors are not pretrained, so they use the full learning rate.
        backbone_lr = train.lr * (train.pretrained_lr_scale if config.is_pretrained and not train.lora_rank else 1)
    return Hyperparams(
        total_steps=train.steps or train.epochs * steps_per_epoch,
        steps_per_epoch=steps_per_epoch,
        warmup_steps=train.warmup_steps,
        lr=float(train.lr),
        backbone_lr=float(backbone_lr),
        seed=config.seed,
    )


def get_recipe(config: Config) -> TrainConfig:
    """Return the training settings that are compiled into the step.

    `RUNTIME_FIELDS` are reset to their defaults, so that they do not affect the cache key of the compiled step.
    """
    freeze = config.train.freeze
    if freeze == "if_pretrained":
        freeze = "always" if config.is_pretrained else "never"
    return replace(config.train, freeze=freeze, **{name: getattr(TrainConfig(), name) for name in RUNTIME_FIELDS})


def compute_lr_factor(recipe: TrainConfig, step: Array, hyperparams: Hyperparams) -> Array:
    """Return the multiplier of all learning rates at the zero-based `step`, including the linear warmup."""
    total_steps, warmup_steps = hyperparams.total_steps, hyperparams.warmup_steps
    if callable(recipe.schedule):
        factor = recipe.schedule(step, total_steps)
    elif recipe.schedule == "step":
        factor = 0.1 ** ((step + 1) // jnp.maximum(total_steps * 2 // 3, 1))
    elif recipe.schedule == "cosine_decay":
        factor = _cosine_decay(jnp.maximum(step - warmup_steps, 0) / jnp.maximum(total_steps - warmup_steps, 1))
    elif recipe.schedule == "cosine":  # Like PyTorch's CosineAnnealingLR, this rises again after its minimum.
        epoch = step // hyperparams.steps_per_epoch
        factor = MIN_COSINE_FACTOR + (1 - MIN_COSINE_FACTOR) * _cosine_decay(epoch / recipe.cosine_epochs)
    else:
        factor = 1.0
    return factor * jnp.minimum((step + 1) / jnp.maximum(warmup_steps, 1), 1)


def get_max_lr(hyperparams: Hyperparams) -> Array:
    """Return the higher of `lr` and `backbone_lr`, before the schedule. It is never zero."""
    return jnp.maximum(jnp.maximum(hyperparams.lr, hyperparams.backbone_lr), MIN_DIVISOR)


def get_weight_decay(recipe: TrainConfig) -> float:
    """Return `recipe.weight_decay`, or the optimizer's default if it is None."""
    if recipe.weight_decay is None:
        return DEFAULT_ADAMW_WEIGHT_DECAY if recipe.optimizer == "adamw" else 0.0
    return recipe.weight_decay


def make_optimizer(
    recipe: TrainConfig, model: AbstractModel[SegmentationModel], step: Array, hyperparams: Hyperparams
) -> optax.GradientTransformationExtraArgs:
    """Return the optimizer for the zero-based `step`. Its state has the same structure at every step.

    A single optimizer receives all parameters, as a global norm requires. It uses the higher of `lr` and
    `backbone_lr`, and each parameter's update is then scaled down to that parameter's learning rate.
    """
    max_lr = get_max_lr(hyperparams)
    lr = max_lr * compute_lr_factor(recipe, step, hyperparams)
    update_scales = _compute_update_scales(recipe, model, hyperparams.lr / max_lr, hyperparams.backbone_lr / max_lr)
    weight_decay = get_weight_decay(recipe)
    is_coupled = recipe.optimizer == "adam"  # As in PyTorch, Adam's weight decay is an L2 penalty.

    def add_weight_decay(scale: Any) -> optax.GradientTransformation:
        return optax.add_decayed_weights(scale, mask=lambda params: {name: x.ndim > 1 for name, x in params.items()})

    return optax.chain(
        optax.clip(recipe.clip) if recipe.clip else optax.identity(),
        optax.clip_by_global_norm(max(recipe.clip_norm, MIN_DIVISOR)) if recipe.clip_norm else optax.identity(),
        add_weight_decay(weight_decay) if weight_decay and is_coupled else optax.identity(),
        _make_custom_optimizer(recipe.optimizer, lr) if callable(recipe.optimizer) else optax.adam(lr),
        add_weight_decay(-lr * weight_decay) if weight_decay and not is_coupled else optax.identity(),
        optax.stateless(lambda updates, _: {name: update_scales[name] * x for name, x in updates.items()}),
    )


def get_layer_decays(recipe: TrainConfig, model: AbstractModel[SegmentationModel]) -> dict[str, float | None]:
    """Return each parameter's multiplier of `backbone_lr`, or None for a parameter outside the backbone."""
    decays = {name: 1.0 if name.startswith(BACKBONE_PREFIX) else None for name in model.parameters}
    if recipe.layer_decay < 1:
        for index_from_end, layer in enumerate(reversed(get_backbone(model.module).layers())):
            decays |= dict.fromkeys(model.get_weight_names([layer]), recipe.layer_decay**index_from_end)
    return decays


def get_frozen_modules(recipe: TrainConfig, model: SegmentationModel) -> list[nnx.Module]:
    """Return the modules whose parameters are not trained. LoRA factors inside them are still trained."""
    if recipe.freeze == "backbone" or recipe.lora_rank:
        return [get_backbone(model)]
    modules = get_backbone(model).layers()[: recipe.frozen_layers] if recipe.frozen_layers else []
    if recipe.freeze == "always" and hasattr(model, "backbone"):
        return modules + model.backbone.frozen_parts()
    return modules


def get_trainable_names(recipe: TrainConfig, model: AbstractModel[SegmentationModel]) -> list[str]:
    """Return the names of the parameters that the optimizer updates."""
    frozen_names = model.get_weight_names(get_frozen_modules(recipe, model.module))
    return [name for name in model.parameters if name not in frozen_names or name.endswith(LORA_SUFFIXES)]


def set_training_mode(recipe: TrainConfig, model: SegmentationModel) -> None:
    """Put `model` in training mode, and its frozen modules in evaluation mode to keep their BatchNorm statistics.

    With LoRA, only the backbone's BatchNorm layers are in evaluation mode, so stochastic depth stays active.
    """
    model.train()
    frozen_modules: Iterable[nnx.Module] = get_frozen_modules(recipe, model)
    for module in find_batch_norms(model.backbone) if recipe.lora_rank else frozen_modules:
        module.eval()


def _cosine_decay(progress: Array) -> Array:
    return (1 + jnp.cos(jnp.pi * progress)) / 2


def _make_custom_optimizer(optimizer_factory: Any, lr: Array) -> optax.GradientTransformationExtraArgs:
    """Return `optimizer_factory(lr)`, wrapped so that its injected hyperparameters are those derived from this `lr`."""
    transformation = optimizer_factory(lr)
    if not isinstance(transformation, optax.GradientTransformation):
        raise InputError(
            f"train.optimizer must return an optax.GradientTransformation; got {type(transformation).__name__}."
        )
    optimizer = optax.with_extra_args_support(transformation)

    def update(updates: Any, state: Any, params: Any, **extra_args: Any) -> Any:
        # `optax.inject_hyperparams` reads its arguments from its state, which would keep the first step's values.
        # The rest of the new initial state is unused, so it is never computed.
        return optimizer.update(updates, _copy_hyperparams(optimizer.init(params), state), params, **extra_args)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def _copy_hyperparams(source: Any, target: Any) -> Any:
    """Return the optimizer state `target`, with the injected hyperparameters of `source` at every nesting level."""

    def is_injected(node: Any) -> bool:
        return isinstance(node, optax.InjectStatefulHyperparamsState)

    def copy_node(source_node: Any, target_node: Any) -> Any:
        if not is_injected(target_node):
            return target_node
        inner_state = _copy_hyperparams(source_node.inner_state, target_node.inner_state)
        return target_node._replace(hyperparams=source_node.hyperparams, inner_state=inner_state)

    return jax.tree.map(copy_node, source, target, is_leaf=is_injected)


def _compute_update_scales(
    recipe: TrainConfig, model: AbstractModel[SegmentationModel], decoder_scale: Array, backbone_scale: Array
) -> dict[str, Array]:
    """Return the multiplier of each parameter's update, computing each distinct value only once."""
    decays = get_layer_decays(recipe, model)
    scales_by_decay = {
        decay: decoder_scale if decay is None else backbone_scale * decay for decay in dict.fromkeys(decays.values())
    }
    return {name: scales_by_decay[decay] for name, decay in decays.items()}
