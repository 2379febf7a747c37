"""Random projections in JAX, and neural networks on millions of sparse features."""

import lazy_loader

from rp_jax.core import forks as _forks  # noqa: F401  (It must be loaded before any fork.)

# The names are listed in __init__.pyi and imported on first use, so `rp-jax --help` loads no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
