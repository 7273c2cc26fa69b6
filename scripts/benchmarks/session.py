"""The settings of one benchmark run, and the conversion of its timings to report rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import runner
from benchmarks.cases import Workload
from benchmarks.device import count_flops
from benchmarks.runner import Timing


class Row(NamedTuple):
    """One row of the report. The field names and `verdict` are keys of the JSON report."""

    what: str
    """The row's label."""
    value: float | None
    """The measured value, or None if it was not measured."""
    unit: str = ""
    target: tuple[str, float] | None = None
    """An operator, `>=` or `<=`, and the threshold that `value` is compared with."""
    detail: str = ""

    @property
    def verdict(self) -> str:
        """`met` or `MISSED`, or an empty string if there is no value or no target."""
        if self.value is None or self.target is None:
            return ""
        operator, threshold = self.target
        is_met = self.value >= threshold if operator == ">=" else self.value <= threshold
        return "met" if is_met else "MISSED"


@dataclass(frozen=True)
class BenchmarkSession:
    """The machine's description and the command-line settings that all pieces share."""

    machine: dict[str, Any]
    cache_directory: str
    data_directory: Path | None
    prediction_directory: Path | None
    compile_modes: tuple[str, ...]
    """The modes of `torch.compile` to try. If empty, each piece uses its default mode."""
    compile_timeout: float
    is_smoke_test: bool
    """Whether to use a tiny model and run the GPU pieces on any device, to check that they work."""

    def make_workload(self, kind: str, preset: str, image_size: int, batch_size: int) -> Workload:
        """Return the given workload or, in a smoke test, a tiny one of the same model family."""
        if self.is_smoke_test and not preset.startswith("scout"):
            family = preset.partition("_")[0]
            return Workload(kind, f"{family}_pvt_v2_nano", 64, min(batch_size, 4), {"model.width": 16})
        return Workload(kind, preset, image_size, batch_size)

    def run_benchmark(self, workload: Workload, *styles: str, compile_mode: str = "reduce-overhead") -> list[Timing]:
        """Return the timing of JAX, followed by that of each PyTorch style."""
        compile_modes = self.compile_modes or (compile_mode,)
        return runner.run_benchmark(
            workload, ("jax", *styles), self.cache_directory, compile_modes, self.compile_timeout
        )

    def time_first_step(self, workload: Workload, style: str = "jax") -> Timing:
        """Time the first step in a new process, including compilation."""
        compile_modes = self.compile_modes or ("blocks",)
        return runner.time_first_step(workload, style, self.cache_directory, compile_modes, self.compile_timeout)

    def make_comparison_rows(
        self, workload: Workload, timings: Sequence[Timing], target_speedups: Sequence[float | None]
    ) -> Iterator[Row]:
        """Yield JAX's step time, then its speedup over each PyTorch style, with one target or None per style."""
        jax_timing, *pytorch_timings = timings
        flops = runner.run_in_subprocess(count_flops, workload)
        utilization = flops / jax_timing.step_seconds / self.machine["matrix_flops"]
        detail = f"{utilization:.0%} of peak matmul throughput; {jax_timing.format_costs()}"
        yield Row(str(workload), 1000 * jax_timing.step_seconds, "ms", None, detail)
        for timing, target_speedup in zip(pytorch_timings, target_speedups, strict=True):
            yield make_speedup_row(jax_timing, timing, target_speedup)

    def make_cold_start_row(self, jax_timing: Timing, tuned_timing: Timing) -> Row:
        """Compare JAX's first step with that of `torch.compile`, or with its timeout if it did not finish."""
        if tuned_timing.style == "tuned:uncompiled":
            max_seconds = self.compile_timeout / max(len(self.compile_modes), 1)
            detail = "torch.compile timed out or failed"
        else:
            max_seconds = tuned_timing.first_step_seconds
            detail = f"the target is from PyTorch, {tuned_timing.style}"
        return Row("  first step, cold", jax_timing.first_step_seconds, "s", ("<=", max_seconds), detail)


def make_speedup_row(jax_timing: Timing, pytorch_timing: Timing, target_speedup: float | None) -> Row:
    """Return the row for JAX's speedup over one PyTorch style."""
    speedup = pytorch_timing.step_seconds / jax_timing.step_seconds
    target = (">=", target_speedup) if target_speedup else None
    detail = f"{1000 * pytorch_timing.step_seconds:.0f} ms; {pytorch_timing.format_costs()}"
    return Row(f"  speedup over PyTorch, {pytorch_timing.style}", speedup, "x", target, detail)


def make_cached_start_row(workload: Workload, timing: Timing) -> Row:
    """Return the row for a first step that loaded its program from the compilation cache."""
    return Row(f"{workload}: first step, from the cache", timing.first_step_seconds, "s", ("<=", 30))
