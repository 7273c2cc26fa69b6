"""The check of an export, and the loading of exported files, with NumPy functions in place of a network and a graph."""

import threading
from functools import partial

import msgspec
import numpy as np
import pytest

from msrnet_jax import ExportedPredictor, InputError, load
from msrnet_jax.config import resolve_config
from msrnet_jax.export import api
from msrnet_jax.export.verification import BATCH_SIZE, MAX_SCENE_COUNT, predict_samples
from msrnet_jax.images.postprocess import sigmoid
from msrnet_jax.images.views import resize
from msrnet_jax.inference.base_predictor import BasePredictor
from msrnet_jax.inference.calibration import postprocess_logits
from msrnet_jax.inference.export_format import HEADER_SEPARATOR
from msrnet_jax.inference.runtimes import ExportedGraph
from msrnet_jax.weights.stored import TrainedModel

CONFIG = resolve_config("scout_dinov2_nano", {"image_size": 28, "zoom_scale": 2, "model.calibration": (1.5, -1.0)})


class RedChannelPredictor(BasePredictor):
    """Predicts the logits from the red channel."""

    def __init__(self, config, *arguments, bias=0.0):
        super().__init__(config)
        self.bias = bias

    def predict_logits(self, views):
        return (view[..., 0] / np.float32(32) - 4 + self.bias for (view,) in views)

    def count_parameters(self):
        return 7

    def compute_cost(self):
        return 7, 0.5


def make_graph(config, header):
    """Return a graph that computes `RedChannelPredictor(config)`."""
    predictor = RedChannelPredictor(config)

    def run_graph(inputs):
        predictions = predictor.run(inputs[0], lambda image: image)
        logits = np.stack([resize(x.compute_raw_output(), x.image_shape) for x, _ in predictions])
        return logits, sigmoid(logits)

    return ExportedGraph(header, run_graph, "CPU")


def export_with_graph(monkeypatch, file, config, graph_overrides, precision):
    """Export `config`, with a graph that computes `config` with `graph_overrides`."""
    header = api.make_header(RedChannelPredictor(config), precision)
    graph_config = msgspec.structs.replace(config, **graph_overrides)
    monkeypatch.setattr(api, "Predictor", RedChannelPredictor)
    monkeypatch.setattr(api, "open_graph", lambda *_: make_graph(graph_config, header))
    return api.export_model(lambda *_: b"graph", TrainedModel(config, {}), file, precision)


def set_calibration(*calibration):
    return {"model": msgspec.structs.replace(CONFIG.model, calibration=calibration)}


@pytest.mark.parametrize("zoom", [False, True])
def test_correct_export_is_written(zoom, monkeypatch, tmp_path):
    config = resolve_config(CONFIG, {"zoom": zoom})
    _, accuracy = export_with_graph(monkeypatch, tmp_path / "model.onnx", config, {}, "float32")
    assert (tmp_path / "model.onnx").read_bytes() == b"graph"
    assert bool(accuracy.zoom_pass_count) == zoom


@pytest.mark.parametrize(
    ("zoom", "graph_overrides", "precision"),
    [
        (True, {"zoom": False}, "float32"),
        (True, set_calibration(1.0, 0.0), "float32"),
        (True, set_calibration(1.0, 0.0), "int8"),
        (True, set_calibration(np.nan, 0.0), "int8"),
        (False, set_calibration(1.5, -0.98), "float32"),
        (False, set_calibration(np.nan, 0.0), "float32"),
    ],
)
def test_inaccurate_export_is_not_written(zoom, graph_overrides, precision, monkeypatch, tmp_path):
    config = resolve_config(CONFIG, {"zoom": zoom})
    with pytest.raises(InputError, match="was not written"):
        export_with_graph(monkeypatch, tmp_path / "model.onnx", config, graph_overrides, precision)
    assert not any(tmp_path.iterdir())


