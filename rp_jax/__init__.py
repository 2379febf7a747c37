"""Random projections in JAX, and neural networks on millions of sparse features."""

import lazy_loader

# The names are listed in __init__.pyi and imported on first use, so `rp-jax --help` loads no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
