"""Custom code for the digest tests, which edit this file's text and execute the result."""

import functools

import optax

WEIGHT = 2


def add_offset(x):
    return x + 1


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


def compute_loss(x, power=2, scale=Scaler(3), decay=optax.linear_schedule(1, 0, 10)):  # noqa: B008
    """Original docstring."""
    return (lambda: scale(add_offset(x)) * WEIGHT)() ** power


custom_loss = functools.partial(compute_loss, power=4)
