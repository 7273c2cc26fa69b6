"""A 3x3 depthwise convolution, its bias and GELU as one Pallas kernel in each direction, on packed views.

Each thread block iterates down the rows of one strip: a few columns of one view, for one slice of the channels. The
most recent rows stay in registers, so a block loads each value once.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

from msrnet_jax.ops.arguments import PackedShapes
from msrnet_jax.ops.gpu.pallas import THREADS_PER_WARP, WARPS_PER_BLOCK, KernelContext, launch_kernel, map_batch_shards

STRIP_COLUMNS = 6
"""Divides every feature map width at image size 384, and lets the backward kernel's rows fit in registers."""
MAX_STRIP_ROWS = 48
MAX_CHANNELS_PER_BLOCK = 256
"""On a GPU, the number of channels must be a multiple of the block's 128 threads."""
TAPS = tuple(itertools.product(range(3), range(3)))
ERFC_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
"""Abramowitz and Stegun, formula 7.1.26, with an error below 1.5e-7. GELU's derivative reuses its exponential."""

Row = list[Array]
"""One vector of channels per column."""


class DepthwiseGeluGrads(NamedTuple):
    x: Array
    kernel: Array
    bias: Array
    x_bias: Array
    """The gradient of a per-channel bias that the caller added to `x`."""


def depthwise_gelu(x: Array, kernel: Array, bias: Array, shapes: PackedShapes) -> Array:
    """Return `gelu(depthwise_convolve(x, kernel) + bias)` for each view that is packed in `x`.

    Args:
        x: Packed views whose last axis is the channels.
        kernel: Shape (3, 3, 1, channels).
        bias: Shape (channels,).
        shapes: The sizes of the views.
    """
    return map_batch_shards(partial(_launch, shapes), [kernel, bias], [x])[0]


def depthwise_gelu_backward(
    x: Array, kernel: Array, bias: Array, output_grad: Array, shapes: PackedShapes
) -> tuple[Array, DepthwiseGeluGrads]:
    """Return the recomputed output of `depthwise_gelu`, and the gradients of its inputs."""
    output, x_grad, partial_grads = map_batch_shards(partial(_launch, shapes), [kernel, bias], [x, output_grad])
    parameter_grads = partial_grads.sum(0)
    kernel_grad, (bias_grad, x_bias_grad) = parameter_grads[: len(TAPS)], parameter_grads[len(TAPS) :]
    return output, DepthwiseGeluGrads(x_grad, kernel_grad.reshape(kernel.shape), bias_grad, x_bias_grad)


class Strip(NamedTuple):
    """The region that one thread block writes. Fields from `first_token` on are a row of `_make_strip_table`."""

    context: KernelContext
    strip_index: Array
    channel_slice: Array
    first_token: Array
    view_height: Array
    view_width: Array
    top: Array
    bottom: Array
    left: Array

    @classmethod
    def from_table(cls, context: KernelContext, table_ref: Any, slice_count: int) -> "Strip":
        index, channel_slice = lax.div(context.block_index, slice_count), lax.rem(context.block_index, slice_count)
        return cls(context, index, channel_slice, *(table_ref[index, field] for field in range(table_ref.shape[1])))

    def select_channels(self, ref: Any, *index: Any) -> Any:
        """Return a reference to this block's channels, for `ref` of shape (..., slice_count, channels_per_slice)."""
        return ref.at[*index, self.channel_slice]

    def load_parameters(self, kernel_ref: Any, bias_ref: Any) -> tuple[Row, Array]:
        """Return the nine taps and the bias."""
        taps = [self.context.load(self.select_channels(kernel_ref, tap)) for tap in range(len(TAPS))]
        return taps, self.context.load(self.select_channels(bias_ref))

    def load_row(self, ref: Any, row: Array, halo: int) -> Row:
        """Return a row with `halo` extra columns on each side. Positions outside the view are zero."""
        tokens = (self._locate_token(ref, row, column) for column in range(-halo, STRIP_COLUMNS + halo))
        return [jnp.where(is_in_view, self.context.load(token_ref), 0) for token_ref, is_in_view in tokens]

    def store_row(self, ref: Any, row: Array, values: Row) -> Array:
        """Store the values that lie inside the strip, and return their sum."""
        stored = []
        for column, value in enumerate(values):
            token_ref, is_in_view = self._locate_token(ref, row, column)
            is_in_strip = is_in_view & self.contains_row(row)
            pl.when(is_in_strip)(partial(token_ref.__setitem__, ..., value.astype(ref.dtype)))
            stored.append(jnp.where(is_in_strip, value, 0))
        return _sum_terms(stored)

    def contains_row(self, row: Array) -> Array:
        return (self.top <= row) & (row < self.bottom)

    def _locate_token(self, ref: Any, row: Array, column_offset: int) -> tuple[Any, Array]:
        """Return a reference to the position, clamped to the view, and whether it was inside the view."""
        column = self.left + column_offset
        y, x = jnp.clip(row, 0, self.view_height - 1), jnp.clip(column, 0, self.view_width - 1)
        return self.select_channels(ref, self.first_token + y * self.view_width + x), (y == row) & (x == column)


def _forward_kernel(
    context: KernelContext, table_ref: Any, kernel_ref: Any, bias_ref: Any, x_ref: Any, output_ref: Any
) -> None:
    strip = Strip.from_table(context, table_ref, slice_count=bias_ref.shape[0])
    taps, bias = strip.load_parameters(kernel_ref, bias_ref)

    def process_row(row: Array, previous_rows: list[Row]) -> list[Row]:
        rows = [*previous_rows, strip.load_row(x_ref, row + 1, halo=1)]
        strip.store_row(output_ref, row, [_compute_gelu_and_derivative(z + bias)[0] for z in _correlate(rows, taps)])
        return rows[1:]

    lax.fori_loop(strip.top, strip.bottom, process_row, [strip.load_row(x_ref, strip.top + i, halo=1) for i in (-1, 0)])


