"""The input of a training step."""

from typing import Any, NamedTuple


class Batch(NamedTuple):
    """A batch of images and their masks. A single sample has the same fields without the batch axis."""

    views: tuple[Any, ...]
    """One uint8 array of shape (batch, height, width, 3) per input size.

    The device normalizes them, so the host transfers a quarter of the bytes of float32.
    """
    target: Any
    """float32 masks in [0, 1] of shape (batch, height, width, 1), at the size of the main view."""
