"""Resizing of an image to a model's input sizes. Each resized copy is called a view."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from PIL import Image

MAX_SPARSE_RESIZE_PIXELS = 4_000_000
"""`resize_antialiased` passes larger images to Pillow, which needs no 16-bit copy."""
WEIGHT_SUM = 257
"""The fixed-point scale of the downscaling weights. A weighted sum of uint8 values then fits in uint16."""


def resize(array: np.ndarray, shape: Sequence[int], antialias: bool = False) -> np.ndarray:
    """Resize an image bilinearly, with OpenCV or, if `antialias` is true, with Pillow.

    Args:
        array: Image of shape (height, width) or (height, width, channels).
        shape: The output's (height, width). Further entries are ignored.
        antialias: Whether to low-pass filter when downscaling.

    Returns:
        The resized image in the dtype of `array`, or `array` itself if it already has that size.
    """
    height, width = shape[:2]
    if array.shape[:2] == (height, width):
        return array
    if antialias:
        return np.asarray(Image.fromarray(array).resize((width, height), Image.Resampling.BILINEAR))
    return cv2.resize(array, (width, height), interpolation=cv2.INTER_LINEAR)


def resize_antialiased(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Resize a uint8 image like `resize(array, shape, antialias=True)`, but faster and with different rounding.

    An enlarged axis needs no low-pass filter, so OpenCV resizes it. A reduced axis is multiplied by a sparse matrix.
    """
    height, width = shape[:2]
    if array.shape[0] * array.shape[1] > MAX_SPARSE_RESIZE_PIXELS:
        return resize(array, shape, antialias=True)
    if array.shape[0] > height:
        array = _downscale_rows(array, height)
    if array.shape[1] > width:
        array = cv2.transpose(_downscale_rows(cv2.transpose(array), width))
    return resize(array, shape)


def _downscale_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    rows = _make_downscaling_matrix(len(array), row_count) @ array.reshape(len(array), -1).astype(np.uint16)
    return cv2.convertScaleAbs(rows, alpha=1 / WEIGHT_SUM).reshape(row_count, *array.shape[1:])


@functools.lru_cache(maxsize=1024)
def _make_downscaling_matrix(input_length: int, output_length: int) -> Any:
    """Return Pillow's triangle filter as a sparse uint16 matrix of shape (output_length, input_length)."""
    from scipy.sparse import csr_array  # Imported late, because only training needs it.

    scale = input_length / output_length
    centers = (np.arange(output_length)[:, None] + 0.5) * scale - 0.5
    indices = np.ceil(centers - scale).astype(np.int32) + np.arange(int(2 * scale) + 1, dtype=np.int32)
    weights = (scale - abs(indices - centers)).clip(0) * ((indices >= 0) & (indices < input_length))
    # Rounding the cumulative sums makes each row add up to exactly `WEIGHT_SUM`.
    weights = np.diff(np.rint(WEIGHT_SUM * weights.cumsum(1) / weights.sum(1, keepdims=True)), prepend=0)
    is_nonzero = weights > 0
    row_starts = np.append(0, is_nonzero.sum(1).cumsum()).astype(np.int32)
    values = weights[is_nonzero].astype(np.uint16)
    return csr_array((values, indices[is_nonzero], row_starts), (output_length, input_length))


@dataclass(frozen=True)
class Views:
    """The input sizes to which each image is resized. The aspect ratio is not preserved."""

    shapes: tuple[tuple[int, int], ...]
    """The (height, width) of each view."""
    antialias: bool = False
    main: int = 0
    """The index of the view that has the size of the training target."""

    def resize_image(self, image: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return one uint8 view of shape (height, width, 3) per entry of `shapes`, each resized from `image`."""
        return tuple(resize(image, shape, self.antialias) for shape in self.shapes)

    def resize_training_image(self, image: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the views of `resize_image`, with faster antialiasing that differs from Pillow's by rounding."""
        resize_view = resize_antialiased if self.antialias else resize
        return tuple(resize_view(image, shape) for shape in self.shapes)

    def resize_mask(self, mask: np.ndarray) -> np.ndarray:
        """Convert a uint8 mask in [0, 255] to a float32 target in [0, 1] of the main view's (height, width, 1).

        The target is not binarized again, so its edges are soft.
        """
        # As in the authors' releases, a mask is resized as uint8 with antialiasing, and as float32 without it.
        shape = self.shapes[self.main]
        values = resize_antialiased(mask, shape) if self.antialias else resize(mask.astype(np.float32), shape)
        return values[..., None] / np.float32(255)


Augmentation = Callable[[np.ndarray, np.ndarray, np.random.Generator], tuple[np.ndarray, np.ndarray]]
"""Maps `(image, mask, rng)` to `(image, mask)`, before they are resized to the model's input size.

The image is uint8 RGB of shape (height, width, 3), and the mask is uint8 in [0, 255] of shape (height, width).
"""
