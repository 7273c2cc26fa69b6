"""Usage: run_patched_cli.py MODULE:FUNCTION ARGUMENTS... Call a function from tests/support, then run the CLI."""

import pkgutil
import sys

from msrnet_jax.cli.main import main

if __name__ == "__main__":
    apply_patch = pkgutil.resolve_name(sys.argv[1])
    apply_patch()
    sys.exit(main(sys.argv[2:]))
