"""`Estimated`: exact solves and samples, and determinants within their standard errors."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.scipy.stats import multivariate_normal

import tangents as tg
from tangents.matrices.estimated.functions import probes_of
from tangents.matrices.estimated.methods import estimate
from tests.zoo import assert_close, largest_array

pytestmark = pytest.mark.usefixtures("standard_promotion")


class Smoother(tg.AbstractMatrix):
    """A user's type that has only its products."""

    weights: jax.Array
    n: int = eqx.field(static=True)

    @property
    def matrix_shape(self):
        return self.n, self.n

    def matmul_columns(self, x):
        return self.weights[0] * x + self.weights[1] * (jnp.roll(x, 1, 0) + jnp.roll(x, -1, 0))


def ring(weights, n):
    return weights[0] * np.eye(n) + weights[1] * (
        np.roll(np.eye(n), 1, 0) + np.roll(np.eye(n), -1, 0)
    )


def kernel(n, length):
    return jnp.exp(-(((np.arange(n)[:, None] - np.arange(n)) / length) ** 2))


WEIGHTS = np.array([2.01, -1.0])


def test_estimate_and_two_derivatives_are_those_of_its_probes():
    """A ring's eigenvectors do not move, so the oracle is a sum over its frequencies."""
    powers = np.mean(np.abs(np.fft.fft(probes_of(60, 4, 3, float), axis=0)) ** 2, axis=1) / 60

    def exact(w):
        return powers @ jnp.log(w[0] + 2 * w[1] * np.cos(np.arange(60) * np.pi / 30))

    def ours(w):
        return tg.logdet(tg.Estimated(Smoother(w, 60), error=50, probes=4, seed=3))

    def run(f):
        return jax.jit(lambda w: jax.jvp(jax.value_and_grad(f), (w,), (np.array([1, 0.3]),)))(
            WEIGHTS
        )

    assert_close(run(ours), run(exact), 1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 1e-3)])
def test_solves_and_roots_are_right(dtype, tolerance):
    x = np.sin(np.arange(60.0))

    def ours(w):
        A = tg.Estimated(Smoother(w, 60), error=1)
        return jnp.cos(x.astype(dtype)) @ (
            tg.solve(A, x.astype(dtype)) + tg.unwhiten(A, x.astype(dtype))
        )

    def exact(w):
        values = w[0] + 2 * w[1] * np.cos(np.arange(60) * np.pi / 30)
        return np.cos(x) @ jnp.fft.ifft((1 / values + values**0.5) * np.fft.fft(x)).real

    w = WEIGHTS.astype(dtype)
    assert_close(
        jax.jit(jax.value_and_grad(ours))(w), jax.value_and_grad(exact)(w.astype(float)), tolerance
    )


def test_errors_over_many_seeds_are_what_the_standard_error_says():
    A, exact = Smoother(WEIGHTS, 100), np.linalg.slogdet(ring(WEIGHTS, 100))[1]
    found = jax.jit(lambda seeds: jax.lax.map(lambda s: estimate(A, 32, s), seeds))(np.arange(300))
    scores = (found.value - exact) / found.standard_error
    assert abs(scores.mean()) < 0.2 and 0.85 < scores.std() < 1.2
    assert_close(tg.Estimated(A, error=1, seed=7).standard_error(), found.standard_error[7])


SEEN = np.random.default_rng(0).random(120) > 0.2
Y = np.where(SEEN, np.sin(np.arange(120) / 3), np.nan)


def grid(x, probes=16):
    """Its factors are singular to rounding."""
    K = tg.Kronecker(kernel(10, 8 * x[0]), kernel(12, 8 * x[0]))
    return tg.Estimated(K, error=0.5, probes=probes), tg.ScaledIdentity(x[1], 120)


