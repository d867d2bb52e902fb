"""`Toeplitz`, at sizes where nothing is formed, against dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.scipy.linalg import toeplitz
from jax.scipy.stats import multivariate_normal

import tangents as tg
from tests.zoo import assert_close, dense_kl, largest_array, twin

N = 40
LAGS, Y = np.arange(N), np.sin(np.arange(N))
COLUMN = np.exp(-LAGS / 5) * np.cos(LAGS / 2) + 0.1 * (LAGS == 0)


def test_density_has_two_derivatives(method):
    def derivatives(f):
        return jax.jit(lambda c: jax.jvp(jax.value_and_grad(f), (c,), (np.cos(LAGS),)))(COLUMN)

    assert_close(
        derivatives(lambda c: tg.MvNormal(0, tg.Toeplitz(c)).log_prob(Y)),
        derivatives(lambda c: multivariate_normal.logpdf(Y, 0 * Y, toeplitz(c))),
    )


@pytest.mark.parametrize("noise", [0.1, 1e-3])
def test_long_series_in_float32(noise, method, single_precision):
    lags = np.arange(500)
    column = (1e12 * (np.exp(-((lags / 8) ** 2)) + noise * (lags == 0))).astype("float32")
    y, dense = (1e6 * np.sin(lags)).astype("float32"), scipy.linalg.toeplitz(column.astype(float))
    solved, bound = np.linalg.solve(dense, y), 20 * 1.2e-7 * np.linalg.cond(dense)
    natural = (np.outer(solved, solved) - np.linalg.inv(dense)) / 2
    slope = np.bincount(np.abs(lags[:, None] - lags).ravel(), natural.ravel())
    value = -(y @ solved + np.linalg.slogdet(2 * np.pi * dense)[1]) / 2
    found = jax.jit(jax.value_and_grad(lambda c: tg.MvNormal(0, tg.Toeplitz(c)).log_prob(y)))(
        column
    )
    assert_close(found, (value, slope), bound)


def test_whitening_uses_the_cholesky_factor():
    def both(root, inverse):
        return jax.jit(jax.value_and_grad(lambda c: jnp.sum(LAGS * 1.0 * (root(c) + inverse(c)))))(
            COLUMN
        )

    assert_close(
        both(lambda c: tg.unwhiten(tg.Toeplitz(c), Y), lambda c: tg.whiten(tg.Toeplitz(c), Y)),
        both(
            lambda c: jnp.linalg.cholesky(toeplitz(c)) @ Y,
            lambda c: jnp.linalg.solve(jnp.linalg.cholesky(toeplitz(c)), Y),
        ),
    )


def test_kl_with_its_like_is_exactly_zero_at_equality():
    p, q = tg.MvNormal(Y, tg.Toeplitz(COLUMN)), tg.MvNormal(0, tg.Toeplitz(30 * 0.7**LAGS))
    ours = jax.jit(jax.value_and_grad(tg.kl_divergence, (0, 1)))
    assert tg.explain_kl(p, q).rule == "sums of diagonals"
    assert_close(ours(p, q), jax.jit(jax.value_and_grad(dense_kl, (0, 1)))(p, q))
    assert not any(np.any(x) for x in jax.tree.leaves(ours(p, p)))


def test_nothing_holds_a_matrix():
    def everything(column):
        p = tg.MvNormal(0, tg.Toeplitz(column))
        noise = tg.ScaledIdentity(0.1, n)
        q, evidence = p.update(None, column, noise, dense=False)
        grid = tg.MvNormal(0, tg.Kronecker(p.cov, np.eye(2), tg.Toeplitz(column[:2])))
        draws = p.sample(jax.random.key(0)).sum() + q.sample(jax.random.key(0)).sum()
        return evidence + draws + q.variance().sum() + tg.kl_divergence(p, p) + grid.entropy()

    n = 20_000
    assert largest_array(jax.grad(everything), jax.ShapeDtypeStruct((n,), float)) < 200 * n


def test_class_is_kept():
    A = tg.Toeplitz(COLUMN)
    for B in (
        A + tg.ScaledIdentity(2, N),
        tg.add(A, A),
        tg.MvNormal(0, A).marginal(slice(3, 9)).cov,
    ):
        assert isinstance(B, tg.Toeplitz)
    assert_close(twin(A + tg.ScaledIdentity(2, N)), toeplitz(COLUMN) + 2 * np.eye(N))
    assert isinstance(tg.Kronecker(A, A, A).b, tg.Kronecker)


def test_smooth_kernel_needs_no_jitter_as_a_prior():
    p = tg.MvNormal(0, tg.Toeplitz(np.exp(-((LAGS / 10) ** 2))))
    evidence = p.update(None, Y, tg.ScaledIdentity(0.1, N), dense=False)[1]
    assert_close(evidence, multivariate_normal.logpdf(Y, 0 * Y, twin(p.cov) + 0.1 * np.eye(N)))
    root = jax.jit(lambda A: A.covariance_form().sampling_root() @ np.eye(N))(p.cov)
    assert_close(root @ root.T, twin(p.cov))
    with pytest.raises(tg.NotPositiveDefiniteError, match="singular"):
        p.log_prob(Y)


def test_column_that_is_not_definite_is_refused():
    column = np.array([1, 0.9, 0.0])
    with pytest.raises(tg.NotPositiveDefiniteError, match="not positive definite"):
        tg.MvNormal(0, tg.Toeplitz(column))
    with pytest.raises(tg.NotPositiveDefiniteError, match="indefinite"):
        tg.solve(tg.Toeplitz(column), column)
    columns = np.stack([column, [1, 0.5, 0]])
    found = jax.jit(lambda c: tg.MvNormal(0, tg.Toeplitz(c)).log_prob(np.ones(3)))(columns)
    assert np.isnan(found).tolist() == [True, False]


def test_free_parameters_are_partial_autocorrelations():
    free = tg.unconstrained(tg.Toeplitz(3 * 0.6 ** np.arange(5)))
    (point,), structure = jax.tree.flatten(free)
    assert_close(point, [np.log(3), np.arctanh(0.6), 0, 0, 0])
    point = point + np.sin(np.arange(5.0))
    column = lambda x: tg.constrained(structure.unflatten([x])).column  # noqa: E731
    assert_close(jax.tree.leaves(tg.unconstrained(tg.Toeplitz(column(point))))[0], point)
    found = tg.log_jacobian(structure.unflatten([point]), of="fields")
    assert_close(found, np.linalg.slogdet(jax.jacrev(column)(point))[1])
