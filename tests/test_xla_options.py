"""The XLA options that the package passes to the compiler."""

import jax
import jax.numpy as jnp

from msrnet_jax.compilation import GPU_XLA_OPTIONS, get_compiler_options


def test_tuned_xla_options_can_be_disabled(monkeypatch):
    assert get_compiler_options("cpu", tuned=False) == {}
    assert get_compiler_options("gpu", tuned=False) == {}
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    assert GPU_XLA_OPTIONS.keys() - get_compiler_options("gpu").keys() == {"xla_gpu_enable_triton_gemm"}


def test_sharded_autotuning_is_disabled_with_several_processes(monkeypatch):
    """Otherwise the processes that compile would wait forever for one that had a compilation cache hit."""
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    options = get_compiler_options("gpu", tuned=False)
    assert options == {"xla_gpu_shard_autotuning": False}
    assert jax.jit(lambda x: -x, compiler_options=options)(2) == -2


def test_version_probe_xla_accepts_gpu_options():
    options = get_compiler_options("gpu", deterministic=True)
    assert options.keys() > get_compiler_options("gpu").keys()
    assert jax.jit(jnp.negative, compiler_options=options)(1) == -1