def test_grid_with_missing_cells():
    x = np.array([1.0, 0.05])
    K = np.kron(kernel(10, 8), kernel(12, 8))
    S = K[SEEN][:, SEEN] + 0.05 * np.eye(SEEN.sum())
    cov = K - K[:, SEEN] @ np.linalg.solve(S, K[SEEN])

    def evidence(x):
        return tg.MvNormal(0, tg.add(*grid(x))).log_prob(Y, observed=SEEN)

    @jax.jit
    def posterior(x):
        prior, noise = grid(x)
        q, value = tg.MvNormal(0, prior).update(None, Y, noise, observed=SEEN, dense=False)
        return (
            value,
            q.mean,
            q.variance(sp.eye_array(120, format="csr")[:5]),
            q.sample(jax.random.key(0), 400),
        )

    value, mean, variances, draws = posterior(x)
    assert abs(value - multivariate_normal.logpdf(Y[SEEN], 0 * Y[SEEN], S)) < 0.5
    assert_close(
        (mean, variances), (K[:, SEEN] @ np.linalg.solve(S, Y[SEEN]), np.diag(cov)[:5]), 1e-9
    )
    assert_close(np.var(draws, axis=0), np.diag(cov), 0.25)
    both, step = jax.jit(jax.value_and_grad(evidence)), 1e-5 * x
    assert_close(both(x)[0], value, 1e-8)
    assert_close(both(x)[1] @ step, (both(x + step)[0] - both(x - step)[0]) / 2, 1e-5)


def test_nothing_is_formed_at_scale():
    def everything(w):
        p, seen = tg.MvNormal(0, tg.Estimated(Smoother(w, n), error=9)), np.arange(n) % 5 > 0
        noise, rows = tg.Diagonal(np.ones(n)), sp.eye_array(n, format="csr")[:9]
        q, evidence = p.update(None, np.ones(n), noise, observed=seen, dense=False)
        of_draws = (
            q.sample(jax.random.key(0)).sum() + p.affine(np.ones((2, n)), noise=np.eye(2)).entropy()
        )
        return evidence + of_draws + q.variance(rows).sum() + p.log_prob(np.ones(n), observed=seen)

    n = 10**5
    assert largest_array(everything, WEIGHTS) < 64 * n


def test_grid_with_missing_cells_names_estimated():
    prior, noise = grid(np.array([0.1, 0.05]))
    with pytest.raises(tg.TangentError, match="Estimated"):
        tg.MvNormal(0, prior.operand).update(None, Y, noise, observed=SEEN, dense=False)


def test_estimate_outside_its_error_is_refused():
    A, y = tg.Estimated(Smoother(WEIGHTS, 60), error=1e-3), np.ones(60)
    p, noise = tg.MvNormal(0, A), tg.ScaledIdentity(0.1, 60)
    for call in (
        lambda: tg.logdet(A),
        lambda: p.log_prob(y),
        lambda: p.update(None, y, noise, dense=False),
    ):
        with pytest.raises(tg.TangentError, match="Raise `probes`"):
            call()
    value, gradient = jax.jit(jax.value_and_grad(tg.logdet))(A)
    assert np.isnan(value) and np.isnan(gradient.operand.weights).all()
    mean = p.condition(None, y, noise, dense=False).mean  # which needs no determinant
    assert_close(mean, y / 11)


def test_matrix_that_is_not_definite_is_refused():
    y = np.sin(np.arange(60.0) ** 2)
    for weights in ([1.0, -1], [2.0, -1]):  # indefinite, and singular
        A = tg.Estimated(Smoother(np.array(weights), 60), error=99)
        for call in (lambda A: tg.solve(A, y), tg.logdet):
            with pytest.raises(tg.NotPositiveDefiniteError, match="did not converge"):
                call(A)
    with pytest.raises(tg.NotPositiveDefiniteError, match="not positive definite"):
        tg.MvNormal(0, tg.Estimated(Smoother(np.array([1.0, -1]), 60), error=99))
    with pytest.raises(tg.NotPositiveDefiniteError, match="not symmetric"):
        tg.solve(tg.Estimated([[2, 1], [0, 2]], error=1), [1, 1])


@pytest.mark.parametrize("options", [{"error": 0}, {"error": np.nan}, {"error": 1, "probes": 1}])
def test_bad_options_are_refused(options):
    with pytest.raises(tg.TangentError, match="Estimated"):
        tg.Estimated(np.eye(2), **options)
