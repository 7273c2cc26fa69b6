"""The run directory: its config, data manifest, checkpoints, logs and weights."""
