"""MSRNet with PVTv2-B4 on many accelerator chips: `--config configs/pod.py:16`. This is not the paper's recipe.

The paper's batch size of 8 is too small for 16 chips. Here each chip gets 2 images, the number of epochs is unchanged,
and the learning rate scales with the square root of the batch size, as is usual for Adam. The accuracy of this recipe
has not been measured.
"""

import math

from ml_collections import ConfigDict

from msrnet_jax.config import get_preset

IMAGES_PER_CHIP = 2


def get_config(num_chips: str = "16") -> ConfigDict:
    config = get_preset("msrnet_pvt_v2_b4")
    batch_size = IMAGES_PER_CHIP * int(num_chips)
    config.train.lr *= math.sqrt(batch_size / config.train.batch_size)
    config.train.batch_size = batch_size
    return config
