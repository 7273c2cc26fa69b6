"""A custom augmentation for images with no fixed orientation, such as aerial ones: 90-degree rotations and flips."""

import numpy as np
from ml_collections import ConfigDict

from msrnet_jax.config import get_preset


def turn_and_mirror(image: np.ndarray, mask: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    num_rotations, flip_step = random.integers(4), random.choice((1, -1))
    return np.rot90(image, num_rotations)[::flip_step], np.rot90(mask, num_rotations)[::flip_step]


def get_config(preset: str = "msrnet_pvt_v2_b2") -> ConfigDict:
    config = get_preset(preset)
    config.train.augmentation = turn_and_mirror
    return config
