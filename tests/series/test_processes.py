"""Gaussian processes on a line and their `Quasiseparable` covariances, against dense kernels."""

from datetime import date

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import multivariate_normal

import tangents as tg
from tangents.optim import retract
from tangents.processes import Matern, Oscillator
from tests.adversarial.platforms import platforms
from tests.zoo import Maker, assert_close, dense_kl, largest_array, twin

TIMES = np.array([0, 0, 1e-6, 0.4, 1, 1.0001, 3, 3.5])
Y = np.cos(3 * TIMES) + np.arange(8) / 20
NOISE = tg.Diagonal(np.linspace(0.05, 0.2, 8))


def taylor(a):
    """The exponential of a small matrix."""
    return jax.lax.scan(
        lambda e, k: (np.eye(2) + a @ e / k, None), np.eye(2), np.arange(14.0, 0, -1)
    )[0]


def dense_kernel(kernel, lags):
    match kernel:
        case Matern():
            x = (2 * kernel.order) ** 0.5 * lags / kernel.length
            return (
                kernel.variance
                * jnp.exp(-x)
                * {0.5: 1, 1.5: 1 + x, 2.5: 1 + x + x * x / 3}[kernel.order]
            )
        case Oscillator():
            drift = kernel.frequency * jnp.array([[0.0, 1.0], [-1.0, -1 / kernel.quality]])
            moves = jax.vmap(
                lambda lag: jnp.linalg.matrix_power(taylor(lag * drift / 1024), 1024)[0, 0]
            )(lags.ravel())
            return kernel.variance * moves.reshape(lags.shape)
    first, second = dense_kernel(kernel.first, lags), dense_kernel(kernel.second, lags)
    return first + second if type(kernel).__name__ == "Sum" else first * second


def gram(kernel, left, right):
    return dense_kernel(kernel, jnp.abs(left[:, None] - right[None]))


KERNELS = {
    "exponential": lambda: Matern(0.5, 2, 0.7),
    "long": lambda: Matern(2.5, 1, 1e6),
    "short": lambda: Matern(1.5, 1, 1e-3),
    "no variance": lambda: Matern(1.5, 0, 1) + Matern(0.5, 1, 2),
    "critical": lambda: Oscillator(2, 1.5, 0.5),
    "ringing and creeping": lambda: Oscillator(2, 5, 30) + Oscillator(1, 2, 0.05),
    "product": lambda: Matern(1.5, 2, 3) * Oscillator(1, 4, 2),
}
kernels = pytest.mark.parametrize("name", KERNELS)


def value_and_gradient(function, *args):
    def mixed(*args):
        found = function(*args)
        return sum(jnp.sum(jnp.sin(x)) for x in jax.tree.leaves(found)), found

    return jax.jit(jax.grad(mixed, range(len(args)), has_aux=True))(*args)


@pytest.mark.covering("no variance", "critical")
@kernels
def test_log_prob_and_its_gradient(name):
    def ours(kernel, noise):
        return tg.MvNormal(0, tg.add(kernel.covariance(TIMES), noise)).log_prob(Y)

    def theirs(kernel, noise):
        return multivariate_normal.logpdf(Y, 0 * Y, gram(kernel, TIMES, TIMES) + twin(noise))

    assert_close(*(value_and_gradient(f, KERNELS[name](), NOISE) for f in (ours, theirs)), 1e-9)


@pytest.mark.covering("product")
@kernels
def test_predictions_and_their_gradient(name):
    order, new = np.array([3, 0, 7, 1, 6, 2, 5, 4]), np.array([9, 0.4, -1, 2, 2])

    def theirs(kernel, noise):
        crossed = gram(kernel, TIMES[order], new)
        weights = jnp.linalg.solve(gram(kernel, TIMES[order], TIMES[order]) + twin(noise), crossed)
        return Y @ weights, jnp.diag(gram(kernel, new, new) - crossed.T @ weights)

    def ours(kernel, noise):
        return kernel.predict(TIMES[order], Y, noise, new)

    assert_close(*(value_and_gradient(f, KERNELS[name](), NOISE) for f in (ours, theirs)), 1e-8)


