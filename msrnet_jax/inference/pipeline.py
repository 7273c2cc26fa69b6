"""The inference pipeline from images to predictions, shared by `predict`, `evaluate` and validation."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from msrnet_jax.config import Config
from msrnet_jax.errors import InputError
from msrnet_jax.images.boxes import get_box_shape
from msrnet_jax.images.postprocess import Postprocessor
from msrnet_jax.images.views import resize
from msrnet_jax.inference import zoom
from msrnet_jax.inference.prompts import Boxes, BoxPrompts
from msrnet_jax.inference.scheduler import BatchScheduler, ModelInput, ModelOutput
from msrnet_jax.inference.tiles import Region, Stitcher, Tiling
from msrnet_jax.parallel import MAX_PIXELS_IN_FLIGHT, parallel_map, reserve_pixels

MIN_TILED_IMAGE_PIXELS = MAX_PIXELS_IN_FLIGHT // 8
"""The least that a tiled image counts against the budget of `parallel_map`, which then prefetches at most four."""


class Prediction(NamedTuple):
    """The prediction for one image. Postprocessing is deferred, so that it runs in the consumer's worker threads."""

    compute_raw_output: Callable[[], np.ndarray]
    """Returns a 2-D array that `postprocessor` resizes and converts to probabilities."""
    image_shape: Sequence[int]
    """The (height, width) of the input image."""
    postprocessor: Postprocessor
    pixels_in_memory: int = 0
    """The number of pixels that this object holds, not counting logits at the model's resolution."""

    def compute_probabilities(self, shape: Sequence[int] | None = None) -> np.ndarray:
        """Return float32 probabilities with the given (height, width), by default that of the input image."""
        shape = shape or self.image_shape
        reserve_pixels(shape[0] * shape[1])
        return self.postprocessor.compute_probabilities(self.compute_raw_output(), shape)

    def to_uint8(self, shape: Sequence[int] | None = None) -> np.ndarray:
        """Return the probabilities as uint8 gray levels, with the given (height, width) or that of the input image."""
        return self.postprocessor.to_uint8(self.compute_probabilities(shape))


