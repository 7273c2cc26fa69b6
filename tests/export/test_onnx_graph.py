"""The hand-written parts of the ONNX graph, without a network: the zoom passes and the quantized matmul."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from onnxscript import GraphBuilder

from msrnet_jax import InputError
from msrnet_jax.export import onnx_zoom
from msrnet_jax.export.onnx_builder import OPSET_VERSIONS, add_constant
from msrnet_jax.export.quantization import quantize_linear_layers
from msrnet_jax.images.views import Views
from zoom_cases import (
    IMAGE_SHAPE,
    LOGITS_SHAPE,
    ZOOM_VIEWS,
    compute_expected_blend,
    find_expected_boxes,
    make_image,
    make_logits_cases,
)


def build_model(add_nodes, shape, precision="float32"):
    """Return a model with the float32 input `x`, whose output is `add_nodes(op, x)`."""
    builder = GraphBuilder(ir.Graph([], [], nodes=[], opset_imports={"": OPSET_VERSIONS[precision]}, name="test"))
    builder.add_output(add_nodes(builder.op, builder.input("x", ir.DataType.FLOAT, shape)), "y")
    return ir.Model(builder.graph, ir_version=10)


def compile_model(model):
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    return lambda x: session.run(None, {"x": x})[0]


def test_crops_equal_host_crops():
    model = build_model(lambda op, x: onnx_zoom.find_crops(op, x, LOGITS_SHAPE, IMAGE_SHAPE), LOGITS_SHAPE)
    find_crops = compile_model(model)
    for logits in make_logits_cases():
        assert find_crops(logits).tolist() == find_expected_boxes(logits)


def test_blend_matches_host():
    image = make_image()

    def compute_crop_logits(op, crop):
        (view,) = onnx_zoom.resize_to_views(op, crop, ZOOM_VIEWS)
        return op.Div(op.Cast(op.Gather(op.Squeeze(view, [0]), 0, axis=2), to=ir.DataType.FLOAT), 255.0)

    def add_nodes(op, logits):
        shapes = IMAGE_SHAPE, LOGITS_SHAPE, ZOOM_VIEWS.shapes[0]
        return onnx_zoom.apply_zoom_passes(op, add_constant(op, image[None]), logits, shapes, compute_crop_logits)

    blend = compile_model(build_model(add_nodes, LOGITS_SHAPE))
    for logits in make_logits_cases():
        np.testing.assert_allclose(blend(logits), compute_expected_blend(logits, image), atol=5e-3)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("shape", [(17, 140), (40, 30), (125, 30), (125, 105)])
def test_views_match_host_resizing(shape, antialias):
    images, views = np.stack([make_image(), make_image()[::-1]]), Views((shape,), antialias)

    def add_nodes(op, x):
        return onnx_zoom.resize_to_views(op, op.Cast(x, to=ir.DataType.UINT8), views)[0]

    actual = compile_model(build_model(add_nodes, images.shape))(images.astype(np.float32))
    assert np.abs(actual.astype(int) - [views.resize_image(image)[0] for image in images]).max() <= 1


def test_quantized_matmul_is_accurate_for_every_token_beside_an_outlier():
    rng = np.random.default_rng(0)
    matrix, tokens = rng.standard_normal((64, 32), np.float32), rng.standard_normal((2, 5, 64), np.float32)
    tokens[0, 0] *= 1000
    tokens[0, 1] = matrix[:, 0] = 0
    model = build_model(lambda op, x: op.MatMul(x, op.initializer(ir.tensor(matrix), "weight")), tokens.shape, "int8")
    quantize_linear_layers(model)
    expected = tokens @ matrix
    errors = np.linalg.norm(compile_model(model)(tokens) - expected, axis=-1)
    assert (errors <= 0.03 * np.linalg.norm(expected, axis=-1)).all()


@pytest.mark.parametrize("row_count", [64, 65])
def test_largest_activations_do_not_saturate(row_count):
    matrix = np.random.default_rng(0).choice(np.float32([-1, 0, 1]), (row_count, 32))
    model = build_model(lambda op, x: op.MatMul(x, op.initializer(ir.tensor(matrix), "weight")), [1, row_count], "int8")
    quantize_linear_layers(model)
    tokens = np.ones((1, row_count), np.float32)
    np.testing.assert_allclose(compile_model(model)(tokens), tokens @ matrix, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("shape", [["batch", 5, 64], [1, 5, 64], [5, 64]])
def test_onnxruntime_runs_quantized_matmul_in_integers(shape, tmp_path):
    matrix = np.ones((64, 32), np.float32)
    model = build_model(lambda op, x: op.MatMul(x, op.initializer(ir.tensor(matrix), "weight")), shape, "int8")
    quantize_linear_layers(model)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    operators = [node.op_type for node in ir.load(options.optimized_model_filepath).graph]
    assert [name for name in operators if "MatMul" in name] == ["MatMulIntegerToFloat"]


def test_quantization_rejects_model_without_linear_layers():
    with pytest.raises(InputError, match="this model has none"):
        quantize_linear_layers(build_model(lambda op, x: op.MatMul(x, x), (4, 4)))
