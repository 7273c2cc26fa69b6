"""Selection of op implementations for a config: forced by the config, cached, or autotuned on the device."""

import functools
import logging
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
from jax.sharding import Mesh

from msrnet_jax.compilation import get_compiler_options, pause_garbage_collection
from msrnet_jax.config import autotuning_cache as cache
from msrnet_jax.config.build import get_default_numerics, get_trainable_model
from msrnet_jax.config.schema import Config
from msrnet_jax.config.serialization import compute_code_digests, serialize_config
from msrnet_jax.errors import TrainingError, get_first_line, is_out_of_memory
from msrnet_jax.files import write_text
from msrnet_jax.models.abstract import Weights, get_weights
from msrnet_jax.models.segmentation import normalise
from msrnet_jax.ops.autotuning import OpSelection, benchmark_op
from msrnet_jax.ops.dispatch import Call, RecordedCalls, find_optimized, get_target, record_calls
from msrnet_jax.ops.precision import Numerics
from msrnet_jax.ops.table import SWITCHES
from msrnet_jax.ops.target import Target

log = logging.getLogger(__name__)

PLATFORMS_WITHOUT_AUTOTUNING = ("cpu",)
"""Their defaults were chosen with the benchmark."""
MAX_CRASH_COUNT = 2
"""One termination may have been a preemption, so a candidate is retried once, after a start that skips it."""
TRANSIENT_ERROR_CODES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED", "CANCELLED", "ALLOC_FAILED", "OUT_OF_MEMORY")


class AutotuningResult(msgspec.Struct, frozen=True):
    """The selection for every switch. A run stores it as `forms.json`."""

    conditions: dict[str, Any]
    """The device and settings for which the selections are valid."""
    verdicts: dict[str, OpSelection]

    def apply_to(self, numerics: Numerics) -> Numerics:
        """Return `numerics` with these selections."""
        return numerics._replace(
            reference_switches=tuple(sorted(name for name, x in self.verdicts.items() if not x.is_fast))
        )

    def write(self, file: Path) -> None:
        write_text(file, msgspec.json.format(msgspec.json.encode(self)).decode() + "\n")

    @classmethod
    def read(cls, file: Path) -> "AutotuningResult | None":
        """Return the result in `file`, or None if it is missing or corrupt. Autotuning can always recreate it."""
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(file.read_bytes(), type=cls)
        return None


def select_for_inference(config: Config, mesh: Mesh) -> AutotuningResult:
    """Return the cached training result for this model and device, or else the defaults. This compiles nothing."""
    selections = {name: OpSelection(x.is_optimized_by_default, "the default") for name, x in SWITCHES.items()}
    if mesh.local_devices[0].platform not in PLATFORMS_WITHOUT_AUTOTUNING:
        selections |= cache.read_latest_selections(_get_cache_directory(config, mesh))
    return AutotuningResult(_get_conditions(config, mesh), selections | _get_forced_selections(config))


