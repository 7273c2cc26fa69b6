"""The default recipe of `--init`, as a file that you can modify: `--config configs/fine_tune.py:PRESET`."""

from ml_collections import ConfigDict

from msrnet_jax.config import get_preset


def get_config(preset: str = "msrnet_pvt_v2_b4") -> ConfigDict:
    return get_preset(preset, fine_tune=True)
