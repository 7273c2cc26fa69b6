"""The hardware properties that the choice of a dtype or an implementation depends on."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Target(NamedTuple):
    """The devices that a program is traced for."""

    platform: str | None
    """The JAX lowering platform, such as `cpu`, `cuda` or `tpu`. None traces for every platform."""
    device_count: int
    has_cudnn_attention: bool

    @classmethod
    def from_devices(cls, devices: Sequence[Any]) -> "Target":
        return cls(get_lowering_platform(devices[0]), len(devices), is_ampere_or_later(devices[0]))


def get_lowering_platform(device: Any) -> str:
    """Return the platform name of `device`, with `gpu` resolved to `cuda` or `rocm`."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def is_ampere_or_later(device: Any) -> bool:
    """Return whether `device` is an NVIDIA GPU with compute capability 8.0 or higher."""
    return get_lowering_platform(device) == "cuda" and float(device.compute_capability) >= 8


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Return whether this CPU has the AVX-512 bfloat16 instructions."""
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
