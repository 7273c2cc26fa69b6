"""Migration of configs and checkpoints that were stored in earlier format versions."""

from collections.abc import Mapping
from typing import Any

import jax
import optax
from msgspec.structs import asdict

from msrnet_jax.config.presets import FAMILIES
from msrnet_jax.config.schema import RunConfig, TrainConfig
from msrnet_jax.models.family import ModelConfig

FORMAT_1_OPTIMIZER_PART = "optimiser"
"""Format 1 stored the optimizer state under this name, in the structure of `optax.chain(clip, scale_by_adam)`.
Later formats store the same arrays under "optimizer", as a flat list."""
PACKAGED_LICENSES = dict.fromkeys(("camo_small", "camo_base"), "cc-by-nc-sa-4.0")
"""The licenses of the models that were packaged before configs had a `license` field."""


def migrate_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a stored config, with defaults for those that were added after it was written.

    Before `train.split_seed` existed, `seed` also determined the validation split. Before `license` existed, only
    `name` or `init` showed that the weights derive from a packaged model.
    """
    train = asdict(TrainConfig(split_seed=stored["seed"])) | stored["train"]
    run = asdict(RunConfig()) | stored["run"]
    model = {**FAMILIES.get(stored["model"].get("architecture"), ModelConfig).legacy_defaults, **stored["model"]}
    defaults: dict[str, Any] = {"zoom": False, "zoom_scale": 1.0, "init_partial": False, "base_model": None}
    defaults["license"] = PACKAGED_LICENSES.get(stored.get("init", "")) or PACKAGED_LICENSES.get(stored["name"])
    return {**defaults, **stored, "model": model, "train": train, "run": run}


def adapt_restore_target(target: dict[str, Any], stored_parts: Mapping[str, Any]) -> dict[str, Any]:
    """Return `target` in the structure of the checkpoint that it will be restored from.

    Args:
        target: A pytree for each part to restore, in the current format.
        stored_parts: A pytree of array metadata for each part of the checkpoint.
    """
    if FORMAT_1_OPTIMIZER_PART not in stored_parts or "optimizer" not in target:
        return target
    target = dict(target)
    names = sorted(stored_parts[FORMAT_1_OPTIMIZER_PART][1]["mu"])
    count, *moments = target.pop("optimizer")
    mu = dict(zip(names, moments[: len(names)], strict=True))
    nu = dict(zip(names, moments[len(names) :], strict=True))
    target[FORMAT_1_OPTIMIZER_PART] = (optax.EmptyState(), optax.ScaleByAdamState(count, mu, nu))
    return target


def migrate_checkpoint(parts: dict[str, Any]) -> dict[str, Any]:
    """Return the restored `parts` of a checkpoint in the current format. This inverts `adapt_restore_target`."""
    if FORMAT_1_OPTIMIZER_PART not in parts:
        return parts
    parts = dict(parts)
    parts["optimizer"] = jax.tree.leaves(parts.pop(FORMAT_1_OPTIMIZER_PART))
    return parts
