"""Counter-based random numbers: every value is a pure function of (seed, row, counter).

`jax.random` promises a distribution, not values: they move with JAX's version and flags, and a
saved model must regenerate its projection for good. So the arithmetic is spelled out here, in
32-bit operations that every backend has. It keeps to the part of `jax.numpy` that `cpu.lanes`
teaches to Numba, so the CPU kernels compile these same functions.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import bitcast_convert_type as bitcast

from rp_jax.core.errors import InputError

Words = tuple[Array, Array]
"""64 random bits as two uint32 arrays."""

_GOLDEN = np.uint32(0x9E3779B9)  # 2³² / φ, whose multiples spread evenly over uint32
_M1, _M2 = np.uint32(0x21F0AAAD), np.uint32(0x735A2D97)  # from Wellons' hash-prospector search
_SEED_OF_SEEDS: Any = _M1, _M2
_SQRT_HALF = np.float32(math.sqrt(0.5)).view(np.uint32)
_LN2 = math.log(2)

# Chebyshev fits, highest power first, good to 1.5e-6.
_MINUS_LOG1P_OVER_X = (-0.116578061, 0.185738401, -0.205254436, 0.249203363, -0.333135633,
                       0.500008774, -1.00000103)  # fmt: skip
_SIN_OVER_X = (-0.00437058594, 0.0795000068, -0.645925721, 1.57079513)  # of πx/2, in x²
_COS = (0.000858134467, -0.0208105152, 0.253650674, -1.2336982, 0.999999953)  # of πx/2, in x²


def mix(x: Array, tweak: Array | int) -> Array:
    """A bijection of uint32 in which every input bit flips each output bit half of the time."""
    x = (x ^ (x >> 16)) * _M1
    x = (x ^ (x >> 15) ^ tweak) * _M2
    return x ^ (x >> 15)


def row_key(seed: Words | Array, low: Array, high: Array) -> Words:
    """The key of row `high`·2³² + `low`. A Feistel network, so no two rows share a key."""
    a, b = low ^ seed[0], high ^ seed[1]
    b = b + mix(a, 0)
    a = a + mix(b, 0)
    return a, b + mix(a, 0)


def bits(key: Words, counter: Array | int) -> Array:
    """The `counter`-th uint32 of a row's stream."""
    return mix(key[0] + _GOLDEN * counter, key[1])


def below(word: Array, bound: Array) -> Array:
    """A uniform integer in [0, bound): the high half of the 64-bit product."""
    carry = (word & 0xFFFF) * (bound >> 16) + (((word & 0xFFFF) * (bound & 0xFFFF)) >> 16)
    middle = (word >> 16) * (bound & 0xFFFF) + (carry & 0xFFFF)
    return (word >> 16) * (bound >> 16) + (carry >> 16) + (middle >> 16)


def flip(x: Array, word: Array) -> Array:
    """Negates the float32 `x` where `word` is odd."""
    return bitcast(bitcast(x, np.uint32) ^ (word << 31), np.float32)


def times(a: Array, b: Array | float) -> Array:
    """`a * b`, rounded before it is used. Compilers fuse a bare product into a sum at will."""
    return jnp.minimum(a * b, 3e38)


def polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    """Horner's rule, with the same bits on every compiler."""
    y = times(x, coefficients[0]) + coefficients[1]
    for c in coefficients[2:]:
        y = times(y, x) + c
    return y


def exponential(word: Array) -> Array:
    """A standard exponential variate: -log u for u = word / 2³² = 2ᵉ (1 + f), |f| < √2 - 1."""
    shifted = bitcast((word | 1).astype(np.float32), np.uint32) - _SQRT_HALF
    minus_e = (32 - (shifted >> 23)).astype(np.float32)
    f = bitcast((shifted & 0x7FFFFF) + _SQRT_HALF, np.float32) - 1.0
    return times(minus_e, _LN2) + times(f, polynomial(_MINUS_LOG1P_OVER_X, f))


def normal_pair(key: Words, counter: Array) -> tuple[Array, Array]:
    """Two independent standard normals, by Box and Muller's method on half a turn and a sign."""
    turn = bits(key, 2 * counter + 1)
    radius = flip(jnp.sqrt(2.0 * exponential(bits(key, 2 * counter))), turn)
    x = bitcast(turn | 1, np.int32).astype(np.float32) * 2.0**-31
    return radius * polynomial(_COS, x * x), radius * times(x, polynomial(_SIN_OVER_X, x * x))


def seed_from(key: Array) -> Array:
    """The uint32 `[2]` seed for a typed or raw PRNG key."""
    if isinstance(key, int | np.integer):
        raise InputError(f"expected a PRNG key, such as jax.random.key({key}), got a number")
    words = jax.random.key_data(key)
    if words.ndim != 1:
        raise InputError(f"expected one PRNG key, got shape {words.shape[:-1]}; use jax.vmap")
    # NumPy needs no compiling, and also runs in a forked process.
    xp: Any = jnp if isinstance(words, jax.core.Tracer) else np
    words = xp.asarray(words)
    # JAX's generators agree on the first two words that they make of an integer seed.
    return jax.device_put(xp.concatenate(row_key(_SEED_OF_SEEDS, words[1:2], words[0:1])))


def fold_in(seed: Array, stream: Array | int) -> Array:
    """A seed independent of `seed`, of its rows' keys and of every other `stream`."""
    # Ids are below 2⁶³, so no row has this high word.
    return jnp.stack(row_key(seed, jnp.asarray(stream).astype(jnp.uint32), ~jnp.uint32(0)))


def keys_of(seed: Array, ids: Array) -> Words:
    """The keys of the rows `ids`, in the shape of `ids`."""
    high: Any = np.zeros((), np.uint32)
    if ids.dtype.itemsize == 8:
        high = (ids >> 32).astype(np.uint32)
    return row_key(seed, ids.astype(np.uint32), high)


def _grid(seed: Array, shape: tuple[int, int]) -> tuple[Words, Array]:
    rows, columns = (jnp.arange(size, dtype=jnp.uint32) for size in shape)
    return keys_of(seed, rows[:, None]), columns[None]


def normal(seed: Array, shape: tuple[int, int]) -> Array:
    """A matrix of standard normals."""
    return normal_pair(*_grid(seed, shape))[0]


def bernoulli(seed: Array, p: float | np.ndarray, shape: tuple[int, int]) -> Array:
    """A boolean matrix, true with probability `p`. On a CPU, far cheaper than `jax.random`'s."""
    return bits(*_grid(seed, shape)) <= (np.float64(p) * (2**32 - 1)).astype(np.uint32)
