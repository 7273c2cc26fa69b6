"""Training with input worker processes: the same weights as with threads, and clean stops."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import jax
import psutil
import pytest

from helpers import (
    ROOT,
    SMALL_CONFIG,
    count_logged_steps,
    have_same_weights,
    read_losses,
    start_cli,
    wait_for_exit,
    wait_until,
)
from msrnet_jax.cli.main import main
from msrnet_jax.config import resolve_config
from msrnet_jax.errors import InputError
from msrnet_jax.runs.checkpoints import list_checkpoint_steps
from msrnet_jax.training.input import resolve_worker_count

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers require Linux")


@pytest.fixture(scope="module")
def long_command(small_command):
    return [*small_command, "--config.train.steps=120", "--config.run.checkpoint_every=15"]


@pytest.fixture(scope="module")
def thread_run(long_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "threads"
    assert main([*long_command, "--config.run.input_workers=0", "--workdir", str(directory)]) == 0
    return directory


def list_workers(process):
    return [child for child in psutil.Process(process.pid).children() if "--multiprocessing-fork" in child.cmdline()]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def start_run_with_workers(command, directory, worker_count, step_count=2):
    """Yield a run in its own process group after `step_count` more steps. On exit, assert that it has left nothing."""
    target_step = count_logged_steps(directory) + step_count
    arguments = [*command, f"--config.run.input_workers={worker_count}", "--workdir", directory]
    process = start_cli(*arguments, start_new_session=True)
    try:
        wait_until(lambda: len(list_workers(process)) == worker_count, process)
        wait_until(lambda: count_logged_steps(directory) >= target_step, process)
        children = psutil.Process(process.pid).children()
        mappings = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        mapped_inodes = {int(line.split()[4]) for line in mappings if "/dev/shm/" in line}
        yield process
        wait_until(lambda: not any(map(is_alive, children)))
        assert [entry.name for entry in os.scandir("/dev/shm") if entry.inode() in mapped_inodes] == []
    finally:
        process.kill()


def test_worker_count_is_automatic_only_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(platform="cpu")])
    assert resolve_worker_count(resolve_config(SMALL_CONFIG)) == 0
    assert resolve_worker_count(resolve_config(SMALL_CONFIG, {"run.input_workers": 3})) == 3
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(platform="gpu")])
    assert 1 <= resolve_worker_count(resolve_config(SMALL_CONFIG)) <= len(os.sched_getaffinity(0))
    assert resolve_worker_count(resolve_config(SMALL_CONFIG, {"run.input_workers": 0})) == 0


@pytest.mark.parametrize("value", [-1, "many"])
def test_invalid_worker_count_is_rejected(value):
    with pytest.raises(InputError, match="input_workers"):
        resolve_config(SMALL_CONFIG, {"run.input_workers": value})


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [1, 2])
def test_run_with_workers_is_bit_identical(worker_count, small_command, small_run, run_cli, tmp_path):
    result = run_cli(*small_command, f"--config.run.input_workers={worker_count}", "--workdir", tmp_path)
    assert result.code == 0
    assert "could not start" not in result.err
    assert have_same_weights(tmp_path, small_run)


@pytest.mark.slow
def test_stopped_and_killed_run_resumes_bit_identically_with_other_counts(long_command, thread_run, run_cli, tmp_path):
    with start_run_with_workers(long_command, tmp_path, 2) as process:
        os.killpg(process.pid, signal.SIGTERM)
        output = wait_for_exit(process, code=75)
    assert f"Saved a checkpoint at step {count_logged_steps(tmp_path)}." in output
    assert not any(word in output for word in ("Traceback", "leaked", "input worker"))

    with start_run_with_workers(long_command, tmp_path, 1, step_count=20) as process:
        process.kill()
        wait_for_exit(process, code=-9)

    assert run_cli(*long_command, "--config.run.input_workers=2", "--workdir", tmp_path).code == 0
    assert have_same_weights(tmp_path, thread_run)
    assert read_losses(tmp_path) == read_losses(thread_run)


@pytest.mark.sweep
@pytest.mark.parametrize(("signal_name", "exit_code"), [("SIGINT", 75), ("SIGHUP", 75), ("SIGKILL", -9)])
def test_signal_to_process_group_leaves_nothing(signal_name, exit_code, long_command, tmp_path):
    with start_run_with_workers(long_command, tmp_path, 2) as process:
        os.killpg(process.pid, signal.Signals[signal_name])
        output = wait_for_exit(process, code=exit_code)
    assert not any(word in output for word in ("Traceback", "leaked", "resource_tracker", "input worker"))


@pytest.mark.sweep
def test_signal_during_worker_startup_saves_checkpoint(long_command, tmp_path):
    process = start_cli(*long_command, "--config.run.input_workers=2", "--workdir", tmp_path, start_new_session=True)
    try:
        wait_until(lambda: list_workers(process), process)
        os.killpg(process.pid, signal.SIGTERM)
        assert "could not start" not in wait_for_exit(process, code=75)
    finally:
        process.kill()
    assert list_checkpoint_steps(tmp_path / "checkpoints") == [1]


@pytest.mark.slow
def test_dead_worker_gives_checkpoint_and_error(long_command, thread_run, run_cli, tmp_path):
    with start_run_with_workers(long_command, tmp_path, 2) as process:
        list_workers(process)[0].kill()
        output = wait_for_exit(process, code=1)
    step = count_logged_steps(tmp_path)
    assert "An input worker process was killed by SIGKILL" in output
    assert f"Saved a checkpoint at step {step}." in output
    assert "Traceback" not in output
    assert list_checkpoint_steps(tmp_path / "checkpoints")[-1] == step
    assert run_cli(*long_command, "--config.run.input_workers=0", "--workdir", tmp_path).code == 0
    assert have_same_weights(tmp_path, thread_run)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["file", pytest.param("stdin", marks=pytest.mark.sweep)])
def test_script_without_main_guard_runs_once(source, train_dataset, tmp_path):
    """Like a notebook's code, a script from standard input has no file that a worker could import."""
    script = ROOT / "tests/support/train_without_main_guard.py"
    result = subprocess.run(
        [sys.executable, script if source == "file" else "-", train_dataset, tmp_path, "1"],
        input=script.read_text(),
        cwd=script.parent,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("The script is running.") == 1
    assert "could not start" not in result.stderr
    assert (tmp_path / "weights.safetensors").exists()


@pytest.mark.sweep
@pytest.mark.parametrize(("size", "uses_threads"), [("256k", False), ("32k", True)])
def test_small_dev_shm_does_not_crash_run(size, uses_threads, small_command, small_run, tmp_path):
    """256 KB hold Grain's semaphores, but not the prefetched batches. 32 KB do not even hold the semaphores."""
    unshare_command = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"']
    if not shutil.which("unshare") or subprocess.run([*unshare_command, "sh", "true"], capture_output=True).returncode:
        pytest.skip("this user is not permitted to create namespaces")
    command = [sys.executable, "-m", "msrnet_jax", *small_command, "--config.run.input_workers=2"]
    result = subprocess.run(
        [*unshare_command, "sh", *command, "--workdir", tmp_path], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert ("could not start" in result.stderr) == uses_threads
    assert have_same_weights(tmp_path, small_run)


@pytest.mark.sweep
def test_dead_worker_on_one_host_stops_all_hosts_after_checkpoint(small_command, start_two_hosts, tmp_path):
    options = ["--config.train.steps=9999", "--config.run.checkpoint_every=9999", "--config.run.input_workers=1"]
    hosts = start_two_hosts(*small_command, *options, "--workdir", tmp_path)
    wait_until(lambda: count_logged_steps(tmp_path) >= 2, *hosts)
    list_workers(hosts[1])[0].kill()
    for host in hosts:
        assert "An input worker process was killed" in wait_for_exit(host, code=1)
    assert list_checkpoint_steps(tmp_path / "checkpoints") == [count_logged_steps(tmp_path)]
