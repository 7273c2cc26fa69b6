"""MSRNet with a custom loss: the sum of a focal loss and a Dice loss."""

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from msrnet_jax.config import get_preset
from msrnet_jax.data.batch import Batch
from msrnet_jax.models import Outputs


def focal_and_dice(outputs: Outputs, batch: Batch, progress: jax.Array) -> dict[str, jax.Array]:
    logits, target = outputs.logits[0], batch.target
    probability = jax.nn.sigmoid(logits)
    focal = optax.sigmoid_focal_loss(logits, target).mean()
    dice = 1 - (2 * jnp.sum(probability * target) + 1) / (jnp.sum(probability + target) + 1)
    return {"loss": focal + dice, "focal": focal, "dice": dice}


def get_config(preset: str = "msrnet_pvt_v2_b2") -> ConfigDict:
    config = get_preset(preset)
    config.train.loss = focal_and_dice
    return config
