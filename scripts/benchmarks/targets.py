"""The benchmarks that `--pieces` selects, with their speed targets. Each piece runs without user input."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import commands, host
from benchmarks.gpu_summary import benchmark_gpu_summary
from benchmarks.inference_host import benchmark_inference_host
from benchmarks.int8 import benchmark_int8
from benchmarks.runner import run_in_subprocess
from benchmarks.session import BenchmarkSession, Row, make_cached_start_row
from msrnet_jax.ops.target import cpu_has_bfloat16

BYTES_PER_GB = 1e9
IMAGE_SIZE_BY_PRESET = {
    "msrnet_pvt_v2_b0": 128,
    "msrnet_resnet50": 256,
    "msrnet_efficientnet_b1": 256,
    "zoomnext_swin_tiny": 320,
    "atdmnet_res2net50": 448,
    "atdmnet_pvt_v2_b4": 448,
    "scout_dinov2_small": 448,
}


def _format_gigabytes(byte_count: int) -> str:
    return f"{byte_count / BYTES_PER_GB:.2f} GB"


def check_gpu(session: BenchmarkSession) -> Iterator[Row]:
    """Run `msrnet doctor`, then check that a short bfloat16 run halves the loss."""
    workload = session.make_workload("train", "msrnet_pvt_v2_b1", 352, 4)
    workload = workload.add_overrides({"precision": "bfloat16", "train.lr": 1e-3})
    report = commands.run_doctor(workload)
    for check in report["checks"]:
        yield Row(check["name"], check["passed"], "", (">=", 1), check["detail"])
    for op_name, selection in report["forms"].items():
        yield Row(f"optimized {op_name}", selection["is_fast"], "", None, selection["reason"])
    if not report["passed"]:
        raise SystemExit("A check of `msrnet doctor` failed, so the benchmark stopped. Fix the failure shown above.")
    loss_ratio = commands.measure_loss_ratio(workload, 300)
    yield Row("cross-entropy after 300 steps, relative to step 1", loss_ratio, "x", ("<=", 0.5))


def benchmark_gpu_training_tuned(session: BenchmarkSession) -> Iterator[Row]:
    """Compare MSRNet-B4's training step with tuned PyTorch.

    This is separate from `benchmark_gpu_training` because three cases of tens of gigabytes might not fit in 80 GB.
    """
    workload = session.make_workload("train", "msrnet_pvt_v2_b4", 384, 8)
    timings = session.run_benchmark(workload, "tuned", compile_mode="blocks")
    yield from session.make_comparison_rows(workload, timings, [1.25])
    yield session.make_cold_start_row(*timings)


def benchmark_gpu_training(session: BenchmarkSession) -> Iterator[Row]:
    """Compare the time and memory of MSRNet-B4's training step with PyTorch at the release's settings."""
    workload = session.make_workload("train", "msrnet_pvt_v2_b4", 384, 8)
    jax_timing, released_timing = timings = session.run_benchmark(workload, "released")
    yield from session.make_comparison_rows(workload, timings, [3])
    memory_ratio = jax_timing.peak_bytes / released_timing.peak_bytes
    yield Row("  peak memory relative to PyTorch, released", memory_ratio, "x", ("<=", 1))


def benchmark_gpu_memory(session: BenchmarkSession) -> Iterator[Row]:
    """Measure the peak memory of MSRNet-B4's training step with `run.recompute`."""
    workload = session.make_workload("train", "msrnet_pvt_v2_b4", 384, 8)
    (timing,) = session.run_benchmark(workload.add_overrides({"run.recompute": True}))
    detail = f"{1000 * timing.step_seconds:.0f} ms"
    yield Row(f"{workload}, run.recompute", timing.peak_bytes / BYTES_PER_GB, "GB", ("<=", 12), detail)


def benchmark_gpu_loop(session: BenchmarkSession) -> Iterator[Row]:
    """Time a start from the compilation cache, and compare the throughput of `msrnet train` with the step alone."""
    workload = session.make_workload("train", "msrnet_pvt_v2_b4", 384, 8)
    session.time_first_step(workload)  # Fill the cache.
    (timing,) = session.run_benchmark(workload)
    yield make_cached_start_row(workload, timing)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = session.cache_directory
    efficiency = None
    if session.data_directory:
        step_count = 40 if session.is_smoke_test else 200
        images_per_second = commands.measure_training_throughput(workload, session.data_directory, step_count)
        efficiency = images_per_second * timing.step_seconds / workload.batch_size
    yield Row("  msrnet train's speed relative to the step alone", efficiency, "x", (">=", 0.9))


