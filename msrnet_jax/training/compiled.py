"""Compilation of the training step for a mesh, with rematerialization if it would not fit in device memory."""

import dataclasses
import functools
import logging
import math
import os
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from msrnet_jax import distributed
from msrnet_jax.compilation import get_compiler_options
from msrnet_jax.config import Config
from msrnet_jax.config.autotuning import AutotuningResult
from msrnet_jax.config.build import get_default_numerics, get_trainable_model
from msrnet_jax.data.batch import Batch
from msrnet_jax.distributed import sharding
from msrnet_jax.errors import InputError, is_out_of_memory
from msrnet_jax.images.views import Views
from msrnet_jax.models.abstract import get_weights
from msrnet_jax.models.lora import LORA_SUFFIXES
from msrnet_jax.training.recipe import Hyperparams, get_recipe
from msrnet_jax.training.step import Trainer, TrainState

log = logging.getLogger(__name__)

USABLE_MEMORY_FRACTION = 0.9
"""The rest of a device's memory is reserved for prefetched batches, validation and fragmentation."""
UNGROUPED_PLATFORMS = ("cpu",)
"""A CPU has no kernel launch cost to save, and would compile a block again for each of its offsets in a group."""
PLACEHOLDER_HYPERPARAMS = Hyperparams(total_steps=1, steps_per_epoch=1, warmup_steps=0, lr=0.0, backbone_lr=0.0, seed=0)


class CompiledStep(NamedTuple):
    run: Any
    """The compiled `Trainer.step`. It donates the state, which is updated in place."""
    recomputes: bool
    planned_bytes: int
    """XLA's estimate of the memory on each device."""


def make_trainer(config: Config, mesh: Mesh) -> Trainer:
    """Return the trainer for `config` on `mesh`, or raise `InputError` if the recipe cannot run there."""
    model, device = get_trainable_model(config), mesh.local_devices[0]
    _check_batch_size(config, mesh.size, has_batch_norm=bool(model.select_statistics(model.shapes)))
    if config.train.lora_rank and not any(name.endswith(LORA_SUFFIXES) for name in model.parameters):
        raise InputError(
            f"train.lora_rank={config.train.lora_rank} requires linear layers, but {config.model.backbone_name} has "
            "no linear layer to adapt. Set --config.train.lora_rank=None."
        )
    options = get_compiler_options(device.platform, config.run.xla_options, config.run.deterministic)
    return Trainer(
        model,
        get_recipe(config),
        get_default_numerics(mesh, config),
        mesh,
        xla_options=tuple(options.items()),
        recompute=config.run.recompute is True,
        # A custom optimizer may treat each parameter separately, by its name or its norm.
        group_parameters=device.platform not in UNGROUPED_PLATFORMS and not callable(config.train.optimizer),
    )


def get_abstract_state(trainer: Trainer) -> TrainState:
    """Return the training state with a `ShapeDtypeStruct` in place of each array."""
    state = jax.eval_shape(trainer.init, get_weights(trainer.model.module), PLACEHOLDER_HYPERPARAMS)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)


def trace_step(trainer: Trainer, views: Views, batch_size: int) -> Any:
    """Return the traced step for a global batch of `batch_size` images, ready to lower."""
    replicated, batch_sharding = (
        sharding.make_replicated_sharding(trainer.mesh),
        sharding.make_batch_sharding(trainer.mesh),
    )
    batch = Batch(
        tuple(jax.ShapeDtypeStruct((batch_size, *shape, 3), np.uint8) for shape in views.shapes),
        jax.ShapeDtypeStruct((batch_size, *views.shapes[views.main], 1), np.float32),
    )
    step = jax.jit(
        trainer.step,
        in_shardings=(replicated, batch_sharding, replicated),
        out_shardings=replicated,
        donate_argnums=0,
        compiler_options=dict(trainer.xla_options),
    )
    return step.trace(get_abstract_state(trainer), batch, PLACEHOLDER_HYPERPARAMS)


def compile_step(trainer: Trainer, config: Config, autotuning: AutotuningResult | None = None) -> CompiledStep:
    """Compile the step with the ops that `autotuning` selects, or else with the trainer's defaults.

    Every host must call this. With `run.recompute=auto`, if the step does not fit on some host, all hosts compile it
    again with rematerialization.
    """
    if autotuning:
        trainer = dataclasses.replace(trainer, numerics=autotuning.apply_to(trainer.numerics))
    batch_spec = (config.views, config.train.batch_size)
    if config.run.recompute != "auto":
        return _compile_cached(trainer, *batch_spec)
    try:
        required_bytes: float = _compile_cached(trainer, *batch_spec).planned_bytes
    except jax.errors.JaxRuntimeError as error:  # The TPU compiler rejects a program that does not fit.
        if not is_out_of_memory(error):
            raise
        required_bytes = math.inf
    required_bytes = max(distributed.all_gather_object(required_bytes))
    available_bytes = min(distributed.all_gather_object(get_device_memory_limit(trainer.mesh)))
    if required_bytes <= USABLE_MEMORY_FRACTION * available_bytes:
        return _compile_cached(trainer, *batch_spec)
    required = "more" if required_bytes == math.inf else f"{required_bytes / 1e9:.1f} GB"
    log.info(
        f"A device has {available_bytes / 1e9:.1f} GB and the step requires {required}, so it will recompute "
        "its blocks in the backward pass. Pass --config.run.recompute=True to skip the first compilation."
    )
    return _compile_cached(dataclasses.replace(trainer, recompute=True), *batch_spec)


def get_device_memory_limit(mesh: Mesh) -> float:
    """Return the bytes that each of this host's devices can allocate."""
    if mesh.local_devices[0].platform == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / len(mesh.local_devices)
    return min((device.memory_stats() or {}).get("bytes_limit", math.inf) for device in mesh.local_devices)


def _check_batch_size(config: Config, device_count: int, has_batch_norm: bool) -> None:
    train = config.train
    settings = f"train.batch_size={train.batch_size} and train.accumulate={train.accumulate}"
    if train.batch_size % (train.accumulate * device_count):
        raise InputError(
            f"The batch cannot be split evenly over {device_count} devices with {settings}. "
            f"Set --config.train.batch_size to a multiple of {train.accumulate * device_count}."
        )
    is_per_device = train.parallelism == "pmap"
    microbatch_count = train.accumulate * (device_count if is_per_device else 1)
    if has_batch_norm and train.batch_size < 2 * microbatch_count:
        devices = f" on {device_count} devices with train.parallelism=pmap" if is_per_device else ""
        alternative = ", or lower train.accumulate and use train.parallelism=jit" if microbatch_count > 1 else ""
        raise InputError(
            f"BatchNorm requires 2 images per microbatch; {settings}{devices} give 1. "
            f"Set --config.train.batch_size to {2 * microbatch_count} or more{alternative}."
        )


@functools.cache
def _compile_cached(trainer: Trainer, views: Views, batch_size: int) -> CompiledStep:
    compiled = trace_step(trainer, views, batch_size).lower().compile()
    memory = compiled.memory_analysis()
    state_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return CompiledStep(compiled, trainer.recompute, state_bytes + memory.temp_size_in_bytes)
