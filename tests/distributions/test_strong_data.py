"""Searches and quadrature end at the right answer in float32, or give none."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.sparse as sp
import scipy.special
import scipy.stats

import tangents as tg
from tangents.processes import Matern
from tests.zoo import assert_close, band_of

pytestmark = pytest.mark.usefixtures("single_precision")
N = tg.MvNormal


def poisson(y):
    """Terms that are 0 at their peak."""
    return lambda eta: y * (eta - np.log(y)) - y * jnp.expm1(eta - np.log(y))


TIMES = np.arange(20.0)
GRAM = np.exp(-np.abs(np.subtract.outer(TIMES, TIMES)) / 2)
PRIORS = {
    "series": lambda v: Matern(0.5, v, 2).covariance(TIMES),
    "dense": lambda v: v * GRAM,
    "precision": lambda v: tg.Inverse(np.linalg.inv(GRAM) / v),
    "band": lambda v: tg.Inverse(band_of(np.linalg.inv(GRAM) / v)),
}


@pytest.mark.covering("series")
@pytest.mark.parametrize("prior", PRIORS)
def test_large_counts_under_any_prior(prior):
    terms = poisson(np.round(1e5 * np.exp(np.sin(TIMES))))
    run = jax.value_and_grad(lambda v: N(0, PRIORS[prior](v)).laplace(None, terms)[1])
    assert_close(jax.jit(run)(9.0), (-175.12, 3.592), 3e-4)


@pytest.mark.covering("asarray")
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array], ids=lambda form: form.__name__)
def test_large_counts_beside_a_flat_intercept(form):
    H = form(np.column_stack([np.ones(6), np.repeat(np.eye(3), 2, axis=0)]))
    terms = poisson(3e4 * np.array([80, 81, 100, 102, 125, 124]))

    def run(v):
        prior = N(0, tg.BlockDiagonal([tg.Flat(1), tg.ScaledIdentity(v, 3)]))
        q, evidence = prior.laplace(H, terms)
        return evidence, q.mean[0]

    slope, intercept = jax.jit(jax.grad(run, has_aux=True))(0.04)
    assert np.isnan(intercept) or intercept == pytest.approx(14.918, abs=2e-3)
    assert np.isnan(slope) or slope == pytest.approx(4.725, rel=0.02)
    if np.isnan(intercept):
        with pytest.raises(tg.TangentError, match="float64"):
            run(0.04)


def expectation(f, mean, variance):
    return N(jnp.array([mean]), tg.Diagonal(jnp.array([variance]))).expected(None, f)[0]


def test_expectations_under_wide_gaussians():
    run = jax.jit(jax.value_and_grad(partial(expectation, jax.nn.sigmoid), (0, 1)))

    def exact(f, mean, variance):
        def integrand(x):
            return f(x) * scipy.stats.norm.pdf(x, mean, variance**0.5)

        return scipy.integrate.quad(integrand, -1e3, 1e3, points=[-9, 0, 9], limit=200)[0]

    for mean, variance in [(0.3, 1.0), (2.0, 100.0), (5.0, 900.0), (-40.0, 1e4)]:
        value, (slope, _) = run(mean, variance)
        assert value == pytest.approx(exact(scipy.special.expit, mean, variance), abs=1e-3)
        assert slope == pytest.approx(exact(scipy.stats.logistic.pdf, mean, variance), rel=1e-2)


def test_expectation_of_a_step_has_a_value_but_no_false_slope():
    run = jax.jit(jax.value_and_grad(partial(expectation, lambda x: x > 0)))
    for mean in (0.3, 0.41, -1.0):
        value, slope = run(mean, 1.0)
        assert value == pytest.approx(scipy.stats.norm.cdf(mean), abs=1e-3)
        assert np.isnan(slope)


def test_given_points_are_a_fixed_rule():
    nodes, weights = scipy.special.roots_hermitenorm(20)
    exact = weights @ scipy.special.expit(2 + 10 * nodes) / weights.sum()
    assert_close(N(2, [[100]]).expected(None, jax.nn.sigmoid, points=20)[0], exact, 1e-5)


def test_variational_finds_the_better_of_two_peaks():
    y = jnp.array([0, 0.1, 5, 5.1, 4.9, 5.05])
    q, bound = N(0, [[100]]).variational(
        np.ones((6, 1)), lambda eta: jax.scipy.stats.t.logpdf(y, 2, eta, 0.1)
    )
    assert_close((q.mean[0], bound), (5.013, -20.41), 1e-3)
