"""Camouflaged object detection in JAX and Flax."""

import lazy_loader

from msrnet_jax._version import __version__ as __version__

# The public names are listed in __init__.pyi and imported on first use. Importing JAX takes about a second, which
# `msrnet --help` and `msrnet score` avoid.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
