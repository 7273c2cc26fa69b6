"""Weights files of untrained models, for tests of conversion and export."""

from msrnet_jax.config import resolve_config
from msrnet_jax.weights.stored import TrainedModel, write_model
from reference import make_seeded_weights


def write_seeded_model(directory, preset, overrides=None):
    """Write `preset` with seeded weights to a file in `directory`, and return the file's path."""
    config = resolve_config(preset, overrides or {})
    file = directory / "seeded.safetensors"
    write_model(file, TrainedModel(config, make_seeded_weights(config)))
    return file
