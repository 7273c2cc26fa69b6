"""Run `msrnet` with a limit on file sizes. Usage: run_with_file_size_limit.py MAX_BYTES ARGUMENT..."""

import resource
import runpy
import sys

if __name__ == "__main__":
    max_bytes = int(sys.argv.pop(1))
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    runpy.run_module("msrnet_jax", run_name="__main__")
