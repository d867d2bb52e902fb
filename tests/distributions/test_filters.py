"""The manual's filter and smoother, on real series, and at singular states."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from statsmodels.datasets import nile, sunspots

import tangents as tg
from tests.adversarial.series import run_filter, run_smoother
from tests.zoo import Maker, assert_close

NILE = nile.load_pandas().data["volume"].to_numpy(float)[:, None]
STATES = {"Cholesky": tg.Cholesky.from_matrix, "Semidefinite": tg.Semidefinite}
states = pytest.mark.parametrize("state", STATES.values(), ids=STATES)


@jax.jit
def local_level(start, ys):
    F, Q, R = jnp.eye(1), tg.ScaledIdentity(1469.1, 1), tg.ScaledIdentity(15099, 1)
    filtered, evidence = run_filter(start, F, Q, F, R, ys)
    return evidence, jnp.append(run_smoother(filtered, F, Q).mean, filtered[-1].mean)


@pytest.mark.covering("Cholesky")
@states
def test_nile_local_level(state):
    start = tg.MvNormal(0, state([[1e7]]))
    evidence, means = local_level(start, NILE)
    assert_close(evidence, -641.5855785, 1e-9)
    assert_close(means[np.array([0, 49, 99])], [1111.2202576, 834.7632590, 798.3702926], 1e-9)
    gappy = NILE.copy()
    gappy[20:40] = gappy[60:80] = np.nan
    assert_close(local_level(start, gappy)[0], -389.6269775, 1e-9)


def test_nile_from_a_known_first_state():
    evidence, means = local_level(tg.MvNormal(1100, tg.Semidefinite([[0]])), NILE)
    assert_close((evidence, means[0]), (-637.6324751, 1100), 1e-9)


def trend(dtype, ys, vagueness=1e12):
    start = tg.MvNormal(0, tg.Cholesky(np.eye(2, dtype=dtype) * vagueness**0.5))
    F, Q, H, R = (np.array(x, dtype) for x in ([[1, 1], [0, 1]], [1469.1, 10], [[1, 0]], [15099]))
    return jax.jit(run_filter)(start, F, tg.Diagonal(Q), H, tg.Diagonal(R), ys.astype(dtype))


@pytest.mark.usefixtures("optimised")
def test_nile_trend_under_a_vague_prior_in_float32():
    evidence = trend("float32", NILE)[1]
    assert evidence.dtype == "float32"
    assert_close(evidence, -660.77257, 1e-4)


def test_prior_as_vague_as_float32_can_hold():
    """Beside this state the noise is rounding, but it is definite, and so the state is too."""
    single, double = (trend(dtype, NILE, vagueness=1e17)[1] for dtype in ("float32", "float64"))
    assert_close(single, double, 1e-4)


@pytest.mark.whole
@pytest.mark.usefixtures("optimised")
def test_float32_does_not_drift_over_100_000_steps():
    ys = np.resize(NILE, (100_000, 1))
    single, double = (trend(dtype, ys)[0][-1000:] for dtype in ("float32", "float64"))
    assert_close(single.mean, double.mean, 1e-5)
    assert_close(single.cov.factor, double.cov.factor, 1e-5)


def joint(mean, cov, F, Q, H, R, count):
    """The mean and covariance of all the states, then the same for all the observations."""
    powers = [jnp.linalg.matrix_power(F, k) for k in range(count)]
    spread = jnp.block(
        [[powers[i - j] if i >= j else 0 * F for j in range(count)] for i in range(count)]
    )
    states = spread @ jax.scipy.linalg.block_diag(cov, *[Q] * (count - 1)) @ spread.T
    means, seen = spread[:, : len(F)] @ mean, jnp.kron(jnp.eye(count), H)
    return means, states, seen, seen @ states @ seen.T + jnp.kron(jnp.eye(count), R)


def dense_evidence(mean, cov, F, Q, H, R, ys):
    means, _, seen, total = joint(mean, cov, F, Q, H, R, len(ys))
    kept = ~np.isnan(ys.ravel())
    offset, total = (ys.ravel() - seen @ means)[kept], total[np.ix_(kept, kept)]
    return (
        -(offset @ jnp.linalg.solve(total, offset) + jnp.linalg.slogdet(2 * np.pi * total)[1]) / 2
    )


def autoregression(a, b, variance):
    return jnp.array([[a, b], [1, 0]]), jnp.array([[variance, 0], [0, 0]]), jnp.eye(1, 2)


def test_sunspots_observed_exactly():
    series = sunspots.load_pandas().data["SUNACTIVITY"].to_numpy()
    F, Q, H = autoregression(1.39, -0.69, 275.0)
    start = tg.MvNormal(0, tg.Semidefinite(scipy.linalg.solve_discrete_lyapunov(F, Q)))
    ys = (series - series.mean())[:, None]
    filtered, evidence = jax.jit(run_filter)(start, F, tg.Semidefinite(Q), H, None, ys)
    assert_close(evidence, -1307.3222787, 1e-9)
    assert not np.any(filtered.cov.matrix[1:])  # both lags are then known, with no rounding left


@pytest.mark.covering("exact")
@pytest.mark.parametrize("case", ["exact", "noise at zero", "Cholesky"])
def test_hessian_of_the_evidence_at_singular_states(case):
    """The parameters include variances at zero, whose growth changes the state's rank."""
    ys = np.array([[0.5], [np.nan], [-1], [0.3], [2]])

    def model(x):
        F, Q, H = autoregression(*x[:3])
        cov = jnp.array([[1, x[3]], [x[3], 1]]) + float(case == "Cholesky") * jnp.eye(2)
        R = x[5] * jnp.eye(1) * float(case != "exact") + float(case == "Cholesky")
        return x[:2], cov, F, Q + x[4] * jnp.eye(2), H, R

    def ours(x):
        mean, cov, F, Q, H, R = model(x)
        start = tg.MvNormal(mean, STATES.get(case, tg.Semidefinite)(cov))
        R = None if case == "exact" else tg.Semidefinite(R)
        return run_filter(start, F, tg.Semidefinite(Q), H, R, ys)[1]

    def orders(f):
        return jax.jit(lambda x: (*jax.value_and_grad(f)(x), jax.hessian(f)(x)))

    x = jnp.array([0.9, -0.4, 2, 1, 0, 0])
    assert_close(orders(ours)(x), orders(lambda x: dense_evidence(*model(x), ys))(x), 1e-9)


