"""MSRNet with a custom optimizer (Lion), warmup, gradient norm clipping and a moving average of the weights."""

from functools import partial

import optax
from ml_collections import ConfigDict

from msrnet_jax.config import get_preset


def get_config(preset: str = "msrnet_pvt_v2_b2") -> ConfigDict:
    config = get_preset(preset)
    config.train.optimizer = partial(optax.lion, weight_decay=0.1)
    config.train.update(lr=2e-5, warmup_steps=500, clip_norm=1.0, ema=0.999)
    return config
