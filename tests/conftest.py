"""The test environment, and the fixtures that several test files share."""

import gc
import ipaddress
import os
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

# These variables must be set before JAX is imported. Subprocesses inherit them.
os.environ["JAX_PLATFORMS"] = os.environ.get("MSRNET_TEST_PLATFORMS", "cpu")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# The shapes are tiny, so optimizing the compiled code would take longer than running it.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_gpu_autotune_level=0"
# Cache all compiled programs between test sessions, including those that compile quickly.
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "msrnet_jax" / "tests"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(CACHE_DIRECTORY))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

pytest.register_assert_rewrite("helpers")

from helpers import SMALL_CONFIG, TINY_ARGUMENTS, merge_arguments, start_cli  # noqa: E402
from msrnet_jax.cli.arguments import split_overrides  # noqa: E402
from msrnet_jax.cli.main import main  # noqa: E402
from msrnet_jax.config import resolve_config  # noqa: E402
from msrnet_jax.images.synthetic import write_scenes  # noqa: E402
from msrnet_jax.weights.stored import TrainedModel, write_model  # noqa: E402
from reference import make_seeded_weights  # noqa: E402


@pytest.fixture(autouse=True, scope="module")
def free_compiled_programs():
    """Clear JAX's caches before loaded programs reach Linux's limit of 65,530 memory mappings, where XLA aborts."""
    mappings_path = Path("/proc/self/maps")
    if mappings_path.exists() and mappings_path.read_bytes().count(b"\n") > 25_000:
        import jax

        from msrnet_jax.training.compiled import _compile_cached

        _compile_cached.cache_clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def run_cli(capsys):
    """A function that runs the CLI in this process, and returns its exit `code`, `out` and `err`."""

    def run_command(*arguments):
        capsys.readouterr()
        try:
            code = main(merge_arguments(arguments))
        except SystemExit as system_exit:
            code = system_exit.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run_command


@pytest.fixture
def run_failing_cli(run_cli):
    """A function that runs the CLI, asserts that it fails with exactly one error message, and returns the message."""

    def run_command(*arguments):
        result = run_cli(*arguments)
        assert result.code in (1, 2)
        assert "Traceback" not in result.err
        assert result.err.count(": error: ") == 1
        return result.err.partition(": error: ")[2]

    return run_command


@pytest.fixture(scope="session")
def train_dataset(tmp_path_factory) -> Path:
    directory = tmp_path_factory.mktemp("data") / "scenes"
    write_scenes(directory, 14, seed=0, size=48)
    return directory


@pytest.fixture(scope="session")
def val_dataset(tmp_path_factory) -> Path:
    directory = tmp_path_factory.mktemp("data") / "unseen"
    write_scenes(directory, 5, seed=1, size=40)
    return directory


@pytest.fixture(scope="session")
def weights(tmp_path_factory) -> Path:
    """A file with seeded, untrained weights for the model of `TINY_ARGUMENTS`."""
    config = resolve_config("msrnet_pvt_v2_nano", split_overrides(TINY_ARGUMENTS)[1])
    path = tmp_path_factory.mktemp("weights") / "seeded.safetensors"
    write_model(path, TrainedModel(config, make_seeded_weights(config)))
    return path


@pytest.fixture(scope="session")
def train_command(train_dataset, val_dataset):
    return ["train", *TINY_ARGUMENTS, "--data", str(train_dataset), "--val-data", str(val_dataset)]


@pytest.fixture(scope="session")
def run(tmp_path_factory, train_command) -> Path:
    """The directory of a finished run of `train_command`. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("runs") / "tiny"
    assert main([*train_command, "--workdir", str(directory)]) == 0
    return directory


@pytest.fixture(scope="session")
def stable_command(train_dataset):
    """A numerically stable command for comparing runs.

    With `TINY_ARGUMENTS` alone, BatchNorm normalizes over four values, and rounding changes the loss by 2%.
    """
    return merge_arguments(
        ["train", *TINY_ARGUMENTS, "--config.image_size=64", "--config.train.batch_size=8", "--data", train_dataset]
    )


@pytest.fixture(scope="session")
def stable_run(tmp_path_factory, stable_command) -> Path:
    directory = tmp_path_factory.mktemp("runs") / "stable"
    assert main([*stable_command, "--workdir", str(directory)]) == 0
    return directory


@pytest.fixture(scope="session")
def small_command(train_dataset):
    return ["train", "--config", SMALL_CONFIG, "--data", str(train_dataset)]


@pytest.fixture(scope="session")
def small_run(tmp_path_factory, small_command) -> Path:
    directory = tmp_path_factory.mktemp("runs") / "small"
    assert main([*small_command, "--workdir", str(directory)]) == 0
    return directory


@pytest.fixture
def start_two_hosts():
    """A function that starts a command in two processes with two devices each, and returns both processes."""
    # Gloo listens on the address that the hostname resolves to.
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip("the hostname does not resolve to a loopback address")
    processes = []

    def start_hosts(*arguments, **options):
        with socket.create_server(("127.0.0.1", 0)) as server:
            flags = [f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--num-processes=2"]
        processes.extend(start_cli(*arguments, *flags, f"--process-id={rank}", devices=2, **options) for rank in (0, 1))
        return processes[-2:]

    yield start_hosts
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def grouped_parameters(monkeypatch):
    """Group small parameters on the CPU too, as on an accelerator."""
    monkeypatch.setattr("msrnet_jax.training.compiled.UNGROUPED_PLATFORMS", ())
