"""Patches of the ops and of autotuning, for `start_cli(patch=...)`."""

import os

import jax

from msrnet_jax.config import autotuning
from msrnet_jax.ops.autotuning import OpSelection
from msrnet_jax.ops.cpu import depthwise
from msrnet_jax.training import loop


def corrupt_depthwise_grad():
    compute_grads = depthwise.compute_depthwise_grads

    def compute_flipped_grads(*arguments, **keywords):
        kernel_grad, bias_grad = compute_grads(*arguments, **keywords)
        return kernel_grad[::-1], bias_grad

    depthwise.compute_depthwise_grads = compute_flipped_grads


def print_autotuning_host():
    """Autotune on the CPU with a mock benchmark, and make every host print the result that it compiles with."""
    compile_step = loop.compile_step

    def print_and_compile(trainer, config, result):
        print(result.verdicts["norm"].reason)
        return compile_step(trainer, config, result)

    autotuning.PLATFORMS_WITHOUT_AUTOTUNING = ()
    autotuning.benchmark_op = lambda *_, is_timed: OpSelection(True, f"autotuned by host {jax.process_index()}")
    loop.compile_step = print_and_compile


def crash_in_autotuning():
    """Terminate the process without cleanup in the first benchmark, as a segmentation fault does."""
    autotuning.PLATFORMS_WITHOUT_AUTOTUNING = ()
    autotuning.benchmark_op = lambda *_, is_timed: os._exit(139)
