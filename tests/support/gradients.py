"""Helpers that compare functions by their outputs and gradients."""

import jax
import jax.numpy as jnp
import numpy as np

from msrnet_jax.measurement import compute_relative_error
from msrnet_jax.ops.precision import Numerics


def make_normal(*shape):
    """Return float32 standard normal values that depend only on `shape`."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def make_output_grad(output):
    """Return random values like `output`, which are exactly representable in both float32 and bfloat16."""
    return make_normal(*output.shape).astype(jnp.bfloat16).astype(output.dtype)


def compute_outputs_and_grads(function, *inputs, numerics=Numerics()):  # noqa: B008
    """Return the flattened outputs of `function`, followed by the gradients of all `inputs`."""

    @jax.jit
    def run(*inputs):
        with numerics.activate():
            outputs, backward = jax.vjp(function, *inputs)
            return outputs, backward(jax.tree.map(make_output_grad, outputs))

    return jax.tree.leaves(run(*inputs))


def assert_relative_errors_below(actual, expected, tolerance):
    errors = [compute_relative_error(x, y) for x, y in zip(actual, expected, strict=True)]
    assert all(error < tolerance for error in errors), errors
