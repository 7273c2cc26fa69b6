"""The built-in losses. Logits and soft targets are float32 arrays of shape (batch, height, width, 1)."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from msrnet_jax import ops
from msrnet_jax.config.schema import TrainConfig
from msrnet_jax.data.batch import Batch
from msrnet_jax.errors import InputError
from msrnet_jax.models.segmentation import Outputs
from msrnet_jax.ops.precision import set_matmul_precision

LossTerms = dict[str, Array]
"""Scalars by name: the total under "loss", and its components."""

EDGE_WINDOW_SIZE = 31
RESERVED_LOG_KEYS = ("step", "kind", "lr", "gradient_norm", "skipped", "skipped_in_a_row")


def compute_bce(logits: Array, target: Array) -> LossTerms:
    """Return the mean binary cross-entropy, as both "loss" and "bce"."""
    return dict.fromkeys(("loss", "bce"), optax.sigmoid_binary_cross_entropy(logits, target).mean())


def add_uncertainty_loss(terms: LossTerms, logits: Array, progress: Array) -> LossTerms:
    """Return `terms` with the uncertainty-aware loss ("ual") added, which pushes probabilities away from 0.5.

    Its weight rises from 0 to 1 on a cosine as `progress`, the completed fraction of the run, goes from 0 to 1.
    """
    ual = jnp.mean(1 - (2 * jax.nn.sigmoid(logits) - 1) ** 2)
    weight = 1 - optax.cosine_decay_schedule(1.0, decay_steps=1)(progress)
    return terms | {"loss": terms["loss"] + weight * ual, "ual": ual}


def compute_bce_iou(logits: Array, target: Array, weigh_bce: bool = True) -> LossTerms:
    """Return F3Net's structure loss, the sum of "bce" and "iou", in which pixels near an edge weigh up to 6 times more.

    F3Net's code intends to weight the cross-entropy too, but computes an unweighted mean because of an incorrect
    argument. `weigh_bce=False` reproduces that.
    """
    weight = 1 + 5 * jnp.abs(ops.box_blur(target, EDGE_WINDOW_SIZE) - target)

    def compute_weighted_sum(x: Array) -> Array:
        return (weight * x).sum((1, 2, 3))

    cross_entropy = optax.sigmoid_binary_cross_entropy(logits, target)
    probability = jax.nn.sigmoid(logits)
    bce = jnp.mean(compute_weighted_sum(cross_entropy) / weight.sum((1, 2, 3)) if weigh_bce else cross_entropy)
    intersection = compute_weighted_sum(probability * target)
    iou = jnp.mean(1 - (intersection + 1) / (compute_weighted_sum(probability + target) - intersection + 1))
    return {"loss": bce + iou, "bce": bce, "iou": iou}


def compute_loss(recipe: TrainConfig, outputs: Outputs, batch: Batch, progress: Array) -> LossTerms:
    """Compute the loss that `recipe.loss` selects, which may be a custom function.

    A built-in loss is computed for each head at the target's resolution, and summed with `recipe.head_weights`.

    Args:
        recipe: The training settings.
        outputs: The model's outputs, with one array of logits per head.
        batch: The batch, whose `target` has shape (batch, height, width, 1).
        progress: The completed fraction of the run, a scalar from 0 to 1.

    Returns:
        Float32 scalars by name. The one under "loss" is minimized, and all are logged.
    """
    with set_matmul_precision(jnp.dtype(jnp.float32)):
        if callable(recipe.loss):
            return _validate_custom_terms(recipe.loss(outputs, batch, progress))
        totals: LossTerms = {}
        for head_weight, logits in zip(recipe.head_weights, outputs.logits, strict=False):
            logits = ops.resize(logits.astype(jnp.float32), batch.target.shape[1:3])
            if "iou" in recipe.loss:
                terms = compute_bce_iou(logits, batch.target, weigh_bce=recipe.loss.startswith("weighted"))
            else:
                terms = compute_bce(logits, batch.target)
            if recipe.loss.endswith("ual"):
                terms = add_uncertainty_loss(terms, logits, progress)
            totals = {name: totals.get(name, 0) + head_weight * value for name, value in terms.items()}
        return totals


def _validate_custom_terms(terms: Any) -> LossTerms:
    """Check the result of a custom loss function, and cast it to float32."""
    requirement = 'train.loss must return a dictionary of scalars, with the value to minimize under "loss"'
    if not isinstance(terms, Mapping):
        raise InputError(f"{requirement}; got {type(terms).__name__}.")
    if "loss" not in terms:
        raise InputError(f"{requirement}; got the keys {list(terms)}.")
    for name, value in terms.items():
        if jnp.ndim(value):
            raise InputError(f"{requirement}; {name!r} has shape {jnp.shape(value)}.")
        if name in RESERVED_LOG_KEYS:
            raise InputError(f"train.loss returned the key {name!r}, which is reserved for the log. Rename it.")
    return {name: jnp.asarray(value, jnp.float32) for name, value in terms.items()}
