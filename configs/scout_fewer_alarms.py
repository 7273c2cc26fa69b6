"""A short final stage that reduces Scout's false positives with more background-only crops. Use it with `--init`."""

from functools import partial

from ml_collections import ConfigDict

from msrnet_jax.config import get_preset
from msrnet_jax.models.scout.processing import augment


def get_config(preset: str = "scout_dinov2_base") -> ConfigDict:
    config = get_preset(preset)
    config.train.augmentation = partial(augment, empty_share=0.4)
    config.train.update(steps=64, batch_size=4, lr=1.5e-4, backbone_lr=1e-4, warmup_steps=5)
    return config
