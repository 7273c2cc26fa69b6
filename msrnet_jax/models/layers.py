"""Flax layers on NHWC feature maps that compute the same functions as PyTorch's.

Parameters are float32. Each layer computes in the dtype of its input, so a model runs in bfloat16 when it gets
bfloat16 images. Normalization always computes in float32.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from msrnet_jax import ops
from msrnet_jax.models.initializers import Initializer, Shape, init_pytorch_default


class Affine(nnx.Module):
    """The base class of layers that have a kernel and an optional bias."""

    def __init__(self, kernel_shape: Shape, bias: bool, init: Initializer, rngs: nnx.Rngs) -> None:
        initial_kernel, initial_bias = init(rngs, kernel_shape)
        self.kernel = nnx.Param(initial_kernel)
        self.bias = nnx.Param(initial_bias) if bias else None

    def __call__(self, x: Array) -> Array:
        y = self.apply_kernel(x, self.kernel[...].astype(x.dtype))
        return y if self.bias is None else y + ops.broadcast_and_cast(self.bias[...], y)

    def apply_kernel(self, x: Array, kernel: Array) -> Array:
        """Return the layer's output before the bias. `kernel` has the dtype of `x`."""
        raise NotImplementedError


class Linear(Affine):
    """A linear layer from (..., in_features) to (..., out_features)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        init: Initializer = init_pytorch_default,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__((in_features, out_features), bias, init, rngs)

    def apply_kernel(self, x: Array, kernel: Array) -> Array:
        return ops.matmul(x, kernel)


class Conv(Affine):
    """A square 2D convolution. The default padding preserves the height and width at stride 1."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int,
        *,
        stride: int = 1,
        padding: ops.Padding | None = None,
        dilation: int = 1,
        depthwise: bool = False,
        bias: bool = True,
        init: Initializer = init_pytorch_default,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__((kernel_size, kernel_size, 1 if depthwise else in_features, out_features), bias, init, rngs)
        radius = kernel_size // 2 * dilation
        self.padding = padding or (radius, radius)
        self.stride = stride
        self.dilation = dilation
        self.depthwise = depthwise

    def apply_kernel(self, x: Array, kernel: Array) -> Array:
        if self.depthwise:
            return ops.depthwise_convolve(x, kernel, self.stride, self.padding)
        return ops.convolve(x, kernel, self.stride, self.padding, self.dilation)


class LayerNorm(nnx.Module):
    """Layer normalization over the last axis."""

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        self.scale = nnx.Param(jnp.ones(num_features))
        self.bias = nnx.Param(jnp.zeros(num_features))
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        return self.normalize_with_residual(x)[1]

    def normalize_with_residual(self, x: Array) -> tuple[Array, Array]:
        """Return `(x, layer_norm(x))`; the fused kernel computes both gradients in one pass."""
        return ops.layer_norm(x, self.scale[...], self.bias[...], self.eps)


class BatchNorm(nnx.Module):
    """PyTorch's `BatchNorm2d`.

    Unlike Flax's, it stores the unbiased variance, and it computes the variance from centered values, which avoids
    catastrophic cancellation.
    """

    momentum = 0.1

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        self.scale = nnx.Param(jnp.ones(num_features))
        self.bias = nnx.Param(jnp.zeros(num_features))
        self.mean = nnx.BatchStat(jnp.zeros(num_features))
        self.var = nnx.BatchStat(jnp.ones(num_features))
        self.eps = eps
        self.use_running_average = False  # `Module.train` and `Module.eval` set this attribute.

    def __call__(self, x: Array) -> Array:
        if self.use_running_average:
            scale = self.scale[...] * lax.rsqrt(self.var[...] + self.eps)
            return ((x - self.mean[...]) * scale + self.bias[...]).astype(x.dtype)
        count = x.size // x.shape[-1]
        if count < 2:
            raise ValueError(
                f"BatchNorm requires 2 values per channel in training, but the input has shape {x.shape}. "
                "Use at least two images, or call eval()."
            )
        y, mean, var = ops.standardize(x, self.scale[...], self.bias[...], (0, 1, 2), self.eps)
        self.mean[...] += self.momentum * (mean - self.mean[...])
        self.var[...] += self.momentum * (var * (count / (count - 1)) - self.var[...])
        return y


class ConvNorm(nnx.Module):
    """A convolution without bias, BatchNorm and an activation. With ReLU, this is the papers' CBR block."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int,
        *,
        stride: int = 1,
        padding: ops.Padding | None = None,
        dilation: int = 1,
        depthwise: bool = False,
        eps: float = 1e-5,
        activation: Callable[[Array], Array] | None = jax.nn.relu,
        init: Initializer = init_pytorch_default,
        rngs: nnx.Rngs,
    ) -> None:
        make_conv = partial(Conv, stride=stride, padding=padding, dilation=dilation, depthwise=depthwise)
        self.conv = make_conv(in_features, out_features, kernel_size, bias=False, init=init, rngs=rngs)
        self.norm = BatchNorm(out_features, eps)
        self.activation = activation

    def __call__(self, x: Array) -> Array:
        x = self.norm(self.conv(x))
        return self.activation(x) if self.activation else x


class PatchEmbedding(nnx.Module):
    """A strided convolution and LayerNorm. The input is padded only if the patches overlap."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        patch_size: int,
        stride: int,
        *,
        init: Initializer = init_pytorch_default,
        rngs: nnx.Rngs,
    ) -> None:
        padding = (0, 0) if patch_size == stride else None
        self.conv = Conv(in_features, out_features, patch_size, stride=stride, padding=padding, init=init, rngs=rngs)
        self.norm = LayerNorm(out_features)

    def __call__(self, x: Array) -> Array:
        return self.norm(self.conv(x))


def get_fusable_weights(*layers: Any) -> list[Array] | None:
    """Return each layer's kernel and bias for a fused op, or None if a layer computes more, as it does with LoRA."""
    if any(type(layer) not in (Linear, Conv) or layer.bias is None for layer in layers):
        return None
    return [parameter[...] for layer in layers for parameter in (layer.kernel, layer.bias)]


def stochastic_depth(rate: float, rngs: nnx.Rngs) -> nnx.Dropout:
    """Return a layer that zeroes each image's residual branch with probability `rate` in training."""
    return nnx.Dropout(rate, broadcast_dims=(1, 2, 3), rngs=rngs if rate else None)


def iter_stochastic_depths(final_rate: float, num_blocks: int, rngs: nnx.Rngs) -> Iterator[nnx.Dropout]:
    """Yield one `stochastic_depth` layer per block, with rates that increase linearly from 0 to `final_rate`."""
    return (stochastic_depth(final_rate * index / (num_blocks - 1), rngs) for index in range(num_blocks))


def spatial_mean(x: Array) -> Array:
    """Average NHWC `x` over its height and width, to shape (batch, 1, 1, channels)."""
    return x.mean((1, 2), keepdims=True)


def softmax(x: Array) -> Array:
    """Apply softmax over the last axis in float32, and return the dtype of `x`."""
    return jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype)
