"""Selection of MSRNet's main view. Both the JAX-free config and the network import this module."""

from collections.abc import Sequence


def get_main_view_index(scales: Sequence[float]) -> int:
    """Return the index of the view that sets the output size: the middle one of three, else the closest to scale 1."""
    if len(scales) == 3:
        return 1
    return min(range(len(scales)), key=lambda index: abs(scales[index] - 1))
