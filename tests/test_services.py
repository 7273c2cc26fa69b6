"""Run the tests in isolated/, against real Slurm and a Cloud Storage emulator, in separate Linux namespaces.

Only loopback is reachable there, so no client can contact a metadata server, and all daemons exit with the tests.
"""

import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from helpers import ROOT
from reference import fetch_hub_weights, get_reference_path

pytestmark = pytest.mark.sweep

UNSHARE_COMMAND = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
# With only 127.0.0.1, the resolver assumes that the machine has no IPv4 address.
LOOPBACK_SETUP = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost && exec "$@"'
SLURM_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "srun")


def run_isolated_tests(file_name, *options, programs=()):
    if missing := [name for name in ("unshare", "ip", *programs) if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)} is not installed")
    if subprocess.run([*UNSHARE_COMMAND, "true"], capture_output=True).returncode:
        pytest.skip("this user is not permitted to create namespaces")
    test_path = ROOT / "tests/isolated" / file_name
    pytest_command = [sys.executable, "-m", "pytest", "-qs", "-p", "no:cacheprovider", test_path, *options]
    result = subprocess.run(
        [*UNSHARE_COMMAND, "sh", "-c", LOOPBACK_SETUP, "sh", *pytest_command], capture_output=True, text=True
    )
    print(result.stdout)
    assert result.returncode == 0, result.stderr


def test_cloud_storage():
    if not find_spec("gcp_storage_emulator"):
        pytest.skip("gcp-storage-emulator is not installed")
    run_isolated_tests("bucket.py")


def test_slurm():
    run_isolated_tests("slurm.py", "-k", "not imagenet", programs=SLURM_PROGRAMS)


def test_slurm_on_real_data(monkeypatch):
    get_reference_path("data/CAMO")
    # The Hub is unreachable inside the namespaces, so download the weights first.
    monkeypatch.setenv("RESNET_WEIGHTS", str(fetch_hub_weights("resnet50")))
    run_isolated_tests("slurm.py", "-k", "imagenet", programs=SLURM_PROGRAMS)
