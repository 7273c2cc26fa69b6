"""Run inference through the Python API. Arguments: WEIGHTS IMAGE_DIRECTORY."""

import sys
from pathlib import Path

import msrnet_jax

if __name__ == "__main__":
    weights, image_directory = sys.argv[1:]
    for _ in msrnet_jax.load(weights).predict_many(Path(image_directory).iterdir()):
        pass
