"""Two Slurm nodes on this machine, with links to /dev/null as mock GPUs. test_services.py runs this file."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from helpers import ROOT, assert_network_isolated, assert_same_loss_curve, count_logged_steps, wait_until
from reference import get_reference_path

assert_network_isolated()

GPUS_PER_NODE = 4
SLURM_CONFIG_TEMPLATE = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/%n
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/%n.pid
SlurmctldLogFile={directory}/controller.log
SlurmdLogFile={directory}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node1 NodeHostname=localhost Port=17001 CPUs={gpus} Gres=gpu:{gpus}
NodeName=node2 NodeHostname=localhost Port=17002 CPUs={gpus} Gres=gpu:{gpus}
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1 GraceTime=300
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def run_command(*arguments, **options):
    """Run a program, and return its standard output."""
    return subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module", autouse=True)
def slurm(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slurm")
    (directory / "hosts").write_text("127.0.0.1 localhost node1 node2\n")
    run_command("mount", "--bind", directory / "hosts", "/etc/hosts")  # The mount is private to this namespace.
    for index in range(GPUS_PER_NODE):
        (directory / f"gpu{index}").symlink_to("/dev/null")
    (directory / "gres.conf").write_text(f"Name=gpu File={directory}/gpu[0-{GPUS_PER_NODE - 1}]\n")
    (directory / "slurm.conf").write_text(SLURM_CONFIG_TEMPLATE.format(directory=directory, gpus=GPUS_PER_NODE))
    os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    commands = (["slurmctld", "-D"], ["slurmd", "-D", "-N", "node1"], ["slurmd", "-D", "-N", "node2"])
    daemons = [subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for command in commands]
    time.sleep(1)
    wait_until(lambda: run_command("sinfo", "--noheader", "--format=%t").split() == ["idle"], *daemons)


def get_job_state(job_id):
    return re.search(r"JobState=(\w+)", run_command("scontrol", "show", "job", job_id))[1]


def submit_job(directory, *arguments):
    """Submit the batch script from docs/pods.md, scaled down to this cluster, and return the job ID."""
    script = re.search(r"```sh\n(#!/bin/bash\n.*?)```", (ROOT / "docs/pods.md").read_text(), re.DOTALL)[1]
    (directory / "job.sh").write_text(re.sub(r"(-per-\w+)=8", r"\1=1", script))
    return run_command("sbatch", "--parsable", "job.sh", *arguments, cwd=directory).strip()


def wait_for_job_output(directory, job_id):
    while (state := get_job_state(job_id)) in ("PENDING", "RUNNING", "COMPLETING"):
        time.sleep(1)
    output = (directory / f"slurm-{job_id}.out").read_text()
    assert state == "COMPLETED", output
    return output


def train_with_preemption(directory, *arguments, preempt_at_step):
    """Slurm signals every process of the job, including the input workers."""
    job_id = submit_job(directory, *arguments, "--config.run.input_workers=2", "--workdir", directory / "run")
    while count_logged_steps(directory / "run") < preempt_at_step:
        assert get_job_state(job_id) in ("PENDING", "RUNNING"), wait_for_job_output(directory, job_id)
        time.sleep(0.1)
    run_command("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true", cwd=directory)
    output = wait_for_job_output(directory, job_id)
    print(output)
    pattern = r"on 2 x cpu.*Saved a checkpoint at step (\d+)\..*Resuming from step \1\..*Finished"
    assert re.search(pattern, output, re.DOTALL)
    assert "input worker" not in output.lower()  # No worker died, and none failed to start.
    assert "Restarts=1" in run_command("scontrol", "show", "job", job_id)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--ntasks-per-node=1", "--gpus-per-node=4"], [[0, 1, 2, 3]] * 2),
        (["--ntasks-per-node=2", "--gpus-per-node=2"], [[0], [1]] * 2),
        (["--ntasks-per-node=2", "--gpus-per-node=4"], [[0, 1], [2, 3]] * 2),
        (["--ntasks-per-node=2", "--gpus-per-task=1"], [[0], [1]] * 2),
    ],
)
def test_gpus_are_partitioned_among_tasks(options, expected):
    script = ROOT / "tests/isolated/print_assigned_gpus.py"
    lines = re.findall("GPUs (.*)", run_command("srun", "--nodes=2", *options, sys.executable, script))
    assert [gpus for _, gpus in sorted(map(json.loads, lines))] == expected


def test_preempted_job_is_requeued_and_finishes(small_command, run_cli, tmp_path):
    command = [
        *small_command,
        "--config.train.steps=600",
        "--config.train.lr=1e-5",
        "--config.run.checkpoint_every=999",
    ]
    train_with_preemption(tmp_path, *command, preempt_at_step=3)
    run_cli(*command, "--workdir", tmp_path / "single_host")
    assert_same_loss_curve(tmp_path / "run", tmp_path / "single_host")


def test_resnet_from_imagenet_reaches_target_metrics_with_preemption(run_cli, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    config_arguments = [
        "--config=msrnet_resnet50",
        "--config.image_size=96",
        "--config.train.epochs=1",
        "--config.train.lr=1e-3",
    ]
    train_arguments = [
        "--backbone-weights",
        os.environ["RESNET_WEIGHTS"],
        "--data",
        get_reference_path("data/CAMO/Train"),
    ]
    train_with_preemption(tmp_path, "train", *config_arguments, *train_arguments, preempt_at_step=40)
    evaluate_arguments = [
        "--data",
        get_reference_path("data/CAMO/Test"),
        "--protocol=release",
        "--json",
        tmp_path / "scores.json",
    ]
    print(run_command("msrnet", "evaluate", "--weights", tmp_path / "run", *evaluate_arguments))
    scores = json.loads((tmp_path / "scores.json").read_text())["CAMO/Test"]
    assert scores["s_measure"] >= 0.64
    assert scores["mae"] <= 0.20
    assert scores["max_f"] >= 0.555
