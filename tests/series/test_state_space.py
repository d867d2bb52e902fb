"""Every call of a `StateSpace`, and its derivatives, against dense algebra."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import tangents as tg
from tests.adversarial.platforms import platforms
from tests.series import dense
from tests.series.dense import EXAMPLES, example
from tests.zoo import assert_close

examples = pytest.mark.parametrize("name", EXAMPLES)


def with_pullback(function, model, ys):
    """The results, and the gradient of a fixed mixture of them."""

    def mixed(model, ys):
        found = function(model, ys)
        flat = ravel_pytree(found)[0]
        return flat @ jnp.cos(jnp.arange(len(flat), dtype=float)), found

    return jax.jit(jax.grad(mixed, (0, 1), has_aux=True))(model, ys)


@pytest.mark.covering("varying-cpu", "flat-cpu", "dense noise-cpu")
@platforms
@examples
def test_log_prob_and_its_gradient(name, platform):
    model, ys, seen = example(name)
    with platform():
        found = with_pullback(lambda model, ys: model.log_prob(ys, observed=seen), model, ys)
    assert_close(
        found, with_pullback(lambda *xs: dense.smoothed(*xs, seen).log_prob, model, ys), 1e-8
    )


@pytest.mark.covering("exact-cpu", "plain-accelerator")
@platforms
@examples
def test_smoother_and_its_gradient(name, platform):
    model, ys, seen = example(name)

    def ours(model, ys):
        path = model.smooth(ys, observed=seen)
        return (
            path.log_evidence,
            path.marginals.mean,
            path.marginals.cov.matrix,
            path.cross_covariances,
        )

    def theirs(model, ys):
        found = dense.smoothed(model, ys, seen)
        return found.log_prob, found.means, found.marginals, found.crossed

    with platform():
        assert_close(with_pullback(ours, model, ys), with_pullback(theirs, model, ys), 1e-7)


@pytest.mark.covering("flat-cpu")
@platforms
@examples
def test_filter_and_its_gradient(name, platform):
    (model, ys, seen), fixed = example(name), {"flat": 2, "exact": 4}.get(name, 0)

    def ours(model, ys):
        states, evidence = model.filter(ys, observed=seen)
        return jnp.cumsum(evidence)[fixed:], states.mean[fixed:], states.cov.matrix[fixed:]

    def theirs(model, ys):
        times = range(fixed, len(ys))
        found = [
            dense.smoothed(model, ys, seen & (np.arange(len(ys)) <= t)[:, None]) for t in times
        ]
        rows = [(x.log_prob, x.means[t], x.marginals[t]) for t, x in zip(times, found, strict=True)]
        return tuple(map(jnp.stack, zip(*rows, strict=True)))

    with platform():
        assert_close(with_pullback(ours, model, ys), with_pullback(theirs, model, ys), 1e-7)


@pytest.mark.covering("flat")
@examples
def test_hessian(name):
    model, ys, seen = example(name)
    point, unravel = ravel_pytree(model)
    direction = jnp.cos(jnp.arange(len(point), dtype=float))

    def curvature(log_prob):
        gradient = jax.grad(lambda x: log_prob(unravel(x)))
        return jax.jit(lambda x: jax.jvp(gradient, (x,), (direction,))[1])(point)

    found = curvature(lambda model: model.log_prob(ys, observed=seen))
    assert_close(found, curvature(lambda model: dense.smoothed(model, ys, seen).log_prob), 1e-7)


def standard_errors(draws, mean, cov):
    """The worst error of the draws' mean and covariance, in standard errors."""
    draws, scale = np.reshape(draws, (len(draws), -1)), np.sqrt(np.abs(np.diag(cov))) + 1e-6
    in_cov = (np.cov(draws.T) - cov) / np.outer(scale, scale) / 2**0.5
    return (
        max(np.abs((draws.mean(0) - mean) / scale).max(), np.abs(in_cov).max()) * len(draws) ** 0.5
    )


@pytest.mark.covering("exact")
@examples
def test_paths_have_the_posteriors_moments(name):
    model, ys, seen = example(name)
    draws = model.smooth(ys, observed=seen).sample(jax.random.key(0), 40_000)
    expected = jax.jit(lambda: dense.smoothed(model, ys, seen))()
    assert standard_errors(draws, expected.means.ravel(), expected.cov.reshape(18, 18)) < 4.5
    if name == "exact":
        assert_close((np.array(draws[0]) @ model.observation.T)[seen], ys[seen])


