"""The built-in backbones, and the base class for custom ones."""

from collections.abc import Callable
from functools import partial

from msrnet_jax.models.backbones import dinov2, efficientnet, pvt_v2, resnet, swin
from msrnet_jax.models.backbones.base import Backbone
from msrnet_jax.models.layout import Layout

# A stored run holds a digest of its custom code, which may use this table. Changing the keys, their order, or the
# names of these classes, functions and config fields stops such a run from resuming (tests/models/test_digests.py).
BACKBONES: dict[str, Callable[..., Backbone]] = {
    **{name: partial(pvt_v2.PVTv2, config) for name, config in pvt_v2.VARIANTS.items()},
    "resnet50": resnet.resnet50,
    "res2net50": resnet.res2net50,
    **{name: partial(efficientnet.EfficientNet, config) for name, config in efficientnet.VARIANTS.items()},
    **{name: partial(swin.Swin, config) for name, config in swin.VARIANTS.items()},
    **{name: partial(dinov2.DINOv2, config) for name, config in dinov2.VARIANTS.items()},
}
"""Constructors by name. Each takes `rngs` and, optionally, `drop_path`: the last block's stochastic depth rate."""

__all__ = ["BACKBONES", "Backbone", "Layout"]
