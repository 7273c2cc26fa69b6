"""Each op's outputs and gradients against PyTorch's, with the optimized and with the reference implementations."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gradients import compute_outputs_and_grads, make_normal, make_output_grad
from helpers import to_nchw, to_nhwc
from msrnet_jax import ops
from msrnet_jax.ops.precision import REFERENCE, Numerics


def assert_matches_pytorch(jax_function, pytorch_function, x):
    tensor = torch.tensor(to_nchw(x), requires_grad=True)
    expected = pytorch_function(tensor)
    expected_output = to_nhwc(expected.detach())
    expected.backward(torch.tensor(to_nchw(make_output_grad(expected_output))))
    for numerics in (Numerics(), REFERENCE):
        output, grad = compute_outputs_and_grads(jax_function, x, numerics=numerics)
        np.testing.assert_allclose(output, expected_output, rtol=1e-5, atol=2e-5)
        np.testing.assert_allclose(grad, to_nhwc(tensor.grad), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(14, 12), (56, 7), (6, 4), (1, 1)])
@pytest.mark.parametrize("channels", [3, 16], ids=["matmul", "gather"])
def test_bilinear_resize(size, align_corners, channels):
    interpolate = partial(F.interpolate, size=size, mode="bilinear", align_corners=align_corners)
    assert_matches_pytorch(lambda x: ops.resize(x, size, align_corners), interpolate, make_normal(2, 7, 6, channels))


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("size", [(14, 3), (4, 9)])
def test_bicubic_resize(size, antialias):
    interpolate = partial(F.interpolate, size=size, mode="bicubic", antialias=antialias)
    assert_matches_pytorch(lambda x: ops.resize_bicubic(x, size, antialias), interpolate, make_normal(2, 7, 6, 3))


@pytest.mark.parametrize(
    ("input_size", "size"), [((12, 12), (6, 8)), ((14, 5), (4, 3)), ((3, 2), (2, 1)), ((2, 3), (4, 4))]
)
def test_adaptive_pooling(input_size, size):
    x = make_normal(2, *input_size, 16)
    assert_matches_pytorch(lambda x: ops.adaptive_max_pool(x, size), lambda x: F.adaptive_max_pool2d(x, size), x)
    assert_matches_pytorch(lambda x: ops.adaptive_average_pool(x, size), lambda x: F.adaptive_avg_pool2d(x, size), x)


@pytest.mark.parametrize("size", [(6, 8), (5, 7)])
def test_max_pool_gradient_goes_to_first_tied_maximum(size):
    x = make_normal(2, 12, 12, 3).round()
    assert_matches_pytorch(lambda x: ops.adaptive_max_pool(x, size), lambda x: F.adaptive_max_pool2d(x, size), x)


@pytest.mark.parametrize(
    ("jax_function", "pytorch_function"),
    [
        (ops.gelu, F.gelu),
        (lambda x: ops.max_pool(x, 3, 2, (1, 1)), lambda x: F.max_pool2d(x, 3, 2, 1)),
        (lambda x: ops.average_pool(x, 3, 2, (1, 1)), lambda x: F.avg_pool2d(x, 3, 2, 1)),
        (lambda x: ops.average_pool(x, 2, 2, (0, 1), False), lambda x: F.avg_pool2d(x, 2, 2, 0, True, False)),
        (lambda x: ops.box_blur(x, 5), lambda x: F.avg_pool2d(x, 5, 1, 2)),
    ],
)
def test_gelu_and_window_pooling(jax_function, pytorch_function):
    assert_matches_pytorch(jax_function, pytorch_function, make_normal(2, 9, 8, 3))


@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation"),
    [(1, 1, 0, 1), (1, 2, 0, 1), (4, 4, 0, 1), (2, 2, 0, 2), (3, 2, 1, 1), (3, 1, 3, 3)],
)
def test_convolve(size, stride, padding, dilation):
    kernel = make_normal(size, size, 3, 5)
    weight = torch.tensor(kernel.transpose(3, 2, 0, 1))
    assert_matches_pytorch(
        lambda x: ops.convolve(x, kernel, stride, (padding, padding), dilation),
        lambda x: F.conv2d(x, weight, None, stride, padding, dilation),
        make_normal(2, 9, 10, 3),
    )
