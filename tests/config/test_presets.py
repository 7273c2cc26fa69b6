"""Tests that run over every preset and every file in configs/."""

import json
import math
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import ROOT
from msrnet_jax.config import PRESETS, resolve_config
from msrnet_jax.config.build import get_abstract_model, get_model_layout
from msrnet_jax.data.batch import Batch
from msrnet_jax.distributed import sharding
from msrnet_jax.training.compiled import get_abstract_state, make_trainer
from msrnet_jax.training.recipe import make_hyperparams
from reference import AUTHORS_PRESETS, get_reference_path

CONFIG_FILE_VARIANTS = [
    f"{path.relative_to(ROOT)}:{variant}" if variant else str(path.relative_to(ROOT))
    for path in sorted((ROOT / "configs").glob("*.py"))
    for variant in runpy.run_path(str(path)).get("VARIANTS", [""])
]
NON_SWEEP_SOURCES = {
    "zoomnext_pvt_v2_nano",
    "scout_dinov2_nano",
    "configs/atdmnet_ablations.py:agents_8",
    "configs/own_backbone.py",
}


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(x, marks=pytest.mark.slow if x in NON_SWEEP_SOURCES else pytest.mark.sweep)
        for x in [*PRESETS, *CONFIG_FILE_VARIANTS]
    ],
)
def test_training_step_traces_in_bfloat16_and_preserves_state_shapes(source, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = resolve_config(source, {"precision": "bfloat16"}).pin_shapes()
    batch_size = config.train.batch_size
    trainer = make_trainer(config, sharding.make_mesh())
    state = get_abstract_state(trainer)
    views = tuple(jax.ShapeDtypeStruct((batch_size, *shape, 3), jnp.uint8) for shape in config.views.shapes)
    target = jax.ShapeDtypeStruct((batch_size, config.image_size, config.image_size, 1), jnp.float32)

    next_state, metrics = jax.eval_shape(trainer.step, state, Batch(views, target), make_hyperparams(config, 4040))

    def get_shapes_and_dtypes(tree):
        return jax.tree.map(lambda x: (x.shape, x.dtype), tree)

    assert get_shapes_and_dtypes(next_state) == get_shapes_and_dtypes(state)
    assert metrics["loss"].shape == ()
    assert metrics["loss"].dtype == jnp.float32
    layout = get_model_layout(config.model)
    keys = [key for name in trainer.model.shapes for key in layout.get_pytorch_keys(name)]
    assert len(set(keys)) == len(keys)


# The published counts include parameters that the authors' code creates but never uses for images.
VIDEO_BLOCK_PARAMS = 20
EFFICIENTNET_HEAD_PARAMS = {"b1": 1280 * 320 + 2 * 1280, "b4": 1792 * 448 + 2 * 1792}


@pytest.mark.parametrize(
    ("preset", "published_count", "unused_count"),
    [
        ("msrnet_pvt_v2_b0", 6_560_349, 4 * VIDEO_BLOCK_PARAMS),
        ("msrnet_pvt_v2_b1", 16_826_813, 4 * VIDEO_BLOCK_PARAMS),
        ("msrnet_pvt_v2_b2", 28_180_669, 4 * VIDEO_BLOCK_PARAMS),
        ("msrnet_pvt_v2_b3", 48_056_509, 4 * VIDEO_BLOCK_PARAMS),
        ("msrnet_pvt_v2_b4", 65_373_885, 4 * VIDEO_BLOCK_PARAMS),
        ("msrnet_pvt_v2_b5", 84_773_821, 4 * VIDEO_BLOCK_PARAMS),
        ("msrnet_resnet50", 28_458_084, 5 * VIDEO_BLOCK_PARAMS),
        ("msrnet_efficientnet_b1", 10_283_588, 5 * VIDEO_BLOCK_PARAMS + EFFICIENTNET_HEAD_PARAMS["b1"]),
        ("msrnet_efficientnet_b4", 21_381_484, 5 * VIDEO_BLOCK_PARAMS + EFFICIENTNET_HEAD_PARAMS["b4"]),
        ("atdmnet_res2net50", 29_829_000, 0),
        ("atdmnet_resnet50", 29_667_680, 0),
        ("atdmnet_pvt_v2_b4", 62_805_984, 0),
        ("atdmnet_released_res2net50", 29_602_444, 0),
    ],
)
@pytest.mark.slow
def test_parameter_count_matches_pytorch_model(preset, published_count, unused_count):
    abstract = get_abstract_model(PRESETS[preset].model)
    assert sum(math.prod(abstract.shapes[name]) for name in abstract.parameters) == published_count - unused_count


@pytest.mark.slow
@pytest.mark.parametrize("preset", AUTHORS_PRESETS)
def test_layout_covers_every_key_of_released_checkpoint(preset):
    keys = json.loads(get_reference_path(f"reference/keys/{preset}.json").read_text())
    tensors = {key: np.broadcast_to(0.0, entry["shape"]) for key, entry in keys.items()}
    model = PRESETS[preset].model
    assert str(get_model_layout(model).find_mismatch(get_abstract_model(model).shapes, tensors)) == ""
