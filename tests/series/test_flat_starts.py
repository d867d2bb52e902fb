"""A flat start loses nothing: uncentred regressors, hidden steps, and rounding in the model."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import tangents as tg
from tests.series.dense import smoothed
from tests.zoo import assert_close, largest_array, or_none

N, TREND = tg.MvNormal, np.array([[1.0, 1], [0, 1]])


def regression(x, noise=None, variance=1.0):
    rows = np.column_stack([np.ones(len(x)), x])[:, None]
    return tg.StateSpace(
        N(0, tg.Flat(2)), np.eye(2), noise, rows, [[variance]], varying="observation"
    )


@pytest.mark.parametrize(
    ("is_double", "origin", "gap"),
    [(False, 2000, 1 / 12), (True, 1.7e9, 1)],
    ids=["years", "seconds"],
)
def test_filter_keeps_every_row_of_an_uncentred_regression(is_double, origin, gap):
    t = np.arange(300)
    y = np.sin(t) + 0.01 * t
    with jax.enable_x64(is_double):
        model = regression(origin + gap * t)
        states, terms = model.filter(y)
        means, variances, total = map(np.asarray, (states.mean, states.variance(), terms.sum()))
        assert_close(total, model.log_prob(y), 1e-4)
    for count in (12, 68, 300):
        x = gap * t[:count]
        assert_close(variances[count - 1, 1], 1 / np.var(x) / count, 5e-3)
        assert_close(means[count - 1, 1], np.polyfit(x, y[:count], 1)[0], 5e-3)


def test_uncentred_regressor_beside_a_moving_level(single_precision):
    t = np.arange(24)
    model = regression(2000 + t / 12, tg.Diagonal([1, 0]), 0.5)
    found = or_none(model.log_prob, np.round(np.sin(t) + 0.1 * t, 1), match="entre.*float64")
    assert found is None or found == pytest.approx(-30.1587, abs=0.01)


def test_slope_of_a_tiny_smoothed_variance(single_precision):
    def variance(r):
        model = tg.StateSpace(N(0, tg.Flat(2)), TREND, None, [[1, 0]], [[r]])
        return model.smooth(np.zeros(5000)).marginals.variance()[0, 1]

    exact = 1 / np.var(np.arange(5000)) / 5000
    value, slope = jax.jit(jax.value_and_grad(variance))(1.0)
    assert_close(value, exact, 1e-2)
    assert np.isnan(slope) or slope == pytest.approx(exact, rel=1e-2)


def test_long_hidden_front(single_precision):
    t = np.arange(250)
    model = tg.StateSpace(N(0, tg.Flat(2)), TREND, tg.Diagonal([0.5, 0.1]), [[1, 0]], [[0.5]])
    y, seen = np.sin(t), t >= 200

    @jax.jit
    def run(seen):
        path, terms = model.smooth(y, observed=seen), model.filter(y, observed=seen)[1]
        return jnp.stack([model.log_prob(y, observed=seen), path.log_evidence, terms.sum()])

    assert_close(run(seen), [-70.98] * 3, 1e-4)


def test_hidden_front_that_forgets_a_state():
    model = tg.StateSpace(
        N(0, tg.Flat(2)), [[1, 1], [0, 0.7]], tg.Diagonal([0.5, 0.01]), [[1, 0]], [[1]]
    )
    y = np.append(np.zeros(60), [1, 2.1, 2.9, 4.2, 5, 6.1])
    assert_close(model.log_prob(y, observed=np.arange(66) >= 60), 15.11029059, 1e-9)


@pytest.mark.covering("partly")
@pytest.mark.parametrize("start", ["wholly", "partly"])
def test_hidden_front_has_the_dense_smoother_and_its_gradient(start, standard_promotion):
    ys, seen = np.sin(np.arange(26.0))[:, None], np.arange(26)[:, None] >= 20
    cov = tg.Flat(3) if start == "wholly" else tg.BlockDiagonal([tg.Flat(2), [[2.0]]])

    def build(x):
        F = jax.scipy.linalg.block_diag(TREND, x[0][None, None])
        return tg.StateSpace(N(0, cov), F, tg.Diagonal(x[1:4]), [[1, 0, 1]], x[4][None, None])

    def ours(x):
        path = build(x).smooth(ys, observed=seen)
        found = path.log_evidence, path.marginals.mean, tg.to_dense(path.marginals.cov)
        return *found, path.cross_covariances, build(x).log_prob(ys, observed=seen)

    def theirs(x):
        found = smoothed(build(x), ys, seen)
        return found.log_prob, found.means, found.marginals, found.crossed, found.log_prob

    x, direction = jnp.array([0.9, 0.5, 0.1, 0.3, 0.4]), jnp.sin(jnp.arange(1.0, 6))
    found, expected = (jax.jit(partial(jax.jvp, f))((x,), (direction,)) for f in (ours, theirs))
    assert_close(found, expected, 1e-5)


def test_rounding_in_a_rotation_does_not_reach_an_idle_state():
    def rotation(angle):
        return [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]

    F = scipy.linalg.block_diag(1, rotation(np.pi / 2), rotation(np.pi))
    model = tg.StateSpace(N(0, tg.Flat(5)), F, tg.ScaledIdentity(0.1, 5), [[1, 1, 0, 1, 0]], [[1]])
    assert or_none(model.log_prob, np.sin(np.arange(40)), match="flat") is None


def test_empty_flat_block():
    def arma(start):
        return tg.StateSpace(N(0, start), [[0.5]], [[1]], [[1]], None).log_prob([1, 2])

    assert_close(arma(tg.BlockDiagonal([tg.Flat(0), [[2.0]]])), arma([[2.0]]))


def test_stationary_near_a_unit_root(single_precision):
    phi = float(np.float32(0.9999))
    assert_close(tg.stationary([[phi]], [[1]]).matrix[0, 0], 1 / (1 - phi**2), 3e-6)
    F, Q = np.float32([[2.85, -2.7075, 0.857375], [1, 0, 0], [0, 1, 0]]), np.diag([1.0, 0, 0])
    found = or_none(lambda F: tg.stationary(F, Q).matrix, F, match="float64")
    if found is not None:
        assert_close(found, scipy.linalg.solve_discrete_lyapunov(F.astype(float), Q), 1e-2)


def test_memory_is_linear_in_the_number_of_series():
    T, m = 1000, 500

    def model(x):
        noise = tg.Diagonal(x[0] * jnp.ones(m))
        return tg.StateSpace(N(0, np.eye(2)), x[1] * TREND, np.eye(2), np.ones((m, 2)), noise)

    def sample(x, ys):
        return model(x).smooth(ys, observed=ys > 0).sample(jax.random.key(0))

    def curvature(x, ys):
        return jax.hessian(lambda x: model(x).log_prob(ys, observed=ys > 0))(x)

    for work in (sample, curvature):
        assert largest_array(work, jnp.ones(2), jnp.ones((T, m))) < 50 * T * m