def test_known_answer_at_tied_times():
    cov = Matern(2.5, 1, 1).covariance([0, 0, 1e-6, 1, 1.0001])
    p = tg.MvNormal(0, tg.add(cov, tg.ScaledIdentity(0.01, 5)))
    assert p.log_prob([0.3, 0.4, 0.2, -0.1, 0]) == pytest.approx(0.24775808, abs=1e-8)
    draws = tg.MvNormal(0, cov).sample(jax.random.key(0), 20_000)
    assert (draws[:, 0] == draws[:, 1]).all()
    assert_close(np.cov(draws.T), twin(cov), 0.04)
    with pytest.raises(tg.NotPositiveDefiniteError, match="singular"):
        tg.MvNormal(0, cov).log_prob(np.zeros(5))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_noise_of_a_step_keeps_its_digits(dtype):
    """Each entry is judged beside its own two deviations, however small those are."""
    gaps = np.array([1e-5, 1e-3, 0.03, 0.3, 0.55, 0.9, 1.1, 2.5, 9], dtype)
    steps, one = jax.jit(lambda kernel: jax.vmap(kernel.step)(gaps)), np.ones((), dtype)
    cases = [
        (Oscillator(one, one, q * one), [[0, 1], [-1, -1 / mpmath.mpf(float(q * one))]], np.eye(2))
        for q in (1e-3, 0.1, 0.4, 0.49, 0.5, 0.51, 1, 1e4)
    ]
    with mpmath.workdps(80):
        third = 1 / mpmath.mpf(3)
        P = [[1, 0, -third], [0, third, 0], [-third, 0, 1]]
        cases += [(Matern(2.5, one, 5**0.5 * one), [[0, 1, 0], [0, 0, 1], [-1, -3, -3]], P)]
        for kernel, drift, P in cases:
            for gap, F, Q in zip(gaps, *steps(kernel), strict=True):
                move = mpmath.expm(float(gap) * mpmath.matrix(drift))
                exact = np.array(
                    (mpmath.matrix(P) - move * mpmath.matrix(P) * move.T).tolist(), float
                )
                scale, bound = (
                    np.sqrt(np.outer(np.diag(exact), np.diag(exact))),
                    100 * np.finfo(dtype).eps,
                )
                assert_close(np.array(Q) / scale, exact / scale, bound)
                assert_close(F, np.array(move.tolist(), float), bound)


@pytest.mark.covering("cpu")
@platforms
def test_update_keeps_the_class_at_tied_times(platform):
    seen, h = np.arange(8) != 3, np.linspace(1, 2, 8)

    def ours(kernel, nugget):
        prior = tg.MvNormal(1, tg.add(kernel.covariance(TIMES), tg.Diagonal(nugget)))
        posterior, evidence = prior.update(tg.Diagonal(h), Y, NOISE, observed=seen)
        assert isinstance(posterior.cov, tg.Quasiseparable)
        return evidence, posterior.mean, twin(posterior.cov)

    def theirs(kernel, nugget):
        K, H = gram(kernel, TIMES, TIMES) + jnp.diag(nugget), np.diag(h)[seen]
        S = H @ K @ H.T + jnp.diag(NOISE.diag[seen])
        gain = jnp.linalg.solve(S, H @ K).T
        return (
            multivariate_normal.logpdf(Y[seen], h[seen], S),
            1 + gain @ (Y - h)[seen],
            K - gain @ H @ K,
        )

    args = Matern(1.5, 2, 1) + Matern(0.5, 1, 3), 0.3 * (TIMES > 1)
    with platform():
        assert_close(value_and_gradient(ours, *args), value_and_gradient(theirs, *args), 1e-8)


@pytest.mark.whole
@pytest.mark.covering("*native*")
def test_second_derivatives_of_a_posterior(method):
    def summary(mean, variances):
        return jnp.sum(jnp.sin(mean) * variances)

    def ours(x):
        prior = tg.MvNormal(0, Matern(1.5, x[0], x[1]).covariance(TIMES))
        found = prior.condition(tg.ScaledIdentity(x[2], 8), x[3] * Y, tg.Diagonal(x[4] + Y**2))
        return summary(found.mean, found.variance())

    def dense(x):
        K = gram(Matern(1.5, x[0], x[1]), TIMES, TIMES)
        gain = x[2] * K @ jnp.linalg.inv(x[2] ** 2 * K + jnp.diag(x[4] + Y**2))
        return summary(gain @ (x[3] * Y), jnp.diag(K - x[2] * gain @ K))

    x = np.array([2, 0.7, 1.5, 1.2, 0.1])
    assert_close(jax.jit(jax.hessian(ours))(x), jax.jit(jax.hessian(dense))(x), 1e-8)


def test_laplace_keeps_the_class():
    def fit(form, kernel):
        prior = tg.MvNormal(0, form(kernel))
        posterior, evidence = prior.laplace(None, lambda eta: np.arange(8.0) * eta - jnp.exp(eta))
        assert type(posterior.cov) is type(prior.cov)
        return evidence, posterior.mean, posterior.variance()

    forms = lambda k: k.covariance(TIMES), lambda k: tg.Semidefinite(gram(k, TIMES, TIMES))
    assert_close(
        *(value_and_gradient(lambda k, f=f: fit(f, k), Matern(1.5, 2, 1)) for f in forms), 1e-7
    )


