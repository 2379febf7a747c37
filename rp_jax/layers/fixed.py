"""The fixed-weight random projection layer (§3.1).

The projection matrix never changes, so the data can be projected once, before training. Each
projected feature is then standardised with its mean and deviation over the training set.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from rp_jax.core.sparse import SparseRows
from rp_jax.cpu.moments import Moments, moments_of
from rp_jax.layers.linen import check_projection_was_passed
from rp_jax.projections.base import Projection
from rp_jax.projections.project import project
from rp_jax.projections.schemes import Scheme, resolve_scheme, srht


class Fixed(nnx.Variable):
    """State that is saved with a model and never trained."""


class StoredProjection(nnx.Module):
    """A projection with one variable for each of its arrays, so that its state is plain arrays."""

    def __init__(self, p: Projection) -> None:
        leaves, self.structure = jax.tree.flatten_with_path(p)
        self.names = tuple(jax.tree_util.keystr(at, simple=True, separator="_") for at, _ in leaves)
        for name, (_, array) in zip(self.names, leaves, strict=True):
            setattr(self, name, Fixed(array))

    def get_value(self) -> Any:
        """The projection."""
        return jax.tree.unflatten(
            self.structure, [getattr(self, name).get_value() for name in self.names]
        )


class FixedProjection(nnx.Module):
    """A projection that never changes, then standardisation with the training set's moments.

    Call `fit` once with the training rows. Until then the layer only projects.

    Args:
        d: Input features.
        k: Output features.
        scheme: A function `(key, d, k)`; bind its options with `functools.partial`.
        rngs: The projection's key comes from the `params` stream.
    """

    def __init__(self, d: int, k: int, *, scheme: Scheme | str = srht, rngs: nnx.Rngs) -> None:
        check_projection_was_passed()
        self.projection = StoredProjection(resolve_scheme(scheme)(rngs.params(), d, k))
        self.mean = Fixed(jnp.zeros(k, jnp.float32))
        self.std = Fixed(jnp.ones(k, jnp.float32))

    def __call__(self, x: Array | SparseRows) -> Array:
        """Dense `[..., d]` or `SparseRows` to `[..., k]`."""
        y = self.projection.get_value()(x)
        mean, std = (jnp.broadcast_to(v[...], y.shape) for v in (self.mean, self.std))
        return ((y - mean) / std).astype(y.dtype)

    def fit(self, X: Any) -> np.ndarray:
        """Takes the moments of SciPy or NumPy rows `[n, d]`, and returns `transform(X)`."""
        y = self._project(X)
        moments = moments_of([y])
        self.adopt(moments)
        return moments.standardise(y, out=y)

    def transform(self, X: Any) -> np.ndarray:
        """The layer's output for SciPy or NumPy rows, by the fast CPU kernels."""
        y = self._project(X)
        return self.moments().standardise(y, out=y)

    def moments(self) -> Moments:
        """The mean and the deviation, as NumPy arrays."""
        return Moments(np.array(self.mean.get_value()), np.array(self.std.get_value()))

    def adopt(self, moments: Moments) -> None:
        """Standardises with these moments from now on."""
        self.mean.set_value(jnp.asarray(moments.mean))
        self.std.set_value(jnp.asarray(moments.std))

    def _project(self, X: Any) -> np.ndarray:
        return project(self.projection.get_value(), X).astype(np.float32, copy=False)
