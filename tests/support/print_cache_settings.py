"""Enable the compilation cache in a new process, and print JAX's resulting settings.

With `--two-gpu-processes`, JAX reports a cluster of two processes with GPUs.
"""

import sys
from types import SimpleNamespace

import jax

from msrnet_jax.compilation import enable_compilation_cache

if __name__ == "__main__":
    if "--two-gpu-processes" in sys.argv:
        jax.process_count = lambda: 2
        jax.local_devices = lambda: [SimpleNamespace(platform="gpu")]
    enable_compilation_cache()
    print(jax.config.jax_remove_custom_partitioning_ptr_from_cache_key)
    print(jax.config.jax_compilation_cache_dir)
