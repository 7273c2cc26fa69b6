"""The entry point of `python -m msrnet_jax`."""

import sys

from msrnet_jax.cli.main import program

if __name__ == "__main__":
    sys.exit(program())
