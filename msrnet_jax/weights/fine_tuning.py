"""The config with which trained weights are fine-tuned, for a config file to modify."""

import os

from ml_collections import ConfigDict
from msgspec.structs import replace

from msrnet_jax.config.presets import make_fine_tuning_config
from msrnet_jax.config.resolve import make_config_dict, validate_config
from msrnet_jax.errors import InputError
from msrnet_jax.files import Location
from msrnet_jax.weights.hub import find_weights
from msrnet_jax.weights.load import read_stored_config


def get_fine_tuning_config(weights: Location) -> ConfigDict:
    """Return the config that `msrnet train --init WEIGHTS` uses without `--config`, as a locked `ConfigDict`.

    Raises:
        InputError: If `weights` stores no config, or that of a model with custom code.
    """
    stored_fields = read_stored_config(find_weights(weights))
    if stored_fields is None:
        raise InputError(
            f"{weights} does not record its model or image size. Start from get_preset(NAME, fine_tune=True) instead."
        )
    return make_config_dict(replace(make_fine_tuning_config(validate_config(stored_fields)), init=os.fspath(weights)))
