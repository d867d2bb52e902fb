"""`fit`, in JAX's default precision, against closed forms."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import tangents as tg
from tangents.processes import Matern

pytestmark = pytest.mark.usefixtures("single_precision")

RANDOM = np.random.default_rng(0)
T, NOISE = np.arange(40.0), RANDOM.normal(size=40)
GROUPS = np.repeat(np.eye(8), 5, axis=0)


def regression(p, X, y):
    return tg.MvNormal(X @ p["beta"], p["noise"]).log_prob(y)


@pytest.mark.parametrize(
    ("x", "unit"), [(T, 1), (T * 1e-9, 1e6), (T * 1e8, 1e-7), (2000 + T / 12, 1), (1e6 + T, 1)]
)
def test_regression_in_any_units(x, unit):
    X, y = np.column_stack([np.ones(40), x]), unit * (3 + T / 10 + NOISE)
    found = tg.fit(regression, {"beta": [0, 0], "noise": tg.ScaledIdentity(1, 40)}, X, y)
    line = scipy.stats.linregress(x, y)
    variance = np.mean((y - line.intercept - line.slope * x) ** 2)
    errors = np.array([line.intercept_stderr, line.stderr]) * (38 / 40) ** 0.5
    assert_allclose(
        (found.parameters["beta"] - [line.intercept, line.slope]) / errors, 0, atol=1e-5
    )
    assert_allclose(found.errors["beta"], errors, 1e-4)
    assert_allclose(found.parameters["noise"].scale, variance, 1e-5)
    assert_allclose(found.errors["noise"].scale, variance / 20**0.5, 1e-4)
    assert_allclose(found.aic, 6 + 40 * np.log(2 * np.pi * np.e * variance), 1e-10)
    assert found.at_boundary == () and not jax.config.jax_enable_x64
    assert found.parameters["noise"].scale.dtype == np.float32
    centre = found.errors_of(lambda p: {"mean": X.mean(0) @ p["beta"]})["mean"]
    assert_allclose(centre, (variance / 40) ** 0.5, 1e-4)


def test_it_traces_once_and_reads_data_as_brought():
    calls, frame = [], pd.DataFrame({"one": 1, "t": T}).astype({"one": "Int64"})

    def objective(beta, X, y, label):
        calls.append((X["t"].dtype, y.dtype, label["n"].dtype))
        return -jnp.sum((y - X @ beta) ** 2) / 2

    found = tg.fit(
        objective,
        pd.Series(0, frame.columns),
        frame,
        list(NOISE),
        frame.assign(n=np.float32(1), kind="text"),
    )
    assert calls == [(np.float64,) * 3]
    assert_allclose(found.parameters, np.polyfit(T, NOISE, 1)[::-1], 1e-9)
    assert [line.split()[0] for line in str(found).splitlines()[1:3]] == ["start[one]", "start[t]"]
    assert "<td>start[one]</td>" in found._repr_html_()
    with pytest.raises(TypeError, match="Store its `parameters`"):
        pickle.dumps(found)


def test_a_gaussian_stays_valid_and_its_unread_entries_have_no_row():
    x = RANDOM.multivariate_normal([1, -2], [[4, 3.9], [3.9, 4]], 200)
    found = tg.fit(lambda p, x: p.log_prob(x).sum(), tg.MvNormal(0, tg.Cholesky(np.eye(2))), x)
    cov = np.cov(x.T, ddof=0)
    assert_allclose(tg.to_dense(found.parameters.cov), cov, 1e-5)
    wishart = np.sqrt((cov**2 + np.outer(*[np.diag(cov)] * 2)) / 200)
    assert_allclose(found.errors_of(lambda p: tg.to_dense(p.cov)), wishart, 1e-4)
    assert "factor[1, 0]" in str(found) and "factor[0, 1]" not in str(found)


def test_it_steps_back_from_nan():
    found = tg.fit(lambda v: -20 * jnp.log(v) - 1e-3 / v, 50.0)
    assert_allclose([found.parameters, found.errors], [5e-5, 5e-5 / 20**0.5], 1e-5)


def test_a_saddle_is_left():
    found = tg.fit(lambda x: x[0] * x[1] - jnp.sum(x**4) - jnp.sum(x**2) / 4, np.zeros(2))
    assert_allclose(np.abs(found.parameters), 8**-0.5, 1e-6)


def one_way(p, y):
    prior = tg.MvNormal(0, tg.BlockDiagonal([tg.Flat(1), p["groups"]]))
    return prior.update(np.column_stack([np.ones(40), GROUPS]), y, p["noise"])[1]


@pytest.mark.parametrize(("ratio", "start"), [(0.5, 1), (0.98, 1e4), (1.03, 1e-30), (9, 1e-20)])
def test_a_variance_is_at_its_bound_only_if_it_belongs_there(ratio, start):
    """The REML estimates of a balanced design are those of its analysis of variance."""
    means = GROUPS @ (GROUPS.T @ NOISE) / 5
    within = np.sum((NOISE - means) ** 2) / 32
    between = means - means.mean()
    y = NOISE - means + between * np.sqrt(ratio * within * 7 / np.sum(between**2))
    given = {"groups": tg.ScaledIdentity(start, 8), "noise": tg.ScaledIdentity(1, 40)}
    found = tg.fit(one_way, given, y)
    groups, noise = (found.parameters[name].scale for name in given)
    if ratio > 1:
        assert found.at_boundary == ()
        assert_allclose([groups, noise], [within * (ratio - 1) / 5, within], 1e-3)
        assert_allclose(
            found.errors["groups"].scale, within * np.sqrt(2 * ratio**2 / 7 + 1 / 16) / 5, 2e-3
        )
    else:
        assert found.at_boundary == ("groups.scale",) and "at its bound" in str(found)
        assert groups < 1e-5 and np.isnan(found.errors["groups"].scale)
        assert_allclose(
            [noise, found.errors["noise"].scale],
            np.var(y, ddof=1) * np.array([1, (2 / 39) ** 0.5]),
            1e-4,
        )
        errors = found.errors_of(
            lambda p: [p["groups"].scale, p["groups"].scale + p["noise"].scale]
        )
        assert_allclose(errors, [np.nan, found.errors["noise"].scale], 1e-5)


def test_a_kernel_reads_times_with_a_large_origin():
    def objective(p, t, y):
        return tg.MvNormal(0, tg.add(p[0].covariance(t), p[1])).log_prob(y)

    start, y = (Matern(1.5, 1, 1), tg.ScaledIdentity(1, 40)), np.sin(T / 3) + NOISE / 10
    near, far = (tg.fit(objective, start, t, y) for t in (T, 1.7e9 + 60 * T))
    assert_allclose(far.value, near.value, 1e-8)
    assert_allclose(far.errors[0].length, 60 * near.errors[0].length, 1e-3)


def logistic(beta, X, y):
    return jnp.sum(jax.nn.log_sigmoid((2 * y - 1) * (X @ beta)))


LINE = np.column_stack([np.ones(40), T])
TIED = np.column_stack([np.ones(6), [1, 2, 3, 3, 4, 5]])
NOISY = {"beta": np.zeros(3), "noise": tg.ScaledIdentity(1, 40)}
FAULTS = {
    "vector": (lambda x: -(x**2), np.ones(2), (), r"one real scalar, but gave float64\[2\]"),
    "pair": (lambda x: (x, x), 1, (), "but gave a tuple"),
    "nan_start": (lambda x: jnp.log(x), -1, (), "not finite at the start"),
    "bound_start": (lambda D: -D.diag.sum(), tg.Diagonal([1, 0]), (), "on the boundary"),
    "empty": (lambda x: 0.0, {}, (), "holds 0 free numbers"),
    "many": (jnp.sum, np.zeros(5000), (), "holds 5,000 free numbers"),
    "separated": (logistic, np.zeros(2), (LINE, T > 20), "no maximum"),
    "separated_with_ties": (
        logistic,
        np.zeros(2),
        (TIED, np.arange(6) > 2),
        r"no maximum.*start\[0\] and start\[1\]",
    ),
    "loss": (lambda x: (x - 1) ** 2, 0, (), "no maximum"),
    "linear": (lambda x: x, 0, (), "no maximum"),
    "unused": (lambda p: -(p["a"] ** 2), {"a": 1, "b": 1}, (), "do not determine b:"),
    "collinear": (
        regression,
        NOISY,
        (np.column_stack([np.ones(40), T, 0.3 * T]), NOISE),
        r"do not determine beta\[1\] and beta\[2\]:",
    ),
    "curved": (
        lambda p: -50 * (p["a"] * p["b"] - 3) ** 2 - p["c"] ** 2,
        {"a": 1, "b": 2, "c": 1},
        (),
        "do not determine a and b:",
    ),
    "two_noises": (
        lambda p: tg.MvNormal(0, p[0] + p[1]).log_prob(NOISE),
        [tg.ScaledIdentity(v, 40) for v in (1, 2)],
        (),
        "do not determine start.0.scale and start.1.scale",
    ),
    "exact": (
        lambda S: tg.MvNormal(0, S).log_prob(np.zeros(3)),
        tg.ScaledIdentity(1, 3),
        (),
        "no maximum",
    ),
    "wall": (lambda v: -(jnp.sqrt(v) ** 2) - v * v, 1, (), "stops being finite"),
    "kink": (lambda x: -jnp.abs(x - 1), 0.3, (), "not smooth"),
    "flat_in_a_prior": (
        lambda S: tg.MvNormal(0, tg.Flat(2)).update(np.ones((40, 2)), NOISE, S)[1],
        tg.ScaledIdentity(1, 40),
        (),
        "flat",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_named(name):
    objective, start, data, message = FAULTS[name]
    with pytest.raises(tg.TangentError, match=message):
        tg.fit(objective, start, *data)


def test_the_librarys_own_reason_comes_through_where_the_search_turns():
    with pytest.raises(tg.FitError, match=r"still rises along c.*positive definite") as caught:
        tg.fit(
            lambda p: p["c"] + 0 * tg.MvNormal(0, jnp.eye(2) + p["c"] * np.eye(2)[::-1]).entropy(),
            {"c": 0},
        )
    assert_allclose(caught.value.parameters["c"], 1, 1e-3)


def test_an_interrupt_holds_the_best_point(monkeypatch):
    from tangents.fitting.surface import Surface

    call, count = Surface.__call__, iter(range(12))

    def interrupted(self, x):
        if next(count, None) is None:
            raise KeyboardInterrupt
        return call(self, x)

    monkeypatch.setattr(Surface, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        tg.fit(lambda p: -jnp.cosh(p["x"] - 5), {"x": 0})
    assert 0 < caught.value.parameters["x"] < 10


def test_it_is_refused_under_jit():
    with pytest.raises(tg.TangentError, match="cannot be traced"):
        jax.jit(lambda x: tg.fit(lambda x: -x * x, x))(1.0)


def test_progress_shows_only_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr("tangents.fitting.surface.SECONDS_BEFORE_PROGRESS", 0)
    tg.fit(lambda x: -x * x, 1)
    assert not capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    tg.fit(lambda x: -x * x, 1)
    assert "evaluations" in capsys.readouterr().err


def test_expectation_of_a_skewed_posterior():
    """Under flat priors, the variance is inverse gamma, and the mean is Student's t."""
    y = NOISE[:12]
    found = tg.fit(
        regression, {"beta": [0], "noise": tg.ScaledIdentity(1, 12)}, np.ones((12, 1)), y
    )
    variance = scipy.stats.invgamma(4.5, scale=np.sum((y - y.mean()) ** 2) / 2)
    means = found.expectation(lambda p: [p["noise"].scale, p["beta"][0], p["noise"].scale > 1.1, 2])
    exact = np.array([variance.mean(), y.mean(), variance.sf(1.1), 2])
    assert np.all(np.abs(means - exact) <= 0.01 * np.array([variance.std(), 0.3, 0.5, 1e-9]))


