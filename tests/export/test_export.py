"""Export of full models to ONNX and StableHLO."""

import re

import numpy as np
import onnx
import pytest
from PIL import Image

from helpers import ROOT, list_imported_modules
from msrnet_jax import evaluate, load
from msrnet_jax.config import resolve_config
from msrnet_jax.images.decode import read_image
from reference import get_reference_path
from seeded_models import write_seeded_model

ZOOM_OVERRIDES = {"image_size": 56, "zoom_scale": 1.25, "model.calibration": (1.5, -0.5)}
SWEEP_MODELS = {
    "msrnet": ("msrnet_pvt_v2_nano", {}),
    "zoomnext": ("zoomnext_efficientnet_b1", {}),
    "atdmnet-res2net": ("atdmnet_released_res2net50", {}),
    "atdmnet-swin": ("atdmnet_swin_tiny", {}),
    "scout-zoom": ("scout_dinov2_nano", ZOOM_OVERRIDES),
    "scout-no-zoom": ("scout_dinov2_nano", ZOOM_OVERRIDES | {"zoom": False}),
}


@pytest.mark.parametrize("suffix", ["onnx", "stablehlo"])
@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        pytest.param("atdmnet_pvt_v2_nano", {}, id="atdmnet", marks=pytest.mark.slow),
        *(pytest.param(*model, id=name, marks=pytest.mark.sweep) for name, model in SWEEP_MODELS.items()),
    ],
)
def test_export_is_verified_and_self_contained(preset, overrides, suffix, run_cli, tmp_path):
    weights = write_seeded_model(tmp_path, preset, {"image_size": 96, "model.width": 16} | overrides)
    output_file = tmp_path / "out" / f"model.{suffix}"
    result = run_cli("export", "--weights", weights, "--out", output_file)
    assert result.code == 0, result.err
    max_error = float(re.search(r"\d\.\de[-+]\d+", result.out.splitlines()[-1])[0])
    assert max_error < 1e-3
    assert bool(re.search(r"zoom passes: [1-9]", result.out)) == (overrides == ZOOM_OVERRIDES)
    assert list(output_file.parent.iterdir()) == [output_file]
    assert str(ROOT).encode() not in output_file.read_bytes()


@pytest.mark.sweep
@pytest.mark.parametrize("suffix", ["onnx", "stablehlo"])
def test_model_with_several_views_exports_with_zoom_passes(suffix, run_cli, tmp_path):
    overrides = {"image_size": (64, 96), "model.width": 16, "model.scales": (1, 1.5), "zoom": True}
    weights = write_seeded_model(tmp_path, "msrnet_pvt_v2_nano", overrides)
    result = run_cli("export", "--weights", weights, "--out", tmp_path / f"model.{suffix}")
    assert "RGB, (batch, 256, 384, 3). " in result.out, result.err
    assert re.search(r"zoom passes: [1-9]", result.out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out=model.bin"], "must end in .onnx or .stablehlo"),
        (["--out=model.stablehlo", "--precision=int8"], "int8 requires an .onnx file"),
        (["--out=model.onnx", "--check-images", *[__file__] * 65], "at most 64 files"),
    ],
)
def test_invalid_options_are_rejected(arguments, message, run_failing_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in run_failing_cli("export", "--weights=camo_small", *arguments)
    assert not any(tmp_path.iterdir())


@pytest.mark.sweep
def test_int8_export_stores_weights_once_and_runs_in_commands(run_cli, val_dataset, tmp_path):
    weights = write_seeded_model(tmp_path, "scout_dinov2_nano", ZOOM_OVERRIDES | {"model.width": 16})
    file, images = tmp_path / "model.onnx", sorted((val_dataset / "images").iterdir())
    result = run_cli("export", "--weights", weights, "--out", file, "--precision=int8", "--check-images", *images)
    assert f"On {len(images)} images" in result.out, result.err
    onnx.checker.check_model(file)
    matrices = [x for x in onnx.load(file).graph.initializer if x.data_type == onnx.TensorProto.INT8]
    assert len(matrices) == 6 * len(load(weights).module.backbone.blocks) + 2

    command = ["-m", "msrnet_jax", "predict", f"--weights={file}", f"--out={tmp_path / 'maps'}", *map(str, images)]
    assert not {"jax", "torch"} & set(list_imported_modules(*command))
    assert len(list((tmp_path / "maps").glob("*.png"))) == len(images)
    (actual,), (expected,) = (evaluate(source, val_dataset).values() for source in (file, weights))
    assert actual["precision"] == "int8"
    assert actual["s_measure"] == pytest.approx(expected["s_measure"], abs=0.003)


@pytest.mark.sweep
@pytest.mark.parametrize("preset", ["atdmnet_pvt_v2_nano", "atdmnet_dinov2_nano"])
def test_other_transformers_export_in_int8(preset, run_cli, tmp_path):
    weights = write_seeded_model(tmp_path, preset, {"image_size": 96, "model.width": 16})
    result = run_cli("export", "--weights", weights, "--out", tmp_path / "model.onnx", "--precision=int8")
    assert result.code == 0, result.err


@pytest.mark.sweep
def test_onnxruntime_matches_predict_on_trained_checkpoint(run_cli, tmp_path, monkeypatch):
    checkpoint = get_reference_path("reference/trained/state_final.pth")
    weights_options = ["--weights", checkpoint, "--config=msrnet_pvt_v2_b0", "--config.image_size=64"]
    image_files = sorted(get_reference_path("data/CAMO/Test/Image").iterdir())[:3]
    assert run_cli("export", *weights_options, "--out", tmp_path / "model.onnx").code == 0
    assert run_cli("predict", *weights_options, *image_files, "--out", tmp_path).code == 0
    expected_predictions = [np.asarray(Image.open(tmp_path / f"{file.stem}.png"), int) for file in image_files]

    # Batch size 1, with the example code in the manual.
    monkeypatch.chdir(tmp_path)
    example_code = re.search(r"```python\n(import cv2.*?)```", (ROOT / "docs/weights.md").read_text(), re.DOTALL)[1]
    example_input = tmp_path / re.search(r'imread\("(.*?)"', example_code)[1]
    example_output = tmp_path / re.search(r'imwrite\("(.*?)"', example_code)[1]
    example_input.parent.mkdir(parents=True, exist_ok=True)
    example_input.write_bytes(image_files[0].read_bytes())
    namespace = {}
    exec(example_code, namespace)
    assert np.abs(np.asarray(Image.open(example_output)) - expected_predictions[0]).max() <= 1

    # Batch size 3.
    config = resolve_config("msrnet_pvt_v2_b0", {"image_size": 64})
    views = zip(*(config.views.resize_image(read_image(file)) for file in image_files), strict=True)
    inputs = {f"image_{index}": np.stack(view) for index, view in enumerate(views)}
    (batch_probabilities,) = namespace["session"].run(["probabilities"], inputs)
    postprocessor = config.model.postprocessor()
    for probabilities, expected in zip(batch_probabilities, expected_predictions, strict=True):
        actual = postprocessor.to_uint8(postprocessor.compute_probabilities(probabilities, expected.shape))
        assert np.abs(actual - expected).max() <= 1
