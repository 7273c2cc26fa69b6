"""Selection and caching of op implementations. The CPU is made to autotune as an accelerator does."""

import json
import logging
import shutil
from collections import Counter

import jax
import numpy as np
import pytest

import msrnet_jax
from helpers import SMALL_CONFIG, have_same_weights, start_cli, wait_for_exit
from msrnet_jax.config import autotuning, autotuning_cache, resolve_config
from msrnet_jax.distributed import sharding
from msrnet_jax.inference import predictor
from msrnet_jax.ops import autotuning as op_autotuning
from msrnet_jax.ops.autotuning import OpSelection
from msrnet_jax.ops.gpu import depthwise_gelu
from msrnet_jax.ops.table import SWITCHES
from msrnet_jax.ops.target import Target
from op_patches import crash_in_autotuning, print_autotuning_host

OUT_OF_MEMORY = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
ONLY_NORM = {"run.plain_forms": [name for name in SWITCHES if name != "norm"]}


@pytest.fixture(autouse=True)
def enable_autotuning(monkeypatch, tmp_path):
    monkeypatch.setattr(autotuning, "PLATFORMS_WITHOUT_AUTOTUNING", ())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def benchmarked(monkeypatch):
    """The switches passed to a mock benchmark, which selects each switch only the first time."""
    names = []

    def mock_benchmark(calls, optimized, baseline, options, is_timed):
        (name,) = set(baseline.reference_switches) - set(optimized.reference_switches)
        names.append(name)
        return OpSelection(names.count(name) == 1, "mock")

    monkeypatch.setattr(autotuning, "benchmark_op", mock_benchmark)
    return names


def make_config(source="msrnet_pvt_v2_nano", **overrides):
    return resolve_config(source, {"image_size": 32, "train.batch_size": 2, **overrides})


def autotune(config):
    return autotuning.autotune_for_training(config, sharding.make_mesh()).verdicts


