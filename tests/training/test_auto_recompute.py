"""`run.recompute`: activation recomputation when requested, or when the step exceeds device memory."""

import pytest

from helpers import read_log
from msrnet_jax.training import compiled


@pytest.mark.slow
def test_step_that_exceeds_device_memory_recomputes(small_command, run_cli, tmp_path, monkeypatch):
    compile_cached = compiled._compile_cached
    recompute_flags = []

    def record_compilation(trainer, *arguments):
        recompute_flags.append(trainer.recompute)
        return compile_cached(trainer, *arguments)

    def check_training(*options, recomputes, notice_count):
        result = run_cli(*small_command, "--workdir", tmp_path / str(len(recompute_flags)), *options)
        assert recompute_flags[-1] == recomputes
        assert result.err.count("will recompute") == notice_count

    monkeypatch.setattr(compiled, "_compile_cached", record_compilation)
    check_training(recomputes=False, notice_count=0)
    check_training("--config.run.recompute=True", recomputes=True, notice_count=0)
    monkeypatch.setattr(compiled, "get_device_memory_limit", lambda mesh: 1e5)
    check_training(recomputes=True, notice_count=1)
    check_training("--config.run.recompute=False", recomputes=False, notice_count=0)
    assert len(read_log(tmp_path / "0")) == 8
