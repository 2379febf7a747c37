"""The schemes of section 2 of Wójcik and Kurdziel (2018): pure functions from a key to a matrix.

Each takes `(key, d, k)` and returns a `Projection` from d to k dimensions. The small function
before a scheme is its only definition: XLA and the CPU kernels both compile it, with any helpers
that it calls in this file. `@_built_in` lists a scheme by name, for the commands and the tests.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from rp_jax.core import hashing
from rp_jax.core.errors import InputError, check_count
from rp_jax.core.forks import check_not_forked
from rp_jax.core.hashing import Words
from rp_jax.core.sparse import MAX_DEVICE_FEATURES
from rp_jax.projections.base import MAX_FEATURES, Projection
from rp_jax.projections.forms import Generated, Hadamard, Scattered
from rp_jax.projections.sparse import SparseProjection

Scheme = Callable[[Array, int, int], Projection]

MAX_COLUMNS = 2**24
"""The largest k of a built-in scheme."""

SCHEMES: dict[str, Scheme] = {}
"""The built-in schemes, by name."""

_SIXTH, _THIRD = np.uint32(2**32 // 6), np.uint32(2**32 // 3)


def _built_in[S: Callable[..., Projection]](scheme: S) -> S:
    SCHEMES[scheme.__name__] = scheme
    return scheme


def _seed_and_shape(key: Array, d: int, k: int, most: int = MAX_FEATURES) -> tuple[Array, int, int]:
    if isinstance(d, tuple):
        raise InputError("this is a projection; as a kernel_init, use rp_jax.initializers.NAME()")
    d, k = check_count("d", d, most=most), check_count("k", k, most=MAX_COLUMNS)
    return hashing.seed_from(key), d, k


@_built_in
def gaussian(key: Array, d: int, k: int) -> Projection:
    """Entries from N(0, 1/k). The classic choice, and the costliest: nnz · k."""
    seed, d, k = _seed_and_shape(key, d, k)
    return Generated(seed, d, k, draw=hashing.normal_pair, density=1.0, scale=math.sqrt(1 / k))


def achlioptas_entry(bits: Array) -> Array:
    """1, -1 or 0 with probabilities 1/6, 1/6 and 2/3, from the leading base-6 digit of `bits`."""
    # The float 1, with the sign bit set where the subtraction wraps around.
    one = (bits - _SIXTH) & np.uint32(0x80000000) | 0x3F800000
    return jnp.where(bits < _THIRD, jax.lax.bitcast_convert_type(one, np.float32), 0.0)


def achlioptas_entries(key: Words, counter: Array) -> tuple[Array, ...]:
    """Eight entries from 32 random bits. Multiplying by six brings up the next base-6 digit."""
    bits = hashing.bits(key, counter)
    return (
        achlioptas_entry(bits),
        achlioptas_entry(bits * 6),
        achlioptas_entry(bits * 6**2),
        achlioptas_entry(bits * 6**3),
        achlioptas_entry(bits * 6**4),
        achlioptas_entry(bits * 6**5),
        achlioptas_entry(bits * 6**6),
        achlioptas_entry(bits * 6**7),
    )


@_built_in
def achlioptas(key: Array, d: int, k: int) -> Projection:
    """Entries √(3/k) · {1, 0, -1} with probabilities {1/6, 2/3, 1/6}. As good as Gaussian."""
    seed, d, k = _seed_and_shape(key, d, k)
    return Generated(seed, d, k, draw=achlioptas_entries, density=1 / 3, scale=math.sqrt(3 / k))


def next_bernoulli_nonzero(key: Words, slot: Any, start: Array, layout: Any) -> tuple[Array, Array]:
    """The next of a row's independent nonzeros: the zeros before it are geometric in number."""
    k, _, gap_scale = layout
    word = hashing.bits(key, slot)
    gap = hashing.exponential(word) * gap_scale
    gap = jnp.where(gap < 2.0**31, gap, 2.0**31).astype(np.uint32)
    return jnp.where(gap < k - start, start + gap, k), word


def _density(value: float | None, default: float) -> float:
    if value is not None and not 0 < value <= 1:
        raise InputError(f"density must be above 0 and at most 1, got {value}")
    return default if value is None else float(value)


def _independent_signs(seed: Array, d: int, k: int, density: float, scale: float) -> Scattered:
    """A `[d, k]` matrix whose entries are each ±`scale` with probability `density`, else zero."""
    # Enough slots that a row runs out with probability below 1e-12.
    mean = k * density
    slots = np.arange(max(1, int(mean)), min(k, int(mean + 8 * math.sqrt(mean) + 16)) + 1)
    enough = scipy.special.betainc(slots + 1, k - slots, density) < 1e-12
    width = int(slots[np.argmax(enough)] if enough.any() else slots[-1])
    return Scattered(
        seed, d, k, entry=next_bernoulli_nonzero, width=width, density=density, scale=scale
    )


