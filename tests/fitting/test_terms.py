"""Terms that are hidden, and terms of several predictors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose

import tangents as tg
from tangents.processes import Matern

pytestmark = pytest.mark.usefixtures("standard_promotion")

RANDOM = np.random.default_rng(2)
COUNTS, H = np.array([3, np.nan, 0, 7, np.nan, 1]), RANDOM.normal(size=(6, 3)) / 2
SEEN, T = ~np.isnan(COUNTS), np.arange(6.0)


def negative_binomial(y, k):
    return lambda eta: jax.scipy.stats.nbinom.logpmf(y, k, k / (k + jnp.exp(eta)))


@pytest.mark.covering("dense-laplace", "process-laplace", "dense-variational")
@pytest.mark.parametrize("call", ["laplace", "variational"])
@pytest.mark.parametrize("prior", ["dense", "process"])
def test_hidden_terms_count_for_nothing(prior, call):
    """Not even in the gradient of a parameter that they share with the others."""

    def evidence(x, H, y, observed):
        cov = x[0] * jnp.eye(3) if prior == "dense" else Matern(0.5, x[0], 2).covariance(T)
        cov = tg.to_dense(cov) if observed is None else cov
        terms = negative_binomial(y, x[1])
        return getattr(tg.MvNormal(0, cov), call)(H, terms, observed=observed)[1]

    run, x = jax.jit(jax.value_and_grad(evidence)), np.array([0.8, 2.5])
    whole, kept = (np.where(SEEN[:, None], H, np.nan), H) if prior == "dense" else (None, np.eye(6))
    for found, expected in zip(
        run(x, whole, COUNTS, SEEN), run(x, kept[SEEN], COUNTS[SEEN], None), strict=True
    ):
        assert_allclose(found, expected, 1e-6)


def test_a_batch_of_masks_and_terms_of_two_predictors():
    y, masks = np.array([1, np.nan, -2]), np.array([[1, 0, 1], [0, 0, 0]], bool)

    def terms(y):
        return lambda eta: -((y - eta[:, 0]) ** 2) * jnp.exp(-eta[:, 1]) / 2 - eta[:, 1] / 2

    p = tg.MvNormal(0, np.eye(3))
    q, evidence = p.laplace(H, terms(y), width=2, observed=masks)
    kept, expected = p.laplace(H[[0, 1, 4, 5]], terms(y[::2]), width=2)
    assert_allclose(evidence, [expected, 0], atol=1e-9)
    assert_allclose(q.mean, [kept.mean, np.zeros(3)], atol=1e-9)
    with pytest.raises(tg.TangentError, match="finite at the start"):
        p.laplace(H, terms(y), width=2, observed=np.ones(3, bool))


def varying_scale(eta):
    return -((1 - eta[:, 0]) ** 2) * jnp.exp(-eta[:, 1])


def exactly(mean, cov):
    """That function's expectation, by tilting the Gaussian."""
    tilt = jnp.exp(cov[1, 1] / 2 - mean[1])
    return -tilt * ((1 - mean[0] + cov[0, 1]) ** 2 + cov[0, 0])


A = np.array([[1, 0, 0], [0.5, 1, 0], [0, 1, 1], [0, 0, 1.0]])


@jax.jit
@jax.value_and_grad
def by_quadrature(x):
    return tg.MvNormal(x[:3], tg.Diagonal(x[3:])).expected(A, varying_scale, width=2).sum()


@pytest.mark.parametrize("variances", [(1, 0.5, 2), (0, 0, 0), (1, 0, 0), (1e-20, 1, 1e-9)])
def test_two_predictors_with_their_derivatives_at_any_variance(variances):
    def oracle(x):
        return sum(exactly(B @ x[:3], B * x[3:] @ B.T) for B in A.reshape(2, 2, 3))

    x = np.r_[0.3, -0.2, 0.1, variances]
    assert_allclose(jnp.r_[*by_quadrature(x)], jnp.r_[oracle(x), jax.grad(oracle)(x)], 1e-4, 1e-6)


def test_second_derivatives_where_a_variance_is_zero():
    def ours(v):
        return tg.MvNormal(0.2, tg.Diagonal(v)).expected(None, varying_scale, width=2, points=9)[0]

    oracle = jax.hessian(lambda v: exactly(np.full(2, 0.2), jnp.diag(v)))
    assert_allclose(
        jax.jit(jax.hessian(ours))(np.array([0.5, 0])), oracle(np.array([0.5, 0])), 1e-6, 1e-9
    )


def test_softmax_in_float32_by_a_rule_and_by_draws(single_precision):
    q = tg.MvNormal([1, -0.5], [[9, 2], [2, 4]])
    A = scipy.sparse.csr_array(np.array([[0, 0], [1, 0], [0, 1.0]]))  # the first class is fixed

    def chance(eta):
        return jax.nn.softmax(eta, axis=1)[:, 1]

    grid = np.stack(np.meshgrid(*[np.linspace(-25, 25, 501)] * 2), axis=-1)
    weights = scipy.stats.multivariate_normal([1, -0.5], [[9, 2], [2, 4]]).pdf(grid) / 100
    exact = np.sum(weights * np.exp(grid[..., 0]) / (1 + np.exp(grid).sum(-1)))
    assert_allclose(q.expected(A, chance, width=3), exact, 1e-3)
    drawn = q.expected(A, chance, width=3, points=40_000, key=jax.random.key(0))
    assert_allclose(drawn, exact, atol=0.008)
    slope = jax.grad(lambda q: q.expected(A, chance, width=3)[0])(q).mean
    scores = (grid - [1, -0.5]) @ np.linalg.inv([[9, 2], [2, 4]])
    terms = weights * np.exp(grid[..., 0]) / (1 + np.exp(grid).sum(-1))
    assert_allclose(slope, np.sum(terms[..., None] * scores, axis=(0, 1)), 3e-3)


def test_what_no_rule_serves_is_refused():
    q = tg.MvNormal(0.05, np.eye(4))
    with pytest.raises(tg.TangentError, match="Pass a `key`"):
        q.expected(None, lambda eta: eta.sum(1), width=4)
    with pytest.raises(tg.TangentError, match="entry by entry"):
        q.expected(None, lambda eta: eta[:, 0] * eta[::-1, 1], width=2)

    def step(q):
        return q.expected(None, lambda eta: 1.0 * (eta[:, 0] > 0), width=2)[0]

    value, slope = jax.jit(jax.value_and_grad(step))(q)
    assert_allclose(value, scipy.stats.norm.cdf(0.05), 2e-3)
    assert np.isnan(slope.mean[0])
