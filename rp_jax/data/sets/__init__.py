"""The papers' data sets. `load` gives one by name, and `fields_read` says what it depends on."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from rp_jax.data.sets.registry import fields_read as fields_read
    from rp_jax.data.sets.registry import load as load

# The cache imports `download` from this package, and the sets import the cache.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"registry": ["fields_read", "load"]}
)