def test_expectation_from_a_bound_and_in_six_dimensions():
    at_bound = tg.fit(lambda D: -2 * D.diag[0], tg.Diagonal([1]))
    assert at_bound.at_boundary == ("diag[0]",)
    assert_allclose(at_bound.expectation(lambda D: D.diag), 0.5, 0.01)
    shapes = np.arange(4.0, 10)
    found = tg.fit(
        lambda D: jnp.sum((shapes - 1) * jnp.log(D.diag) - D.diag), tg.Diagonal(np.ones(6))
    )
    assert_allclose((found.expectation(lambda D: D.diag) - shapes) / shapes**0.5, 0, atol=0.01)


@pytest.mark.parametrize(
    ("objective", "start", "f"),
    [
        (
            lambda D: jnp.sum(-jnp.log(D.diag) - 1 / D.diag),
            tg.Diagonal([3]),
            lambda D: jnp.log(D.diag),
        ),
        (lambda x: jnp.logaddexp(-x * x / 2, -60), 1, jnp.tanh),
        (lambda x: -jnp.log1p(x * x) / 2, 1, jnp.tanh),
        (lambda x: -jnp.log1p(x * x), 1, jnp.abs),
    ],
    ids=["no_peak", "low_plateau", "heavy_tail", "no_mean"],
)
def test_an_improper_posterior_is_refused(objective, start, f):
    found = tg.fit(objective, start)
    with pytest.raises(tg.FitError, match="improper"):
        found.expectation(f)


def test_a_long_fit_is_compiled_again_but_not_traced_again(monkeypatch):
    clock, calls = iter(range(10**6)), []
    monkeypatch.setattr("tangents.kernels.xla.tiered.perf_counter", lambda: next(clock))
    found = tg.fit(lambda x: calls.append(x) or -jnp.cosh(x - 5), 0)
    assert len(calls) == 1 and next(clock) > 20
    assert_allclose([found.parameters, found.errors], [5, 1], 1e-6)
