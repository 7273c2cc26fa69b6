"""Names of the hardware that a predictor runs on, for results that state a speed."""

import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msrnet_jax.parallel import get_usable_cores

CPU_INFO_FILE = Path("/proc/cpuinfo")


def describe_cpu() -> str:
    """Return the CPU's model and the number of usable cores, such as `AMD EPYC, 2 cores`."""
    match = CPU_INFO_FILE.exists() and re.search(r"^model name\s*: (.+)", CPU_INFO_FILE.read_text(), re.MULTILINE)
    core_count = len(get_usable_cores())
    return f"{match[1].strip() if match else f'{platform.machine()} CPU'}, {core_count} core{'s' * (core_count > 1)}"


def describe_devices(devices: Sequence[Any]) -> str:
    """Return the kind and the number of the JAX `devices`, such as `NVIDIA H100 x 2`."""
    if devices[0].platform == "cpu":
        return describe_cpu()
    return devices[0].device_kind + (f" x {len(devices)}" if len(devices) > 1 else "")
