"""Custom backbones, decoder units and models that bring their own PyTorch modules."""

import numpy as np
import pytest
import torch
from flax import nnx
from msgspec.structs import replace

from helpers import ROOT
from msrnet_jax import InputError
from msrnet_jax.config import resolve_config
from msrnet_jax.config.build import get_abstract_model
from msrnet_jax.models import MGFU, Conv, ConvNorm, ModelConfig, MSRNetConfig, Outputs, SegmentationModel
from msrnet_jax.models.backbones import Backbone
from msrnet_jax.pytorch import msrnet
from msrnet_jax.pytorch.compare import Comparison
from msrnet_jax.pytorch.layers import make_conv_norm
from msrnet_jax.pytorch.reference_model import ReferenceModel
from msrnet_jax.pytorch.submodules import find_flax_submodule, record_submodule_calls
from msrnet_jax.testing import make_random_weights
from msrnet_jax.weights.convert import save_model
from msrnet_jax.weights.stored import TrainedModel

STAGE_SETTINGS = ((3, 4), (4, 2), (4, 2), (4, 2))


class TorchStages(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = torch.nn.ModuleList(make_conv_norm(x, 4, 3, stride=stride) for x, stride in STAGE_SETTINGS)

    def forward(self, x):
        return [x := stage(x) for stage in self.stages]


class Stages(Backbone):
    widths, strides = (4, 4, 4, 4), (4, 8, 16, 32)

    def __init__(self, *, rngs):
        self.stages = nnx.List(ConvNorm(x, 4, 3, stride=stride, rngs=rngs) for x, stride in STAGE_SETTINGS)

    def __call__(self, x):
        return [x := stage(x) for stage in self.stages]

    def build_pytorch(self):
        return TorchStages()


class GatedUnit(MGFU):
    def __init__(self, width, *, rngs):
        super().__init__(width, rngs=rngs)
        self.gate = Conv(width, width, 1, rngs=rngs)

    def __call__(self, x):
        return super().__call__(x) * nnx.sigmoid(self.gate(x))


class TorchGatedUnit(msrnet.MGFU):
    def __init__(self, width):
        super().__init__(width)
        self.gate = torch.nn.Conv2d(width, width, 1)

    def forward(self, x):
        return super().forward(x) * self.gate(x).sigmoid()


class GatedConfig(MSRNetConfig, frozen=True):
    compared_modules = ("decoder.units.0",)

    def build(self, rngs):
        model = super().build(rngs)
        model.decoder.units[0] = GatedUnit(self.width, rngs=rngs)
        return model

    def build_pytorch(self, encoder):
        network = msrnet.Network(encoder, self)
        network.decoder[0] = TorchGatedUnit(self.width)
        return network


class Pointwise(SegmentationModel):
    def __init__(self, rngs):
        self.head = Conv(3, 1, 1, rngs=rngs)

    def __call__(self, views):
        return Outputs(logits=[self.head(views[0])])


class TorchPointwise(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Conv2d(3, 1, 1)

    def forward(self, views):
        return self.head(views[0])


class PointwiseConfig(ModelConfig, frozen=True):
    def build(self, rngs):
        return Pointwise(rngs)

    def build_pytorch(self, encoder):
        return TorchPointwise()


def make_random_model(model_config, **overrides):
    config = replace(resolve_config("msrnet_pvt_v2_nano", {"image_size": 64, **overrides}), model=model_config)
    return TrainedModel(config, make_random_weights(get_abstract_model(model_config)))


@pytest.mark.parametrize(
    "model_config",
    [
        pytest.param(PointwiseConfig(), marks=pytest.mark.slow, id="no backbone"),
        pytest.param(GatedConfig(backbone=Stages, width=8, scales=(1.0,)), marks=pytest.mark.sweep, id="subclassed"),
    ],
)
def test_custom_model_agrees_with_its_pytorch_module(model_config):
    model = make_random_model(model_config, **{"train.freeze": "always"})
    comparison = Comparison(model, None, None, {}, 64, False)
    rows = comparison.compare_submodules() + comparison.compare_stages() + comparison.compare_gradients()
    assert "logits of head 1" in [row.name for row in rows]
    assert [row for row in rows if not row.passed] == []


def test_pth_of_subclassed_model_has_keys_of_its_module(tmp_path):
    model = make_random_model(GatedConfig(backbone="pvt_v2_nano", width=8, scales=(1.0,)))
    save_model(tmp_path / "model.pth", model)
    assert torch.load(tmp_path / "model.pth").keys() == ReferenceModel(*model).network.state_dict().keys()


def test_backbone_without_pytorch_module_is_rejected():
    model_config = resolve_config(ROOT / "tests/support/small_model.py").model
    with pytest.raises(InputError, match=r"Toy has no PyTorch module.*build_pytorch"):
        ReferenceModel(*make_random_model(model_config))


def test_unknown_compared_module_is_rejected(monkeypatch):
    monkeypatch.setattr(PointwiseConfig, "compared_modules", ("heads",))
    with pytest.raises(InputError, match=r"Flax model has no submodule heads\. Did you mean head"):
        find_flax_submodule(get_abstract_model(PointwiseConfig()).module, "heads")
    model = ReferenceModel(*make_random_model(PointwiseConfig()))
    with pytest.raises(InputError, match="PyTorch module has no submodule heads"):
        record_submodule_calls(model, [np.zeros((1, 8, 8, 3), np.uint8)])
