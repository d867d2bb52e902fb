"""A definite state keeps its rank, and where rounding would decide a rank there is no number."""

from functools import partial

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg

import tangents as tg
from tests.adversarial.series import run_filter, run_smoother
from tests.zoo import assert_close

TREND = np.array([[1.0, 1], [0, 1]])


def moving_average(polynomial, variance=1.0):
    shocks = np.array(polynomial)[:, None]
    F, Q = np.eye(len(shocks), k=1), variance * shocks @ shocks.T
    return F, Q, scipy.linalg.solve_discrete_lyapunov(F, Q)


def airline():
    """The 14 states of the moving average, behind the last 13 values of the series."""
    A, shocks, settled = moving_average(
        np.convolve([1, -0.4018], [1, *[0] * 11, -0.5569]), 0.001348
    )
    F = scipy.linalg.block_diag(np.eye(13, k=-1), A)
    F[0, [0, 11, 12, 13]] = 1, 1, -1, 1
    return (
        F,
        scipy.linalg.block_diag(np.zeros((13, 13)), shocks),
        scipy.linalg.block_diag(1e6 * np.eye(13), settled),
    )


@pytest.mark.parametrize("model", [moving_average([1, 0.5]), airline()], ids=["MA(1)", "airline"])
def test_smoother_whose_rounding_would_grow_gives_no_number(model):
    F, Q, start = model

    def smooth(ys):
        p, noise = tg.MvNormal(0, tg.Semidefinite(start)), tg.Semidefinite(Q)
        return run_smoother(run_filter(p, F, noise, np.eye(1, len(F)), None, ys)[0], F, noise)

    assert np.isnan(jax.jit(smooth)(np.ones((61, 1))).variance()[0]).all()


def test_eager_smoother_of_an_exact_moving_average_names_the_remedy(single_precision):
    F, Q, start = moving_average([1, 0.5])
    p, noise = tg.MvNormal(0, tg.Semidefinite(start)), tg.Semidefinite(Q)
    filtered = run_filter(p, F, noise, np.eye(1, 2), None, np.ones((40, 1)))[0]
    with pytest.raises(tg.TangentError, match=r"StateSpace\.smooth"):
        for t in range(38, -1, -1):
            filtered[t].reverse(F, noise=noise)
    path = tg.StateSpace(p, F, noise, np.eye(1, 2), None).smooth(np.ones(40))
    assert_close(path.marginals.variance()[0, 1], 3 / 64, 1e-5)


@pytest.mark.parametrize(
    "noise",
    [tg.Diagonal([1e-4, 1e-4]), tg.Semidefinite(1e-4 * np.eye(2)), tg.LowRank(1e-2 * np.eye(2))],
    ids=lambda noise: type(noise).__name__,
)
def test_gain_of_a_definite_state_does_not_depend_on_the_class_of_the_noise(noise):
    with mpmath.workdps(50):
        P, F = mpmath.diag([1e-4, 1e12]), mpmath.matrix(TREND.tolist())
        exact = P * F.T * (F * P * F.T + 1e-4 * mpmath.eye(2)) ** -1
    gain = tg.MvNormal(0, tg.Cholesky(np.diag([0.01, 1e6]))).reverse(TREND, noise=noise)[0]
    assert_close(gain, np.array(exact.tolist(), float), 1e-7)
    assert_close(gain, np.array([[1, -1], [1, 2]]) / 3, 1e-7)


def test_vague_semidefinite_gives_the_true_likelihood_or_no_number():
    ys = np.cos(np.arange(20.0))[:, None]

    @jax.jit
    def evidence(cov):
        Q, R = tg.LowRank([[0], [0.1]]), tg.ScaledIdentity(0.5, 1)
        return run_filter(tg.MvNormal(0, cov), TREND, Q, np.eye(1, 2), R, ys)[1]

    for variance in 10.0 ** np.arange(4, 20):
        found = evidence(tg.Semidefinite(variance * np.eye(2)))
        if variance < 1e10 or not np.isnan(found):
            assert_close(found, evidence(tg.Cholesky(variance**0.5 * np.eye(2))), 1e-3)
    with pytest.raises(tg.NotPositiveDefiniteError, match="Start from a Cholesky"):
        tg.MvNormal(0, tg.Semidefinite(np.diag([0.5, 1e18]))).affine(
            TREND, noise=tg.Diagonal([0, 1])
        )


def test_vague_state_with_singular_noise_has_a_factor_in_float32():
    F, p = TREND.astype("float32"), tg.MvNormal(0, tg.Cholesky(np.diag(np.float32([0.7, 1e6]))))
    factor = p.affine(F, noise=tg.LowRank(np.float32([[0], [0.1]]))).cov.factor
    assert np.allclose(np.abs(factor), [[1e6, 0], [1e6, 0.5**0.5]], rtol=1e-5, atol=0)


def test_fading_coordinate_keeps_its_factor_in_float32():
    F, Q = np.diag(np.float32([1, 0.5])), tg.Diagonal(np.float32([0.1, 0]))
    start = tg.MvNormal(0, tg.Cholesky(np.eye(2, dtype="float32")))
    end = jax.lax.fori_loop(0, 80, lambda _, p: p.affine(F, noise=Q), start)
    assert np.allclose(jnp.abs(end.cov.factor), np.diag([3, 2.0**-80]), rtol=1e-5, atol=0)


def test_vague_direction_that_stays_unseen_in_float32():
    """One season is missing for two years, so its vagueness stays mixed into every coordinate."""
    F = scipy.linalg.block_diag(1, np.vstack([-np.ones(3), np.eye(2, 3)]))
    H, ys = np.array([[1.0, 1, 0, 0]]), np.cos(np.arange(24.0))[:, None]
    ys[[2, 6]] = np.nan

    @partial(jax.jit, static_argnums=1)
    def evidence(deviation, dtype):
        start = tg.MvNormal(0, tg.Cholesky((deviation * jnp.eye(4)).astype(dtype)))
        model = F, tg.Diagonal([0.05, 0.05, 0, 0]), H, tg.Diagonal([0.25]), ys
        return run_filter(start, *jax.tree.map(lambda x: x.astype(dtype), model))[1]

    for deviation in (1e3, 1e4, 1e5, 1e6, 1e7, 1e9):
        found = float(evidence(deviation, "float32"))
        if deviation <= 1e6 or not np.isnan(found):
            assert_close(found, evidence(deviation, "float64"), min(2e-8 * deviation, 0.02))
    with pytest.raises(tg.NotPositiveDefiniteError, match="Tighten the prior"):
        tg.MvNormal(0, tg.Cholesky([[1e17, 0], [-1e17, 1]])).update([[1, 1]], [0], [[1]])
