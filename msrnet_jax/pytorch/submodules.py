"""Isolated runs of a model's submodules in both frameworks, which trace a difference to the layer that causes it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from flax import nnx
from torch import Tensor, nn

from msrnet_jax.errors import InputError, suggest_closest
from msrnet_jax.models.abstract import join_path
from msrnet_jax.pytorch.reference_model import ReferenceModel


class RecordedCall(NamedTuple):
    """The NCHW input and output of the first call of a PyTorch submodule."""

    input: Tensor
    output: Tensor


def find_flax_submodule(model: nnx.Module, path: str) -> Any:
    """Return the submodule of `model` at the dotted `path`, or raise `InputError` if there is none."""
    modules = {join_path(module_path): module for module_path, module in nnx.iter_modules(model)}
    if path not in modules:
        raise InputError(f"compared_modules: the Flax model has no submodule {path}.{suggest_closest(path, modules)}")
    return modules[path]


def find_pytorch_submodule(model: ReferenceModel, path: str) -> nn.Module:
    """Return the counterpart of the Flax submodule at `path`, or raise `InputError` if there is none."""
    key = model.layout.get_pytorch_keys(f"{path}.kernel")[0].rpartition(".")[0]
    modules = dict(model.network.named_modules())
    if key not in modules:
        raise InputError(f"compared_modules: the PyTorch module has no submodule {key}.{suggest_closest(key, modules)}")
    return modules[key]


def record_submodule_calls(model: ReferenceModel, views: Sequence[np.ndarray]) -> dict[str, RecordedCall]:
    """Run `model` on uint8 NHWC `views`, and return the call of each of its `compared_modules`, by Flax path.

    The calls are in order of completion, so a layer precedes the block that contains it.
    """
    inputs: dict[str, Tensor] = {}
    calls: dict[str, RecordedCall] = {}

    def check_feature_map(path: str, values: Sequence[Any]) -> Tensor:
        if not (len(values) == 1 and isinstance(values[0], Tensor) and values[0].ndim == 4):
            raise InputError(f"compared_modules: {path} must take one NCHW tensor and return one. Remove it.")
        return values[0].clone()  # An in-place activation may overwrite the tensor.

    def record_input(path: str, module: nn.Module, arguments: Sequence[Any]) -> None:
        inputs.setdefault(path, check_feature_map(path, arguments))

    def record_output(path: str, module: nn.Module, arguments: Sequence[Any], output: Any) -> None:
        calls.setdefault(path, RecordedCall(inputs[path], check_feature_map(path, [output])))

    paths = model.config.model.compared_modules
    for path in paths:
        module = find_pytorch_submodule(model, path)
        module.register_forward_pre_hook(partial(record_input, path))
        module.register_forward_hook(partial(record_output, path))
    with torch.inference_mode():
        model.eval()(model.to_tensors(views))
    if unused_paths := [path for path in paths if path not in calls]:
        raise InputError(f"compared_modules: the PyTorch module never calls {', '.join(unused_paths)}.")
    return calls
