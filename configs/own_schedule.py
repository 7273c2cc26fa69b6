"""MSRNet with a custom learning rate schedule: the polynomial decay that is common in segmentation."""

from jax import Array
from ml_collections import ConfigDict

from msrnet_jax.config import get_preset


def polynomial(step: Array, total_steps: Array) -> Array:
    return (1 - step / total_steps) ** 0.9


def get_config(preset: str = "msrnet_pvt_v2_b2") -> ConfigDict:
    config = get_preset(preset)
    config.train.schedule = polynomial
    return config
