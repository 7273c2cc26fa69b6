"""A trained model as a `torch.nn.Module`, for use in PyTorch programs."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from msrnet_jax.config import ConfigSource, Overrides
from msrnet_jax.errors import InputError
from msrnet_jax.files import Location
from msrnet_jax.pytorch.layers import resize_like
from msrnet_jax.pytorch.reference_model import ReferenceModel
from msrnet_jax.weights.hub import DEFAULT_WEIGHTS
from msrnet_jax.weights.load import load_trained_model


class SegmentationModule(nn.Module):
    """One differentiable pass of a model, with its resizing, normalization and calibration, but no zoom passes.

    Attributes:
        config: The model's config.
    """

    def __init__(self, model: ReferenceModel) -> None:
        super().__init__()
        self.model = model
        self.config = model.config
        self._views = model.config.views
        self._postprocessor: Any = model.config.model.postprocessor()

    @property
    def network(self) -> nn.Module:
        """The network alone. It takes a list of normalized NCHW views, and its backbone is `network.encoder`."""
        return self.model.network

    def forward(self, images: Tensor) -> Tensor:
        """Map RGB `images` of shape (batch, 3, height, width), from 0 to 1, to logits of (batch, 1, height, width)."""
        if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
            raise InputError(
                "images must be a floating-point tensor of shape (batch, 3, height, width) with values from 0 to 1; "
                f"got {images.dtype} of shape {tuple(images.shape)}."
            )
        views = [
            F.interpolate(255 * images, shape, mode="bilinear", antialias=self._views.antialias).movedim(1, -1)
            for shape in self._views.shapes
        ]
        (logits,) = self._postprocessor.transform_logits([self.model(views)[-1][0]])
        return resize_like(logits, images)


def load_module(
    weights: Location = DEFAULT_WEIGHTS, config: ConfigSource | None = None, *, overrides: Overrides | None = None
) -> SegmentationModule:
    """Return a trained model as a `torch.nn.Module`, on the CPU, in float32 and in evaluation mode.

    The arguments are those of `msrnet_jax.load`. A custom model must define `build_pytorch`.
    """
    return SegmentationModule(ReferenceModel(*load_trained_model(weights, config, overrides))).eval()
