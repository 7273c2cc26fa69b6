"""Input worker processes: their batches, errors, isolation and cleanup."""

import multiprocessing
import os
import pickle
import shutil
import sys
import threading
import time
from contextlib import closing
from importlib import import_module
from itertools import islice
from pathlib import Path

import jax
import numpy as np
import pytest

from msrnet_jax.config.presets import AUGMENTATIONS
from msrnet_jax.data import workers
from msrnet_jax.data.pickling import pickle_with_user_code
from msrnet_jax.data.pipeline import make_batch_iterator
from msrnet_jax.data.splits import open_splits
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.datasets.prepared import prepare_datasets
from msrnet_jax.errors import InputError
from msrnet_jax.images.views import Views

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="workers require Linux")]

VIEWS = Views(((64, 128), (32, 64), (47, 95)), main=1)
FAMILIES = ["msrnet", "atdmnet", "scout"]


@pytest.fixture(autouse=True)
def assert_no_worker_remains():
    """Fail if a test leaves a worker process."""
    yield
    assert multiprocessing.active_children() == []


@pytest.fixture(scope="module")
def examples(train_dataset):
    return open_splits([train_dataset], DataOptions()).training


def open_iterator(examples, augment, worker_count, steps=range(9), host_shard=(0, 1)):
    iterator = make_batch_iterator(examples, VIEWS, augment, 4, 0, steps, host_shard, worker_count)
    assert isinstance(iterator, workers.WorkerIterator) == bool(worker_count)
    return closing(iterator)


def read_batches(*arguments, **options):
    with open_iterator(*arguments, **options) as iterator:
        return list(iterator)


def assert_same_batches(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for actual_array, expected_array in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


def augment_with_every_family(image, mask, rng):
    return AUGMENTATIONS[rng.choice(FAMILIES)]()(image, mask, rng)


@pytest.mark.parametrize(("worker_count", "steps", "host_shard"), [(1, range(9), (0, 1)), (2, range(2, 9), (1, 2))])
def test_workers_yield_same_batches_as_threads(examples, worker_count, steps, host_shard):
    actual = read_batches(examples, augment_with_every_family, worker_count, steps, host_shard)
    assert len(actual) == len(steps)
    assert_same_batches(actual, read_batches(examples, augment_with_every_family, 0, steps, host_shard))


def test_workers_read_prepared_data(examples, tmp_path):
    pytest.importorskip("tensorflow_datasets")
    prepare_datasets({"scenes": examples}, tmp_path)
    prepared_examples = open_splits([tmp_path], DataOptions()).training
    augment = AUGMENTATIONS["msrnet"]()
    assert_same_batches(read_batches(prepared_examples, augment, 1), read_batches(examples, augment, 0))


def test_worker_memory_is_bounded_anonymous_and_free_of_jax(examples):
    with open_iterator(examples, augment_with_every_family, 1, range(1000)) as iterator:
        for _ in islice(iterator, 40):
            pass
        (worker,) = multiprocessing.active_children()
        mappings = Path(f"/proc/{worker.pid}/maps").read_text().splitlines()
    assert 1 <= sum("msrnet_jax-batches" in line for line in mappings) <= workers.BATCHES_PER_WORKER + 1
    assert [line for line in mappings if "/dev/shm/" in line and not line.endswith("(deleted)")] == []
    assert not any("jaxlib" in line for line in mappings)
    assert worker.exitcode == 0


def test_augmentation_that_uses_jax_sees_no_accelerator(examples, monkeypatch):
    def report_devices(image, mask, rng):
        raise InputError(f"{jax.config.jax_platforms} {jax.devices()[0].platform} {os.environ['CUDA_VISIBLE_DEVICES']}")

    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(InputError, match=r"^cpu cpu $"):
        read_batches(examples, report_devices, 1)


@pytest.mark.parametrize("fault", ["changed_file", "invalid_augmentation"])
def test_input_error_arrives_at_same_step_as_with_threads(fault, train_dataset, tmp_path):
    examples = open_splits([shutil.copytree(train_dataset, tmp_path / "data")], DataOptions()).training
    with open_iterator(examples, AUGMENTATIONS["none"](), 0, range(3)) as iterator:
        images = [image.tobytes() for batch in iterator for image in batch.views[1]]
    # Only the tenth sample, which is in the third batch, fails.
    (example,) = (example for example in examples if VIEWS.resize_image(example.read_image())[1].tobytes() == images[9])
    invalid_image = example.read_image()
    if fault == "changed_file":
        example.pair.image.write_bytes(b"changed")

    def augment(image, mask, rng):
        return image / 255 if np.array_equal(image, invalid_image) else image, mask

    messages = []
    for worker_count in (0, 2):
        with open_iterator(examples, augment, worker_count) as iterator:
            assert len(list(islice(iterator, 2))) == 2
            with pytest.raises(InputError) as error:
                next(iterator)
        messages.append(error.value.args)
    assert messages[0] == messages[1]
    assert ("has changed" if fault == "changed_file" else "must return a uint8 image") in messages[1][0]


def raise_unpicklable_error(*_):
    raise ValueError("no lock", threading.Lock())


@pytest.mark.parametrize(
    ("augment", "error_type", "message"),
    [
        pytest.param(lambda *_: 1 / 0, ZeroDivisionError, r"(?s)In an input worker.*<lambda>", id="bug"),
        pytest.param(raise_unpicklable_error, RuntimeError, "ValueError.*no lock", id="unpicklable"),
        pytest.param(lambda *_: sys.exit(0), SystemExit, "0", id="exit", marks=pytest.mark.sweep),
        pytest.param(lambda *_: os._exit(3), workers.WorkerDiedError, "died with exit code 3", id="crash"),
    ],
)
def test_failing_augmentation_raises_instead_of_hanging(examples, augment, error_type, message):
    with pytest.raises(error_type, match=message):
        read_batches(examples, augment, 1)


def test_close_kills_a_hanging_worker(examples, monkeypatch):
    monkeypatch.setattr(workers, "CLOSE_TIMEOUT_SECONDS", 1)
    with open_iterator(examples, lambda *_: time.sleep(1000), 1) as iterator:
        (worker,) = multiprocessing.active_children()
    assert not worker.is_alive()
    with pytest.raises(ValueError, match="closed"):
        next(iterator)


class UnloadableObject:
    def __reduce__(self):
        return int, ("unloadable",)


@pytest.mark.parametrize("state", [threading.Lock(), UnloadableObject()], ids=["unpicklable", "unloadable"])
def test_threads_replace_workers_that_cannot_start(examples, state, caplog):
    def augment(image, mask, rng, state=state):
        return image, mask

    with closing(make_batch_iterator(examples, VIEWS, augment, 4, 0, range(9), worker_count=1)) as iterator:
        assert_same_batches(list(iterator), read_batches(examples, augment, 0))
    assert "worker processes could not start" in caplog.text


def test_user_module_is_pickled_with_its_current_globals(tmp_path, monkeypatch):
    (tmp_path / "user_module.py").write_text("OFFSET = 1\ndef add_offset(x): return x + OFFSET\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        module = import_module("user_module")
    module.OFFSET = 5
    pickled_function = pickle_with_user_code(module.add_offset)
    del sys.modules["user_module"]
    assert pickle.loads(pickled_function)(1) == 6
