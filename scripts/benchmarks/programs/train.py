"""Train through the Python API. Arguments: PRESET DATASET WORKDIR OVERRIDES_JSON."""

import json
import sys

import msrnet_jax

if __name__ == "__main__":
    preset, dataset, workdir, overrides = sys.argv[1:]
    msrnet_jax.train(preset, dataset, workdir, overrides=json.loads(overrides))
