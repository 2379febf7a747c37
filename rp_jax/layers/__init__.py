"""The random projection layers of section 3 of Wójcik and Kurdziel (2018), in Flax NNX.

From Linen, wrap either with `flax.nnx.bridge.to_linen`.
"""

from rp_jax.layers.fine_tuned import FineTunedProjection
from rp_jax.layers.fixed import Fixed, FixedProjection
from rp_jax.layers.sparse_param import SparseParam, used_rows

__all__ = ["FineTunedProjection", "Fixed", "FixedProjection", "SparseParam", "used_rows"]