def test_check_searches_for_detections_and_warns_without_any(caplog):
    assert len(predict_samples(RedChannelPredictor(CONFIG), [(32, 32)])) == BATCH_SIZE
    assert not caplog.text
    assert len(predict_samples(RedChannelPredictor(CONFIG, bias=-20.0), [(32, 32)])) == MAX_SCENE_COUNT
    assert "--check-images" in caplog.text


@pytest.mark.parametrize("architecture", ["scout", "external:CustomConfig"])
def test_exported_predictor_repeats_neither_zoom_nor_calibration(architecture):
    original = RedChannelPredictor(CONFIG)
    header = api.make_header(original, "int8")
    header.config["model"]["architecture"] = architecture
    predictor = ExportedPredictor(make_graph(CONFIG, header), "model.onnx", batch_size=2)
    images = np.random.default_rng(0).integers(0, 256, (3, *header.input_shapes[0], 3), np.uint8)
    np.testing.assert_allclose(list(predictor.predict_many(images)), list(original.predict_many(images)), atol=1e-6)
    assert (predictor.dtype.name, predictor.compute_cost()) == ("int8", (7, None))
    with pytest.raises(InputError, match="Load the original weights"):
        predictor.save("model.safetensors")


@pytest.mark.parametrize("as_released", [False, True])
@pytest.mark.parametrize("preset", ["msrnet_pvt_v2_nano", "atdmnet_pvt_v2_nano"])
def test_exported_predictor_keeps_family_postprocessor(preset, as_released):
    config, logits = resolve_config(preset), np.random.default_rng(0).standard_normal((4, 4), np.float32)
    predictor = ExportedPredictor(make_graph(config, api.make_header(RedChannelPredictor(config), "float32")), "model")
    postprocessors = predictor.get_postprocessor(as_released), config.model.postprocessor(as_released)
    np.testing.assert_array_equal(*(x.to_uint8(postprocess_logits(x, logits, (9, 9))) for x in postprocessors))


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("model.onnx", b"not a graph", {}, "cannot be loaded"),
        ("model.stablehlo", b"released format", {}, "has no export header"),
        ("model.stablehlo", HEADER_SEPARATOR + b'{"format_version": 1', {}, "is corrupt"),
        ("model.stablehlo", HEADER_SEPARATOR + b'{"format_version": 1}', {}, "is corrupt"),
        ("model.stablehlo", HEADER_SEPARATOR + b'{"format_version": 9}', {}, "Upgrade msrnet_jax"),
        ("model.onnx", b"", {"precision": "bfloat16"}, "precision cannot be bfloat16"),
        ("model.onnx", b"", {"overrides": {"image_size": 64}}, "image_size cannot be changed"),
    ],
)
def test_load_rejects_invalid_export(name, data, options, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        load(tmp_path / name, **options)


def test_each_core_runs_one_image_and_the_remainder_uses_all_cores(monkeypatch):
    header = api.make_header(RedChannelPredictor(CONFIG), "float32")
    graph, batch_sizes = make_graph(CONFIG, header), {"one core": [], "all cores": []}
    all_cores_busy = threading.Barrier(3, timeout=30)

    def run_graph(mode, inputs):
        batch_sizes[mode].append(len(inputs[0]))
        if mode == "one core":
            all_cores_busy.wait()
        return graph.run(inputs)

    monkeypatch.setattr("msrnet_jax.inference.exported.get_worker_count", lambda: 3)
    threaded_graph = ExportedGraph(
        header, partial(run_graph, "all cores"), "CPU", lambda: partial(run_graph, "one core")
    )
    images = list(np.random.default_rng(0).integers(0, 256, (11, 20, 30, 3), np.uint8))
    actual = list(ExportedPredictor(threaded_graph, "model.onnx").predict_many(images))
    assert batch_sizes == {"one core": [1] * 9, "all cores": [2]}
    np.testing.assert_array_equal(actual, list(ExportedPredictor(graph, "model.onnx").predict_many(images)))
