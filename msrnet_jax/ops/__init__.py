"""Pure array functions on NHWC feature maps, and the only package with device-specific code.

`table.py` lists every op that has more than one implementation. `api.py` has their public functions, `reference.py`
and `composites.py` their reference implementations, and `xla/`, `cpu/` and `gpu/` the optimized ones. Exports load
lazily, so that config validation can read the table without importing JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