@pytest.mark.whole
@states
def test_smoother_and_its_gradient_under_vmap(state):
    """Semidefinite starts with a coordinate that is known, and stays so: the gain is a pinv's."""
    make, count = Maker(), 4
    ys = make.normal(2, count, 2)
    ys[0, 1], ys[1, 2, 0] = np.nan, np.nan
    known = state is tg.Semidefinite
    keep = np.array([1, 1, 1.0 - known])
    H, F = make.normal(2, 3), np.triu(make.array(3)) / 2

    def model(x):
        return jnp.ones(3), jnp.diag(keep * x), F * x[0], jnp.diag(keep * x**2), H, jnp.diag(x[1:])

    def ours(x, ys):
        mean, cov, F, Q, H, R = model(x)
        Q = state(Q)
        smoothed = run_smoother(run_filter(tg.MvNormal(mean, state(cov)), F, Q, H, R, ys)[0], F, Q)
        return jnp.concatenate([smoothed.mean.ravel(), smoothed.variance().ravel()])

    def dense(x, ys):
        means, states, seen, total = joint(*model(x), count)
        kept = ~np.isnan(ys.ravel())
        gain = jnp.linalg.solve(total[np.ix_(kept, kept)], seen[kept] @ states).T
        mean = means + gain @ (ys.ravel() - seen @ means)[kept]
        return jnp.concatenate([mean[:-3], jnp.diag(states - gain @ seen[kept] @ states)[:-3]])

    def with_gradient(f):
        return lambda x, ys: (f(x, ys), jax.grad(lambda x: jnp.sin(f(x, ys)).sum())(x))

    x = make.positive(3)
    actual = jax.jit(jax.vmap(with_gradient(ours), (None, 0)))(x, ys)
    for i in range(2):
        expected = jax.jit(lambda x, i=i: with_gradient(dense)(x, ys[i]))(x)
        assert_close([part[i] for part in actual], expected, 1e-9)


@states
def test_model_that_varies_in_time(state):
    make = Maker()
    Fs, Qs, ys = make.normal(3, 2, 2), tg.Diagonal(make.positive(3, 2)), make.normal(3, 2)

    def step(p, model):
        F, Q, y = model
        return p.affine(F, noise=Q).update(F.T, y, Q)

    start = tg.MvNormal(1, state(np.eye(2)))
    last, evidence = jax.jit(lambda: jax.lax.scan(step, start, (Fs, Qs, ys)))()
    mean, cov = np.ones(2), np.eye(2)
    for F, q, y, found in zip(Fs, Qs.diag, ys, evidence, strict=True):
        mean, cov = F @ mean, F @ cov @ F.T + np.diag(q)
        predicted = F.T @ cov @ F + np.diag(q)
        assert_close(found, scipy.stats.multivariate_normal(F.T @ mean, predicted).logpdf(y))
        gain = cov @ F @ np.linalg.inv(predicted)
        mean, cov = mean + gain @ (y - F.T @ mean), cov - gain @ F.T @ cov
    assert_close((last.mean, tg.to_dense(last.cov)), (mean, cov))
