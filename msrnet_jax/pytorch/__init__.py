"""PyTorch reference models, used as the oracle in tests, as the baseline in benchmarks, and for ONNX export.

The reference model of a family is the class `Network` in the module with the family's name. Each is written from the
paper and the authors' release, not from the Flax modules, and is tested against the same recorded tensors.
"""

import lazy_loader

from msrnet_jax.errors import check_extra_installed

check_extra_installed("torch", "The PyTorch reference model", "torch", "timm")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
