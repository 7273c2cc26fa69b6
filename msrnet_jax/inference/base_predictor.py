"""The public methods that a trained model and an exported file share."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from msrnet_jax.inference.image_arguments import ImageLike, ImageStream, PendingImage, check_integer
from msrnet_jax.inference.pipeline import Pipeline, Prediction
from msrnet_jax.inference.prompts import Boxes
from msrnet_jax.inference.tiles import MIN_TILE_SIZE
from msrnet_jax.parallel import parallel_map


class BasePredictor(Pipeline):
    """Base class of the results of `load`."""

    source: str
    """Where the model came from, for results to cite."""
    dtype: np.dtype
    device_name: str
    """The hardware that runs the model."""

    def predict(self, image: ImageLike, *, tile: int | None = None, boxes: Boxes | None = None) -> np.ndarray:
        """Predict the probability that each pixel belongs to a camouflaged object.

        Args:
            image: A file path, a file's bytes, a binary file object, a Pillow image, or a uint8 RGB array of shape
                (height, width, 3).
            tile: If set, the model runs on overlapping square tiles with this side length in pixels.
            boxes: If set, only these regions are segmented, and the rest is 0: (left, top, right, bottom) in pixels.

        Returns:
            Float32 probabilities of shape (height, width).
        """
        (probabilities,) = self.predict_many([image], tile=tile, boxes=boxes)
        return probabilities

    def predict_many(
        self, images: Iterable[ImageLike], *, tile: int | None = None, boxes: Boxes | None = None
    ) -> Iterator[np.ndarray]:
        """Yield the result of `predict` for each image, in order. Images are decoded in parallel and batched.

        An invalid image raises `InputError` after the results of all earlier images.
        """
        check_integer("tile", tile, MIN_TILE_SIZE)
        stream = ImageStream(images)

        def compute_probabilities(result: tuple[Prediction, PendingImage]) -> tuple[np.ndarray, PendingImage]:
            return result[0].compute_probabilities(), result[1]

        results = self.run(stream, stream.read_image, tile=tile, count_pixels=lambda x: x.pixel_count, boxes=boxes)
        probabilities = parallel_map(compute_probabilities, results, lambda x: math.prod(x[0].image_shape))
        return stream.iter_until_error(probabilities)

    def compute_cost(self) -> tuple[int, float | None]:
        """Return the parameter count, and the GFLOP per image or None if they are unknown."""
        raise NotImplementedError
