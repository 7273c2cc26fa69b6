"""The model interface that training and inference depend on."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from msrnet_jax.models.backbones.base import Backbone

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


class Outputs(NamedTuple):
    """A model's NHWC feature maps and logits, each ordered from fine to coarse.

    Under `jax.jit`, returning feature maps that the caller does not use costs nothing.
    """

    features: Sequence[Array] = ()
    """The backbone's feature maps for the main view."""
    fused: Sequence[Array] = ()
    """The decoder's input at each level."""
    decoded: Sequence[Array] = ()
    """The decoder's output at each level."""
    logits: Sequence[Array] = ()
    """One float32 array of shape (batch, height, width, 1) per head. Only the first, the prediction, is required."""


class SegmentationModel(nnx.Module):
    """Base class of the models that map a batch of images to foreground logits."""

    backbone: Backbone

    def __call__(self, views: Sequence[Array]) -> Outputs:
        """Run the model on `views`: the same normalized images, as (batch, height, width, 3), at each of its scales."""
        raise NotImplementedError


def normalise(pixels: ArrayLike, dtype: DTypeLike = jnp.float32) -> Array:
    """Normalize RGB values with the ImageNet mean and standard deviation.

    Args:
        pixels: Values from 0 to 255, of shape (..., 3).
        dtype: The dtype of the result. A model computes in the dtype of its input.

    Returns:
        An array with the shape of `pixels`.
    """
    return ((jnp.asarray(pixels, jnp.float32) / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype(dtype)
