"""Execution of exported files: ONNX in ONNX Runtime on the CPU, and StableHLO in JAX."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from msrnet_jax.errors import InputError, check_extra_installed, get_first_line
from msrnet_jax.inference.device_names import describe_cpu, describe_devices
from msrnet_jax.inference.export_format import HEADER_KEY, HEADER_SEPARATOR, ExportHeader
from msrnet_jax.parallel import get_usable_cores

RunGraph = Callable[[Sequence[np.ndarray]], Sequence[Any]]
"""Takes one uint8 array of shape (batch, height, width, 3) per input, and returns logits and probabilities."""


class ExportedGraph(NamedTuple):
    """An exported file, ready to run."""

    header: ExportHeader
    run: RunGraph
    device_name: str
    load_single_threaded: Callable[[], RunGraph] | None = None
    """Returns a thread-safe `run` that computes on the calling thread alone. None if the runtime has no such mode."""


def open_graph(data: bytes, source: str) -> ExportedGraph:
    """Load `data`, the contents of the file `source`, in the runtime that its suffix selects."""
    return (_open_onnx if source.endswith(".onnx") else _open_stablehlo)(data, source)


def _open_onnx(data: bytes, source: str) -> ExportedGraph:
    check_extra_installed("onnx", "Running an ONNX file", "onnxruntime")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    @functools.cache
    def load_session(thread_count: int) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        try:
            return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # The exception types of ONNX Runtime have no common base class.
            raise _make_load_error(source, error) from None

    session = load_session(len(get_usable_cores()))  # The default ignores the process's CPU affinity.
    header = ExportHeader.decode(session.get_modelmeta().custom_metadata_map.get(HEADER_KEY), source)
    return ExportedGraph(header, _make_run(session), describe_cpu(), lambda: _make_run(load_session(1)))


def _make_run(session: Any) -> RunGraph:
    names = [x.name for x in session.get_inputs()]
    return lambda views: session.run(None, dict(zip(names, views, strict=True)))


def _open_stablehlo(data: bytes, source: str) -> ExportedGraph:
    import jax

    from msrnet_jax.compilation import enable_compilation_cache

    program, separator, text = data.rpartition(HEADER_SEPARATOR)
    header = ExportHeader.decode(text if separator else None, source)
    try:
        exported = jax.export.deserialize(bytearray(program))
    except Exception as error:  # The parser has no validation, so corrupt data raises arbitrary exception types.
        raise _make_load_error(source, error) from None
    enable_compilation_cache()
    call = jax.jit(exported.call)
    return ExportedGraph(header, lambda views: call(*views), describe_devices(jax.local_devices()[:1]))


def _make_load_error(source: str, error: Exception) -> InputError:
    return InputError(f"{source} cannot be loaded ({get_first_line(error)}). Copy the file or export the model again.")