def benchmark_gpu_inference(session: BenchmarkSession, batch_size: int) -> Iterator[Row]:
    """Compare MSRNet-B4's inference with released and tuned PyTorch."""
    workload = session.make_workload("predict", "msrnet_pvt_v2_b4", 384, batch_size)
    yield from session.make_comparison_rows(workload, session.run_benchmark(workload, "released", "tuned"), [2, 1])


def benchmark_gpu_atdmnet(session: BenchmarkSession) -> Iterator[Row]:
    """Compare ATDMNet's training step with released and tuned PyTorch."""
    workload = session.make_workload("train", "atdmnet_res2net50", 448, 8)
    yield from session.make_comparison_rows(workload, session.run_benchmark(workload, "released", "tuned"), [2, None])


def benchmark_cpu(
    session: BenchmarkSession, kind: str, preset: str, image_size: int, batch_size: int, compile_mode: str = "default"
) -> Iterator[Row]:
    """Compare with PyTorch in float32, and in bfloat16 if the CPU supports it; the last also with `torch.compile`."""
    if cpu_has_bfloat16():
        styles_by_precision = {"float32": ["eager"], "bfloat16": ["autocast", "tuned"]}
    else:
        styles_by_precision = {"float32": ["eager", "tuned"]}
    for precision, styles in styles_by_precision.items():
        workload = session.make_workload(kind, preset, image_size, batch_size).add_overrides({"precision": precision})
        timings = session.run_benchmark(workload, *styles, compile_mode=compile_mode)
        yield from session.make_comparison_rows(workload, timings, [1] * len(styles))


def benchmark_cpu_start(session: BenchmarkSession) -> Iterator[Row]:
    """Time MSRNet-B4's first training step, cold and cached, at a size that fits in a CPU machine's memory."""
    workload = session.make_workload("train", "msrnet_pvt_v2_b4", 192, 2)
    cold_timing = session.time_first_step(workload)
    yield make_cached_start_row(workload, session.time_first_step(workload))
    yield session.make_cold_start_row(cold_timing, session.time_first_step(workload, "tuned"))


def benchmark_scoring(session: BenchmarkSession) -> Iterator[Row]:
    """Compare the speed of the metrics with PySODMetrics."""
    if not (session.data_directory and session.prediction_directory):
        yield Row("scoring: requires --data and --maps", None)
        return
    seconds, baseline_seconds, one_core_seconds, all_cores_seconds = run_in_subprocess(
        host.time_scoring, session.data_directory, session.prediction_directory
    )
    detail = f"{1000 * seconds:.1f} vs. {1000 * baseline_seconds:.1f} ms per image"
    yield Row("scoring on one core, speedup over PySODMetrics", baseline_seconds / seconds, "x", (">=", 5), detail)
    detail = f"{1000 * all_cores_seconds:.1f} ms per image"
    yield Row("  with decoding, all cores vs. one core", one_core_seconds / all_cores_seconds, "x", None, detail)


def benchmark_input_pipeline(session: BenchmarkSession) -> Iterator[Row]:
    """Compare the throughput of the training input pipeline with a PyTorch `DataLoader`."""
    if not session.data_directory:
        yield Row("input pipeline: requires --data", None)
        return
    examples = host.open_input_examples(session.data_directory)
    target_speedups_by_preset: dict[str, dict[str, float]] = {
        "msrnet_pvt_v2_b4": {"uint8": 1.5, "float32": 1.5},
        "atdmnet_res2net50": {"uint8": 2},
        "scout_dinov2_small": {},  # It has no release to compare with.
    }
    for preset, target_speedups in target_speedups_by_preset.items():
        timing, loader_rates = host.time_input_pipeline(examples, preset, list(target_speedups))
        detail = f"{timing.worker_count} workers; {1000 * timing.cpu_seconds_per_image:.1f} ms of CPU time per image"
        yield Row(f"input pipeline, {preset}", timing.images_per_second, "images/s", None, detail)
        for (dtype, target_speedup), rate in zip(target_speedups.items(), loader_rates, strict=True):
            label = f"  speedup over a DataLoader of {dtype} images"
            yield Row(label, timing.images_per_second / rate, "x", (">=", target_speedup), f"{rate:.0f} images/s")
        milliseconds = 1000 * timing.main_process_seconds_per_image
        yield Row("  the training process's CPU time per image", milliseconds, "ms", ("<=", 0.3))


