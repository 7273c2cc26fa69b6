"""The `gpu-summary` piece: parity, MSRNet-B4's training step against PyTorch, and a profile, within nine minutes.

Everything compiles concurrently, and nothing is timed until the GPU is otherwise idle.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

from benchmarks.runner import Worker, time_interleaved
from benchmarks.session import BenchmarkSession, Row, make_speedup_row
from msrnet_jax.ops.table import SWITCHES
from msrnet_jax.parallel import get_worker_count

ROOT = Path(__file__).parents[2]
PARITY_TESTS = ("tests/models/test_msrnet_records.py", "tests/models/test_atdmnet_records.py")
PARITY_ENVIRONMENT = {
    "MSRNET_TEST_PLATFORMS": "cuda,cpu",
    "XLA_FLAGS": "--xla_gpu_autotune_level=0",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
"""XLA's autotuning is very slow when several processes do it on one GPU, so only the timed step does."""
COMPILATION_TIMEOUT = 420
"""In seconds. It leaves two of the nine minutes for startup, timing and the profile."""
LISTED_KERNEL_COUNT = 25


def benchmark_gpu_summary(session: BenchmarkSession) -> Iterator[Row]:
    """Yield each result as soon as it is known. A case that fails or times out does not stop the others."""
    workload = session.make_workload("train", "msrnet_pvt_v2_b4", 384, 8)
    if not session.is_smoke_test:  # Autotuning would time its candidates while the other cases use the GPU.
        workload = workload.add_overrides({"run.fast_forms": ",".join(SWITCHES)})
    deadline = time.monotonic() + COMPILATION_TIMEOUT

    with ExitStack() as resources:
        jax_worker, tuned_worker, released_worker = (
            resources.enter_context(closing(Worker(workload, style, session.cache_directory)))
            for style in ("jax", f"tuned:{(*session.compile_modes, 'blocks')[0]}", "released")
        )
        jax_worker.request_steps(1)
        tuned_worker.request_steps(1)
        yield from _run_parity_tests(deadline, session.is_smoke_test)
        yield _wait_for_first_step(jax_worker, deadline)
        yield _wait_for_first_step(tuned_worker, deadline)
        if not jax_worker.first_step_seconds:
            return

        jax_timing, *tuned_timings = time_interleaved([x for x in (jax_worker, tuned_worker) if x.first_step_seconds])
        yield from session.make_comparison_rows(workload, [jax_timing, *tuned_timings], [1.25] * len(tuned_timings))
        tuned_worker.close()  # The three cases together do not fit in 80 GB.
        released_worker.first_step_seconds = released_worker.time_steps(1)
        jax_timing, released_timing = time_interleaved([jax_worker, released_worker])
        yield make_speedup_row(jax_timing, released_timing, target_speedup=3)

        kernels = jax_worker.profile_kernels()
        launch_count = sum(kernel.launch_count for kernel in kernels)
        yield Row(
            "all kernels", 1000 * sum(kernel.seconds for kernel in kernels), "ms", None, f"{launch_count:.0f} launches"
        )
        for kernel in kernels[:LISTED_KERNEL_COUNT]:
            yield Row(f"  {kernel.launch_count:.0f} launches", 1000 * kernel.seconds, "ms", None, kernel.name)


def _wait_for_first_step(worker: Worker, deadline: float) -> Row:
    label = f"first step, {worker.style}"
    try:
        worker.first_step_seconds = worker.receive_step_seconds(max(0, deadline - time.monotonic()))
    except (TimeoutError, EOFError, ConnectionError) as error:
        worker.close()
        return Row(label, None, detail="timed out" if isinstance(error, TimeoutError) else "failed")
    return Row(label, worker.first_step_seconds, "s")


def _run_parity_tests(deadline: float, is_smoke_test: bool) -> Iterator[Row]:
    """Run the tests against the authors' recorded tensors, and yield the count of passes and each failure."""
    with TemporaryDirectory() as directory:
        report_file = Path(directory, "report.xml")
        command = [sys.executable, "-m", "pytest", "-m", "", *PARITY_TESTS, f"--junitxml={report_file}", "-q"]
        command += [f"--numprocesses={max(get_worker_count() // 2, 1)}", "--dist=worksteal", "-p", "no:cacheprovider"]
        command += ["-k", "attention"] if is_smoke_test else []
        environment = os.environ | ({} if is_smoke_test else PARITY_ENVIRONMENT)
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=sys.stderr, start_new_session=True)
        try:
            process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            pass
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if not report_file.exists():
            yield Row("parity tests", None, detail="timed out, or pytest could not start")
            return
        tests = [test for test in ElementTree.parse(report_file).iter("testcase") if test.find("skipped") is None]

    failed = [test for test in tests if test.find("failure") is not None or test.find("error") is not None]
    yield Row("parity tests that pass", len(tests) - len(failed), "", (">=", max(len(tests), 1)))
    yield from (Row(f"  {test.get('name')}", 0, "", (">=", 1), test[0].get("message", "")) for test in failed)
