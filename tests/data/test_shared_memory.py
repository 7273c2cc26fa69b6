"""The reuse of shared memory between batches."""

import gc
import sys
from contextlib import closing

import jax
import numpy as np
import pytest

from msrnet_jax.data.batch import Batch
from msrnet_jax.data.shared_memory import BatchLayout, BatchPool, create_memory_file
from msrnet_jax.images.views import Views

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory files exist only on Linux")


@pytest.fixture
def pool():
    with closing(BatchPool(create_memory_file("test"), BatchLayout(Views(((5, 7),)), 2))) as pool:
        yield pool


def write_constant_batch(pool, value):
    sample = Batch((np.full((5, 7, 3), value, np.uint8),), np.full((5, 7, 1), value, np.float32))
    return pool.write_batch([sample] * 2)


def test_slot_is_reused_only_after_its_last_view_is_dropped(pool):
    assert [write_constant_batch(pool, value) for value in (1, 2)] == [0, 1]
    view = pool.read_batch(0).views[0][1, ::2]
    assert write_constant_batch(pool, 3) == 2
    assert (view == 1).all()
    del view
    assert write_constant_batch(pool, 4) == 0


def test_slot_is_not_overwritten_while_jax_aliases_it(pool):
    batch = pool.read_batch(write_constant_batch(pool, 1))
    target = jax.device_put(batch.target, jax.devices("cpu")[0])
    assert target.unsafe_buffer_pointer() == batch.target.ctypes.data
    del batch
    gc.collect()
    write_constant_batch(pool, 2)
    assert (np.array(target) == 1).all()