def benchmark_startup(session: BenchmarkSession) -> Iterator[Row]:
    """Time the command lines that must exit quickly."""
    for label, seconds in commands.time_startup().items():
        yield Row(f"msrnet, {label}", seconds, "s", ("<=", 0.5))


def benchmark_commands(session: BenchmarkSession) -> Iterator[Row]:
    """Measure each command end to end, and how its time and memory grow with the dataset size."""
    workload = session.make_workload("train", "msrnet_pvt_v2_b1", 96, 4)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = session.cache_directory
    with TemporaryDirectory() as directory:
        for label, cold, small, large in commands.measure_dataset_commands(workload, Path(directory)):
            detail = f"{cold.seconds:.1f} s cold, then {small.seconds:.1f} s and {large.seconds:.1f} s"
            yield Row(f"{label}: 10 times the images", large.seconds / small.seconds, "x", ("<=", 10), detail)
            memory_ratio = large.peak_bytes / small.peak_bytes
            yield Row("  peak memory", memory_ratio, "x", None, _format_gigabytes(large.peak_bytes))
        for label, cost in commands.measure_weight_commands(workload, Path(directory)):
            yield Row(label, cost.seconds, "s", None, _format_gigabytes(cost.peak_bytes))


def benchmark_packaged_model(session: BenchmarkSession) -> Iterator[Row]:
    """Compare `camo_small` with MSRNet-B4, and measure `msrnet predict` with it end to end."""
    if session.data_directory:
        seconds, msrnet_seconds = run_in_subprocess(host.time_packaged_model, session.data_directory)
        detail = f"{seconds:.2f} vs. {msrnet_seconds:.2f} s"
        yield Row("camo_small, speedup over MSRNet-B4", msrnet_seconds / seconds, "x", (">=", 3), detail)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = session.cache_directory
    with TemporaryDirectory() as directory:
        for label, cost in commands.measure_default_predict(Path(directory)):
            yield Row(f"  {label}", cost.seconds, "s", None, _format_gigabytes(cost.peak_bytes))


def benchmark_backbones(session: BenchmarkSession) -> Iterator[Row]:
    """Compare inference with eager PyTorch, on presets that cover every backbone family and every model."""
    for preset, image_size in IMAGE_SIZE_BY_PRESET.items():
        workload = session.make_workload("predict", preset, image_size, 1)
        yield from session.make_comparison_rows(workload, session.run_benchmark(workload, "eager"), [None])


PIECES: dict[str, Callable[[BenchmarkSession], Iterator[Row]]] = {
    "gpu-summary": benchmark_gpu_summary,
    "gpu-check": check_gpu,
    "gpu-train-tuned": benchmark_gpu_training_tuned,
    "gpu-train": benchmark_gpu_training,
    "gpu-memory": benchmark_gpu_memory,
    "gpu-loop": benchmark_gpu_loop,
    "gpu-predict-1": partial(benchmark_gpu_inference, batch_size=1),
    "gpu-predict-32": partial(benchmark_gpu_inference, batch_size=32),
    "gpu-atdmnet": benchmark_gpu_atdmnet,
    "cpu-predict": partial(benchmark_cpu, kind="predict", preset="msrnet_pvt_v2_b2", image_size=384, batch_size=1),
    "cpu-train": partial(
        benchmark_cpu, kind="train", preset="msrnet_pvt_v2_b2", image_size=192, batch_size=2, compile_mode="blocks"
    ),
    "cpu-start": benchmark_cpu_start,
    "cpu-scout": partial(benchmark_cpu, kind="predict", preset="scout_dinov2_base", image_size=266, batch_size=1),
    "cpu-int8": benchmark_int8,
    "packaged": benchmark_packaged_model,
    "scoring": benchmark_scoring,
    "input": benchmark_input_pipeline,
    "inference-host": benchmark_inference_host,
    "start-up": benchmark_startup,
    "commands": benchmark_commands,
    "backbones": benchmark_backbones,
}
