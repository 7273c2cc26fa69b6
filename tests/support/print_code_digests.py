"""Print the digests of the custom code in each config file that is given as an argument."""

import sys

from msrnet_jax.config import resolve_config
from msrnet_jax.config.serialization import compute_code_digests

if __name__ == "__main__":
    print([compute_code_digests(resolve_config(config_file)) for config_file in sys.argv[1:]])