@_built_in
def li(key: Array, d: int, k: int, *, density: float | None = None) -> Projection:
    """Li's very sparse matrix: √(s/k) · {1, 0, -1} with probabilities {1/2s, 1 - 1/s, 1/2s}.

    A share exp(-k/s) of the features maps to nothing, 57% at the size of the url set. It suits
    dense data; on sparse data prefer `sparse_jl` or `count_sketch`, which lose none.

    Args:
        key: A PRNG key.
        d: Input dimension.
        k: Output dimension.
        density: 1/s. The default is the paper's 1/√d.
    """
    seed, d, k = _seed_and_shape(key, d, k)
    density = _density(density, 1 / math.sqrt(d))
    return _independent_signs(seed, d, k, density, scale=math.sqrt(1 / (k * density)))


@jax.jit
def _sparse_gaussian(pattern: Scattered) -> tuple[Array, Array]:
    """`pattern`ᵀ as `[width, d]` positions and values, each nonzero times a standard normal."""
    pattern = pattern.replace(seed=hashing.fold_in(pattern.seed, 0))  # D uses the seed itself.
    ids = jnp.arange(pattern.d)
    positions, values = pattern.entries(ids)
    key = hashing.keys_of(hashing.fold_in(pattern.seed, 0), ids[None])
    normals, _ = hashing.normal_pair(key, jnp.arange(pattern.width, dtype=jnp.uint32)[:, None])
    return jnp.where(values.T == 0, 0, positions.T), values.T * normals


@_built_in
def srht(key: Array, d: int, k: int, *, density: float | None = None) -> Projection:
    """Ailon and Chazelle's R = DHP/√k: random signs, Hadamard's matrix, a sparse Gaussian.

    Input is padded with zeros to a power of two t, and H is orthonormal.

    Args:
        key: A PRNG key.
        d: Input dimension, below 2³¹.
        k: Output dimension.
        density: q, the share of the entries of P that are drawn from N(0, 1/q). The default
            32/t keeps the spread of ‖xR‖² within 3% of a Gaussian matrix's.
    """
    seed, d, k = _seed_and_shape(key, d, k, most=MAX_DEVICE_FEATURES)
    check_not_forked()
    t = 1 << (d - 1).bit_length()
    q = _density(density, min(1.0, 32 / t))
    pattern = _independent_signs(seed, k, t, q, scale=math.sqrt(1 / (k * t * q)))
    # A process that is forked next would wait for ever for arrays that are not ready yet.
    return Hadamard(seed, d, k, *jax.block_until_ready(_sparse_gaussian(pattern)))


def next_block_nonzero(key: Words, slot: Any, start: Array, layout: Any) -> tuple[Array, Array]:
    """A uniform column in the `slot`-th of `width` equal blocks of columns."""
    k, width, _ = layout
    first, stop = slot * k // width, (slot + 1) * k // width
    word = hashing.bits(key, slot)
    return first + hashing.below(word, stop - first), word


@_built_in
def count_sketch(key: Array, d: int, k: int) -> Projection:
    """R = DC: each feature is added, with a random sign, to one random column. The cheapest."""
    return sparse_jl(key, d, k, nonzeros=1)


@_built_in
def sparse_jl(key: Array, d: int, k: int, *, nonzeros: int | None = None) -> Projection:
    """Kane and Nelson's sparse JL transform: each feature goes to a few distinct columns.

    Nearly as cheap as `count_sketch`, and one collision does far less harm. A good default.

    Args:
        key: A PRNG key.
        d: Input dimension.
        k: Output dimension.
        nonzeros: Entries ±1/√nonzeros in each row. The default is 4, or k if that is less.
    """
    seed, d, k = _seed_and_shape(key, d, k)
    s = check_count("nonzeros", min(4, k) if nonzeros is None else nonzeros, most=min(k, 255))
    return Scattered(
        seed, d, k, entry=next_block_nonzero, width=s, density=s / k, scale=math.sqrt(1 / s)
    )


def resolve_scheme(scheme: str | Scheme) -> Scheme:
    """The built-in scheme of that name, or else `scheme` itself if it is a function or a class."""
    if isinstance(scheme, str) and scheme in SCHEMES:
        return SCHEMES[scheme]
    if isinstance(scheme, Projection):
        raise InputError("this is a projection; pass the function or class that made it")
    if not callable(scheme):
        raise InputError(
            f"unknown scheme {scheme!r}; choose from {', '.join(SCHEMES)}, "
            "or pass a function or class that takes (key, d, k)"
        )
    return scheme


def can_fine_tune(scheme: str | Scheme, d: int = 1024, k: int = 1024) -> bool:
    """Whether the scheme gives a sparse matrix, whose nonzeros `FineTunedProjection` can train."""
    make = resolve_scheme(scheme)
    return isinstance(jax.eval_shape(lambda: make(jax.random.key(0), d, k)), SparseProjection)


def jl_dimension(n: int, eps: float = 0.1) -> int:
    """A k at which a Gaussian or Achlioptas matrix can keep all of n points' squared distances
    within 1 ± `eps`: 4 ln n / (eps²/2 - eps³/3), by Dasgupta and Gupta (2003).

    It is a worst-case bound. Classifiers usually do well with far less.
    """
    if not 0 < eps < 1:
        raise InputError(f"eps must be between 0 and 1, got {eps}")
    n = check_count("n", n, most=MAX_FEATURES)
    return max(1, math.ceil(4 * math.log(n) / (eps**2 / 2 - eps**3 / 3)))
