"""Construction of the models, key layouts and numerical settings that a config describes."""

import functools

from flax import nnx
from jax.sharding import Mesh

from msrnet_jax.config.schema import Config
from msrnet_jax.errors import InputError
from msrnet_jax.models.abstract import AbstractModel
from msrnet_jax.models.backbones import BACKBONES, Backbone
from msrnet_jax.models.family import ModelConfig
from msrnet_jax.models.layout import Layout
from msrnet_jax.models.lora import add_lora
from msrnet_jax.models.segmentation import SegmentationModel
from msrnet_jax.ops.precision import Numerics, resolve_dtype
from msrnet_jax.ops.table import DEFAULT_REFERENCE_SWITCHES
from msrnet_jax.ops.target import Target


@functools.cache
def get_abstract_model(config: ModelConfig) -> AbstractModel[SegmentationModel]:
    """Return the model without weights. It is cached, so that equal configs share their compiled functions."""
    return AbstractModel(config.build)


def get_trainable_model(config: Config) -> AbstractModel[SegmentationModel]:
    """Return the abstract model for training, which has LoRA factors if `train.lora_rank` is set."""
    if not config.train.lora_rank:
        return get_abstract_model(config.model)
    return _get_lora_model(config.model, config.train.lora_rank, config.train.frozen_layers)


@functools.cache
def get_abstract_backbone(name: str) -> AbstractModel[Backbone]:
    """Return the built-in backbone `name`, without weights."""
    return AbstractModel(lambda rngs: BACKBONES[name](rngs=rngs))


def get_model_layout(config: ModelConfig) -> Layout:
    """Return the mapping between the model's weights and the keys of its PyTorch checkpoint."""
    return config.pytorch_layout(getattr(get_abstract_model(config).module, "backbone", None))


def get_backbone(model: SegmentationModel) -> Backbone:
    """Return `model.backbone`, or raise `InputError` if a custom model has none."""
    if not isinstance(getattr(model, "backbone", None), Backbone):
        raise InputError(
            f"{type(model).__name__} has no Backbone in its attribute `backbone`, which pretrained weights, freezing "
            'and LoRA require. Set config.backbone_weights = "none", and set no other backbone field.'
        )
    return model.backbone


def get_default_numerics(mesh: Mesh, config: Config) -> Numerics:
    """Return the settings for `mesh` before autotuning: the table's defaults, and the switches that `config` forces."""
    dtype = resolve_dtype(config.precision, mesh.local_devices[0], config.model.use_bfloat16_on_cpu)
    reference_switches = {*DEFAULT_REFERENCE_SWITCHES, *config.run.plain_forms} - set(config.run.fast_forms)
    target = Target.from_devices(mesh.local_devices)._replace(device_count=mesh.size)
    return Numerics(dtype, tuple(sorted(reference_switches)), mesh.abstract_mesh, target)


@functools.cache
def _get_lora_model(config: ModelConfig, rank: int, frozen_layers: int) -> AbstractModel[SegmentationModel]:
    def build_model(rngs: nnx.Rngs) -> SegmentationModel:
        model = config.build(rngs)
        backbone = get_backbone(model)
        add_lora(backbone.layers()[frozen_layers:] if frozen_layers else [backbone], rank, rngs)
        return model

    return AbstractModel(build_model)
