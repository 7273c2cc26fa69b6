"""XLA compiler options, the persistent compilation cache, and other settings that shorten compilation."""

import functools
import gc
import logging
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import jax

log = logging.getLogger(__name__)

MAX_CACHE_BYTES = 10 * 2**30
CACHE_DIRECTORY_OPTION = "jax_compilation_cache_dir"
VERIFIED_MARKER_NAME = ".verified"
ZSTANDARD_MAGIC = b"\x28\xb5\x2f\xfd"
TIMESTAMP_RESOLUTION_SECONDS = 2
"""A file that changed more recently can change again without getting a new timestamp."""

CPU_XLA_OPTIONS: dict[str, Any] = {
    # On a processor with 512-bit vectors, this halves the time of GELU.
    "xla_cpu_prefer_vector_width": 512,
    # By default, XLA copies most weights and optimizer moments before it updates them in place.
    "xla_cpu_copy_insertion_use_region_analysis": True,
}

GPU_XLA_OPTIONS: dict[str, Any] = {
    # Merging the matmuls of the three views concatenates their inputs, splits their outputs, and keeps both copies.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # cuBLAS fuses the bias, the residual and the sum over views into the matmul, and needs no compilation.
    "xla_gpu_enable_triton_gemm": False,
}


def get_cache_directory() -> Path:
    """Return this package's directory in the user's cache directory."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "msrnet_jax"


@functools.cache
def enable_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache in the user's cache directory, unless JAX has a directory already.

    With several GPU processes, the cache is off by default. Only process 0 writes to it, and if only that process had
    a cache hit, the others would wait up to a day for its shard of XLA's autotuning.
    """
    # Multi-GPU cuDNN attention embeds a Python pointer in the program, which would change the cache key on every run.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    directory = jax.config.values[CACHE_DIRECTORY_OPTION]
    if directory is None:
        if jax.process_count() > 1 and jax.local_devices()[0].platform == "gpu":
            return
        directory = str(get_cache_directory() / "compiled")
        jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
    is_local = bool(directory) and "://" not in directory
    if is_local and _is_writable(Path(directory)):
        remove_corrupt_entries(Path(directory))
    elif is_local:
        # XLA also stores its autotuning results there, and fails if it cannot write them.
        log.warning(
            f"{directory} cannot be written, so the compilation cache is disabled. "
            "Set JAX_COMPILATION_CACHE_DIR to a writable directory."
        )
        directory = None
    jax.config.update(CACHE_DIRECTORY_OPTION, directory)


def remove_corrupt_entries(directory: Path) -> None:
    """Delete the cache entries that do not decompress, because JAX never overwrites an entry.

    Only the entries that changed since the previous call are read. The marker file's timestamp records that call.
    """
    marker_file = directory / VERIFIED_MARKER_NAME
    start_time, previous_time = time.time() - TIMESTAMP_RESOLUTION_SECONDS, 0.0
    with suppress(OSError):
        previous_time = marker_file.stat().st_mtime
    for entry in directory.glob("*-cache"):
        with suppress(OSError):  # Another process may be removing the entry too.
            if entry.stat().st_ctime >= previous_time and _is_corrupt(entry.read_bytes()):
                entry.unlink()
    with suppress(OSError):  # The marker may belong to another user of a shared directory.
        marker_file.touch()
        os.utime(marker_file, (start_time, start_time))


def _is_corrupt(content: bytes) -> bool:
    """Return whether a cache entry fails to decompress. JAX uses Zstandard if it is available, and otherwise zlib."""
    decompress: Callable[[bytes], bytes] = zlib.decompress
    if content.startswith(ZSTANDARD_MAGIC):
        if sys.version_info < (3, 14):
            return False
        from compression import zstd

        decompress = zstd.decompress
    try:
        decompress(content)
    except Exception:  # Each codec has its own exception type.
        return True
    return False


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable garbage collection within the block. Tracing creates millions of objects and is twice as slow with it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_writable(directory: Path) -> bool:
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=directory, buffering=0) as probe:
            return bool(probe.write(b"."))
    return False


def get_compiler_options(
    platform: str, tuned: bool = True, deterministic: bool = False, host_local: bool = False
) -> dict[str, Any]:
    """Return the `compiler_options` for `jax.jit`, without those that the user has set in `XLA_FLAGS`.

    Args:
        platform: The device's platform: "cpu", "gpu" or "tpu".
        tuned: Whether to include `CPU_XLA_OPTIONS` or `GPU_XLA_OPTIONS`.
        deterministic: Whether to restrict a GPU to deterministic kernels.
        host_local: Whether only this host compiles the program.
    """
    options: dict[str, Any] = {}
    if tuned:
        options |= {"cpu": CPU_XLA_OPTIONS, "gpu": GPU_XLA_OPTIONS}.get(platform, {})
    if platform == "gpu" and deterministic:
        options["xla_gpu_deterministic_ops"] = True
    if platform == "gpu" and jax.process_count() > 1 and (host_local or jax.config.values[CACHE_DIRECTORY_OPTION]):
        # A process with a cache hit skips its shard of XLA's autotuning, and the others would wait for it.
        options["xla_gpu_shard_autotuning"] = False
    user_flags = re.findall(r"--(\w+)", os.environ.get("XLA_FLAGS", ""))
    return {name: value for name, value in options.items() if name not in user_flags}
