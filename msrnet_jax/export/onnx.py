"""ONNX export: the network from the PyTorch reference model, with the zoom passes and the calibration around it."""

import json
import warnings
from collections.abc import Sequence

from msrnet_jax.config import Config
from msrnet_jax.errors import check_extra_installed
from msrnet_jax.images.views import Views
from msrnet_jax.inference.calibration import infer_calibration
from msrnet_jax.inference.export_format import HEADER_KEY, ExportHeader
from msrnet_jax.models.backbones import dinov2
from msrnet_jax.testing import make_sample_batch
from msrnet_jax.weights.stored import METADATA_KEY, TrainedModel

check_extra_installed("onnx", "Exporting to ONNX", "torch", "timm", "onnxscript", "onnxruntime")

import onnx_ir as ir  # noqa: E402
import torch  # noqa: E402
from onnx_ir.passes import common as passes  # noqa: E402
from onnxscript import GraphBuilder, OpBuilder  # noqa: E402

from msrnet_jax.export import onnx_zoom  # noqa: E402
from msrnet_jax.export.fusion import fuse_layers  # noqa: E402
from msrnet_jax.export.onnx_builder import OPSET_VERSIONS, add_loop, inline_graph  # noqa: E402
from msrnet_jax.export.quantization import quantize_linear_layers  # noqa: E402
from msrnet_jax.pytorch.reference_model import ReferenceModel  # noqa: E402


class ExportedModule(torch.nn.Module):
    """One forward pass: uint8 NHWC views in, logits of shape (batch, height, width) out."""

    def __init__(self, model: ReferenceModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        return self.model.compute_logits(views)[0][:, 0]


def serialize_onnx(model: TrainedModel, header: ExportHeader) -> bytes:
    """Return the ONNX file of `model`, with the inputs and the precision in `header` and a dynamic batch size."""
    config, module = model.config, ExportedModule(ReferenceModel(*model)).eval()
    if header.precision == "int8" and config.model.backbone in dinov2.VARIANTS:
        fuse_layers(module.model.network)
    first_pass = _export_network(module, config.views, header.precision, is_batched=True)
    graph = ir.Graph([], [], nodes=[], opset_imports=first_pass.opset_imports, name=config.name)
    builder = GraphBuilder(graph)
    op = builder.op
    inputs = [
        builder.input(f"image_{index}", ir.DataType.UINT8, ["batch", *shape, 3])
        for index, shape in enumerate(header.input_shapes)
    ]
    if config.zoom:
        zoom_pass = _export_network(module, config.zoom_views, header.precision, is_batched=False)
        output_shape = list(header.input_shapes[0])
        outputs = _add_zoom_prediction(op, config, inputs[0], output_shape, first_pass.graph, zoom_pass.graph)
    else:
        output_shape = _get_logits_shape(first_pass.graph)
        logits = _calibrate_logits(op, config, inline_graph(op, "first_pass", first_pass.graph, inputs))
        outputs = [logits, op.Sigmoid(logits)]
    for name, value in zip(("logits", "probabilities"), outputs, strict=True):
        value.shape = ir.Shape(["batch", *output_shape])
        builder.add_output(value, name)

    metadata = {METADATA_KEY: json.dumps(header.config), HEADER_KEY: header.encode().decode()}
    onnx_model = ir.Model(graph, ir_version=first_pass.ir_version, producer_name=METADATA_KEY, metadata_props=metadata)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.DeduplicateHashedInitializersPass(),  # Both passes then read one copy of the weights.
        passes.NameFixPass(),
        passes.ClearMetadataAndDocStringPass(),  # Node metadata contains stack traces with local paths.
    )(onnx_model)
    return ir.to_proto(onnx_model).SerializeToString()


def _export_network(module: ExportedModule, views: Views, precision: str, is_batched: bool) -> ir.Model:
    """Return one forward pass on `views`. The batch size is dynamic if `is_batched`, and otherwise 1."""
    # The tracer would treat a batch size of 1 as a constant.
    example_views = module.model.to_tensors(make_sample_batch([], views, 2 if is_batched else 1).views)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            module,
            (example_views,),
            dynamic_shapes=([{0: "batch"}] * len(example_views),) if is_batched else None,
            opset_version=OPSET_VERSIONS[precision],
            verbose=False,
        )
    assert program is not None
    if precision == "int8":
        quantize_linear_layers(program.model)
        passes.CommonSubexpressionEliminationPass()(program.model)  # Layers with one input then quantize it once.
    return passes.LiftConstantsToInitializersPass()(program.model).model


def _add_zoom_prediction(
    op: OpBuilder, config: Config, images: ir.Value, image_shape: list[int], first_pass: ir.Graph, zoom_pass: ir.Graph
) -> Sequence[ir.Value]:
    """Add the nodes of `traced.predict_images`, and return the logits and the probabilities."""
    shapes = image_shape, _get_logits_shape(first_pass), _get_logits_shape(zoom_pass)
    first_logits = inline_graph(op, "first_pass", first_pass, onnx_zoom.resize_to_views(op, images, config.views))

    def compute_crop_logits(op: OpBuilder, crop: ir.Value) -> ir.Value:
        views = [onnx_zoom.mirror_axis(op, view, 2) for view in onnx_zoom.resize_to_views(op, crop, config.zoom_views)]
        return onnx_zoom.mirror_axis(op, op.Squeeze(inline_graph(op, "zoom_pass", zoom_pass, views), [0]), 1)

    def finish_image(op: OpBuilder, index: ir.Value, condition: ir.Value) -> list[ir.Value]:
        image = op.Gather(images, op.Unsqueeze(index, [0]))
        logits = onnx_zoom.apply_zoom_passes(op, image, op.Gather(first_logits, index), shapes, compute_crop_logits)
        logits = _calibrate_logits(op, config, logits)
        resized_logits = onnx_zoom.resize_logits(op, logits, image_shape)
        if infer_calibration(config.model.postprocessor()).resizes_probabilities:
            return [condition, resized_logits, onnx_zoom.resize_logits(op, op.Sigmoid(logits), image_shape)]
        return [condition, resized_logits, op.Sigmoid(resized_logits)]

    return add_loop(op, "images", finish_image, op.Squeeze(op.Shape(images, end=1)), stacked_output_count=2)


def _calibrate_logits(op: OpBuilder, config: Config, logits: ir.Value) -> ir.Value:
    calibration = infer_calibration(config.model.postprocessor())
    return op.Add(op.Mul(logits, calibration.scale), calibration.offset)


def _get_logits_shape(network: ir.Graph) -> list[int]:
    """Return the (height, width) of the output of `network`."""
    shape = network.outputs[0].shape
    assert shape is not None
    return list(ir.Shape(shape[1:]).numpy())
