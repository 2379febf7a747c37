import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import rp_jax as rp
from rp_jax.projections.hadamard import by_products, fwht_by_xla

both = pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["numpy", "jax"])


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def reference(x):
    """SciPy's matrix in float64, as H_ab = H_a ⊗ H_b so that long rows fit."""
    n = x.shape[-1]
    a = 1 << (n.bit_length() // 2)
    y = x.astype(float).reshape(-1, a, n // a) @ scipy.linalg.hadamard(n // a, float)
    return (scipy.linalg.hadamard(a, float) @ y).reshape(x.shape)


@pytest.mark.parametrize("bits", [*range(18), 19, 21])
def test_numpy_matches_scipy_at_every_length(bits):
    x = normal(3, 2**bits)
    np.testing.assert_allclose(rp.fwht(x), reference(x), atol=4e-6 * 2 ** (bits / 2))


@pytest.mark.parametrize("bits", [0, 5, 9, 15])
@pytest.mark.parametrize("transform", [rp.fwht, fwht_by_xla, lambda x: by_products(x, scale=1.0)])
def test_jitted_matches_scipy_at_full_precision(bits, transform):
    x = normal(3, 2**bits)
    np.testing.assert_allclose(jax.jit(transform)(x), reference(x), atol=6e-6 * 2 ** (bits / 2))


@both
def test_pads_along_any_axis_and_leaves_its_input_alone(place):
    x = place(normal(2, 5, 3))
    expected = np.einsum("ij,ajb->aib", scipy.linalg.hadamard(8)[:, :5], normal(2, 5, 3))
    np.testing.assert_allclose(rp.fwht(x, axis=1), expected, atol=1e-5)
    np.testing.assert_array_equal(x, normal(2, 5, 3))


@both
def test_norms(place):
    x = place(normal(64))
    np.testing.assert_allclose(rp.fwht(rp.fwht(x, norm="ortho"), norm="ortho"), x, atol=1e-5)
    np.testing.assert_allclose(rp.fwht(rp.fwht(x), norm="forward"), x, atol=1e-5)


@both
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.int8, bool, np.complex64])
def test_narrow_types_are_summed_in_float32(place, dtype):
    y = rp.fwht(place(np.ones(1024, dtype)))
    assert y[0] == 1024
    assert y.dtype == (np.float32 if dtype in (np.int8, bool) else dtype)


def test_float64_stays_float64_in_numpy():
    x = normal(2, 2**18).astype(float) / 3
    np.testing.assert_allclose(rp.fwht(x), reference(x), atol=1e-10)


@pytest.mark.parametrize("n", [12, 2**15])
def test_derivatives_and_vmap(n):
    x, y = jnp.asarray(normal(2, n)), normal(2, 1 << (n - 1).bit_length())
    close = {"atol": 1e-5 * n**0.5}
    gradient = jax.grad(lambda x: jnp.vdot(rp.fwht(x), y, precision="highest"))(x)
    np.testing.assert_allclose(gradient, reference(y)[:, :n], **close)
    np.testing.assert_allclose(jax.jvp(rp.fwht, (x,), (x,))[1], rp.fwht(x), **close)
    np.testing.assert_allclose(jax.vmap(rp.fwht, 1)(x.T), rp.fwht(x), **close)


@both
def test_bad_arguments_and_no_rows(place):
    assert rp.fwht(place(normal(0, 4))).shape == (0, 4)
    for x, options in ((normal(4), {"axis": 1}), (normal(0), {}), (normal(4), {"norm": "unit"})):
        with pytest.raises(rp.InputError):
            rp.fwht(place(x), **options)
