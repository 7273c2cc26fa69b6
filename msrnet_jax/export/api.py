"""Export of a trained model to a file, which is written only if it matches `predict`."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

import numpy as np

from msrnet_jax.errors import InputError
from msrnet_jax.export.verification import Accuracy, describe_inaccuracy, measure_accuracy, predict_samples
from msrnet_jax.files import write_atomically
from msrnet_jax.inference.calibration import infer_calibration
from msrnet_jax.inference.export_format import ExportHeader
from msrnet_jax.inference.predictor import Predictor
from msrnet_jax.inference.runtimes import open_graph
from msrnet_jax.inference.zoom import MAX_ZOOM_FACTOR
from msrnet_jax.models.lora import merge_lora
from msrnet_jax.weights.stored import TrainedModel, serialize_public_config

Serializer = Callable[[TrainedModel, ExportHeader], bytes]
Precision = Literal["float32", "int8"]


def export_model(
    serialize: Serializer,
    model: TrainedModel,
    file: Path,
    precision: Precision = "float32",
    check_images: Iterable[np.ndarray] | None = None,
) -> tuple[ExportHeader, Accuracy]:
    """Export `model` to `file`, if the result matches `predict` in float32.

    Args:
        serialize: Returns the contents of the file, in the format that its suffix names.
        model: The model to export.
        file: The output path.
        precision: The precision of the linear layers.
        check_images: The uint8 RGB images of the check. The default is a few synthetic scenes.

    Raises:
        InputError: If the export is inaccurate. `file` is then not written.
    """
    model = model._replace(weights=merge_lora(model.weights))
    predictor = Predictor(*model, "float32")
    header = make_header(predictor, precision)
    samples = predict_samples(predictor, header.input_shapes, check_images)
    del predictor  # Frees its copy of the weights.
    data = serialize(model, header)
    accuracy = measure_accuracy(open_graph(data, file.name), samples)
    if difference := describe_inaccuracy(accuracy, precision, model.config.zoom):
        hint = " Export it in float32, or pass typical images as --check-images." if precision == "int8" else ""
        raise InputError(
            f"The exported model's probabilities differ from those of `predict` by {difference}, so {file} was not "
            f"written.{hint}"
        )
    with write_atomically(file) as temporary_file:
        temporary_file.write_bytes(data)
    return header, accuracy


def make_header(predictor: Predictor, precision: Precision) -> ExportHeader:
    """Describe the export of `predictor`.

    A graph with zoom passes takes its crops from one input, which has the most pixels that a zoom pass can use.
    """
    config = predictor.config
    resizes_probabilities = infer_calibration(config.model.postprocessor()).resizes_probabilities
    height, width = config.zoom_views.shapes[config.zoom_views.main]
    return ExportHeader(
        config=serialize_public_config(config),
        precision=precision,
        input_shapes=((MAX_ZOOM_FACTOR * height, MAX_ZOOM_FACTOR * width),) if config.zoom else config.views.shapes,
        antialias=config.zoom or config.views.antialias,
        resizes_probabilities=resizes_probabilities,
        parameter_count=predictor.count_parameters(),
        gigaflops=None if config.zoom else predictor.compute_cost()[1],
    )
