"""Reading of predictions saved by any method, as image files or `.npy` arrays."""

import io
from collections.abc import Callable

import numpy as np

from msrnet_jax.errors import InputError
from msrnet_jax.images.decode import IMAGE_SUFFIXES, MAX_PIXELS, ImageFile, InMemoryFile, wrap_read_errors
from msrnet_jax.images.mask_channels import DecodedMask, decode_mask
from msrnet_jax.images.pixel_formats import scale_to_uint8

PREDICTION_SUFFIXES = IMAGE_SUFFIXES | {".npy"}
MAX_TINT_ERROR = 24
"""A pixel that differs more than this in a channel is not a shade of the prediction's brightest color."""


def read_prediction(file: ImageFile, get_dataset_max: Callable[[], float] | None = None) -> np.ndarray:
    """Return a saved prediction as uint8 of shape (height, width).

    The range of a file that is not uint8 is inferred from a maximum: floats span [0, 1] or [0, 255], and integers
    have 8 to 16 bits.

    Args:
        file: An image or `.npy` file.
        get_dataset_max: Returns the maximum over all predictions of the dataset. By default the file's own maximum
            is used, which underestimates the range of a prediction that has only low values.

    Raises:
        InputError: The file is unreadable, is a color heat map, or has values that cannot be probabilities.
    """
    decoded = _decode_prediction(file)
    if decoded.colors is not None and _is_heat_map(decoded.values, decoded.colors):
        raise InputError(
            f"{file} has several colors, like a heat map, so its values cannot be recovered. Save it in grayscale."
        )
    values = decoded.values
    if values.dtype == np.uint8:
        return values
    if not 0 <= values.min() <= values.max() <= (255 if values.dtype.kind == "f" else np.inf):
        raise InputError(
            f"{file} has values from {values.min():g} to {values.max():g}, which are not probabilities. "
            "If they are logits, save their sigmoid."
        )
    max_value = get_dataset_max() if get_dataset_max else values.max()
    if max_value <= 1 + 1e-3:
        return np.rint(255 * values.clip(0, 1).astype(np.float32)).astype(np.uint8)
    return np.rint(values).astype(np.uint8) if values.dtype.kind == "f" else scale_to_uint8(values, max_value)


def read_high_bit_depth_max(file: ImageFile) -> float:
    """Return the maximum value of a saved prediction, or 0 if it is uint8 and so needs no scaling."""
    values = _decode_prediction(file).values
    return 0.0 if values.dtype == np.uint8 else float(values.max())


def _decode_prediction(file: ImageFile) -> DecodedMask:
    in_memory = InMemoryFile.from_file(file)
    if not in_memory.content.startswith(np.lib.format.MAGIC_PREFIX):
        return decode_mask(in_memory)
    with wrap_read_errors(file):
        values = np.load(io.BytesIO(in_memory.content), allow_pickle=False).squeeze()
    if values.ndim != 2 or values.dtype.kind not in "biuf" or not 0 < values.size <= MAX_PIXELS:
        raise InputError(
            f"{file} must contain one numeric array of shape (height, width); got {values.dtype} {values.shape}."
        )
    return DecodedMask(np.ascontiguousarray(values, np.float32 if values.dtype == bool else None))


def _is_heat_map(levels: np.ndarray, colors: np.ndarray) -> bool:
    """Return whether `colors` has several hues. Shades of one color on black are equivalent to grayscale."""
    tint = colors[np.unravel_index(levels.argmax(), levels.shape)] / max(levels.max(), 1)
    tint_error = np.abs(colors[::2, ::2] - levels[::2, ::2, None] * tint).max(-1)
    return bool(np.mean(tint_error > MAX_TINT_ERROR) > 0.01)
