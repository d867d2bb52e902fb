"""Gaussians with sparse precisions, and Laplace's approximation, against dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.experimental.sparse import BCOO
from jax.scipy.stats import multivariate_normal

import tangents as tg
from tests.zoo import Maker, assert_close, dense_kl, graph, largest_array, twin

PRIORS = {
    "diagonal": lambda make: make.diagonal(6),
    "blocks": lambda make: make.blocks(6),
    "listed": lambda make: tg.BlockDiagonal([make.scaled(2), make("inverse_sparse", 4)]),
    "band": lambda make: make("inverse_banded", 6),
    "sparse": lambda make: make("inverse_sparse", 6),
    "kronecker": lambda make: tg.Kronecker(make.cholesky(2), make("inverse_sparse", 3)),
}


def dense_update(mean, cov, H, y, noise):
    predicted = H @ cov @ H.T + noise
    gain = cov @ H.T @ jnp.linalg.inv(predicted)
    evidence = multivariate_normal.logpdf(y, H @ mean, predicted)
    return mean + gain @ (y - H @ mean), cov - gain @ H @ cov, evidence


def with_gradient(f):
    def total(*args):
        return sum(jnp.sum(jnp.sin(x)) for x in f(*args)), f(*args)

    return jax.jit(lambda *args: jax.grad(lambda args: total(*args), has_aux=True)(args))


@pytest.mark.covering("kronecker")
@pytest.mark.parametrize("name", PRIORS)
def test_update_with_a_sparse_design(name):
    make, seen = Maker(), np.arange(9) % 4 > 0
    p = tg.MvNormal(make.normal(6), PRIORS[name](make), validate=False)
    H, y, noise = make.sparse_matrix(9, 6), make.normal(9), make.diagonal(9)

    def ours(p, H, y, noise):
        q, evidence = p.update(H, jnp.where(seen, y, jnp.nan), noise, observed=seen)
        assert isinstance(q.cov.operand, tg.SparseSymmetric)
        return q.mean, q.variance(), q.variance(H), evidence

    def dense(p, H, y, noise):
        R = twin(noise)[seen][:, seen]
        mean, cov, evidence = dense_update(p.mean, twin(p.cov), twin(H)[seen], y[seen], R)
        return mean, jnp.diag(cov), jnp.diag(twin(H) @ cov @ twin(H).T), evidence

    assert_close(with_gradient(ours)(p, H, y, noise), with_gradient(dense)(p, H, y, noise))


def test_result_classes():
    make = Maker()
    field, noise, y = make.gaussian("inverse_sparse", 6), make.diagonal(6), make.normal(6)

    def operand(f, p=field):
        return type(jax.eval_shape(f, p).cov.operand)

    H = make.sparse_matrix(6, 6)
    assert operand(lambda p: p.condition(None, y, noise, observed=y > 0)) is tg.SparseSymmetric
    assert operand(lambda p: p.condition(sp.eye_array(6), y, noise)) is tg.SparseSymmetric
    assert operand(lambda p: tg.product(p, p)[0]) is tg.SparseSymmetric
    assert operand(lambda p: p.given([4, 1], y[:2])) is tg.SparseSymmetric
    assert operand(lambda p: p.affine(noise)) is tg.SparseSymmetric
    independent, as_released = make.gaussian("diagonal", 6), BCOO.fromdense(twin(H))
    assert (
        operand(lambda p: p.condition(as_released, y, noise), independent) is tg.LowRankPlusDiagonal
    )
    tall = jax.eval_shape(lambda p: p.affine(make.sparse_matrix(7, 6)), independent)
    assert isinstance(tall.cov, tg.Semidefinite)


@pytest.mark.whole
def test_variance_of_a_map_with_short_long_and_empty_rows():
    p = tg.MvNormal.from_precision(0, graph("chain", 40), validate=False)
    a = np.array(twin(Maker().sparse_matrix(7, 40, 0.06)))
    a[2], a[4] = 1 / 40, 0
    assert_close(p.variance(sp.csr_array(a)), np.diag(a @ twin(p.cov) @ a.T))


def test_nothing_dense_is_formed():
    n = 2500
    A, x, index = graph("grid", n), jnp.ones(n), np.arange(0, n, 7)
    H = sp.eye_array(n) + sp.eye_array(n, k=1)

    def work(A):
        p = tg.MvNormal.from_precision(0, A)
        q, evidence = p.update(H, x, tg.ScaledIdentity(1, n), observed=x > 0)
        others = q.variance(H), q.sample(jax.random.key(0)), p.given(index, x[index]).mean
        return (
            evidence
            + tg.kl_divergence(q, p)
            + p.log_prob(x, observed=x > 0)
            + sum(map(jnp.sum, others))
        )

    assert largest_array(work, A) < n * n // 4
    p = tg.MvNormal.from_precision(0, A, validate=False)
    for name in ("inverse_banded", "diagonal", "blocks", "low_rank"):
        q = Maker().gaussian(name, n)
        for pair in ((p, q), (q, p)):
            assert tg.explain_kl(*pair).time == "that of a sparse Cholesky factorisation"


@pytest.mark.covering("near")
@pytest.mark.parametrize("case", ["near", "other pattern"])
def test_kl_of_two_precisions_on_a_tree_of_fronts(case):
    A = graph("grid", 36, "float32")
    moved = A.values * (1 + 1e-4 * Maker(1, "float32").normal(len(A.pattern)))
    B = tg.SparseSymmetric(moved, A.pattern) if case == "near" else 3 * graph("mesh", 36, "float32")

    def kl(divergence):
        def f(*precisions):
            return divergence(*(tg.MvNormal.from_precision(0, x) for x in precisions))

        return jax.jit(jax.value_and_grad(f, (0, 1)))

    ours = kl(tg.kl_divergence)
    expected = kl(dense_kl)(*jax.tree.map(lambda x: x.astype(float), (A, B)))
    for a, b in zip(*map(jax.tree.leaves, (ours(A, B), expected)), strict=True):
        assert np.linalg.norm(np.asarray(a) - np.asarray(b)) <= 1e-5 * np.linalg.norm(np.asarray(b))
    if case == "near":
        assert not any(np.any(x) for x in jax.tree.leaves(ours(A, A)))


def test_posterior_that_rounding_leaves_singular_is_refused():
    prior = tg.MvNormal(0, tg.ScaledIdentity(np.float32(1e10), 2))
    H, one = sp.csr_array(np.ones((1, 2), "float32")), np.ones(1, "float32")
    with pytest.raises(tg.NotPositiveDefiniteError, match="too vague"):
        prior.update(H, one, tg.Diagonal(one))


COUNTS = np.array([0.0, 3, 1, 40, 0, 7, 2])


def poisson(eta, offset=0.0):
    return COUNTS.astype(eta.dtype) * (eta + offset) - jnp.exp(eta + offset)


def dense_laplace(mean, cov, H, offset):
    """Newton's method on η itself, differentiated through its iterations."""
    K, prior = H @ cov @ H.T, H @ mean

    def step(a, _):
        w = jnp.exp(prior + K @ a + offset)
        move = jnp.linalg.solve(jnp.eye(7) + w[:, None] * K, COUNTS - w - a)
        return a + move / jnp.maximum(1, jax.lax.stop_gradient(jnp.max(jnp.abs(K @ move)))), None

    a = jax.lax.scan(step, jnp.zeros(7), length=30)[0]
    w = jnp.exp(prior + K @ a + offset)
    volume = jnp.linalg.slogdet(jnp.eye(7) + w[:, None] * K)[1]
    evidence = jnp.sum(poisson(prior + K @ a, offset)) - a @ K @ a / 2 - volume / 2
    posterior = dense_update(mean, cov, H, prior, jnp.diag(1 / w))[1]
    return mean + cov @ H.T @ a, posterior, evidence