def _backward_kernel(context: KernelContext, *refs: Any) -> None:
    table_ref, kernel_ref, bias_ref, x_ref, output_grad_ref, output_ref, x_grad_ref, partial_grads_ref = refs
    strip = Strip.from_table(context, table_ref, slice_count=bias_ref.shape[0])
    taps, bias = strip.load_parameters(kernel_ref, bias_ref)

    def process_row(row: Array, state: tuple[list[Row], list[Row], Row]) -> tuple[list[Row], list[Row], Row]:
        previous_x_rows, previous_grad_rows, parameter_grads = state
        # The gradient of the convolution's output is needed one position beyond the strip, and so `x` two.
        x_rows = [*previous_x_rows, strip.load_row(x_ref, row + 1, halo=2)]
        outputs, derivatives = zip(
            *(_compute_gelu_and_derivative(z + bias) for z in _correlate(x_rows, taps)), strict=True
        )
        output_grads = strip.load_row(output_grad_ref, row, halo=1)
        grad_rows = [*previous_grad_rows, [x * y for x, y in zip(derivatives, output_grads, strict=True)]]
        strip.store_row(output_ref, row, list(outputs[1:-1]))
        x_bias_grad = strip.store_row(x_grad_ref, row - 1, _correlate(grad_rows, taps[::-1]))

        strip_grads = [jnp.where(strip.contains_row(row), grad, 0) for grad in grad_rows[-1][1:-1]]
        tap_grads = [
            _sum_terms([grad * x_rows[i][column + 1 + j] for column, grad in enumerate(strip_grads)]) for i, j in TAPS
        ]
        row_grads = [*tap_grads, _sum_terms(strip_grads), x_bias_grad]
        return x_rows[1:], grad_rows[1:], [total + x for total, x in zip(parameter_grads, row_grads, strict=True)]

    zero = 0 * bias  # Has the layout of `bias`.
    initial_state = (
        [strip.load_row(x_ref, strip.top + i, halo=2) for i in (-2, -1)],
        [[zero] * (STRIP_COLUMNS + 2)] * 2,
        [zero] * partial_grads_ref.shape[1],
    )
    for index, grad in enumerate(lax.fori_loop(strip.top - 1, strip.bottom + 1, process_row, initial_state)[2]):
        strip.select_channels(partial_grads_ref, strip.strip_index, index)[...] = grad


def _correlate(rows: list[Row], taps: Row) -> Row:
    columns = range(len(rows[0]) - 2)
    return [
        _sum_terms([tap * rows[i][column + j] for tap, (i, j) in zip(taps, TAPS, strict=True)]) for column in columns
    ]


def _sum_terms(terms: Row) -> Array:
    return sum(terms[1:], terms[0])


def _compute_gelu_and_derivative(z: Array) -> tuple[Array, Array]:
    gaussian = jnp.exp2(z * z * (-0.5 / math.log(2)))
    t = 1 / (1 + 0.3275911 * math.sqrt(0.5) * jnp.abs(z))
    polynomial = 0.5 * ERFC_COEFFICIENTS[0] * t
    for coefficient in ERFC_COEFFICIENTS[1:]:
        polynomial = (polynomial + 0.5 * coefficient) * t
    normal_cdf = jnp.where(z < 0, polynomial * gaussian, 1 - polynomial * gaussian)
    return z * normal_cdf, normal_cdf + z * gaussian * (1 / math.sqrt(2 * math.pi))


def _make_strip_table(shapes: PackedShapes, batch_size: int) -> np.ndarray:
    """Return one row per strip: its view's first token, height and width, and its own top, bottom and left."""
    strips, first_token = [], 0
    for height, width in shapes.sizes * batch_size:
        row_edges = np.linspace(0, height, math.ceil(height / MAX_STRIP_ROWS) + 1).astype(int)
        for (top, bottom), left in itertools.product(itertools.pairwise(row_edges), range(0, width, STRIP_COLUMNS)):
            strips.append((first_token, height, width, top, bottom, left))
        first_token += height * width
    return np.array(strips, np.int32)


def _launch(shapes: PackedShapes, kernel: Array, bias: Array, x: Array, *output_grad: Array) -> Sequence[Array]:
    """Run the forward kernel or, given `output_grad`, the backward kernel."""
    table = _make_strip_table(shapes, len(x))
    channels_per_slice = math.gcd(len(bias), MAX_CHANNELS_PER_BLOCK)
    slice_shape = (len(bias) // channels_per_slice, channels_per_slice)
    vector_size = pl.cdiv(channels_per_slice, WARPS_PER_BLOCK * THREADS_PER_WARP)

    activations = [array.reshape(-1, *slice_shape) for array in (x, *output_grad)]
    outputs = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in activations]
    output_shapes = [x.shape] * len(activations)
    if output_grad:  # Each strip writes partial gradients of the taps and of the two biases.
        outputs.append(jax.ShapeDtypeStruct((len(table), len(TAPS) + 2, *slice_shape), jnp.float32))
        output_shapes.append((len(table), -1, len(bias)))
    results = launch_kernel(
        _backward_kernel if output_grad else _forward_kernel,
        len(table) * slice_shape[0],
        {1: mosaic_gpu.Layout.WG_STRIDED((channels_per_slice,), vec_size=vector_size)},
        [table, kernel.reshape(-1, *slice_shape), bias.reshape(slice_shape), *activations],
        outputs,
    )
    return [result.reshape(shape) for result, shape in zip(results, output_shapes, strict=True)]