def autotune_for_training(config: Config, mesh: Mesh, previous: AutotuningResult | None = None) -> AutotuningResult:
    """Check and time each switch that `config` does not force, at the shapes of one device's microbatch.

    Only this host's first device is used, so one host can autotune for all.

    Args:
        config: The model, image size and batch size to tune for.
        mesh: The devices that will train.
        previous: A resumed run's result. It is returned if its conditions still hold.

    Raises:
        TrainingError: If a candidate left the device unusable. The next start skips that candidate.
    """
    conditions, device = _get_conditions(config, mesh), mesh.local_devices[0]
    if previous and previous.conditions == conditions and previous.verdicts.keys() == SWITCHES.keys():
        return previous
    if device.platform in PLATFORMS_WITHOUT_AUTOTUNING:
        return select_for_inference(config, mesh)

    # BatchNorm rejects a single image, although on a mesh that is only a shard of the batch.
    batch_size = max(config.train.batch_size // config.train.accumulate // mesh.size, 2)
    numerics = get_default_numerics(mesh, config)._replace(mesh=None, target=Target.from_devices([device]))
    options = get_compiler_options(device.platform, config.run.xla_options, config.run.deterministic, host_local=True)
    workload_key = [batch_size, config.train.lora_rank, config.train.frozen_layers, options, conditions]
    file = _get_cache_directory(config, mesh) / f"{cache.compute_key_digest(workload_key)}.json"
    record = functools.cache(functools.partial(_record_model_calls, config, batch_size, numerics))
    forced = _get_forced_selections(config)
    selections = dict.fromkeys(SWITCHES, OpSelection(False, "not autotuned yet")) | forced

    def benchmark_switch(name: str) -> OpSelection:
        baseline = AutotuningResult(conditions, selections).apply_to(numerics)
        optimized = baseline._replace(reference_switches=tuple(x for x in baseline.reference_switches if x != name))
        calls = _select_calls(name, record("packing" not in optimized.reference_switches), optimized)
        if not calls:
            return OpSelection(False, "no optimized implementation applies to this model on this device")
        log.info(f"Autotuning {name} on the {device.device_kind}, at {len(calls)} shapes.")
        return benchmark_op(calls, optimized, baseline, options, is_timed=not config.run.deterministic)

    with cache.lock_entry(file) as entry:
        for name in (name for name in SWITCHES if name not in forced):
            selections[name] = entry.selections.get(name) or _run_guarded(benchmark_switch, name, entry, file)
    return AutotuningResult(conditions, selections)


def _run_guarded(
    benchmark: Callable[[str], OpSelection], name: str, entry: cache.CacheEntry, file: Path
) -> OpSelection:
    """Benchmark the switch `name` under a crash marker, and cache the outcome unless it may be transient."""
    try:
        if entry.running_switch == name:
            entry.crash_counts[name] = entry.crash_counts.get(name, 0) + 1
            selection = OpSelection(False, "an earlier process terminated while autotuning it")
            log.warning(f"Skipping the optimized {name}: {selection.reason}.")
            if entry.crash_counts[name] >= MAX_CRASH_COUNT:
                entry.selections[name] = selection
            return selection
        cache.write_entry(file, msgspec.structs.replace(entry, running_switch=name))
        try:
            entry.selections[name] = selection = benchmark(name)
        except Exception as error:  # XLA, cuDNN and Mosaic each raise their own exception types.
            selection = OpSelection(False, f"it failed on this device: {get_first_line(error).rstrip('.')}")
            if not _is_transient(error):
                entry.selections[name] = selection
                _check_device_usable(name, error)
            log.warning(f"Skipping the optimized {name}: {selection.reason}.")
        return selection
    finally:
        if entry.running_switch == name:
            entry.running_switch = None
        cache.write_entry(file, entry)


def _is_transient(error: Exception) -> bool:
    """Return whether `error` may come from the machine's current state and not from the candidate."""
    return (
        isinstance(error, MemoryError | OSError)
        or is_out_of_memory(error)
        or any(code in str(error) for code in TRANSIENT_ERROR_CODES)
    )


def _check_device_usable(name: str, cause: Exception) -> None:
    """Raise if the device has a sticky error, as CUDA has after an illegal memory access."""
    try:
        jax.device_put(np.zeros(1, np.float32), jax.local_devices()[0]).block_until_ready()
    except jax.errors.JaxRuntimeError:
        raise TrainingError(
            f"The optimized {name} left the device unusable during autotuning: {get_first_line(cause)} "
            f"Rerun the command, which will skip it, or pass --config.run.plain_forms={name}."
        ) from cause


def _select_calls(name: str, calls: RecordedCalls, optimized: Numerics) -> dict[Call, int]:
    """Return the calls of the switch `name` that would run an optimized implementation, largest first."""
    switch = SWITCHES[name]
    counts = Counter[Call]()
    representatives: dict[Call, Call] = {}
    with optimized.activate():
        for (op_name, call), count in calls.items():
            if op_name in switch.ops and find_optimized(
                op_name, call.get_arguments(call.arrays), get_target().platform
            ):
                # Calls that differ only in a float constant, such as LayerNorm's epsilon, run the same code.
                signature = call._replace(leaves=tuple(None if isinstance(x, float) else x for x in call.leaves))
                counts[representatives.setdefault(signature, call)] += count

    def count_elements(call: Call) -> int:
        return counts[call] * sum(math.prod(array.shape) for array in call.arrays)

    return {
        call: counts[call] for call in sorted(counts, key=count_elements, reverse=True)[: switch.max_autotuned_calls]
    }


@pause_garbage_collection()
def _record_model_calls(config: Config, batch_size: int, numerics: Numerics, is_packed: bool) -> RecordedCalls:
    """Return the op calls of one forward pass in training mode. Packing changes the shapes of the other ops."""
    abstract = get_trainable_model(config)
    # References are composed of other ops, so this records the nested calls too.
    reference_switches = tuple(name for name in SWITCHES if not (is_packed and name == "packing"))

    def forward(weights: Weights, views: list[jax.Array]) -> Any:
        model = abstract.bind(weights)
        model.train()
        with numerics._replace(reference_switches=reference_switches).activate():
            return model([normalise(view, numerics.dtype) for view in views])

    views = [jax.ShapeDtypeStruct((batch_size, *shape, 3), np.uint8) for shape in config.views.shapes]
    with record_calls() as calls:
        jax.eval_shape(forward, get_weights(abstract.module), views)
    return calls


def _get_forced_selections(config: Config) -> dict[str, OpSelection]:
    forced = dict.fromkeys(config.run.plain_forms, OpSelection(False, "forced"))
    return forced | dict.fromkeys(config.run.fast_forms, OpSelection(True, "forced"))


def _get_conditions(config: Config, mesh: Mesh) -> dict[str, Any]:
    return {
        "device": mesh.local_devices[0].device_kind,
        "precision": get_default_numerics(mesh, config).dtype.name,
        "jax": jax.__version__,
        "forced": {name: selection.is_fast for name, selection in _get_forced_selections(config).items()},
        "deterministic": config.run.deterministic,
    }


def _get_cache_directory(config: Config, mesh: Mesh) -> Path:
    device, dtype = mesh.local_devices[0], get_default_numerics(mesh, config).dtype
    model_code = {name: digest for name, digest in compute_code_digests(config).items() if name.startswith("model.")}
    model_key = [serialize_config(config)["model"], model_code, config.views.shapes, dtype.name]
    return cache.get_model_directory([*model_key, device.device_kind, device.client.platform_version, jax.__version__])
