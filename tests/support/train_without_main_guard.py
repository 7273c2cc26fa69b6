"""Usage: train_without_main_guard.py DATA WORKDIR WORKERS. Train at import, with a lambda as the augmentation."""

import sys

import numpy as np

import msrnet_jax
from helpers import SMALL_CONFIG

print("The script is running.")
data, workdir, worker_count = sys.argv[1:]
NOISE_LIMIT = 9
overrides = {
    "train.augmentation": lambda image, mask, rng: (image ^ rng.integers(NOISE_LIMIT, dtype=np.uint8), mask),
    "run.input_workers": int(worker_count),
}
msrnet_jax.train(SMALL_CONFIG, data, workdir, overrides=overrides)
