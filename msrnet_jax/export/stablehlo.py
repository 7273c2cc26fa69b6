"""Export to StableHLO through `jax.export`, as one file for CPUs, GPUs and TPUs."""

import jax
import jax.numpy as jnp

from msrnet_jax.inference.export_format import HEADER_SEPARATOR, ExportHeader
from msrnet_jax.inference.traced import PORTABLE_NUMERICS, compute_view_logits, predict_images
from msrnet_jax.models.abstract import Weights
from msrnet_jax.weights.stored import TrainedModel

PLATFORMS = ("cpu", "cuda", "tpu")
TRACEBACK_LIMIT_OPTION = "jax_traceback_in_locations_limit"


def serialize_stablehlo(model: TrainedModel, header: ExportHeader) -> bytes:
    """Return the StableHLO file of `model`, with the inputs in `header` and a symbolic batch size."""

    @jax.jit
    def compute_outputs(weights: Weights, *inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        if model.config.zoom:
            return predict_images(model.config, PORTABLE_NUMERICS, weights, *inputs)
        logits = compute_view_logits(model.config, PORTABLE_NUMERICS, weights, inputs)
        return logits, jax.nn.sigmoid(logits)

    def predict(*inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        return compute_outputs(model.weights, *inputs)

    (batch_size,) = jax.export.symbolic_shape("batch")
    inputs = [jax.ShapeDtypeStruct((batch_size, *shape, 3), jnp.uint8) for shape in header.input_shapes]
    previous_limit = jax.config.values[TRACEBACK_LIMIT_OPTION]
    jax.config.update(TRACEBACK_LIMIT_OPTION, 0)  # Tracebacks would write local paths into the file.
    try:
        program = jax.export.export(jax.jit(predict), platforms=PLATFORMS)(*inputs).serialize()
    finally:
        jax.config.update(TRACEBACK_LIMIT_OPTION, previous_limit)
    return b"".join([program, HEADER_SEPARATOR, header.encode()])
