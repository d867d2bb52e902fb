"""`SparseCholesky`, and Vecchia's approximation against its definition."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import multivariate_normal, norm
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels

import tangents as tg
from tangents.optim import fisher_gradient, retract
from tangents.processes import Matern, Oscillator, Vecchia
from tests.zoo import Maker, assert_close, dense_kl, equations, largest_array, twin

pytestmark = pytest.mark.usefixtures("standard_promotion")

RNG = np.random.default_rng(0)
POINTS, Y, X = RNG.random((30, 2)), RNG.normal(size=30), np.array([1.5, 0.4, 0.1])


def matern(a, b, x):
    r = 3**0.5 * cdist(a, b) / x[1]
    return x[0] * (1 + r) * jnp.exp(-r)


def ours(near, x, y=Y):
    cov = near.covariance(Matern(1.5, x[0], x[1]), tg.ScaledIdentity(x[2], len(y)))
    return tg.MvNormal(0, cov).log_prob(y)


def test_density_is_the_product_of_regressions(method):
    order = RNG.permutation(30)
    distances, earlier = cdist(POINTS[order], POINTS[order]), np.tri(30, k=-1, dtype=bool)
    chosen = earlier & (np.argsort(np.argsort(np.where(earlier, distances, np.inf))) < 4)

    def by_definition(x):
        K = matern(POINTS[order], POINTS[order], x) + x[2] * np.eye(30)

        def term(near, k, own, y):
            weights = jnp.linalg.solve(jnp.where(jnp.outer(near, near), K, np.eye(30)), near * k)
            return norm.logpdf(y, weights @ Y[order], (own - weights @ k) ** 0.5)

        return jax.vmap(term)(chosen, K, jnp.diag(K), Y[order]).sum()

    def run(f):
        return jax.jit(lambda x: jax.jvp(jax.value_and_grad(f), (x,), (x,)))(X)

    assert_close(run(lambda x: ours(Vecchia(POINTS, 4, order=order), x)), run(by_definition))


def test_all_neighbours_are_exact():
    near, new, noise = (
        Vecchia(pd.DataFrame(POINTS), 29),
        np.vstack([POINTS[:1], [[2, 0]]]),
        np.arange(30) / 90,
    )
    S, crossed = matern(POINTS, POINTS, X) + np.diag(noise), matern(new, POINTS, X)
    kernel = Matern(1.5, X[0], X[1])
    assert_close(tg.to_dense(near.covariance(kernel, tg.Diagonal(noise))), S)
    gain = np.linalg.solve(S, crossed.T).T
    expected = gain @ Y, X[0] - np.sum(gain * crossed, axis=1)
    assert_close(near.predict(kernel, Y, tg.Diagonal(noise), new), expected)


def test_neighbours_are_the_nearest_earlier_ones_and_early_points_are_spread():
    points = RNG.random((600, 3)) ** 3
    near = Vecchia(points, 5)
    rank, distances = np.argsort(near.order), cdist(points, points)
    distances[rank[:, None] < rank] = np.inf
    found = np.zeros((600, 600), bool)
    found[near.pattern.columns, near.pattern.rows] = True
    assert np.array_equal(found, (np.argsort(np.argsort(distances)) < 6) & np.isfinite(distances))
    first = np.sort(Vecchia(np.arange(1000)[:, None]).order[:8])
    assert np.diff(first).min() > 100
    assert pickle.loads(pickle.dumps(near)) == near


@pytest.mark.parametrize("is_plain", [False, True])
def test_large_origin_loses_nothing_in_float32(is_plain):
    def value(points, x):
        def function(a, b):
            return x[0] * jnp.exp(-jnp.sum((a / x[1] - b / x[1]) ** 2))

        kernel = function if is_plain else Matern(1.5, x[0], x[1])
        cov = Vecchia(points, 5).covariance(kernel, tg.ScaledIdentity(x[2], 30))
        return tg.MvNormal(0, cov).log_prob(Y)

    expected = jax.jit(jax.value_and_grad(lambda x: value(POINTS, x)))(X)
    with jax.enable_x64(False):
        found = jax.jit(jax.value_and_grad(lambda x: value(POINTS + np.array([4e5, 5e6]), x)))(X)
    assert found[0].dtype == "float32"
    assert_close(found, expected, 2e-5)


def test_batch_of_kernels_and_a_geometry_as_an_argument():
    near, lengths = Vecchia(POINTS, 3), np.array([0.4, 0.8])
    found = jax.jit(lambda near, length: ours(near, (1.5, length, 0.1)))(near, lengths)
    assert_close(found[0], ours(near, X))


def test_program_does_not_grow_with_the_points():
    def program(n):
        near = Vecchia(np.random.default_rng(0).random((n, 2)))
        return jax.grad(lambda x: ours(near, x, np.ones(n))), X

    assert len(equations(*program(2000))) == len(equations(*program(8000)))
    assert largest_array(*program(8000)) < 40 * 8000


def test_kernels_are_functions_of_two_points():
    for order in (0.5, 1.5, 2.5):
        kernel, expected = (
            Matern(order, 2, 0.7),
            2 * kernels.Matern(0.7, nu=order)(POINTS[:1], POINTS)[0],
        )
        assert_close((kernel + kernel * kernel)(POINTS[0], POINTS), expected + expected**2)
    at_zero = jax.grad(lambda k: k(POINTS[0], POINTS[0]))(Matern(0.5, 2, 0.7))
    assert (at_zero.variance, at_zero.length) == (1, 0)
    assert_close(jax.hessian(Matern(2.5, 2, 0.7))(POINTS[0], POINTS[0]), -10 / 3 / 0.49 * np.eye(2))
    assert_close(Oscillator(1, 1, 0.5)(0, 1), 2 / np.e)
    with pytest.raises(tg.TangentError, match="on a line"):
        Oscillator(1, 1, 0.5)(POINTS[0], POINTS[1])


def test_bad_input_is_named():
    kernel, twice = Matern(1.5, 1, 1), Vecchia(POINTS[[0, 1, 0]])
    for call, cause in [
        (lambda: twice.covariance(kernel), "repeat"),
        (lambda: twice.predict(kernel, Y[:3], None, POINTS), "repeat"),
        (lambda: twice.predict(kernel, Y[:3], None, [[1, 2, 3]]), r"shape \(m, 2\)"),
        (lambda: twice.covariance(kernel, np.eye(3)), "diagonal noise"),
        (lambda: twice.covariance(lambda a, b: a - b), "one real number"),
        (lambda: Vecchia([[0, np.nan]]), "NaN"),
        (lambda: Vecchia(Y), r"shape \(n, d\)"),
        (lambda: jax.jit(Vecchia)(POINTS), "traced"),
        (lambda: Vecchia(POINTS[:3], order=[0, 0, 1]), "permutation"),
        (lambda: kernel.covariance(POINTS), "Vecchia"),
        (lambda: tg.SparseCholesky([1, 1], tg.SparsePattern([0, 1], [0, 0], (2, 2))), "diagonal"),
        (
            lambda: tg.SparseCholesky(
                np.ones(4), tg.SparsePattern([0, 0, 1, 1], [0, 1, 0, 1], (2, 2))
            ),
            "cycle",
        ),
    ]:
        with pytest.raises(tg.TangentError, match=cause):
            call()
    assert np.isnan(jax.jit(lambda k: tg.logdet(twice.covariance(k)))(kernel))


@pytest.mark.whole
def test_latent_process_stays_sparse():
    prior = tg.MvNormal(0, Vecchia(POINTS, 4).covariance(Matern(0.5, 1, 0.3)))
    K, seen = twin(prior.cov), np.arange(30) % 4 > 0
    q, evidence = prior.update(None, Y, tg.ScaledIdentity(0.1, 30))
    assert isinstance(q.cov.operand, tg.SparseSymmetric)
    assert_close(evidence, multivariate_normal.logpdf(Y, 0 * Y, K + 0.1 * np.eye(30)))
    assert_close(prior.variance(), np.diag(K))
    assert_close(
        prior.log_prob(Y, observed=seen),
        multivariate_normal.logpdf(Y[seen], 0 * Y[seen], K[seen][:, seen]),
    )
    terms = lambda eta: (Y > 0) * eta - jnp.exp(eta)  # noqa: E731
    assert_close(prior.laplace(None, terms)[1], tg.MvNormal(0, K).laplace(None, terms)[1], 1e-8)


def test_solves_with_a_factor_in_its_own_order(method):
    A = Maker().sparse_factor(30, 0.1)

    def run(solve):
        return jax.jit(jax.value_and_grad(lambda A: jnp.sum(jnp.sin(solve(A, POINTS)))))(A)

    assert_close(run(tg.solve), run(lambda A, b: jnp.linalg.solve(twin(A), b)))


@pytest.mark.whole
def test_factors_in_different_orders_still_have_a_kl():
    first, second = (Maker(i).sparse_factor(6, 0.9) for i in range(2))
    flipped = tg.SparsePattern(second.pattern.columns, second.pattern.rows, (6, 6))
    p, q = tg.MvNormal(0, first), tg.MvNormal(1, tg.SparseCholesky(second.values, flipped))
    assert tg.explain_kl(p, p).rule == "sparse factors' closed form"
    assert_close(tg.kl_divergence(p, q), dense_kl(p, q))


def test_factor_can_be_optimised():
    q = Maker().gaussian("sparse_factor", 6)
    gradient = jax.tree.map(jnp.cos, q)
    fisher = jax.jit(jax.hessian(dense_kl))(q, q).cov.values.cov.values
    assert_close(fisher @ fisher_gradient(q, gradient).cov.values, gradient.cov.values)
    assert_close(twin(tg.constrained(tg.unconstrained(q)).cov), twin(q.cov))
    moved = retract(q.cov, tg.Structural(values=-5 * q.cov.values))
    assert np.all(moved.pivots() * q.cov.pivots() > 0)
