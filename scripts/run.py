"""Create a virtual environment in .venv, using only the standard library, and run one of these tasks:

  demo   msrnet demo
  test   ruff, mypy and all tests except the sweeps
  quick  the same, without the slow tests
  sweep  the tests that cover every large model variant

Additional arguments are passed to msrnet demo or to pytest.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV_DIRECTORY = ROOT / ".venv"
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
"""The latest Python version for which every dependency has a build."""
VENV_PYTHON = VENV_DIRECTORY / ("Scripts" if os.name == "nt" else "bin") / "python"
REFERENCE_METRICS_PACKAGE = "pysodmetrics==1.6.2"
"""Installed without its dependencies: it requires older NumPy and OpenCV, and a scikit-image with no build for
`PYTHON_VERSION`."""
PYTEST_MARKERS = {"test": "not sweep", "quick": "not sweep and not slow", "sweep": "sweep"}


def run_module(*arguments: str) -> None:
    """Run `python -m` with `arguments` in the virtual environment, and exit with its exit code if it fails."""
    if exit_code := subprocess.call([str(VENV_PYTHON), "-m", *arguments], cwd=ROOT):
        sys.exit(exit_code)


def create_environment() -> None:
    """Create the virtual environment with `PYTHON_VERSION`, even if another version runs this script."""
    config_path = VENV_DIRECTORY / "pyvenv.cfg"
    if not config_path.exists():
        is_required_version = sys.version.startswith(f"{PYTHON_VERSION}.")
        python = sys.executable if is_required_version else shutil.which(f"python{PYTHON_VERSION}")
        if not python or subprocess.call([python, "-m", "venv", VENV_DIRECTORY], cwd=ROOT):
            sys.exit(f"msrnet_jax requires Python {PYTHON_VERSION} with its venv module. Install it and rerun.")
    if f"= {PYTHON_VERSION}." not in config_path.read_text():
        sys.exit(f"{VENV_DIRECTORY} was not created with Python {PYTHON_VERSION}. Delete it and rerun.")


def install_project(extras: str, *no_deps_packages: str) -> None:
    """Install the project with `extras`, and `no_deps_packages` without their dependencies.

    Does nothing if the same installation has completed since the dependencies last changed.
    """
    requirements = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "requirements.txt"))
    requirements += repr((extras, no_deps_packages)).encode()
    marker_path = VENV_DIRECTORY / f"installed-{hashlib.sha256(requirements).hexdigest()[:12]}"
    if marker_path.exists():
        return
    create_environment()
    print(f"Installing into {VENV_DIRECTORY} ...", flush=True)
    run_module("pip", "install", "--quiet", "--upgrade", "pip")
    run_module("pip", "install", "--quiet", "--editable", f".{extras}")
    for package in no_deps_packages:
        run_module("pip", "install", "--quiet", "--no-deps", package)
    marker_path.touch()


def main(task: str = "", *extra_arguments: str) -> None:
    if task == "demo":
        install_project("")
        run_module("msrnet_jax", "demo", *extra_arguments)
    elif task in PYTEST_MARKERS:
        install_project("[dev]", REFERENCE_METRICS_PACKAGE)
        run_module("ruff", "check")
        run_module("ruff", "format", "--check")
        run_module("mypy")
        # Compilation uses one core, so use two processes. Tests of one file share compiled steps, and one process.
        run_module("pytest", "-m", PYTEST_MARKERS[task], "--numprocesses=2", "--dist=loadfile", *extra_arguments)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
