"""The complete prediction as a JAX function: resizing, the first pass, the zoom passes and the calibration."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from msrnet_jax.config import Config
from msrnet_jax.config.build import get_abstract_model
from msrnet_jax.errors import InputError
from msrnet_jax.inference.calibration import infer_calibration
from msrnet_jax.inference.forward import compute_logits
from msrnet_jax.inference.traced_resize import make_full_box, resize_box, resize_to_views
from msrnet_jax.inference.traced_zoom import apply_zoom_passes
from msrnet_jax.models.abstract import Weights
from msrnet_jax.ops.precision import Numerics
from msrnet_jax.ops.table import SWITCHES

PORTABLE_NUMERICS = Numerics(reference_switches=tuple(name for name, x in SWITCHES.items() if not x.is_exportable))
"""Selects the op implementations that support every platform and a symbolic batch size."""
MAX_IMAGE_SIDE = 16384
"""The resizing computes products of two side lengths in int32."""


def compute_view_logits(config: Config, numerics: Numerics, weights: Weights, views: Sequence[Array]) -> Array:
    """Return the calibrated logits of one forward pass on uint8 `views`, at the model's resolution."""
    calibration = infer_calibration(config.model.postprocessor())
    logits = compute_logits(get_abstract_model(config.model), numerics, weights, views)
    return calibration.scale * logits + calibration.offset


def predict_images(config: Config, numerics: Numerics, weights: Weights, images: Array) -> tuple[Array, Array]:
    """Compute `Predictor.predict` for uint8 RGB `images` of shape (batch, height, width, 3).

    The first pass runs on the whole batch. The zoom passes run in a loop, once per detected object.

    Returns:
        The calibrated logits and the probabilities, in float32 and of shape (batch, height, width).
    """
    image_shape = images.shape[1:3]
    if images.dtype != jnp.uint8 or images.shape[3:] != (3,) or not all(0 < x <= MAX_IMAGE_SIDE for x in image_shape):
        raise InputError(
            f"images must be a uint8 array of shape (batch, height, width, 3), with sides from 1 to {MAX_IMAGE_SIDE}; "
            f"got {images.dtype} of shape {images.shape}."
        )
    calibration = infer_calibration(config.model.postprocessor())
    image_box = make_full_box(image_shape)

    @jax.jit
    def run_network(views: Sequence[Array]) -> Array:
        return compute_logits(get_abstract_model(config.model), numerics, weights, views)

    def finish_image(image: Array, logits: Array) -> tuple[Array, Array]:
        def compute_crop_logits(box: Array) -> Array:
            views = resize_to_views(image[None], box, config.zoom_views)
            return run_network([view[:, :, ::-1] for view in views])[0, :, ::-1]

        box = make_full_box(logits.shape)
        if config.zoom:
            logits, box = apply_zoom_passes(logits, image_shape, compute_crop_logits)
        logits = calibration.scale * logits + calibration.offset
        resized_logits = resize_box(logits, box, image_box, image_shape)
        if calibration.resizes_probabilities:
            return resized_logits, resize_box(jax.nn.sigmoid(logits), box, image_box, image_shape)
        return resized_logits, jax.nn.sigmoid(resized_logits)

    first_logits = run_network(resize_to_views(images, image_box, config.views))
    return jax.lax.map(lambda pair: finish_image(*pair), (images, first_logits))


def predict_probabilities(config: Config, numerics: Numerics, weights: Weights, images: Array) -> Array:
    """Return only the probabilities of `predict_images`."""
    return predict_images(config, numerics, weights, images)[1]