@pytest.mark.whole
def test_kl_and_masked_density():
    p, q = (Maker(seed).gaussian("quasiseparable", 40) for seed in (0, 1))
    assert_close(
        value_and_gradient(tg.kl_divergence, p, q), value_and_gradient(dense_kl, p, q), 1e-9
    )
    seen = np.arange(40) % 3 > 0
    expected = multivariate_normal.logpdf(q.mean[seen], p.mean[seen], twin(p.cov)[seen][:, seen])
    assert_close(p.log_prob(np.where(seen, q.mean, np.nan), observed=seen), expected)


def test_long_series_forms_nothing_dense():
    n = 100_000

    def work(times, y):
        cov, noise = Matern(1.5, 1, 1).covariance(times), tg.ScaledIdentity(1, n)
        noisy, posterior = (
            tg.MvNormal(0, tg.add(cov, noise)),
            tg.MvNormal(0, cov).condition(None, y, noise),
        )
        return (
            noisy.log_prob(y, observed=y > 0),
            tg.kl_divergence(posterior, noisy),
            posterior.variance(),
            posterior.sample(jax.random.key(0)),
            tg.diag(tg.inv(noisy.cov)),
            tg.whiten(noisy.cov, y),
        )

    assert largest_array(work, *[jax.ShapeDtypeStruct((n,), float)] * 2) <= 30 * n


def test_parameters_stay_positive_and_batch():
    kernel = Matern(0.5, [1, 2], 3) * Matern(0.5, 1, 6)
    moved = tg.constrained(jax.tree.map(lambda x: x - 9, tg.unconstrained(kernel)))
    stepped = retract(kernel, jax.tree.map(lambda x: -9 * x, kernel))
    assert all((x > 0).all() for x in jax.tree.leaves((moved, stepped)))
    assert_close(
        tg.to_dense(kernel.covariance(pd.Series([0, 2])))[:, 0, 1], np.array([1, 2]) / np.e
    )


def test_large_origin_costs_no_digits_in_float32():
    with jax.enable_x64(False):
        found = Matern(0.5, 1, 0.01).covariance(2_460_000 + np.array([0, 0.01]))
    assert_close(found.transition.ravel(), [1 / np.e], 1e-6)


def test_unsorted_traced_times_spoil_every_result():
    @jax.jit
    def results(times):
        def noisy(length):
            return tg.MvNormal(0, tg.add(Matern(1.5, 1, length).covariance(times), NOISE))

        p, slope = noisy(1.0), jax.grad(lambda length: noisy(length).log_prob(Y))(1.0)
        later, draw = p.marginal(slice(5, 8)), p.sample(jax.random.key(0))
        return tg.to_dense(p.cov), p.variance(), later.entropy(), draw, slope

    assert all(np.isnan(x).all() for x in results(TIMES[[0, 1, 2, 4, 3, 5, 6, 7]]))


def test_traced_faults_give_nan():
    @jax.jit
    def log_prob(times, length):
        return tg.MvNormal(0, tg.add(Matern(0.5, 1, length).covariance(times), NOISE)).log_prob(Y)

    assert np.isfinite(log_prob(TIMES, 1.0))
    assert np.isnan([log_prob(TIMES[::-1], 1.0), log_prob(TIMES, -1.0)]).all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda k: k.covariance([1, 0]), "sorted"),
        (lambda k: k.covariance([0, np.nan]), "NaN"),
        (lambda k: k.covariance(pd.date_range("2020", periods=3)), "timedelta64"),
        (
            lambda k: k.covariance(pd.Series(pd.date_range("2020", periods=3, tz="UTC"))),
            "timedelta64",
        ),
        (lambda k: k.covariance([date(2020, 1, 1)]), "timedelta64"),
        (lambda k: k.predict([0, 1], [1, 2], np.eye(2), [0]), "diagonal noise"),
        (lambda k: k.predict([0, 1], [1, 2], 0.1, [0]), "variances or deviations"),
        (lambda k: k.predict([0, 0], [1, 2], None, [0]), "times that tie"),
        (lambda k: 2 * k, "set its variance"),
        (lambda k: Matern(1, 1, 1), "0.5, 1.5 or 2.5"),
        (lambda k: Oscillator(1, 1, 0), "quality must be"),
    ],
)
def test_bad_input_names_its_cause(call, words):
    with pytest.raises(tg.TangentError, match=words):
        call(Matern(0.5, 1, 1))
