"""Training and evaluation in two processes that communicate over loopback, as the hosts of a pod would."""

import json
import shutil
import signal

import pytest

from helpers import SMALL_CONFIG, assert_same_loss_curve, count_logged_steps, read_log, wait_for_exit, wait_until
from host_patches import degrade_second_host, swap_process_indices
from msrnet_jax.runs.checkpoints import list_checkpoint_steps


@pytest.mark.slow
def test_two_hosts_match_single_host_training(start_two_hosts, small_command, small_run, val_dataset, tmp_path):
    first_output, second_output = map(
        wait_for_exit, start_two_hosts(*small_command, "--val-data", val_dataset, "--workdir", tmp_path)
    )
    assert_same_loss_curve(tmp_path, small_run)
    assert [record["count"] for record in read_log(tmp_path, "validation")] == [5, 5, 5]
    assert "Finished" in first_output
    assert "Finished" not in second_output


@pytest.mark.sweep
def test_two_hosts_match_single_host_training_of_msrnet(start_two_hosts, stable_command, stable_run, tmp_path):
    for process in start_two_hosts(*stable_command, "--workdir", tmp_path):
        wait_for_exit(process)
    assert_same_loss_curve(tmp_path, stable_run)


@pytest.mark.slow
def test_two_hosts_evaluate_each_image_of_uneven_shards_once(
    start_two_hosts, small_run, val_dataset, run_cli, tmp_path
):
    command = ["evaluate", "--weights", small_run, "--config", SMALL_CONFIG, "--data", val_dataset, "--json"]
    run_cli(*command, tmp_path / "one.json")
    for process in start_two_hosts(*command, tmp_path / "two.json", "--save-pred", tmp_path / "predictions"):
        wait_for_exit(process)
    expected = json.loads((tmp_path / "one.json").read_text())["unseen"]
    actual = json.loads((tmp_path / "two.json").read_text())["unseen"]
    actual_curves, expected_curves = actual.pop("curves"), expected.pop("curves")
    assert all(actual_curves[name] == pytest.approx(values, abs=1e-6) for name, values in expected_curves.items())
    assert actual == pytest.approx(expected, abs=1e-6)
    assert actual["count"] == 5
    assert len(list((tmp_path / "predictions").iterdir())) == 5


@pytest.mark.slow
def test_sigterm_to_one_host_stops_both_and_single_host_resumes(start_two_hosts, small_command, run_cli, tmp_path):
    command = [
        *small_command,
        "--config.train.steps=150",
        "--config.train.lr=1e-4",
        "--config.run.checkpoint_every=999",
    ]
    hosts = start_two_hosts(*command, "--workdir", tmp_path / "run")
    wait_until(lambda: count_logged_steps(tmp_path / "run") >= 3, *hosts)
    hosts[1].send_signal(signal.SIGTERM)
    for process in hosts:
        wait_for_exit(process, code=75)
    assert list_checkpoint_steps(tmp_path / "run/checkpoints") == [count_logged_steps(tmp_path / "run")]

    assert "Resuming" in run_cli(*command, "--workdir", tmp_path / "run").err
    run_cli(*command, "--workdir", tmp_path / "single_host")
    assert_same_loss_curve(tmp_path / "run", tmp_path / "single_host")


@pytest.mark.slow
@pytest.mark.parametrize("killed_rank", [1, 0])
def test_killed_host_is_reported_by_surviving_host(start_two_hosts, small_command, run_cli, tmp_path, killed_rank):
    command = [*small_command, "--config.train.steps=100000", "--host-timeout=10", "--workdir", tmp_path]
    hosts = start_two_hosts(*command)
    wait_until(lambda: list_checkpoint_steps(tmp_path / "checkpoints"), *hosts)
    hosts[killed_rank].kill()
    output, _ = hosts[1 - killed_rank].communicate(timeout=300)
    # Unless a step fails first, JAX's runtime aborts the process with its own message.
    message_by_exit_code = {1: "msrnet: error: Another host has stopped", -signal.SIGABRT: "another task died"}
    assert message_by_exit_code[hosts[1 - killed_rank].returncode] in output
    assert "Traceback" not in output
    assert run_cli("convert", tmp_path, tmp_path / "last.safetensors", "--config", SMALL_CONFIG).code == 0


@pytest.mark.slow
def test_checkpoints_work_when_process_id_differs_from_index(start_two_hosts, small_command, small_run, tmp_path):
    for is_resumed in (False, True):
        hosts = start_two_hosts(*small_command, "--workdir", tmp_path, patch=swap_process_indices)
        _, main_host_output = map(wait_for_exit, hosts)
        assert "Finished" in main_host_output
        assert ("Resuming from step 6" in main_host_output) == is_resumed
        assert list_checkpoint_steps(tmp_path / "checkpoints") == [4, 6, 8]
        shutil.rmtree(tmp_path / "checkpoints/8")
        (tmp_path / "weights.safetensors").unlink()
    assert_same_loss_curve(tmp_path, small_run)


@pytest.mark.slow
def test_missing_file_and_low_memory_on_one_host_affect_both(start_two_hosts, small_command, tmp_path):
    hosts = start_two_hosts(*small_command, "--workdir", tmp_path, patch=degrade_second_host)
    first_output, second_output = (wait_for_exit(process, code=1) for process in hosts)
    assert "recompute" in first_output
    for output in (first_output, second_output):
        assert "x.png is missing.\nSaved a checkpoint at step 5" in output
    assert list_checkpoint_steps(tmp_path / "checkpoints")[-1] == 5


@pytest.mark.slow
def test_main_host_error_stops_every_host(start_two_hosts, small_command, small_run):
    for process in start_two_hosts(*small_command, "--workdir", small_run, "--config.seed=1"):
        assert "seed was 0, and is now 1" in wait_for_exit(process, code=1)
