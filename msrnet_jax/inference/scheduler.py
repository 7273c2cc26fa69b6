"""Scheduling of forward passes in full batches, so that the device computes while the host prepares more input."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from msrnet_jax.images.views import Views
from msrnet_jax.inference import zoom
from msrnet_jax.parallel import get_worker_count

PredictLogits = Callable[[Sequence[Sequence[np.ndarray]]], Iterator[np.ndarray]]

MAX_WAIT_BATCHES = 6
"""A crop runs, even in a partly empty batch, once this many batches of newer images are held. This limits memory."""


class ModelInput(NamedTuple):
    """One preprocessed image."""

    views: Sequence[np.ndarray]
    zoom_image: np.ndarray | None
    """The result of `zoom.downscale_for_zoom`, or None if the image gets no zoom pass."""


@dataclass
class ModelOutput:
    """The logits of one image, which `BatchScheduler` fills in as the forward passes finish."""

    index: int
    """The position of the image in the input."""
    zoom_image: np.ndarray | None
    """Kept only until the crops are taken."""
    logits: np.ndarray | None = None
    crops: Sequence[zoom.Crop] = ()
    crop_logits: list[np.ndarray] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        """Whether the image needs no further forward pass."""
        return self.zoom_image is None and self.logits is not None and len(self.crop_logits) == len(self.crops)

    def blend_logits(self) -> np.ndarray:
        """Return the 2-D logits, blended with those of the zoom passes."""
        assert self.logits is not None
        return zoom.blend_logits(self.logits, self.crops, self.crop_logits)


class ForwardPass(NamedTuple):
    """One element of a batch: the views of an image or of a crop, and the destination of the logits."""

    views: Sequence[np.ndarray]
    output: ModelOutput


def pad_batch[Element](batch: Sequence[Element], size: int) -> list[Element]:
    """Repeat the last element of `batch` until it has `size` elements."""
    return [*batch, *[batch[-1]] * (size - len(batch))]


class BatchScheduler:
    """Runs the first passes and the zoom passes of one stream of images, in separate batches since their sizes differ.

    Crops wait until they fill a batch, unless the input has ended or `MAX_WAIT_BATCHES` have passed. The batches
    depend only on the input, never on timing.

    Args:
        predict_logits: Starts one batch, and returns an iterator that waits for its logits.
        batch_size: The number of forward passes per batch.
        zoom_views: The sizes to which each crop is resized.
        pads_batches: Whether a partial batch is padded to `batch_size`.
    """

    def __init__(
        self, predict_logits: PredictLogits, batch_size: int, zoom_views: Views, pads_batches: bool = True
    ) -> None:
        self._predict_logits = predict_logits
        self._batch_size = batch_size
        self._zoom_views = zoom_views
        self._pads_batches = pads_batches
        self._pool = ThreadPoolExecutor(get_worker_count())
        self._image_count = 0
        self._outputs: deque[ModelOutput] = deque()
        self._zoom_passes: deque[ForwardPass] = deque()
        self._running_batches: deque[tuple[Iterator[np.ndarray], list[ModelOutput]]] = deque()
        self._crop_tasks: deque[list[Future[list[ForwardPass]]]] = deque()

    def iter_outputs(self, inputs: Iterator[ModelInput]) -> Iterator[ModelOutput]:
        """Yield the complete output of each of `inputs`, in order."""
        with self._pool:
            while (passes := self._take_batch(inputs)) or self._outputs:
                if passes:
                    self._start_batch(passes)
                if len(self._running_batches) > (1 if passes else 0):
                    self._finish_batch()
                while self._outputs and self._outputs[0].is_complete:
                    yield self._outputs.popleft()

    def _take_batch(self, inputs: Iterator[ModelInput]) -> list[ForwardPass]:
        """Return a full batch of zoom passes, or else a batch of new images, or else the remaining zoom passes."""
        # The latest crops are left for the batch after this one, so that the main thread does not wait for them.
        while len(self._crop_tasks) > 1:
            self._queue_crops()
        if not self._is_zoom_batch_due():
            passes = [
                ForwardPass(views, ModelOutput(index, zoom_image))
                for index, (views, zoom_image) in enumerate(islice(inputs, self._batch_size), self._image_count)
            ]
            self._outputs.extend(output for _, output in passes)
            self._image_count += len(passes)
            if passes:
                return passes
        # After the end of the input, only the crops of running first passes can fill the batch.
        while not self._is_zoom_batch_due():
            if self._crop_tasks:
                self._queue_crops()
            elif any(output.zoom_image is not None for output in self._outputs):
                self._finish_batch()
            else:
                break
        return [self._zoom_passes.popleft() for _ in range(min(self._batch_size, len(self._zoom_passes)))]

    def _is_zoom_batch_due(self) -> bool:
        if not self._zoom_passes:
            return False
        newer_image_count = self._image_count - self._zoom_passes[0].output.index
        return len(self._zoom_passes) >= self._batch_size or newer_image_count > MAX_WAIT_BATCHES * self._batch_size

    def _start_batch(self, passes: Sequence[ForwardPass]) -> None:
        batch = [views for views, _ in passes]
        if self._pads_batches and self._image_count > 1:  # A stream of one image keeps the latency of a single pass.
            batch = pad_batch(batch, self._batch_size)
        self._running_batches.append((self._predict_logits(batch), [output for _, output in passes]))

    def _finish_batch(self) -> None:
        """Wait for the oldest running batch, and start to prepare the crops of its first passes."""
        batch_logits, outputs = self._running_batches.popleft()
        tasks = []
        for output, logits in zip(outputs, batch_logits, strict=False):
            if output.logits is not None:
                output.crop_logits.append(logits)
                continue
            output.logits = logits
            if output.zoom_image is not None:
                tasks.append(self._pool.submit(self._prepare_zoom_passes, output, logits, output.zoom_image))
        self._crop_tasks.append(tasks)

    def _prepare_zoom_passes(self, output: ModelOutput, logits: np.ndarray, image: np.ndarray) -> list[ForwardPass]:
        """Return a forward pass for each crop around the detections in `logits`."""
        output.crops = zoom.find_crops(logits, image.shape)
        output.zoom_image = None  # `is_complete` requires `crops` to be set first.
        images = (zoom.crop_and_mirror(image, crop.box) for crop in output.crops)
        return [ForwardPass(self._zoom_views.resize_image(image), output) for image in images]

    def _queue_crops(self) -> None:
        for task in self._crop_tasks.popleft():
            self._zoom_passes.extend(task.result())
