"""Run the command given as arguments, then print its peak resident memory in bytes.

A child process inherits its parent's peak, so this parent must stay small: it imports neither JAX nor msrnet_jax.
"""

import resource
import subprocess
import sys

if __name__ == "__main__":
    subprocess.run(sys.argv[1:], check=True)
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