@pytest.mark.whole
@pytest.mark.parametrize("name", ["plain", "dense noise", "known start", "varying"])
def test_samples_and_covariance_of_the_series(name):
    model = example(name)[0]
    mean, cov, _, H, offset, R = jax.jit(lambda: dense.joint(model, 6))()
    states, ys = model.sample(jax.random.key(0), 6, 40_000)
    assert standard_errors(states, mean, cov) < 4.5
    assert standard_errors(ys, H @ mean + offset, H @ cov @ H.T + R) < 4.5
    assert_close(tg.to_dense(model.covariance(6)), H @ cov @ H.T + R)


@pytest.mark.whole
def test_samples_are_reparameterised():
    (model, ys, seen), key = example("plain"), jax.random.key(0)

    @jax.jit
    def total(s):
        moved = jax.tree.map(lambda x: s * x, model)
        return moved.sample(key, 6)[1].sum() + jnp.sum(
            moved.smooth(ys, observed=seen).sample(key) ** 2
        )

    assert_close(jax.grad(total)(1.0), (total(1 + 1e-6) - total(1 - 1e-6)) / 2e-6, 1e-6)


def level(noise, **options):
    return tg.StateSpace(
        tg.MvNormal(0, tg.Flat(1)), [[1]], tg.ScaledIdentity(noise, 1), [[1]], [[2]], **options
    )


def test_batches_of_models_and_of_series_broadcast():
    noises, ys = np.array([1.0, 3])[:, None], np.array([[3, 4], [0, 2], [1, 1]])[..., None]
    variances, steps = noises + 4, np.diff(ys[..., 0]).T
    expected = -(steps**2 / variances + np.log(2 * np.pi * variances)) / 2
    assert_close(level(noises).log_prob(ys), expected)
    assert_close(level(noises)[1, 0].log_prob(ys), expected[1])
    gradient = jax.jit(jax.vmap(jax.grad(lambda q: level(q).log_prob(ys[0]))))(noises[:, 0])
    assert_close(gradient, (1 / variances - 1)[:, 0] / variances[:, 0] / 2)
    path = level(noises).smooth(ys)
    assert_close(path.log_evidence, expected)
    assert path.marginals.batch_shape == (2, 3, 2)
    draws = path.sample(jax.random.key(0), 5)
    assert (
        draws.shape == (5, 2, 3, 2, 1) and len(np.unique(draws - path.marginals.mean[None])) == 60
    )


def test_flat_coordinates_have_infinite_variance_until_they_are_fixed():
    trend = tg.StateSpace(tg.MvNormal(0, tg.Flat(2)), [[1, 1], [0, 1]], None, [[1, 0]], [[2]])
    states, evidence = trend.filter([3, np.nan, 5, 7], observed=[True, False, True, True])
    assert np.allclose(states.variance()[:3], [[2, np.inf], [np.inf, np.inf], [2, 1]])
    assert_close(states.mean[2], np.array([5, 1]))
    # Two points on a line have the density of their map to its level and slope.
    assert_close(evidence, [0, 0, -np.log(2), -(1 / 7 + np.log(14 * np.pi)) / 2])


@pytest.mark.whole
def test_series_of_one_time():
    model, ys, seen = example("varying", T=1)
    expected = dense.smoothed(model, ys, seen)
    assert_close(model.smooth(ys).marginals.cov.matrix, expected.marginals)
    assert_close(model.filter(ys)[1][0], expected.log_prob)
    found = with_pullback(lambda model, ys: model.log_prob(ys), model, ys)[1]
    assert_close(found, expected.log_prob)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_program_does_not_grow_with_the_series(platform):
    model = example("flat")[0]
    gradient = jax.jit(jax.grad(lambda model, ys: model.log_prob(ys)))

    def program(T):
        return (
            gradient.trace(model, jax.ShapeDtypeStruct((T,), float))
            .lower(lowering_platforms=(platform,))
            .as_text()
        )

    short, long = program(10**5), program(10**6)
    assert len(long) < 1.05 * len(short)
    assert max(loop_lengths(long)) < 100


def loop_lengths(program):
    """The fixed bound of each loop in a lowered program. A search, or a repair, has none."""
    pattern = r"cond \{\n\s*%\w+ = stablehlo.constant dense<(\d+)>"
    return [int(length) for length in re.findall(pattern, program)]


@pytest.mark.whole
@pytest.mark.parametrize("call", ["filter", "smooth"])
def test_states_take_few_rounds_on_an_accelerator(call):
    model, ys = example("flat")[0], jax.ShapeDtypeStruct((10**6,), float)
    traced = jax.jit(lambda model, ys: getattr(model, call)(ys)).trace(model, ys)
    assert max(loop_lengths(traced.lower(lowering_platforms=("cuda",)).as_text())) < 100