class StitchedPostprocessor(Postprocessor):
    """The postprocessor of stitched tiles, which are already probabilities and only need resizing."""

    def compute_probabilities(self, logits: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Resize `logits`, which here already holds probabilities, to `shape`."""
        return resize(logits, shape)


class TiledImage(NamedTuple):
    """The data about one tiled image that is needed again after the forward passes."""

    item: Any
    """The element of the `items` passed to `Pipeline.run`."""
    shape: Sequence[int]
    regions: Sequence[Region]


class Tile(NamedTuple):
    """One region of an image: a tile, or the surroundings of a box prompt."""

    image: TiledImage
    region_index: int
    pixels: list[np.ndarray]
    """Emptied when the tile is read, because the array is a view that keeps the whole image in memory."""

    @property
    def pixel_count(self) -> int:
        """The area of the tile's crop."""
        return math.prod(get_box_shape(self.image.regions[self.region_index].crop))


class Pipeline:
    """Preprocessing, tiling, the zoom passes and postprocessing around `predict_logits`, which subclasses define."""

    batch_size = 1
    pads_batches = True
    """Whether a partial batch is padded to `batch_size`, which avoids compiling a program for another size."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.views = config.views
        self.zoom_views = config.zoom_views
        self.runs_zoom_passes = config.zoom
        self.pass_counts = Counter[str]()
        """The number of `first` passes and of `zoom` passes so far, without padding."""

    def get_postprocessor(self, as_released: bool = False) -> Postprocessor:
        """Return the postprocessor for the results of `predict_logits`."""
        return self.config.model.postprocessor(as_released)

    def predict_logits(self, views: Iterable[Sequence[np.ndarray]]) -> Iterator[np.ndarray]:
        """Run the network on some images. `run` passes at most `batch_size` of them.

        To overlap with the host, an implementation starts the computation before it returns, and waits in the iterator.

        Args:
            views: For each image, its resized copies as uint8 arrays of shape (height, width, 3).

        Returns:
            For each image, in order, float32 logits of shape (height, width) at the model's resolution.
        """
        raise NotImplementedError

    def run[Item](
        self,
        items: Iterable[Item],
        read_item: Callable[[Item], np.ndarray | None],
        as_released: bool = False,
        tile: int | None = None,
        count_pixels: Callable[[Item], int] = lambda item: 0,
        boxes: Boxes | None = None,
    ) -> Iterator[tuple[Prediction, Item]]:
        """Yield `(prediction, item)` for each item, in order. Images are prefetched on all cores.

        Args:
            items: The objects to read images from.
            read_item: Returns an item's image as a uint8 array of shape (height, width, 3), or None to skip the item.
            as_released: Whether to postprocess predictions like the authors' script.
            tile: The tile size in pixels, or None to process each image as a whole.
            count_pixels: Returns the number of decoded pixels that an item itself holds, to limit prefetching.
            boxes: If given, only these regions of each image are segmented: (left, top, right, bottom) in pixels.
        """
        if boxes is not None and tile is not None:
            raise InputError("boxes (--box) cannot be combined with tile (--tile), because each box is its own crop.")
        if boxes is not None:
            return self._predict_regions(items, read_item, BoxPrompts(boxes))
        if tile is not None:
            return self._predict_regions(items, read_item, Tiling(tile))
        return self._predict_whole(items, read_item, self.get_postprocessor(as_released), count_pixels)

    def _predict_whole[Item](
        self,
        items: Iterable[Item],
        read_item: Callable[[Item], np.ndarray | None],
        postprocessor: Postprocessor,
        count_pixels: Callable[[Item], int],
    ) -> Iterator[tuple[Prediction, Item]]:
        def preprocess_item(item: Item) -> tuple[ModelInput, tuple[Item, Sequence[int]]] | None:
            if (image := read_item(item)) is None:
                return None
            zoom_image = None
            if self.runs_zoom_passes:
                zoom_image = zoom.downscale_for_zoom(image, max(self.zoom_views.shapes[self.zoom_views.main]))
            return ModelInput(self.views.resize_image(image), zoom_image), (item, image.shape[:2])

        scheduler = BatchScheduler(self.predict_logits, self.batch_size, self.zoom_views, self.pads_batches)
        inputs = filter(None, parallel_map(preprocess_item, items, count_pixels))
        outputs = map_with_metadata(lambda inputs: map(self._count_passes, scheduler.iter_outputs(inputs)), inputs)
        for compute_raw_output, (item, shape) in map_with_metadata(partial(_defer_transform, postprocessor), outputs):
            yield Prediction(compute_raw_output, shape, postprocessor), item

    def _count_passes(self, output: ModelOutput) -> ModelOutput:
        self.pass_counts.update(first=1, zoom=len(output.crops))
        return output

    def _predict_regions[Item](
        self, items: Iterable[Item], read_item: Callable[[Item], np.ndarray | None], stitcher: Stitcher
    ) -> Iterator[tuple[Prediction, Item]]:
        """Run the regions of all images as one stream, so that batches span images, and stitch each image."""

        def compute_patch(result: tuple[Prediction, Tile]) -> tuple[np.ndarray, Tile]:
            prediction, tile = result
            region = tile.image.regions[tile.region_index]
            return stitcher.make_patch(prediction.compute_probabilities(), region, tile.image.shape), tile

        tiles = _iter_tiles(items, read_item, stitcher)
        predictions = self.run(tiles, lambda tile: tile.pixels.pop(), count_pixels=lambda tile: tile.pixel_count)
        for patch, tile in parallel_map(compute_patch, predictions, lambda result: result[1].pixel_count):
            item, shape, regions = tile.image
            if tile.region_index == 0:
                canvas = np.zeros(shape, np.float32)
            target = canvas[regions[tile.region_index].target]
            stitcher.combine(target, patch, out=target)
            if tile.region_index == len(regions) - 1:
                compute_raw_output = partial(stitcher.finish, canvas, regions)
                yield Prediction(compute_raw_output, shape, StitchedPostprocessor(), canvas.size), item


def _iter_tiles[Item](
    items: Iterable[Item], read_item: Callable[[Item], np.ndarray | None], stitcher: Stitcher
) -> Iterator[Tile]:
    """Yield the tiles of each item's image in order, decoding a few images ahead."""
    expected_pixel_count = MAX_PIXELS_IN_FLIGHT

    def estimate_pixel_count(item: Item) -> int:
        """Return the size of the latest image, because that of `item` is unknown until it is decoded."""
        return expected_pixel_count

    for image, item in parallel_map(lambda item: (read_item(item), item), items, estimate_pixel_count):
        if image is not None:
            expected_pixel_count = max(image.size // 3, MIN_TILED_IMAGE_PIXELS)
            tiled_image = TiledImage(item, image.shape[:2], stitcher.find_regions(image.shape))
            yield from (Tile(tiled_image, index, [image[crop]]) for index, (crop, _) in enumerate(tiled_image.regions))


def _defer_transform(
    postprocessor: Postprocessor, outputs: Iterable[ModelOutput]
) -> Iterator[Callable[[], np.ndarray]]:
    """Yield for each output a function that returns its blended logits after `postprocessor.transform_logits`."""

    def transform_output(output: ModelOutput) -> np.ndarray:
        (raw_output,) = postprocessor.transform_logits([output.blend_logits()])
        return raw_output

    if postprocessor.group_size == 1:
        return (partial(transform_output, output) for output in outputs)
    # A group is transformed together, so it cannot be deferred to the threads of its images.
    raw_outputs = postprocessor.transform_logits(output.blend_logits() for output in outputs)
    return (partial(np.asarray, raw_output) for raw_output in raw_outputs)


def map_with_metadata[Result, Metadata](
    transform: Callable[[Iterator[Any]], Iterable[Result]], pairs: Iterable[tuple[Any, Metadata]]
) -> Iterator[tuple[Result, Metadata]]:
    """Apply `transform` to the values of a stream of `(value, metadata)` pairs, and yield `(result, metadata)`.

    `transform` maps an iterator of values to one result per value, in order. It may read ahead.
    """
    pending_metadata: deque[Metadata] = deque()

    def iter_values() -> Iterator[Any]:
        for value, metadata in pairs:
            pending_metadata.append(metadata)
            yield value

    return ((result, pending_metadata.popleft()) for result in transform(iter_values()))