@pytest.mark.covering("inverse_sparse-sparse")
@pytest.mark.parametrize(
    ("prior", "design"),
    [("inverse_sparse", "sparse"), ("inverse_banded", "none"), ("low_rank", "none")]
    + [(name, "dense") for name in ("cholesky", "diagonal", "singular", "factor_only", "toeplitz")],
)
def test_laplace_matches_dense_newton(prior, design):
    make, n = Maker(), 7 if design == "none" else 4
    p, offset = make.gaussian(prior, n), jnp.array(0.3)
    H = {"sparse": make.sparse_matrix(7, 4, 0.6), "dense": make.normal(7, 4) / 2, "none": None}[
        design
    ]

    def ours(p, H, offset):
        q, evidence = p.laplace(H, lambda eta: poisson(eta, offset))
        like = jax.eval_shape(lambda: p.condition(H, COUNTS, make.diagonal(7)))
        assert jax.tree.structure(q) == jax.tree.structure(like)
        return q.mean, twin(q.cov), evidence

    def dense(p, H, offset):
        return dense_laplace(p.mean, twin(p.cov), jnp.eye(7) if H is None else twin(H), offset)

    assert_close(with_gradient(ours)(p, H, offset), with_gradient(dense)(p, H, offset), 1e-9)


@pytest.mark.covering("float32")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_laplace_has_second_derivatives_and_batches(dtype):
    def ours(theta):
        p = tg.MvNormal(0, tg.ScaledIdentity(jnp.exp(theta[0]), 7))
        return p.laplace(None, lambda eta: poisson(eta, theta[1]))[1]

    def dense(theta):
        return dense_laplace(jnp.zeros(7), jnp.exp(theta[0]) * jnp.eye(7), jnp.eye(7), theta[1])[2]

    thetas = np.array([[0.5, 0], [9, -3]])  # the second has a vague prior, far from the data
    found = jax.jit(jax.vmap(jax.hessian(ours)))(thetas.astype(dtype))
    assert_close(found, jax.jit(jax.vmap(jax.hessian(dense)))(thetas), 1e3 * np.finfo(dtype).eps)


