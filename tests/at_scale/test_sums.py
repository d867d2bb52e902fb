"""Sums that are never formed, and a few effects beside a structured prior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.scipy.linalg import block_diag
from jax.scipy.stats import multivariate_normal

import tangents as tg
from tangents.processes import Matern
from tests.zoo import Maker, assert_close, largest_array, twin

pytestmark = pytest.mark.usefixtures("standard_promotion")


def series(n, length=3.0):
    return Matern(1.5, 1.0, length).covariance(np.arange(n))


def test_add_finds_the_best_structure():
    make, noise = Maker(), tg.ScaledIdentity(0.5, 6)
    for A, B, kind in [
        (make.kronecker(6), noise, tg.SumOfKroneckers),
        (noise, tg.Kronecker(make.spd(2), make.spd(3)), tg.SumOfKroneckers),
        (make.banded(6), noise, tg.SymmetricBanded),
        (make.stationary(6), make.diagonal(6), tg.Sum),
        (make.plain_sum(6), make.kronecker(6), tg.Sum),
        (make.dense(6), make.stationary(6), tg.PDMat),
    ]:
        found = tg.add(A, B, dense=False)
        assert type(found) is kind
        assert_close(tg.to_dense(found), twin(A) + twin(B))
    with pytest.raises(tg.TangentError, match="not symmetric"):
        tg.add(tg.Kronecker(make.array(2), make.spd(3)), noise, dense=False)


def with_intercept(n, length, variance, noise):
    cov = tg.add(series(n, length), tg.LowRank(jnp.full((n, 1), variance**0.5)), dense=False)
    return cov, tg.ScaledIdentity(noise, n)


def intercept_evidences(n, parameters):
    (cov, noise), y, seen = (
        with_intercept(n, *parameters),
        np.sin(np.arange(n)),
        np.arange(n) % 3 > 0,
    )
    p = tg.MvNormal(0, tg.add(cov, noise))
    q, evidence = tg.MvNormal(0, cov).update(None, y, noise, dense=False)
    return jnp.stack([p.log_prob(y), evidence, p.log_prob(y, observed=seen), q.variance().sum()])


def test_intercept_beside_a_process_matches_dense_algebra():
    def dense(parameters):
        K, R = map(twin, with_intercept(8, *parameters))
        y, seen = np.sin(np.arange(8)), np.arange(8) % 3 > 0
        whole = multivariate_normal.logpdf(y, 0 * y, K + R)
        part = multivariate_normal.logpdf(y[seen], 0 * y[seen], (K + R)[seen][:, seen])
        return jnp.stack([whole, whole, part, jnp.trace(K @ jnp.linalg.solve(K + R, R))])

    def run(f):
        return jax.jit(jax.value_and_grad(lambda x: f(x) @ np.arange(1.0, 5)))(
            np.array([2, 30, 0.1])
        )

    assert_close(run(lambda x: intercept_evidences(8, x)), run(dense))


def test_intercept_beside_a_long_process_forms_nothing():
    assert largest_array(lambda x: intercept_evidences(10**5, x), np.ones(3)) < 200 * 10**5


def test_sum_with_no_structure_is_sampled_and_names_estimated():
    n = 40_000
    A = tg.Sum(tg.Toeplitz(0.5 ** np.arange(n)), tg.Diagonal(np.ones(n)))
    draw = lambda A: tg.MvNormal(0, A).sample(jax.random.key(0))  # noqa: E731
    assert largest_array(draw, A) < 10 * n
    with pytest.raises(tg.TangentError, match="Estimated"):
        tg.logdet(A)
    with pytest.raises(tg.TangentError, match="dense=False"):
        tg.add(*A.terms)


def test_singular_base_is_named():
    A = tg.Sum(Matern(0.5, 1, 1).covariance([0, 0]), tg.LowRank([[1], [0]]))
    with pytest.raises(tg.NotPositiveDefiniteError, match="not of low rank"):
        tg.MvNormal(0, A).log_prob([1, 2])


BLOCKS = {
    "series": lambda n, s: series(n, 2 * s),
    "grid": lambda n, s: tg.Kronecker(s * Maker().spd(3), Maker().spd(n // 3)),
    "toeplitz": lambda n, s: tg.Toeplitz(s * 0.6 ** np.arange(n)),
    "low_rank": lambda n, s: tg.LowRankPlusDiagonal(s * Maker().normal(n, 2), np.ones(n)),
    "estimated": lambda n, s: tg.Estimated(tg.Toeplitz(s * 0.6 ** np.arange(n)), error=1),
}


def model(name, n, scale, is_flat=True):
    """A flat intercept before the block, and a proper slope after it."""
    if name in ("grid", "toeplitz"):
        Z = sp.vstack([sp.eye_array(n)] * 2, "csr")
    else:  # some coordinates are read twice and some never, and one row reads none
        rows = np.arange(2 * n - 1)
        Z = sp.csr_array((1 + rows % 2, (rows, rows**2 % n)), (2 * n, n))
    H = sp.hstack([np.ones((2 * n, 1)), Z, np.cos(np.arange(2 * n))[:, None]], "csr")
    first = tg.Flat(1) if is_flat else tg.ScaledIdentity(9.0, 1)
    blocks = [first, BLOCKS[name](n, scale), tg.ScaledIdentity(scale, 1)]
    return tg.MvNormal(0.1, tg.BlockDiagonal(blocks)), H


def dense_update(p, H, y, noise):
    """By precisions, with a density of 1 for the flat coordinate."""
    proper, H = block_diag(*map(twin, p.cov.blocks[1:])), H.toarray()
    cov = jnp.linalg.inv(block_diag(jnp.zeros((1, 1)), jnp.linalg.inv(proper)) + H.T @ H / noise)
    shift = cov @ H.T @ (y - H @ p.mean) / noise
    evidence = jnp.sum(jax.scipy.stats.norm.logpdf(y, H @ (p.mean + shift), noise**0.5))
    evidence += multivariate_normal.logpdf(shift[1:], 0 * shift[1:], proper)
    return p.mean + shift, cov, evidence + jnp.linalg.slogdet(2 * np.pi * cov)[1] / 2


@pytest.mark.covering("series", "grid")
@pytest.mark.parametrize("name", BLOCKS)
def test_effects_match_dense_algebra(name):
    y = 3 + np.sin(np.arange(18))

    def ours(x):
        p, H = model(name, 9, x[0])
        q, evidence = p.update(H, y, tg.ScaledIdentity(x[1], 18), dense=False)
        assert isinstance(q.cov, tg.WithEffects)
        return evidence + q.mean.sum(), (q.mean, tg.to_dense(q.cov), q.variance(), q.variance(H))

    def dense(x):
        p, H = model(name, 9, x[0])
        mean, cov, evidence = dense_update(p, H, y, x[1])
        return evidence + mean.sum(), (
            mean,
            cov,
            jnp.diag(cov),
            jnp.diag(H.toarray() @ cov @ H.T.toarray()),
        )

    run = lambda f: jax.jit(jax.value_and_grad(f, has_aux=True))(np.array([1.5, 0.3]))  # noqa: E731
    assert_close(run(ours), run(dense), 1e-9)


COUNTS = np.arange(18.0) % 5
TERMS = {
    "poisson": lambda eta: COUNTS * eta - jnp.exp(eta),
    "student": lambda eta: -2 * jnp.log1p((COUNTS + 9 * (np.arange(18) == 4) - eta) ** 2 / 3),
}


@pytest.mark.covering("laplace-low_rank-student")
@pytest.mark.parametrize(
    ("method", "name", "terms"),
    [
        ("laplace", "series", "poisson"),
        ("laplace", "series", "student"),
        ("laplace", "low_rank", "student"),
        ("laplace", "estimated", "poisson"),
        ("variational", "series", "poisson"),
    ],
)
def test_effects_under_other_likelihoods(method, name, terms):
    def objective(scale, dense):
        p, H = model(name, 9, scale)
        if dense:
            blocks = [p.cov.blocks[0], block_diag(*map(twin, p.cov.blocks[1:]))]
            p, H = tg.MvNormal(p.mean, tg.BlockDiagonal(blocks)), H.toarray()
        q, value = getattr(p, method)(H, TERMS[terms], dense=dense)
        return value, (q.mean, q.variance())

    run = jax.jit(jax.value_and_grad(objective, has_aux=True), static_argnums=1)
    assert_close(run(1.5, False), run(1.5, True), 1e-7)


@pytest.mark.covering("series")
@pytest.mark.parametrize("name", BLOCKS)
def test_effects_form_nothing(name):
    def everything(scale):
        p, H = model(name, n, scale)
        q, evidence = p.update(H, np.ones(2 * n), tg.ScaledIdentity(scale, 2 * n), dense=False)
        return evidence + q.sample(jax.random.key(0)).sum() + q.variance(H[:3]).sum()

    n = 900
    assert largest_array(everything, 1.0) < n * n // 4


@pytest.mark.whole
def test_effects_can_be_updated_again_and_may_have_no_variance():
    (p, H), y, noise = model("low_rank", 9, 1.5), np.sin(np.arange(18)), tg.ScaledIdentity(0.6, 18)
    twice = p.condition(H, y, noise, dense=False).condition(H, y, noise, dense=False)
    assert_close((twice.mean, tg.to_dense(twice.cov)), dense_update(p, H, y, 0.3)[:2])
    assert_close(tg.to_dense(twice.marginal(slice(2, 7)).cov), tg.to_dense(twice.cov)[2:7, 2:7])
    assert_close(
        twice.entropy(), np.linalg.slogdet(2 * np.pi * np.e * tg.to_dense(twice.cov))[1] / 2
    )
    blocks = [*p.cov.blocks[:2], tg.ScaledIdentity(0.0, 1)]
    q, evidence = tg.MvNormal(0, tg.BlockDiagonal(blocks)).update(H, y, noise, dense=False)
    without = dense_update(tg.MvNormal(0, tg.BlockDiagonal(blocks[:2])), H[:, :-1], y, 0.6)
    assert_close((q.variance(), evidence), (np.append(np.diag(without[1]), 0), without[2]))


def test_effects_are_refused_with_their_cause():
    n, noise = 9, tg.ScaledIdentity(0.5, 9)
    prior = tg.MvNormal(0, tg.BlockDiagonal([tg.Flat(2), BLOCKS["toeplitz"](n, 1)]))
    X = np.column_stack([np.ones(n), np.arange(n)])
    for design, cause in [
        (sp.hstack([X[:, [0, 0]], sp.eye_array(n)]), "collinear"),
        (sp.hstack([X, sp.diags_array(1 + X[:, 1])]), "Estimated"),
        (sp.hstack([X, sp.eye_array(n) + sp.eye_array(n, k=1)]), "Estimated"),
    ]:
        with pytest.raises(tg.TangentError, match=cause):
            prior.update(design, np.ones(n), noise, dense=False)
