"""Values and gradients far out in a tail, and at a variance that vanishes."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.sparse as sp
import scipy.special

import tangents as tg
from tests.zoo import Maker, assert_close


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_students_t_far_out(dtype):
    log_prob = jax.jit(
        lambda df, x: tg.MvStudentT(df, 0, jnp.eye(1, dtype=dtype)).log_prob(x[None])
    )
    for df in np.array([0.5, 3, 1e6, 1e12, 1e20, 1e30, np.inf], dtype):
        for x in np.array([0, 1e-3, 2, 2e5, 1e9, 1e18], dtype):
            with mpmath.workdps(120):
                v, z = mpmath.mpf(min(float(df), 1e70)), mpmath.mpf(float(x))
                exact = mpmath.loggamma((v + 1) / 2) - mpmath.loggamma(v / 2)
                exact -= mpmath.log(v * mpmath.pi) / 2 + (v + 1) / 2 * mpmath.log1p(z * z / v)
            assert_close(float(log_prob(df, x)), float(exact), 20 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("cls", "size"), [(tg.Wishart, 1e8), (tg.InverseWishart, 1e-8)])
def test_wisharts_gradient_in_df_far_out_in_float32(cls, size):
    x = np.float32(size) * np.float32([[1, 0.25], [0.25, 2]])
    found = jax.jit(jax.grad(lambda df: cls(df, np.eye(2, dtype="float32")).log_prob(x)))
    exact = abs(np.linalg.slogdet(x)[1]) / 2 - np.log(2) - scipy.special.digamma([1.5, 1]).sum() / 2
    assert_close(found(np.float32(3)), exact, 1e-5)


PRIORS = {
    "scaled": lambda v: tg.ScaledIdentity(v, 8),
    "listed": lambda v: tg.BlockDiagonal([tg.ScaledIdentity(v, 4), tg.Diagonal(v * jnp.ones(4))]),
    "kronecker": lambda v: tg.Kronecker(tg.ScaledIdentity(1, 4), tg.PDMat(v * jnp.eye(2))),
}


@pytest.mark.covering("scaled-*")
@pytest.mark.parametrize("design", ["sparse", "few rows", "none"])
@pytest.mark.parametrize("prior", PRIORS)
def test_gradient_of_the_evidence_as_a_variance_vanishes(prior, design):
    h = {"sparse": np.repeat(np.eye(8), 4, 0), "few rows": np.ones((3, 8)), "none": np.eye(8)}[
        design
    ]
    H, y = {"sparse": sp.csr_array(h), "few rows": h, "none": None}[design], Maker().normal(len(h))

    def evidence(v):
        return tg.MvNormal(0, PRIORS[prior](v)).update(H, y, tg.ScaledIdentity(1, len(y)))[1]

    slope = jax.jit(jax.grad(evidence))
    for v in (1.0, 1e-8, 1e-14, 1e-18, 1e-100):
        weights = np.linalg.inv(v * h @ h.T + np.eye(len(h)))
        assert_close(slope(v), (np.sum((y @ weights @ h) ** 2) - np.sum(h * (weights @ h))) / 2)
