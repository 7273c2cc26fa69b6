"""Profiling of a few training steps, starting at `run.profile_at`."""

from contextlib import ExitStack

from msrnet_jax.training.monitor import Monitor
from msrnet_jax.training.writer import RunWriter

PROFILED_STEP_COUNT = 5


class StepProfiler:
    """Records a trace of `PROFILED_STEP_COUNT` steps on the host that has a writer.

    The monitor is paused to start and stop the trace. That waits for pending steps, so the trace covers exactly
    the profiled steps, and it keeps the profiler's own time out of the logged step times.
    """

    def __init__(self, first_step: int | None, writer: RunWriter | None, monitor: Monitor) -> None:
        self._first_step = first_step
        self._writer = writer
        self._monitor = monitor
        self._trace = ExitStack()

    def start_if_due(self, step: int) -> None:
        """Start the trace if `step`, which is about to run, is the first profiled step."""
        if self._writer and step == self._first_step:
            with self._monitor.pause():
                self._trace.enter_context(self._writer.log.record_trace())

    def stop_if_due(self, step: int) -> None:
        """Stop the trace if `step`, which was just dispatched, is the last profiled step."""
        if self._first_step and step == self._first_step + PROFILED_STEP_COUNT - 1:
            with self._monitor.pause():
                self.close()

    def close(self) -> None:
        """Stop the trace if it is running."""
        self._trace.close()
