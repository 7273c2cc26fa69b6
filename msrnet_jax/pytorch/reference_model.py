"""Construction of the PyTorch reference model from a config and Flax weights, and inference with it."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from msrnet_jax.config import Config
from msrnet_jax.config.build import get_abstract_model
from msrnet_jax.config.presets import FAMILIES
from msrnet_jax.config.sources import list_custom_code
from msrnet_jax.errors import InputError
from msrnet_jax.inference.pipeline import Pipeline
from msrnet_jax.models.abstract import Weights
from msrnet_jax.models.family import ModelConfig
from msrnet_jax.models.layout import Layout
from msrnet_jax.models.lora import merge_lora
from msrnet_jax.models.segmentation import IMAGENET_MEAN, IMAGENET_STD
from msrnet_jax.pytorch.backbones import create_backbone, create_custom_backbone
from msrnet_jax.pytorch.layers import FeatureMaps, NetworkOutputs


class ReferenceModel(nn.Module):
    """The PyTorch model that `config` describes, including input normalization.

    Args:
        config: The model's config. A custom model or backbone must define `build_pytorch`.
        weights: The model's weights, with Flax names and axis order, with or without LoRA factors.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        self.config = config
        self.network, self.layout = _build_network(config.model)
        tensors = self.layout.to_pytorch({name: np.asarray(array) for name, array in merge_lora(weights).items()})
        # `_build_network` has checked a custom module, whose layout may declare unused tensors.
        is_strict = not list_custom_code(config.model)
        self.network.load_state_dict({key: torch.tensor(array) for key, array in tensors.items()}, strict=is_strict)
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN))
        self.register_buffer("std", torch.tensor(IMAGENET_STD))

    def forward(self, views: Sequence[Tensor]) -> NetworkOutputs:
        """Return the fields of `Outputs` as lists of NCHW tensors, given one uint8 NHWC tensor per view."""
        outputs = self.network(
            [((view.to(self.mean.dtype) / 255 - self.mean) / self.std).movedim(-1, 1) for view in views]
        )
        return ([], [], [], [outputs]) if isinstance(outputs, Tensor) else outputs

    def compute_logits(self, views: Sequence[Tensor], autocast: torch.dtype | None = None) -> FeatureMaps:
        """Return the NCHW logits of each head, computed in mixed precision if `autocast` is a dtype."""
        with torch.autocast(self.mean.device.type, autocast, enabled=autocast is not None):
            return self(views)[-1]

    def to_tensors(self, arrays: Iterable[np.ndarray]) -> list[Tensor]:
        """Copy `arrays` to the model's device."""
        return [torch.tensor(array, device=self.mean.device) for array in arrays]

    def to_flax_layout(self, tensors: dict[str, Tensor]) -> Weights:
        """Convert all or part of the state dict of `network`, or its gradients, to Flax names and axis order."""
        arrays = {key: tensor.numpy(force=True) for key, tensor in tensors.items()}
        shapes = get_abstract_model(self.config.model).shapes
        present_shapes = {
            name: shape for name, shape in shapes.items() if self.layout.get_pytorch_keys(name)[0] in arrays
        }
        return self.layout.from_pytorch(present_shapes, arrays)


class ReferencePredictor(Pipeline):
    """The inference pipeline with the PyTorch reference model in place of the JAX model."""

    def __init__(self, model: ReferenceModel) -> None:
        super().__init__(model.config)
        self._model = model.eval()

    def predict_logits(self, views: Iterable[Sequence[np.ndarray]]) -> Iterator[np.ndarray]:
        """Yield the main head's logits, of shape (height, width), for the uint8 HWC views of each image."""
        for image_views in views:
            with torch.inference_mode():
                logits = self._model.compute_logits(self._model.to_tensors(view[None] for view in image_views))[0]
            yield logits[0, 0].numpy(force=True)


def _build_network(config: ModelConfig) -> tuple[Any, Layout]:
    """Return the PyTorch module of `config`, with random weights, and the layout of its state dict.

    Raises:
        InputError: If custom code has no PyTorch module, or that module's keys or shapes differ from the model's.
    """
    abstract = get_abstract_model(config)
    backbone = getattr(abstract.module, "backbone", None)
    encoder = None
    if backbone is not None and config.backbone is not None:
        is_custom = callable(config.backbone)
        encoder = create_custom_backbone(backbone) if is_custom else create_backbone(config.backbone, config.drop_path)
    if config.architecture in FAMILIES:
        network = import_module(f"{__package__}.{config.architecture}").Network(encoder, config)
        layout = config.get_module_layout(backbone)
    else:
        network, layout = config.build_pytorch(encoder), config.pytorch_layout(backbone)
    if not isinstance(network, nn.Module):
        raise InputError(f"build_pytorch must return a torch.nn.Module, but returned a {type(network).__name__}.")
    if list_custom_code(config):
        tensors = {key: tensor.numpy(force=True) for key, tensor in network.state_dict().items()}
        if (mismatch := layout.find_mismatch(abstract.shapes, tensors)).size:
            raise InputError(
                f"The state dict of the PyTorch module {type(network).__name__} does not match the Flax model. Rename "
                f"its attributes, or add rules to pytorch_rules or to the backbone's pytorch_layouts.{mismatch}"
            )
    return network, layout


def disable_tf32() -> None:
    """Disable TF32, which PyTorch's convolutions use by default, and flush denormals."""
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    flush_denormals()


def flush_denormals() -> None:
    """Flush denormal numbers to zero, as XLA does on a CPU, where they are very slow."""
    warnings.filterwarnings("ignore", "The value of the smallest subnormal")  # NumPy warns about the flushing.
    torch.set_flush_denormal(True)


def get_default_device() -> torch.device:
    """Return the CUDA device if there is one, otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
