"""A config file in which each variant contains one mistake."""

from msrnet_jax.config import get_preset


def get_config(variant):
    config = get_preset("msrnet_resnet50")
    if variant == "unknown_field":
        config.train.epoch = 3
    elif variant == "wrong_type":
        config.seed = "x"
    elif variant == "not_a_config":
        return 1
    return config
