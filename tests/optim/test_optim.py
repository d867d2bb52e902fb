from itertools import product

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tangents as tg
from tangents.optim import fisher_descent, keep_positive, register_retraction, retract
from tangents.testing import random_tangent
from tests.zoo import STRUCTURES, Maker, S, assert_close, twin

pytestmark = pytest.mark.usefixtures("standard_promotion")
N = tg.MvNormal
dense = jax.jit(twin)


def is_definite(cov):
    """By NumPy's eigenvalues in float64, which the step was not chosen to satisfy."""
    if isinstance(cov, tg.Cholesky):  # squaring a factor would lose its small eigenvalues
        return bool(np.all(np.linalg.eigvals(np.tril(cov.factor)) != 0))
    if isinstance(cov, tg.Kronecker):
        return is_definite(cov.a) and is_definite(cov.b)
    a = np.asarray(dense(jax.tree.map(lambda x: np.asarray(x, float), cov)))
    deviations = np.sqrt(np.abs(np.diag(a)))
    return np.linalg.eigvalsh(a / np.outer(deviations, deviations))[0] > 0


def stepper(optimizer, loss):
    @eqx.filter_jit
    def step(params, state):
        updates, state = optimizer.update(eqx.filter_grad(loss)(params), state, params)
        return eqx.apply_updates(params, updates), state

    return step


def one_step(optimizer, loss, params):
    return stepper(optimizer, loss)(params, optimizer.init(params))[0]


def test_plain_addition_leaves_the_cone_and_retract_does_not():
    A, step = tg.PDMat(0.1 * np.eye(2)), tg.PDMat(-0.5 * np.eye(2))
    assert_close((A + step).matrix, -0.4 * np.eye(2))
    assert np.all(np.linalg.eigvalsh(retract(A, step).matrix) > 0)
    outside = retract({"d": tg.Diagonal([0.1]), "x": 1.0}, {"d": tg.Diagonal([-0.5]), "x": 2.0})
    assert_close((outside["d"].diag[0], outside["x"]), (-0.4, 3))


@pytest.mark.covering(
    "dense", "cholesky", "low_rank", "kronecker", "blocks", "banded", "diagonal", "scaled"
)
@pytest.mark.parametrize("name", [*STRUCTURES, "inverse_banded", "ragged", "toeplitz"])
def test_retract_is_addition_to_first_order_and_stays_definite(name):
    p = Maker(batch=(2,)).gaussian(name, 4)
    t = jax.jit(random_tangent)(jax.random.key(0), p)
    move = jax.jit(lambda h: retract(p, jax.tree.map(lambda x: h * x, t)))
    assert_close(jax.tree.map(lambda a, b: (a - b) / 1e-7, move(1e-7), p), t, 1e-5)
    for h, member in product((-1e6, -30.0, -1.0, 1.0, 30.0, 1e6), (0, 1)):
        assert is_definite(jax.tree.map(lambda x, i=member: x[i], move(h).cov)), h


def test_users_retraction():
    class Unit(eqx.Module):
        v: jax.Array

    register_retraction(Unit)(lambda x, t: Unit((x.v + t.v) / jnp.linalg.norm(x.v + t.v)))
    start = Unit(jnp.array([1.0, 0]))
    moved = one_step(keep_positive(optax.sgd(1.0)), lambda u: -u.v[1], start)
    assert_close(moved.v, np.full(2, 0.5**0.5))


@pytest.mark.parametrize("name", ["dense", "diagonal", "banded"])
def test_positivity_survives_rounding_of_huge_steps(name):
    p = Maker(0, "float32").gaussian(name, 4)
    optimizer = keep_positive(optax.sgd(1.0))
    step = jax.jit(
        lambda p, g: optax.apply_updates(p, optimizer.update(g, optimizer.init(p), p)[0])
    )
    for seed in range(12):
        g = jax.tree.map(lambda x, s=seed: x * 10.0**s, random_tangent(jax.random.key(seed), p))
        p = step(p, g)
        assert is_definite(p.cov), seed


def test_variance_at_zero_stays_there_while_the_rest_moves():
    A = tg.LowRankPlusDiagonal([[1], [1]], [0, 1])
    down, up = (one_step(keep_positive(optax.sgd(s)), tg.trace, A) for s in (0.1, -0.1))
    assert_close(down, tg.LowRankPlusDiagonal([[0.8], [0.8]], [0, 1 / 1.2 * 1.1]))
    assert_close(up.diag, [0.1, 1.1])


class Model(eqx.Module):
    q: N
    z: jax.Array
    activation: object


@pytest.mark.parametrize(
    "optimizer",
    [
        keep_positive(
            optax.chain(optax.clip(10.0), optax.adam(optax.cosine_decay_schedule(0.3, 400)))
        ),
        optax.chain(
            optax.clip_by_global_norm(100.0), fisher_descent(optax.linear_schedule(0.4, 0.2, 50))
        ),
    ],
    ids=["keep_positive", "fisher"],
)
def test_fit_of_a_module_with_mixed_parameters(optimizer):
    target = N([1, -1], 0.1 * S)

    def loss(model):
        return tg.kl_divergence(model.q, target) + model.activation(model.z - 2) ** 2

    model = Model(N(0, np.eye(2)), jnp.array(0.0), jnp.positive)
    state, step = optimizer.init(eqx.filter(model, eqx.is_array)), stepper(optimizer, loss)
    for _ in range(400):
        model, state = step(model, state)
    assert_close((model.q, model.z), (target, 2), 1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "dense",
        "cholesky",
        "inverse_dense",
        "inverse_cholesky",
        "diagonal",
        "inverse_scaled",
        "blocks",
    ],
)
def test_one_fisher_step_reaches_the_posterior(name):
    start = Maker(0, batch=(2,)).gaussian(name, 4)
    posterior = Maker(1).gaussian(
        name if name in ("diagonal", "inverse_scaled", "blocks") else "dense", 4
    )
    end = one_step(fisher_descent(1.0), lambda q: tg.kl_divergence(q, posterior).sum(), start)
    assert jax.tree.structure(end) == jax.tree.structure(start)
    for member in (0, 1):
        q = jax.tree.map(lambda x, member=member: x[member], end)
        assert_close((q.mean, dense(q.cov)), (posterior.mean, dense(posterior.cov)))


def test_fisher_step_for_a_shared_covariance_and_a_complex_leaf():
    target = N(np.arange(6).reshape(3, 2), S)

    def loss(params):
        return tg.kl_divergence(params[0], target).sum() + abs(params[1]) ** 2 / 2

    q, z = one_step(fisher_descent(1.0), loss, (N(np.zeros((3, 2)), np.eye(2)), jnp.array(1 + 2j)))
    assert_close((q, z), (target, 0))


def test_fisher_step_is_shortened_only_where_it_must_be():
    def loss(q):  # rewards variance: precisions 1 and 8 would become −2 and 5
        return -1.5 * q.variance().sum()

    end = one_step(fisher_descent(1.0), loss, N(np.zeros((2, 1)), [[[1]], [[1 / 8]]]))
    assert_close(end.cov.matrix.ravel(), [1 / (1 - 3 / 4), 1 / 5])
    # The exact posterior variance would vanish in 1 + (1e-9 − 1).
    start, sharp = (N(0, tg.Diagonal(np.float32([v]))) for v in (1, 1e-9))
    assert (
        0
        < one_step(fisher_descent(1.0), lambda q: tg.kl_divergence(q, sharp), start).cov.diag[0]
        < 1e-6
    )
