"""The conversion of Pillow images to arrays."""

import numpy as np
import pytest
from PIL import Image

from msrnet_jax.images.pillow_arrays import copy_pixels


@pytest.mark.parametrize("shape", [(3, 5), (1100, 1001), (4, 300_001), (1_100_000, 1)])
@pytest.mark.parametrize("channel_shape", [(), (3,), (4,)])
def test_copy_pixels_equals_source(shape, channel_shape):
    expected = np.random.default_rng(0).integers(256, size=(*shape, *channel_shape), dtype=np.uint8)
    assert np.array_equal(copy_pixels(Image.fromarray(expected)), expected)
