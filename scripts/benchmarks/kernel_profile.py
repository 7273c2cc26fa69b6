"""The device time of a JAX step, by kernel."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import jax

from msrnet_jax.measurement import measure_seconds

PROFILED_STEP_COUNT = 2
MAX_NAME_LENGTH = 100


class KernelTime(NamedTuple):
    """The launches and total time, per step, of the kernels whose names differ only in a numeric suffix."""

    name: str
    launch_count: float
    seconds: float


def profile_kernels(run_step: Callable[[], Any]) -> list[KernelTime]:
    """Run a few steps under the profiler, and return the kernels from the longest total time to the shortest."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            measure_seconds(run_step, PROFILED_STEP_COUNT)
        (trace_file,) = Path(directory).rglob("*.xplane.pb")
        planes = list(jax.profiler.ProfileData.from_file(str(trace_file)).planes)

    device_planes = [plane for plane in planes if plane.name.startswith("/device:")]
    launch_counts, nanoseconds = Counter[str](), Counter[str]()
    for event in (event for plane in device_planes or planes for line in plane.lines for event in line.events):
        # On a CPU, the kernels are among the host's events.
        if device_planes or "hlo_op" in dict(event.stats):
            name = re.sub(r"([._]+\d+)+$", "", event.name)[:MAX_NAME_LENGTH]
            launch_counts[name] += 1
            nanoseconds[name] += int(event.duration_ns)
    return [
        KernelTime(name, launch_counts[name] / PROFILED_STEP_COUNT, duration / 1e9 / PROFILED_STEP_COUNT)
        for name, duration in nanoseconds.most_common()
    ]
