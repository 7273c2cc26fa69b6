"""Scout on the papers' 4,040 training images, on many accelerator chips: `--config configs/scout_pod.py:16`.

This recipe has not been run. Pass `--data COD10K-v3 --data CAMO --val-fraction 0.03`. COD10K forbids commercial use of
anything derived from it. The entire backbone is trained, which is affordable on a pod, and the learning rates scale
with the square root of the batch size.
"""

import math

from ml_collections import ConfigDict

from msrnet_jax.config import get_preset

IMAGES_PER_CHIP = 4


def get_config(num_chips: str = "16") -> ConfigDict:
    config = get_preset("scout_dinov2_large")
    batch_size = IMAGES_PER_CHIP * int(num_chips)
    lr_scale = math.sqrt(batch_size / config.train.batch_size)
    config.image_size = 518
    config.model.drop_path = 0.1
    config.train.update(epochs=40, batch_size=batch_size, warmup_steps=200, ema=0.998)
    config.train.update(
        lora_rank=None, frozen_layers=0, lr=3e-4 * lr_scale, backbone_lr=2e-5 * lr_scale, layer_decay=0.9
    )
    return config
