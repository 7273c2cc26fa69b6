"""The batching of first passes, zoom passes and tiles, with a mock device that records its batches."""

import threading
import weakref
from itertools import count, islice

import numpy as np
import pytest

from msrnet_jax import parallel
from msrnet_jax.config import resolve_config
from msrnet_jax.errors import InputError
from msrnet_jax.inference import pipeline, zoom
from msrnet_jax.inference.pipeline import Pipeline
from msrnet_jax.inference.scheduler import MAX_WAIT_BATCHES, BatchScheduler, ModelInput

BATCH_SIZE = 4
ZOOM_INTERVALS = [1, 2, 7, 1000]
TIMEOUT_SECONDS = 30


class RecordingPipeline(Pipeline):
    """Classifies bright pixels as foreground. A batch is in flight from its start until its logits are read."""

    def __init__(self, batch_size=BATCH_SIZE, **overrides):
        super().__init__(resolve_config("scout_dinov2_nano", {"image_size": 28, **overrides}))
        self.batch_size = batch_size
        self.batch_sizes = []
        self.unpadded_sizes = []
        self.in_flight_count = 0
        self.in_flight_counts_at_start = []

    def predict_logits(self, views):
        self.batch_sizes.append(len(views))
        self.unpadded_sizes.append(len(set(map(id, views))))
        self.in_flight_counts_at_start.append(self.in_flight_count)
        self.in_flight_count += 1

        def iter_logits():
            self.in_flight_count -= 1
            yield from ((view[..., 0] - np.float32(128)) / 16 for (view,) in views)

        return iter_logits()

    def predict_all(self, images, **options):
        results = self.run(range(len(images)), images.__getitem__, **options)
        return [(index, prediction.compute_probabilities()) for prediction, index in results]


def make_image(index, zoom_interval=1):
    """Return a dark random image, which has a bright object if `index` is a multiple of `zoom_interval`."""
    image = np.random.default_rng(index).integers(90, size=(60 + index % 5, 70, 3), dtype=np.uint8)
    if index % zoom_interval == 0:
        image[10:30, 5 + index % 30 : 25 + index % 30] += 160
    return image


@pytest.mark.parametrize("zoom_interval", ZOOM_INTERVALS)
def test_zoom_passes_fill_batches_and_keep_device_busy(zoom_interval):
    images = [make_image(index, zoom_interval) for index in range(61)]
    model = RecordingPipeline()
    model.predict_all(images)
    assert sum(model.unpadded_sizes) == len(images) + len(images[::zoom_interval])
    assert set(model.batch_sizes) == {BATCH_SIZE}
    # Only the last batch of each kind is partly empty, unless crops are so rare that too many images would wait.
    partial_count = sum(size < BATCH_SIZE for size in model.unpadded_sizes)
    assert partial_count <= (2 if zoom_interval != 7 else 4)
    assert set(model.in_flight_counts_at_start[1:-2]) == {1}


@pytest.mark.parametrize("tile", [None, 40])
@pytest.mark.parametrize("zoom_interval", [1, 3])
@pytest.mark.parametrize("batch_size", [1, BATCH_SIZE])
def test_results_are_ordered_and_equal_to_those_of_single_images(batch_size, zoom_interval, tile):
    images = [make_image(index, zoom_interval) for index in range(23)]
    single_model = RecordingPipeline(batch_size=1)
    expected = [(index, single_model.predict_all([image], tile=tile)[0][1]) for index, image in enumerate(images)]
    images[5] = None  # An unreadable image is skipped.
    del expected[5]
    np.testing.assert_equal(RecordingPipeline(batch_size).predict_all(images, tile=tile), expected)


def test_next_batch_starts_while_crops_are_prepared(monkeypatch):
    model = RecordingPipeline()
    third_batch_started = threading.Event()
    predict_logits, crop_and_mirror = model.predict_logits, zoom.crop_and_mirror

    def start_batch(views):
        if len(model.batch_sizes) == 2:
            third_batch_started.set()
        return predict_logits(views)

    def wait_and_crop(image, box):
        assert third_batch_started.wait(TIMEOUT_SECONDS)
        return crop_and_mirror(image, box)

    monkeypatch.setattr(model, "predict_logits", start_batch)
    monkeypatch.setattr(zoom, "crop_and_mirror", wait_and_crop)
    model.predict_all([make_image(index) for index in range(4 * BATCH_SIZE)])
    assert model.unpadded_sizes == [BATCH_SIZE] * 8


@pytest.mark.parametrize("zoom_interval", ZOOM_INTERVALS)
def test_scheduler_holds_limited_number_of_batches(zoom_interval):
    model = RecordingPipeline()
    read_indices = []

    def iter_inputs():
        for index in count():
            read_indices.append(index)
            image = make_image(index, zoom_interval)
            yield ModelInput(model.views.resize_image(image), image)

    outputs = BatchScheduler(model.predict_logits, BATCH_SIZE, model.views).iter_outputs(iter_inputs())
    for index, output in enumerate(islice(outputs, 100)):
        assert len(read_indices) - index <= (MAX_WAIT_BATCHES + 2) * BATCH_SIZE
        assert output.zoom_image is None
        assert len(output.crop_logits) == (index % zoom_interval == 0)


@pytest.mark.parametrize(("image_count", "expected"), [(0, []), (1, [1, 1]), (2, [4, 4]), (5, [4, 4, 4, 4])])
def test_only_single_image_is_not_padded(image_count, expected):
    model = RecordingPipeline()
    assert len(model.predict_all([make_image(index) for index in range(image_count)])) == image_count
    assert model.batch_sizes == expected


def test_each_batch_has_one_size_when_zoom_passes_are_larger(monkeypatch):
    model = RecordingPipeline(zoom_scale=2)
    predict_logits, sizes = model.predict_logits, []

    def start_batch(views):
        (size,) = {view.shape[0] for (view,) in views}
        sizes.append(size)
        return predict_logits(views)

    monkeypatch.setattr(model, "predict_logits", start_batch)
    model.predict_all([make_image(index) for index in range(3 * BATCH_SIZE)])
    assert sorted(sizes) == [28] * 3 + [56] * 3


def test_tiles_of_consecutive_images_share_batches():
    model = RecordingPipeline(zoom=False)
    model.predict_all([make_image(0)] * 10, tile=40)  # Each image has six tiles.
    assert model.unpadded_sizes == [BATCH_SIZE] * 15
    assert set(model.in_flight_counts_at_start[1:]) == {1}


def test_tiling_holds_few_large_images(monkeypatch):
    for module in (parallel, pipeline):
        monkeypatch.setattr(module, "MAX_PIXELS_IN_FLIGHT", 60 * 70)
    monkeypatch.setattr(pipeline, "MIN_TILED_IMAGE_PIXELS", 1)
    images = weakref.WeakValueDictionary()
    live_counts = []

    def read_image(index):
        images[index] = image = make_image(index)
        live_counts.append(len(images))
        return image

    assert len(list(RecordingPipeline(zoom=False).run(range(30), read_image, tile=32))) == 30
    assert max(live_counts) <= 4


def test_error_in_crop_preparation_is_raised(monkeypatch):
    def raise_error(image, box):
        raise InputError("The crop failed.")

    monkeypatch.setattr(zoom, "crop_and_mirror", raise_error)
    with pytest.raises(InputError, match="The crop failed"):
        RecordingPipeline().predict_all([make_image(index) for index in range(20)])
