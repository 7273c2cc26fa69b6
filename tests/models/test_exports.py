"""Tests of the lazily loaded public names of `msrnet_jax.models`."""

import pytest

from msrnet_jax import models

DOCUMENTED_NAMES = [
    *("MSRNet", "ATDMNet", "ATDMNetOptions", "AgentAttention", "TopKAttention"),
    *("ModelConfig", "Outputs", "SegmentationModel", "normalise"),
    *("Scout", "UpsamplingStage", "ABSIU", "ASPP", "MGFU", "GFM", "DecoderLevel", "Conv", "ConvNorm"),
    *("ScoutConfig", "MSRNetConfig", "ATDMNetConfig"),
]


@pytest.mark.parametrize("name", DOCUMENTED_NAMES)
def test_documented_name_is_exported(name):
    assert name in dir(models)
    assert getattr(models, name).__name__ == name


def test_imports_of_submodules_are_not_exported():
    assert not hasattr(models, "Sequence")
