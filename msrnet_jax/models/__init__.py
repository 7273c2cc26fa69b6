"""Segmentation models as Flax NNX modules on NHWC arrays. This is the only module that lists the model families."""

import lazy_loader

FAMILIES = ("msrnet", "atdmnet", "scout")
"""The built-in model families. Each is a subpackage whose `config.py` subclasses `ModelConfig`."""
DEFAULT_PRESET = "msrnet_pvt_v2_b4"
DEMO_PRESET = "msrnet_pvt_v2_nano"

# The names in `__init__.pyi` are imported on first use, so that importing a config does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["DEFAULT_PRESET", "DEMO_PRESET", "FAMILIES"]
