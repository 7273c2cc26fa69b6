"""The interface between a backbone and a model."""

from collections.abc import Sequence
from typing import Any

from flax import nnx
from jax import Array

from msrnet_jax.errors import InputError
from msrnet_jax.models.layers import BatchNorm
from msrnet_jax.models.layout import Layout


class Backbone(nnx.Module):
    """The base class of image encoders that return a feature pyramid."""

    widths: Sequence[int]
    """The number of channels of each feature map."""
    strides: Sequence[int]
    """Either (4, 8, 16, 32) or (2, 4, 8, 16, 32)."""

    def __call__(self, images: Array) -> list[Array]:
        """Return the NHWC feature maps, from fine to coarse, for normalized NHWC RGB `images`."""
        raise NotImplementedError

    def encode_views(self, views: Sequence[Array]) -> list[list[Array]]:
        """Return the feature maps of each view. The views are the same batch at different resolutions."""
        return [self(view) for view in views]

    def frozen_parts(self) -> list[nnx.Module]:
        """Return the modules that `train.freeze=always` freezes. The default is every BatchNorm."""
        return find_batch_norms(self)

    def layers(self) -> list[nnx.Module]:
        """Return the submodules from input to output, for `train.layer_decay` and `train.frozen_layers`."""
        raise InputError(
            f"train.layer_decay and train.frozen_layers require the backbone {type(self).__name__} to define layers(). "
            "Add that method, and return the submodules from input to output."
        )

    def pytorch_layouts(self) -> list[Layout]:
        """Return the key layouts of this backbone's PyTorch files. A full model's checkpoint uses the first one."""
        return [Layout("native", [])]

    def build_pytorch(self) -> Any:
        """Return a custom backbone as a `torch.nn.Module` that maps NCHW images to a list of NCHW feature maps."""
        raise InputError(
            f"The backbone {type(self).__name__} has no PyTorch module. Define its method build_pytorch(self), as "
            "docs/pytorch.md describes."
        )


def find_batch_norms(module: nnx.Module) -> list[nnx.Module]:
    """Return every BatchNorm layer in `module`, of this package or of Flax."""
    return [layer for _, layer in nnx.iter_modules(module) if isinstance(layer, BatchNorm | nnx.BatchNorm)]
