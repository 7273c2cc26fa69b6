"""The doctor's measurement of the input pipeline, and its comparison with the training step."""

import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from msrnet_jax import distributed
from msrnet_jax.config import Config
from msrnet_jax.data.workers import BATCHES_PER_WORKER, WorkerIterator
from msrnet_jax.datasets.examples import Example
from msrnet_jax.training.input import make_training_batches, resolve_worker_count

MEASUREMENT_SECONDS = 4.0
MIN_WARMUP_BATCH_COUNT = 8
MEASUREMENT_STEPS = range(10**7)
"""More steps than any measurement consumes."""
CPU_TIME_WORKER_COUNT = 2
"""The number of workers for measuring CPU times if the run itself would use threads."""


class InputTiming(NamedTuple):
    """The steady-state speed of one process's input pipeline, without the transfer to the devices."""

    worker_count: int
    images_per_second: float
    main_process_seconds_per_image: float
    """The CPU time of all threads of this process."""
    cpu_seconds_per_image: float
    """The CPU time of this process and its `worker_count` workers."""


def time_batches(
    batches: Iterator[Any], batch_size: int, worker_count: int, min_seconds: float = 0, min_batch_count: int = 1
) -> InputTiming:
    """Consume `batches` as fast as possible, and time those after a warm-up that empties the prefetch queues.

    Args:
        batches: A batch iterator.
        batch_size: The number of images in each batch.
        worker_count: The number of child processes that produce the batches, or 0 for threads.
        min_seconds: The minimum duration of the measurement.
        min_batch_count: The minimum number of timed batches.
    """

    def consume_batches(count: int) -> int:
        for _ in range(count):
            next(batches)
        return count

    def read_clocks() -> tuple[float, float, float]:
        return time.perf_counter(), time.process_time(), _read_child_cpu_seconds() if worker_count else 0

    consume_batches(max(MIN_WARMUP_BATCH_COUNT, BATCHES_PER_WORKER * worker_count))
    start_times = read_clocks()
    batch_count = 0
    while batch_count < min_batch_count or time.perf_counter() - start_times[0] < min_seconds:
        batch_count += consume_batches(max(1, worker_count))  # The workers deliver in bursts of one batch each.
    seconds, main_seconds, worker_seconds = (
        (stop - start) / (batch_count * batch_size) for start, stop in zip(start_times, read_clocks(), strict=True)
    )
    return InputTiming(worker_count, 1 / seconds, main_seconds, main_seconds + worker_seconds)


def benchmark_input(config: Config, examples: Sequence[Example], step_images_per_second: float) -> dict[str, Any]:
    """Time the input pipeline that `msrnet train` would use, on all hosts at once. All hosts must call this function.

    Returns:
        The `input` entry of the doctor's report.

    Raises:
        InputError: On any host, a file changed, the augmentation's output is invalid, or a worker died.
    """
    requested_count = resolve_worker_count(config)
    with distributed.synchronize_errors():
        timing = _time_pipeline(config, examples, requested_count)
    with distributed.synchronize_errors():
        worker_timing = timing if requested_count else _time_pipeline(config, examples, CPU_TIME_WORKER_COUNT)
    timings, worker_timings = zip(*distributed.all_gather_object((timing, worker_timing)), strict=True)
    return summarize_timings(timings, worker_timings, step_images_per_second)


def summarize_timings(
    timings: Sequence[InputTiming], worker_timings: Sequence[InputTiming], step_images_per_second: float
) -> dict[str, Any]:
    """Return the `input` entry of the doctor's report. Every step waits for the slowest process.

    Args:
        timings: Each process's timing with the run's number of workers.
        worker_timings: Each process's timing with workers requested, which gives the CPU times.
        step_images_per_second: The throughput of the training step on all devices together.
    """
    slowest = min(timings, key=lambda timing: timing.images_per_second)
    images_per_second = slowest.images_per_second * len(timings)
    cpu_seconds = max(timing.cpu_seconds_per_image for timing in worker_timings)
    main_seconds = max(timing.main_process_seconds_per_image for timing in worker_timings)
    has_workers = all(timing.worker_count for timing in worker_timings)
    return {
        "images_per_second": images_per_second,
        "workers": slowest.worker_count,
        "main_process_seconds_per_image": main_seconds if has_workers else None,
        "cpu_seconds_per_image": cpu_seconds,
        "required_cores_per_process": cpu_seconds * step_images_per_second / len(timings),
        "bottleneck": "input" if images_per_second < step_images_per_second else "step",
    }


def format_input_metrics(metrics: dict[str, Any], step_metrics: dict[str, Any]) -> str:
    """Return the `input` entry of the report as text, with the conclusion on what limits the run."""
    main_seconds = metrics["main_process_seconds_per_image"]
    main_process_cost = (
        "worker processes could not start"
        if main_seconds is None
        else f"with workers, {1000 * main_seconds:.2f} ms of it in the training process"
    )
    ratio = metrics["images_per_second"] / step_metrics["images_per_second"]
    if metrics["bottleneck"] == "step":
        conclusion = f"The training step limits the run: the input pipeline is {ratio:.1f} times as fast."
    else:
        conclusion = (
            f"The input pipeline limits the run to {ratio:.0%} of the step's throughput, or "
            f"{step_metrics['run_hours'] / ratio:.1f} hours. Give each process at least the cores above and set "
            "--config.run.input_workers to match. If it has both, use faster storage or smaller images."
        )
    source = f"{metrics['workers']} workers per process" if metrics["workers"] else "threads"
    return (
        f"\nInput pipeline, with {source}:\n"
        f"  throughput    {metrics['images_per_second']:.1f} images/s\n"
        f"  CPU time      {1000 * metrics['cpu_seconds_per_image']:.1f} ms per image; {main_process_cost}\n"
        f"  cores         {metrics['required_cores_per_process']:.2f} per process to keep up with the step\n"
        f"{conclusion}"
    )


def _time_pipeline(config: Config, examples: Sequence[Example], worker_count: int) -> InputTiming:
    _, host_count = host_shard = distributed.get_host_shard()
    with closing(make_training_batches(config, examples, MEASUREMENT_STEPS, host_shard, worker_count)) as batches:
        started_count = worker_count if isinstance(batches, WorkerIterator) else 0
        return time_batches(batches, config.train.batch_size // host_count, started_count, MEASUREMENT_SECONDS)


def _read_child_cpu_seconds() -> float:
    """Return the user and system time of the running child processes on Linux. `getrusage` counts only exited ones."""
    tick_count = 0
    for child in multiprocessing.active_children():
        fields = Path(f"/proc/{child.pid}/stat").read_text().rpartition(")")[2].split()
        tick_count += int(fields[11]) + int(fields[12])
    return tick_count / os.sysconf("SC_CLK_TCK")
