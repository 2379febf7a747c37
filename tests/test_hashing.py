import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from rp_jax.core import hashing

SIGMAS = 5.5  # a false alarm once in 25 million comparisons


def words(seed, ids, counters=1):
    key = hashing.keys_of(hashing.seed_from(jax.random.key(seed)), jnp.asarray(ids)[:, None])
    return np.asarray(hashing.bits(key, jnp.arange(counters, dtype=jnp.uint32)[None]))


def assert_fair_bits(x):
    ones = np.unpackbits(np.ascontiguousarray(x).view(np.uint8)).reshape(-1, 32).mean(axis=0)
    assert np.abs(ones - 0.5).max() < SIGMAS * 0.5 / np.sqrt(x.size)


@pytest.mark.parametrize("stride", [1, 2, 1024, 1000, 32768])
def test_bits_are_fair_and_unrelated_between_neighbouring_ids_counters_and_seeds(stride):
    ids = stride * np.arange(2**16)
    x = words(0, ids, 8)
    assert_fair_bits(x)
    assert_fair_bits(x[1:] ^ x[:-1])
    assert_fair_bits(x[:, 1:] ^ x[:, :-1])
    assert_fair_bits(x ^ words(1, ids, 8))


def test_folded_seeds_are_distinct():
    seed = hashing.seed_from(jax.random.key(0))
    seeds = np.asarray(jax.vmap(lambda i: hashing.fold_in(seed, i))(jnp.arange(2**16)))
    assert len(np.unique(seeds, axis=0)) == 2**16
    assert_fair_bits(seeds[1:] ^ seeds[:-1])


@pytest.mark.parametrize("bound", [1, 3, 1000, 65536, 2**24 - 1, 2**32 - 1])
def test_below_is_the_high_word_of_the_product(bound):
    x = np.append(words(0, np.arange(1000)), np.uint32([0, 2**32 - 1]))
    expected = (x.astype(np.uint64) * np.uint64(bound)) >> np.uint64(32)
    np.testing.assert_array_equal(hashing.below(jnp.asarray(x), jnp.uint32(bound)), expected)


def test_exponential_is_minus_log_and_never_negative():
    x = np.append(words(0, np.arange(10**5)), np.uint32([0, 1, 2**31, 2**32 - 200, 2**32 - 1]))
    e = np.asarray(hashing.exponential(jnp.asarray(x)))
    np.testing.assert_allclose(e, -np.log((x | 1) / 2**32), rtol=3e-6, atol=1e-7)
    assert e.min() >= 0


def test_normal_pairs_are_normal_and_independent():
    key = hashing.keys_of(hashing.seed_from(jax.random.key(0)), jnp.arange(2**14)[:, None])
    pair = hashing.normal_pair(key, jnp.arange(32, dtype=jnp.uint32)[None])
    a, b = (np.asarray(x, float).ravel() for x in pair)
    for x in (a, b, (a + b) / np.sqrt(2)):
        assert scipy.stats.kstest(x, "norm").pvalue > 1e-6
        assert abs(np.mean(x**4) - 3) < SIGMAS * np.sqrt(96 / x.size)
    assert abs(np.corrcoef(a**2, b**2)[0, 1]) < SIGMAS / np.sqrt(a.size)


def test_bernoulli_has_its_probability():
    kept = hashing.bernoulli(hashing.seed_from(jax.random.key(0)), 0.3, (500, 400))
    assert abs(kept.mean() - 0.3) < SIGMAS * np.sqrt(0.21 / kept.size)
