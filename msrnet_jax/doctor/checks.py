"""The sequence of doctor checks, and the report that combines the results of all hosts."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from msrnet_jax import distributed
from msrnet_jax.compilation import enable_compilation_cache
from msrnet_jax.config import Config
from msrnet_jax.config.autotuning import autotune_for_training
from msrnet_jax.config.build import get_trainable_model
from msrnet_jax.datasets.examples import Example
from msrnet_jax.distributed import sharding
from msrnet_jax.doctor.input import benchmark_input, format_input_metrics
from msrnet_jax.doctor.machine import check_hosts, describe_host
from msrnet_jax.doctor.numerics import check_all_reduce, check_model, check_ops
from msrnet_jax.doctor.result import CheckResult
from msrnet_jax.doctor.training import benchmark_training_step, check_checkpoint
from msrnet_jax.errors import OUT_OF_MEMORY_HINT, InputError, get_first_line, is_out_of_memory
from msrnet_jax.models.lora import merge_lora
from msrnet_jax.testing import make_random_weights


def run_checks(
    config: Config,
    workdir: Path | None,
    image_count: int,
    print_line: Callable[[str], object],
    examples: Sequence[Example] = (),
) -> dict[str, Any]:
    """Run every check, and time the training step and its input. All hosts must call this function.

    Args:
        config: The config of the planned training run.
        workdir: A directory in which to test saving and restoring a checkpoint, or None to skip that check.
        image_count: The size of the training dataset, for estimating the duration of the run.
        print_line: Called with each result immediately, because a faulty machine may hang in the next check.
        examples: The training examples on which to time the input pipeline. If empty, it is not timed.

    Returns:
        The JSON-serializable report, with the keys `passed`, `config`, `hosts`, `checks`, `forms`, `step` and `input`.
    """
    enable_compilation_cache()
    config = config.pin_shapes()
    mesh = sharding.make_mesh()
    hosts = distributed.all_gather_object(describe_host())
    checks: list[CheckResult] = []

    def record_checks(local_results: Iterable[CheckResult]) -> None:
        for local_result in local_results:
            # A failure on any host takes precedence.
            check = min(distributed.all_gather_object(local_result), key=lambda result: result.passed)
            checks.append(check)
            print_line(_format_status("ok" if check.passed else "FAILED", f"{check.name}: {check.detail}."))
            if not check.passed:
                print_line(_format_status("", check.remedy))

    for rank, host in enumerate(hosts):
        print_line(_format_host(rank, host))
    versions = {"Python": hosts[0]["python"], **hosts[0]["libraries"]}
    print_line(", ".join(f"{name} {version}" for name, version in versions.items()) + ".\n")
    record_checks(check_hosts(hosts))
    record_checks([check_all_reduce(mesh)])
    record_checks(check_ops(config))
    weights = make_random_weights(get_trainable_model(config))
    if workdir:
        record_checks([distributed.run_on_main_host(lambda: check_checkpoint(weights, workdir))])
    autotuning = distributed.run_on_main_host(lambda: autotune_for_training(config, mesh))
    for op_name, selection in autotuning.verdicts.items():
        print_line(_format_status("optimized" if selection.is_fast else "reference", f"{op_name}: {selection.reason}."))
    record_checks(check_model(config, merge_lora(weights), autotuning))

    step_metrics: dict[str, Any] = {}
    try:
        step_metrics, step_check = benchmark_training_step(config, weights, mesh, autotuning, image_count)
    except (InputError, RuntimeError) as error:
        remedy = (
            OUT_OF_MEMORY_HINT
            if is_out_of_memory(error)
            else "Change the setting named in this error or in a failed check above."
        )
        step_check = CheckResult("training steps", False, get_first_line(error).rstrip("."), remedy)
    record_checks([step_check])
    if step_metrics:
        print_line(_format_step_metrics(config, step_metrics, image_count))
    input_metrics: dict[str, Any] = {}
    if step_metrics and examples:
        try:
            input_metrics = benchmark_input(config, examples, step_metrics["images_per_second"])
        except InputError as error:
            remedy = "Fix this error, which would also stop training."
            record_checks([CheckResult("input pipeline", False, get_first_line(error).rstrip("."), remedy)])
        else:
            print_line(format_input_metrics(input_metrics, step_metrics))
    return {
        "passed": all(check.passed for check in checks),
        "config": str(config),
        "hosts": hosts,
        "checks": [check._asdict() for check in checks],
        "forms": {op_name: selection._asdict() for op_name, selection in autotuning.verdicts.items()},
        "step": step_metrics,
        "input": input_metrics,
    }


def _format_status(status: str, text: str) -> str:
    return f"{status:<11}{text}"


def _format_host(rank: int, host: dict[str, Any]) -> str:
    devices = ", ".join(f"{count} x {kind}" for kind, count in host["devices"].items())
    runtime = host["runtime"] + (f", driver {host['driver']}" if host["driver"] else "")
    return f"Process {rank} on {host['name']}: {devices} ({runtime}); {host['input_threads']} input threads."


def _format_step_metrics(config: Config, metrics: dict[str, Any], image_count: int) -> str:
    recomputation = ", with activation recomputation" if metrics["recomputes"] else ""
    return (
        f"\n{config}, batch size {config.train.batch_size}, {metrics['precision']}{recomputation}:\n"
        f"  compile time  {metrics['compile_seconds']:.0f} s\n"
        f"  throughput    {metrics['images_per_second']:.1f} images/s, excluding data loading\n"
        f"  peak memory   {metrics['peak_memory_gb']:.1f} GB (XLA's estimate: {metrics['planned_memory_gb']:.1f} GB)\n"
        f"  full run      {metrics['run_hours']:.1f} hours for {metrics['run_steps']} steps on {image_count} images"
    )