def test_laplace_is_exact_for_gaussian_linear_and_absent_terms():
    p, y = tg.MvNormal(0, tg.Diagonal([1, 2, 3])), 5.0
    q, evidence = p.laplace(None, lambda x: jnp.stack([-((y - x[0]) ** 2) / 2, x[1], 0 * x[2]]))
    assert_close((q.mean, q.cov.diag), (np.array([2.5, 2, 0]), np.array([0.5, 2, 3])))
    assert_close(evidence, -(y**2) / 4 - np.log(2) / 2 + 1)


@pytest.mark.whole
def test_laplace_is_exact_for_a_convex_term_that_the_prior_outweighs():
    q, evidence = tg.MvNormal([0, 0.5], tg.Diagonal([1, 1])).laplace(None, lambda x: x**2 / 4)
    assert_close((q.mean, q.variance()), (np.array([0, 1]), np.array([2, 2])))
    assert_close(evidence, np.log(2) + 1 / 8)


@pytest.mark.covering("*converge")
@pytest.mark.parametrize(
    ("terms", "words"),
    [
        (lambda x: jnp.log(x - 1), "did not converge"),
        (lambda x: -5 * jnp.abs(x - 0.1), "converge in"),
        (lambda x: x**2, "not concave"),
        (lambda x: -((x - x[::-1]) ** 2), "entry by entry"),
    ],
)
def test_laplace_gives_no_number_where_it_does_not_apply(terms, words):
    p = tg.MvNormal([0, 0.5], tg.Diagonal([1, 1]))
    with pytest.raises(tg.TangentError, match=words):
        p.laplace(None, terms)
    value, gradient = jax.jit(jax.value_and_grad(lambda p: p.laplace(None, terms)[1]))(p)
    assert np.isnan(value) and np.isnan(gradient.mean).all()
    with pytest.raises(tg.TangentError, match="Do not sum"):
        p.laplace(None, jnp.sum)


@pytest.mark.whole
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_laplace_with_a_weight_of_zero(outer):
    """The term drops out of every other Hessian. The weight's own is refused, not rounding."""
    y, Z = np.array([1.0, 3, 0]), np.array([[1.0, 0], [1, 1], [0.5, 1]])

    def evidence(variance, weight, rows=slice(None)):
        weights, prior = jnp.array([1, weight, 1])[rows], tg.ScaledIdentity(variance, 2)
        terms = lambda eta: weights * (y[rows] * eta - jnp.exp(eta))  # noqa: E731
        return tg.MvNormal(0, prior).laplace(Z[rows], terms)[1]

    def curvature(f, at):
        return jax.jit(outer(jax.grad(f)))(at)

    without = curvature(lambda variance: evidence(variance, 0.0, slice(0, 3, 2)), 2.0)
    assert_close(curvature(lambda variance: evidence(variance, 0.0), 2.0), without)
    assert not np.isfinite(curvature(lambda weight: evidence(2.0, weight), 0.0))
