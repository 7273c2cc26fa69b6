"""Time several benchmark cases in interleaved rounds, so that changes in machine load affect all of them equally."""

import functools
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import jax

from benchmarks.cases import Workload, make_jax_case, make_pytorch_case
from benchmarks.kernel_profile import KernelTime, profile_kernels
from msrnet_jax.measurement import measure_seconds

ROUND_COUNT = 5
SECONDS_PER_ROUND = 0.5
MIN_STEPS_PER_ROUND = 4
PROFILE_REQUEST = "profile"
COMPILE_MODES = ("max-autotune", "reduce-overhead", "default", "blocks")


class Timing(NamedTuple):
    """The measurements of one benchmark case."""

    style: str
    step_seconds: float
    first_step_seconds: float
    peak_bytes: int

    def format_costs(self) -> str:
        """Return the first step's time and the peak memory as text."""
        return f"first step {self.first_step_seconds:.0f} s; peak {self.peak_bytes / 1e9:.1f} GB"


def measure_host_seconds(function: Callable[[], object]) -> float:
    """Return the wall-clock time of one call of a synchronous `function`."""
    return measure_seconds(function, wait=lambda result: None)


def measure_medians(measurements: Sequence[Callable[[], float]], round_count: int = 3) -> list[float]:
    """Call each of `measurements` once per round, and return the median result of each."""
    rounds = [[measure() for measure in measurements] for _ in range(round_count)]
    return [statistics.median(values) for values in zip(*rounds, strict=True)]


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, computed in a new process so that the main process never holds a device."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def _serve_requests(connection: Connection, workload: Workload, style: str, cache_directory: str) -> None:
    """Answer a step count with the mean seconds per step and the peak bytes, and `PROFILE_REQUEST` with a profile."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = cache_directory
    jax.config.update("jax_compilation_cache_dir", cache_directory)
    if style == "jax":
        case = make_jax_case(workload)
    else:
        jax.config.update("jax_platforms", "cpu")
        case = make_pytorch_case(workload, style)
    while request := connection.recv():
        if request == PROFILE_REQUEST:
            connection.send(profile_kernels(case.run_step))
        else:
            connection.send((measure_seconds(case.run_step, request, case.wait_for_result), case.get_peak_bytes()))


class Worker:
    """A process that holds one benchmark case and runs its steps on request."""

    def __init__(self, workload: Workload, style: str, cache_directory: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(
            target=_serve_requests, args=(child_connection, workload, style, cache_directory)
        )
        self._process.start()
        child_connection.close()
        self.style = style
        self.first_step_seconds = 0.0
        self.peak_bytes = 0

    def time_steps(self, step_count: int, timeout: float | None = None) -> float:
        """Run `step_count` steps, and return the mean seconds per step."""
        self.request_steps(step_count)
        return self.receive_step_seconds(timeout)

    def request_steps(self, step_count: int) -> None:
        """Start `step_count` steps without waiting for them."""
        self._connection.send(step_count)

    def receive_step_seconds(self, timeout: float | None = None) -> float:
        """Wait for the requested steps, and return the mean seconds per step."""
        if not self._connection.poll(timeout):
            raise TimeoutError(f"The {self.style} worker did not answer within {timeout} s.")
        step_seconds, self.peak_bytes = self._connection.recv()
        return step_seconds

    def profile_kernels(self) -> list[KernelTime]:
        """Return the step's time by kernel. Only a JAX case supports this."""
        self._connection.send(PROFILE_REQUEST)
        return self._connection.recv()

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _start_worker(
    workload: Workload, style: str, cache_directory: str, compile_modes: Sequence[str], compile_timeout: float
) -> Worker:
    """Start a worker and time its first step; `tuned` uses the first compile mode that finishes in time."""
    if style == "tuned":
        for mode in compile_modes:
            worker = Worker(workload, f"tuned:{mode}", cache_directory)
            try:
                worker.first_step_seconds = worker.time_steps(1, compile_timeout / len(compile_modes))
                return worker
            except (TimeoutError, EOFError, ConnectionError):
                worker.close()
        style = "tuned:uncompiled"
    worker = Worker(workload, style, cache_directory)
    worker.first_step_seconds = worker.time_steps(1)
    return worker


def time_first_step(
    workload: Workload, style: str, cache_directory: str, compile_modes: Sequence[str], compile_timeout: float
) -> Timing:
    """Time only the first step, including compilation. See `run_benchmark` for the arguments."""
    worker = _start_worker(workload, style, cache_directory, compile_modes, compile_timeout)
    worker.close()
    return Timing(worker.style, worker.first_step_seconds, worker.first_step_seconds, worker.peak_bytes)


def time_interleaved(workers: Sequence[Worker]) -> list[Timing]:
    """Time `workers`, which have run their first step, one at a time in alternating rounds. Return the medians."""

    def time_round(worker: Worker, step_count: int) -> float:
        worker.time_steps(1)  # Warm up again: a virtual machine reclaims memory that an idle process freed.
        return worker.time_steps(step_count)

    step_counts = [max(MIN_STEPS_PER_ROUND, round(SECONDS_PER_ROUND / worker.time_steps(2))) for worker in workers]
    rounds = [functools.partial(time_round, *arguments) for arguments in zip(workers, step_counts, strict=True)]
    return [
        Timing(worker.style, step_seconds, worker.first_step_seconds, worker.peak_bytes)
        for worker, step_seconds in zip(workers, measure_medians(rounds, ROUND_COUNT), strict=True)
    ]


def run_benchmark(
    workload: Workload,
    styles: Sequence[str],
    cache_directory: str,
    compile_modes: Sequence[str] = (),
    compile_timeout: float = 0,
) -> list[Timing]:
    """Return one `Timing` per style, with the median step time after a warm-up.

    Args:
        workload: The step to time.
        styles: `jax`, or the PyTorch styles `eager`, `autocast`, `released` and `tuned`.
        cache_directory: The compilation cache. If it is empty, the first step is a cold start.
        compile_modes: The entries of `COMPILE_MODES` that `tuned` tries, in order.
        compile_timeout: Seconds for `torch.compile`, divided equally among `compile_modes`.
    """
    workers: list[Worker] = []
    try:
        for style in styles:
            workers.append(_start_worker(workload, style, cache_directory, compile_modes, compile_timeout))
        return time_interleaved(workers)
    finally:
        for worker in workers:
            worker.close()