def fail_benchmark(monkeypatch, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(autotuning, "benchmark_op", raise_error)


def test_result_is_cached_until_corrupt(benchmarked, tmp_path):
    assert autotune(make_config()) == dict.fromkeys(SWITCHES, (True, "mock"))
    assert autotune(make_config()) == dict.fromkeys(SWITCHES, (True, "mock"))
    assert benchmarked == list(SWITCHES)
    (cache_file,) = tmp_path.glob("cache/msrnet_jax/forms/*/*.json")
    cache_file.write_text("{")
    assert autotune(make_config())["mlp"] == (False, "mock")


def test_forced_switches_are_not_benchmarked(benchmarked):
    selections = autotune(make_config(**{"run.plain_forms": "mlp,norm", "run.fast_forms": "packing"}))
    assert selections["mlp"] == (False, "forced")
    assert selections["norm"] == (False, "forced")
    assert selections["packing"] == (True, "forced")
    assert not {"mlp", "norm", "packing"} & set(benchmarked)


@pytest.mark.parametrize("file", ["ops/gpu/depthwise_gelu.py", "ops/table.py", "models/backbones/view_packing.py"])
def test_cache_key_covers_source_file(file, tmp_path, monkeypatch):
    original_directory = autotuning_cache.get_model_directory("key")
    for package in ("ops", "models"):
        shutil.copytree(autotuning_cache.SOURCE_ROOT / package, tmp_path / package)
    monkeypatch.setattr(autotuning_cache, "SOURCE_ROOT", tmp_path)
    assert autotuning_cache.get_model_directory("key") == original_directory
    (tmp_path / file).write_text("")
    autotuning_cache._compute_source_digest.cache_clear()
    assert autotuning_cache.get_model_directory("key") != original_directory


def test_candidate_is_rejected_and_retried_if_reference_runs_out_of_memory(monkeypatch):
    config, run, run_count = (
        make_config(SMALL_CONFIG, image_size=64, **ONLY_NORM, **{"run.deterministic": True}),
        op_autotuning.CompiledOp.run,
        0,
    )

    def fail_second_run(*arguments):
        nonlocal run_count
        run_count += 1
        if run_count == 2:
            raise OUT_OF_MEMORY
        return run(*arguments)

    monkeypatch.setattr(op_autotuning.CompiledOp, "run", fail_second_run)
    selection = autotune(config)["norm"]
    assert not selection.is_fast
    assert "RESOURCE_EXHAUSTED" in selection.reason
    assert autotune(config)["norm"].is_fast


def test_permanent_failure_is_cached(monkeypatch):
    config = make_config(SMALL_CONFIG, image_size=64, **ONLY_NORM)
    fail_benchmark(monkeypatch, NotImplementedError("no such kernel"))
    assert autotune(config)["norm"] == (False, "it failed on this device: no such kernel")
    fail_benchmark(monkeypatch, KeyboardInterrupt())
    assert autotune(config)["norm"] == (False, "it failed on this device: no such kernel")


def test_sticky_device_error_stops_and_is_skipped_next_time(monkeypatch):
    config, error = (
        make_config(SMALL_CONFIG, image_size=64, **ONLY_NORM),
        jax.errors.JaxRuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS"),
    )

    def fail_transfer(*_):
        raise error

    def break_device(*_, **__):
        patch.setattr(jax, "device_put", fail_transfer)
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(autotuning, "benchmark_op", break_device)
        with pytest.raises(msrnet_jax.TrainingError, match="plain_forms=norm"):
            autotune(config)
    assert "ILLEGAL_ADDRESS" in autotune(config)["norm"].reason


def test_keyboard_interrupt_is_not_a_crash(monkeypatch):
    config = make_config(SMALL_CONFIG, image_size=64, **ONLY_NORM, **{"run.deterministic": True})
    with monkeypatch.context() as patch:
        fail_benchmark(patch, KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            autotune(config)
    assert autotune(config)["norm"].is_fast


@pytest.mark.slow
def test_crashed_candidate_is_skipped_at_next_start(small_command, benchmarked, tmp_path):
    arguments = [
        *small_command,
        "--workdir",
        tmp_path / "run",
        f"--config.run.plain_forms={','.join(ONLY_NORM['run.plain_forms'])}",
    ]
    config = resolve_config(SMALL_CONFIG, ONLY_NORM).pin_shapes()
    for _ in range(autotuning.MAX_CRASH_COUNT):
        wait_for_exit(start_cli(*arguments, patch=crash_in_autotuning), code=139)
        assert "terminated" in autotune(config)["norm"].reason
    assert "terminated" in autotune(config)["norm"].reason
    assert benchmarked == []


def test_inference_uses_cached_result_or_defaults_without_benchmarking(benchmarked):
    mesh, config = sharding.make_mesh(), make_config()
    defaults = autotuning.select_for_inference(config, mesh).verdicts
    assert [name for name, selection in defaults.items() if not selection.is_fast] == ["mlp", "layer_norm", "packing"]
    assert benchmarked == []
    trained = autotune(config)
    assert autotuning.select_for_inference(make_config(**{"train.batch_size": 6}), mesh).verdicts == trained
    assert autotuning.select_for_inference(make_config(image_size=64), mesh).verdicts == defaults


def test_inference_falls_back_if_cudnn_attention_fails(weights, monkeypatch, caplog):
    image = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    expected, make_forward = msrnet_jax.load(weights).predict(image), predictor.make_forward

    def fail_forward(views):
        raise NotImplementedError("cuDNN does not support this shape")

    def make_mock_forward(config, weights, mesh, numerics):
        return fail_forward if numerics.target.has_cudnn_attention else make_forward(config, weights, mesh, numerics)

    monkeypatch.setattr("msrnet_jax.ops.target.is_ampere_or_later", lambda device: True)
    monkeypatch.setattr(predictor, "make_forward", make_mock_forward)
    model = msrnet_jax.load(weights)
    with caplog.at_level(logging.WARNING):
        assert np.array_equal(model.predict(image), expected)
        assert np.array_equal(model.predict(image), expected)
    assert caplog.text.count("without cuDNN attention") == 1


@pytest.mark.sweep
def test_b4_autotuning_compiles_at_most_120_programs_on_a_gpu(monkeypatch):
    program_counts = Counter()

    def count_programs(calls, optimized, baseline, options, is_timed):
        (name,) = set(baseline.reference_switches) - set(optimized.reference_switches)
        program_counts[name] = 2 * len(calls)
        return OpSelection(True, "mock")

    monkeypatch.setattr(autotuning, "benchmark_op", count_programs)
    monkeypatch.setattr(Target, "from_devices", lambda devices: Target("cuda", 1, True))
    autotune(resolve_config("msrnet_pvt_v2_b4", {"precision": "bfloat16"}))
    print(program_counts.total(), program_counts)
    assert program_counts.keys() == SWITCHES.keys() - {"depthwise"}
    assert program_counts.total() <= 120


@pytest.mark.slow
def test_resumed_run_keeps_its_selection(benchmarked, train_dataset, small_run, tmp_path, monkeypatch):
    def stop_at_step_6(step, metrics):
        if step == 6:
            raise KeyError

    monkeypatch.setattr(
        autotuning, "_select_calls", lambda name, *_: {} if name in ("mlp", "layer_norm", "packing") else {None: 1}
    )
    with pytest.raises(KeyError):
        msrnet_jax.train(SMALL_CONFIG, train_dataset, tmp_path / "run", callback=stop_at_step_6)
    stored_text, benchmark_count = (tmp_path / "run/forms.json").read_text(), len(benchmarked)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty_cache"))
    msrnet_jax.train(SMALL_CONFIG, train_dataset, tmp_path / "run")
    assert (tmp_path / "run/forms.json").read_text() == stored_text
    assert len(benchmarked) == benchmark_count
    assert json.loads(stored_text)["verdicts"]["norm"] == [True, "mock"]
    assert have_same_weights(tmp_path / "run", small_run)


@pytest.mark.sweep
def test_main_host_autotunes_for_all_hosts(start_two_hosts, small_command, tmp_path):
    for process in start_two_hosts(*small_command, "--workdir", tmp_path / "run", patch=print_autotuning_host):
        assert "autotuned by host 0" in wait_for_exit(process)


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_real_implementations_pass_unless_corrupted(precision, monkeypatch):
    config = make_config(**{"model.width": 16, "precision": precision})
    selections = autotune(config)
    assert all("ms optimized" in selection.reason for selection in selections.values()), selections

    monkeypatch.setattr(depthwise_gelu, "ERFC_COEFFICIENTS", (1.0,) * 5)
    jax.clear_caches()
    selection = autotune(resolve_config(config, {"run.fast_forms": [name for name in SWITCHES if name != "mlp"]}))[
        "mlp"
    ]
    jax.clear_caches()
    assert not selection.is_fast
    assert "relative error" in selection.reason
