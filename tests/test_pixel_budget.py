"""The limit on the pixels that the threads of `parallel_map` hold at once."""

import cv2
import numpy as np

from image_files import make_smooth_image
from msrnet_jax import parallel


def test_threads_share_one_pixel_budget(monkeypatch):
    monkeypatch.setattr(parallel, "get_worker_count", lambda: 16)
    image = make_smooth_image(48, 64)

    def measure_reserved_pixels(pixel_count):
        parallel.reserve_pixels(pixel_count // 2)
        parallel.reserve_pixels(pixel_count)
        cv2.GaussianBlur(image, (0, 0), 20)  # Releases the GIL, so that the threads overlap.
        return sum(parallel._reserved_pixels.copy().values())

    pixel_counts = np.random.default_rng(0).integers(10**6, 10**8, 200).tolist()
    assert max(parallel.parallel_map(measure_reserved_pixels, pixel_counts)) <= parallel.MAX_PIXELS_IN_FLIGHT
    # An image that exceeds the budget runs alone.
    assert list(parallel.parallel_map(measure_reserved_pixels, [128 * 10**6] * 9)) == [128 * 10**6] * 9
