"""Detection of conflicts among CUDA libraries, drivers and GPUs."""

import pytest

from msrnet_jax.doctor.machine import find_library_problems


@pytest.mark.parametrize(
    ("libraries", "driver", "capability", "expected_problem"),
    [
        (["jax-cuda13-plugin", "nvidia-cudnn-cu13"], "580.65.06", "9.0", None),
        (["jax-cuda12-plugin", "nvidia-cudnn-cu12"], "535.1", "7.0", None),
        (["jax-cuda12-plugin", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"], "580.1", "9.0", "both installed"),
        (["jax-cuda13-plugin"], "550.54", "9.0", "requires driver 580"),
        (["jax-cuda13-plugin"], "580.1", "7.0", "capability 7.0"),
        (["jax-cuda13-plugin", "nvidia-cublas"], "580.1", "10.0", "cuBLAS"),
    ],
)
def test_library_conflicts_are_detected(libraries, driver, capability, expected_problem):
    host = {"libraries": dict.fromkeys(libraries, "13.1.0"), "driver": driver, "compute_capability": capability}
    problems = [problem for problem, _ in find_library_problems(host)]
    if expected_problem is None:
        assert problems == []
    else:
        assert len(problems) == 1
        assert expected_problem in problems[0]
