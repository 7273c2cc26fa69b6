"""Logging of step metrics and throughput, without making the device wait for the host."""

import logging
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax

from msrnet_jax.config import Config
from msrnet_jax.errors import TrainingError
from msrnet_jax.measurement import get_peak_memory_bytes
from msrnet_jax.parallel import get_usable_cores
from msrnet_jax.progress import make_progress_bar
from msrnet_jax.training.step import Metrics

log = logging.getLogger(__name__)

MAX_PENDING_STEPS = 2
"""The number of dispatched steps whose results the host has not yet waited for."""
AVERAGING_WINDOW = 20
"""The number of steps over which the throughput and the displayed loss are averaged."""
MAX_INPUT_WAIT_FRACTION = 0.25
"""A run that spends a larger fraction of its time waiting for batches gets a warning."""

Record = dict[str, float]


class Monitor:
    """Logs each step up to `MAX_PENDING_STEPS` steps late, shows progress, and stops a run that keeps skipping steps.

    Args:
        write_record: Called with each step's number and metrics. If None, the monitor only checks for skipped steps.
        config: The run's config.
        steps: The zero-based indices of the steps that remain.
        worker_count: The number of input worker processes, or 0 for threads.
        clock: Returns a monotonic time in seconds.
    """

    def __init__(
        self,
        write_record: Callable[[int, Record], None] | None,
        config: Config,
        steps: range,
        worker_count: int = 0,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._write_record = write_record
        self._config = config
        self._steps = steps
        self._worker_count = worker_count
        self._clock = clock
        # A background thread waits for each step, so that its end time does not depend on what the host is doing.
        self._executor = ThreadPoolExecutor(1)
        self._pending_steps: deque[tuple[Future[tuple[Any, float]], float]] = deque()
        self._recent_records: deque[Record] = deque(maxlen=AVERAGING_WINDOW)
        self._step_start_time = clock()
        self._input_wait_seconds = 0.0
        self._progress_bar: Any = None
        self._has_warned = False

    @contextmanager
    def measure_input_wait(self) -> Iterator[None]:
        """Log the duration of the block as the `input_wait_seconds` of the next step."""
        start_time = self._clock()
        yield
        self._input_wait_seconds = self._clock() - start_time

    def add_step(self, metrics: Metrics) -> None:
        """Queue the metrics of a step that was just dispatched, and report the oldest step if the queue is full.

        Raises:
            TrainingError: `run.max_skipped_steps` consecutive steps were skipped.
        """
        future = self._executor.submit(lambda: (jax.device_get(metrics), self._clock()))
        self._pending_steps.append((future, self._input_wait_seconds))
        if len(self._pending_steps) > MAX_PENDING_STEPS:
            self._report_oldest_step()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Report all pending steps, and exclude the duration of the block from the step times."""
        while self._pending_steps:
            self._report_oldest_step()
        yield
        self._step_start_time = self._clock()

    def close(self) -> None:
        """Discard the pending steps and close the progress bar."""
        self._executor.shutdown(wait=False, cancel_futures=True)
        if self._progress_bar is not None:
            self._progress_bar.close()

    def _report_oldest_step(self) -> None:
        future, input_wait_seconds = self._pending_steps.popleft()
        metrics, end_time = future.result()
        record = {name: value.item() for name, value in metrics.items()}
        step = record.pop("step")
        consecutive_skips = record.pop("skipped_in_a_row")
        record |= {"step_seconds": end_time - self._step_start_time, "input_wait_seconds": input_wait_seconds}
        self._step_start_time = end_time
        if self._write_record:
            throughput = self._update_progress(step, record)
            self._write_record(step, record | throughput | {"peak_memory_gb": get_peak_memory_bytes() / 1e9})
            if consecutive_skips:
                log.warning(
                    f"Step {step} was skipped because it produced a non-finite value, or its update could overflow."
                )
        if consecutive_skips >= self._config.run.max_skipped_steps:
            raise TrainingError(
                f"Stopped at step {step}: in {consecutive_skips} consecutive steps "
                f"(run.max_skipped_steps={self._config.run.max_skipped_steps}), the loss, a gradient, a BatchNorm "
                "statistic or the optimizer's result was not finite, or the update could overflow. "
                "These steps did not affect the weights or any checkpoint. "
                "Try a lower --config.train.lr or --config.precision=float32, and check a custom train.optimizer."
            )

    def _update_progress(self, step: int, record: Record) -> Record:
        """Advance the progress bar, and return the throughput as a log entry."""
        if self._progress_bar is None:  # The first step also loads the program, so the averages exclude it.
            self._progress_bar = make_progress_bar(
                total=self._steps.stop, initial=step, unit="step", smoothing=0.05, delay=0
            )
            return {}
        self._recent_records.append(record)
        loss_name = "bce" if "bce" in record else "loss"  # The total loss may include a term that grows by design.
        images_per_second = self._config.train.batch_size / self._compute_mean("step_seconds")
        self._progress_bar.set_postfix_str(
            f"{loss_name} {self._compute_mean(loss_name):.4f}, {images_per_second:.1f} images/s", refresh=False
        )
        self._progress_bar.update()
        self._warn_if_input_bound()
        return {"images_per_second": images_per_second}

    def _warn_if_input_bound(self) -> None:
        if self._has_warned or len(self._recent_records) < AVERAGING_WINDOW:
            return
        wait_fraction = self._compute_mean("input_wait_seconds") / self._compute_mean("step_seconds")
        if wait_fraction > MAX_INPUT_WAIT_FRACTION:
            self._has_warned = True
            log.warning(
                f"Training is input-bound: it spends {min(wait_fraction, 1):.0%} of its time waiting for batches from "
                f"{_describe_input_remedy(self._worker_count)} Smaller images, a local disk or `msrnet data prepare` "
                "may also help."
            )

    def _compute_mean(self, name: str) -> float:
        return statistics.fmean(record[name] for record in self._recent_records)


def _describe_input_remedy(worker_count: int) -> str:
    """Return the source of the batches, followed by the change that would speed it up."""
    core_count = len(get_usable_cores())
    source = f"worker processes (run.input_workers={worker_count})" if worker_count else "threads"
    if worker_count < core_count - 1:
        return f"{source}. If cores and memory are free, set --config.run.input_workers={core_count - 1}."
    return f"{source}. Give the process more CPU cores than its {core_count}, and raise --config.run.input_workers."
