"""Variances at and near zero, and priors that are singular to rounding, in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import scipy.stats

import tangents as tg
from tests.zoo import assert_close, band_of, or_none

pytestmark = pytest.mark.usefixtures("single_precision")
N = tg.MvNormal
K, Y = np.exp(-np.abs(np.subtract.outer(range(8), range(8))) / 2), np.sin(np.arange(8))
ROOT = np.linalg.cholesky(K)
TINY = [1e-3, 1e-6, 1e-7, 1e-8, 1e-12, 1e-17]


def slope_of_evidence(S, change, y):
    inverse = np.linalg.inv(S)
    return (y @ inverse @ change @ inverse @ y - np.sum(inverse * change)) / 2


PRIORS = {
    "dense": lambda: K,
    "cholesky": lambda: tg.Cholesky(ROOT),
    "low rank": lambda: tg.LowRankPlusDiagonal(
        np.linalg.cholesky(K - np.eye(8) / 9), np.ones(8) / 9
    ),
    "wide factor": lambda: tg.LowRank(ROOT),
    "precision": lambda: tg.Inverse(np.linalg.inv(K)),
    "banded precision": lambda: tg.Inverse(band_of(np.linalg.inv(K))),
    "sparse precision": lambda: tg.Inverse(
        tg.SparseSymmetric.from_matrix(np.linalg.inv(K).round(12))
    ),
}


@pytest.mark.covering("dense-*", "banded*")
@pytest.mark.parametrize(
    ("prior", "rows"),
    [(name, None) for name in PRIORS] + [(name, 5) for name in list(PRIORS)[:3]],
)
def test_slope_of_the_evidence_as_a_variance_vanishes(prior, rows):
    H = np.eye(8) if rows is None else np.cos(np.arange(rows * 8) ** 2).reshape(rows, 8)
    y, signal, identity = Y[: len(H)], H @ K @ H.T, np.eye(len(H))

    @jax.jit
    @jax.grad
    def slopes(x):
        p = N(0, tg.scale(PRIORS[prior](), x[0]))
        return p.update(rows and H, y, tg.ScaledIdentity(x[1], len(H)))[1]

    for small in TINY:
        for v, r in [(1, small), (small, 1)]:
            exact = [slope_of_evidence(v * signal + r * identity, d, y) for d in (signal, identity)]
            np.testing.assert_allclose(slopes(jnp.array([v, r])), exact, rtol=1e-3)


def test_a_route_with_no_such_formula_gives_the_slope_or_no_number():
    H = sp.eye_array(8) + sp.eye_array(8, k=1) / 2
    prior, signal = N(0, PRIORS["sparse precision"]()), H @ K @ H.T
    slope = jax.jit(jax.grad(lambda r: prior.update(H, Y, tg.ScaledIdentity(r, 8))[1]))
    assert np.isfinite(slope(1e-3))
    for r in TINY:
        exact = slope_of_evidence(signal + r * np.eye(8), np.eye(8), Y)
        assert np.isnan(slope(r)) or slope(r) == pytest.approx(exact, rel=0.1)


@pytest.mark.covering("csr_array")
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array], ids=lambda form: form.__name__)
def test_block_of_zero_variance_gives_the_limit(form):
    Z, y = np.repeat(np.eye(5), 2, axis=0), np.sin(np.arange(10))
    H, contrasts = (
        form(np.column_stack([np.ones(10), Z])),
        scipy.linalg.null_space(np.ones((1, 10))),
    )

    @jax.jit
    @jax.value_and_grad
    def reml(v):
        prior = N(0, tg.BlockDiagonal([tg.Flat(1), tg.ScaledIdentity(v, 5)]))
        return prior.update(H, y, tg.ScaledIdentity(0.5, 10))[1]

    for v in (1e-3, 1e-8, 0.0):
        between = contrasts.T @ Z @ Z.T @ contrasts
        S = v * between + 0.5 * np.eye(9)
        value = scipy.stats.multivariate_normal(cov=S).logpdf(y @ contrasts) - np.log(10) / 2
        assert_close(reml(v), (value, slope_of_evidence(S, between, y @ contrasts)), 1e-4)


def test_the_first_gaussian_process_that_anyone_writes():
    x = np.linspace(0, 5, 50)
    squares, y = np.subtract.outer(x, x) ** 2, np.sin(x)

    def fitted(length, noise):
        prior = N(0, jnp.exp(-squares / 2 / length**2))
        return prior.update(None, y, tg.ScaledIdentity(noise, 50))

    def ours(x):
        q, evidence = fitted(*x)
        return evidence, q.mean, q.variance()

    def exact(x):
        kernel = np.exp(-squares / 2 / x[0] ** 2)
        S = kernel + x[1] * np.eye(50)
        share = np.linalg.solve(S, kernel)
        return scipy.stats.multivariate_normal(cov=S).logpdf(y), y @ share, x[1] * np.diag(share)

    point = np.array([1, 0.1])
    assert_close(ours(point), exact(point), 1e-4)
    for step, slopes in zip(
        1e-6 * np.eye(2),
        zip(*(j.T for j in jax.jit(jax.jacrev(ours))(point)), strict=True),
        strict=True,
    ):
        pairs = zip(exact(point + step), exact(point - step), strict=True)
        assert_close(slopes, tuple((a - b) / 2e-6 for a, b in pairs), 1e-3, floor=1)
    draws = fitted(*point)[0].sample(jax.random.key(0), 4000)
    assert_close(draws.var(axis=0), exact(point)[2], 0.1)
    assert or_none(lambda length: fitted(length, 0.1)[0].entropy(), 1.0, match="singular") is None


def test_restriction_in_mixed_units():
    variances, row = np.array([1e-6, 1, 1]), np.array([1000, 1, 1])
    exact = variances - (variances * row) ** 2 / (row**2 @ variances)
    found = N(0, tg.Diagonal(variances)).restrict([row]).variance()
    np.testing.assert_allclose(found, exact, rtol=1e-5)


def test_second_order_walk_of_a_hundred_steps():
    D, t = np.diff(np.eye(100), 2, axis=0), np.arange(100)
    prior = N.from_precision(0, tg.Intrinsic(D.T @ D, np.column_stack([np.ones(100), t])))
    evidence = prior.update(None, np.sin(t), tg.ScaledIdentity(0.01, 100))[1]
    assert evidence == pytest.approx(-105.40, abs=0.02)
