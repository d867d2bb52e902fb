"""Free parameters: round trips, Jacobians, refusals, and the optimisers and samplers they serve."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS

import tangents as tg
from tangents.optim import fisher_descent, keep_positive, retract
from tests.zoo import STRUCTURES, Maker, S, assert_close, graph, twin

pytestmark = pytest.mark.usefixtures("standard_promotion")
N = tg.MvNormal


class AR1(tg.AbstractPDMatrix):
    """A user's type with a map of its own."""

    rho: jax.Array
    variance: jax.Array
    n: int = eqx.field(static=True)

    leaf_ranks = {"rho": 0, "variance": 0}

    def to_dense(self):
        return self.variance * jax.scipy.linalg.toeplitz(self.rho ** np.arange(self.n))

    def to_free(self):
        return jnp.stack([jnp.arctanh(self.rho), jnp.log(self.variance)])

    def from_free(self, free):
        return AR1(jnp.tanh(free[0]), jnp.exp(free[1]), self.n)


class Laplace(tg.AbstractDistribution):
    """A user's distribution: an exponential radius, in the metric of a covariance."""

    rate: jax.Array
    metric: tg.AbstractMatrix

    covariance_fields, positive_fields = ("metric",), ("rate",)
    leaf_ranks = {"rate": 0, "metric": 2}

    def __init__(self, rate, metric):
        self.set_fields(rate=rate, metric=metric)

    def log_prob(self, x):
        return -self.rate * jnp.sqrt(tg.invquad(self.metric, x))


NAMES = [*STRUCTURES, "inverse_dense", "inverse_cholesky", "inverse_diagonal", "inverse_blocks"]
NAMES += ["inverse_banded", "ragged", "semidefinite", "wide_factor", "two_grids", "sparse", "chain"]
TYPES = {name: lambda make, name=name: make(name, 4) for name in NAMES} | {
    "symmetric": lambda make: tg.Symmetric(make.spd(3)),
    "grid": lambda make: tg.SumOfKroneckers(tg.Kronecker(make.spd(2), make.spd(2)), make.scaled(4)),
    "user": lambda make: AR1(jnp.asarray(make.positive() / 3), jnp.asarray(make.positive()), 3),
    "mesh": lambda make: graph("mesh", 24),
}
WITH_DENSITY = ["dense", "cholesky", "diagonal", "scaled", "blocks", "banded", "semidefinite"]
WITH_DENSITY += ["inverse_dense", "inverse_cholesky", "inverse_diagonal", "inverse_blocks"]
WITH_DENSITY += ["sparse", "symmetric", "mesh", "chain"]


def log_volume(function, point):
    """log |det| of a Jacobian, once the rows that are zero or repeat another are left out."""
    jacobian = np.asarray(jax.jit(jax.jacfwd(function))(point)).reshape(-1, len(point))
    rows = jacobian[np.unique(jacobian.round(9), axis=0, return_index=True)[1]]
    return np.linalg.slogdet(rows[np.abs(rows).max(axis=1) > 1e-12])[1]


@pytest.mark.covering("banded", "dense", "inverse_cholesky", "user")
@pytest.mark.parametrize("name", TYPES)
def test_bijection(name):
    p = N(0, TYPES[name](Maker()), validate=False)
    u = jax.jit(tg.unconstrained)(p)
    dense = jax.jit(tg.to_dense if name == "user" else twin)
    back = tg.constrained(pickle.loads(pickle.dumps(u)))
    assert jax.tree.structure(back) == jax.tree.structure(p)
    assert_close(dense(back.cov), dense(p.cov))

    point, unravel = ravel_pytree(u)
    point += Maker(1).normal(len(point)) / 3
    moved = unravel(point)
    assert np.linalg.eigvalsh(dense(tg.constrained(moved).cov))[0] > 0
    by_fields = log_volume(lambda x: ravel_pytree(tg.constrained(unravel(x)))[0], point)
    assert_close(tg.log_jacobian(moved, of="fields"), by_fields)
    if name not in WITH_DENSITY:
        with pytest.raises(tg.TangentError, match=r'no density.*of="fields"'):
            tg.log_jacobian(moved, of="matrix")
        return

    def entries(x):
        q = tg.constrained(unravel(x))
        return jnp.append(q.mean, twin(q.cov))

    assert_close(
        jax.jit(lambda u: tg.log_jacobian(u, of="matrix"))(moved), log_volume(entries, point)
    )


def test_any_pytree_with_batches():
    make = Maker(batch=(3,))
    shared = tg.LowRankPlusDiagonal(Maker().normal(4, 1), make.positive(4))
    model = {
        "q": [N(make.normal(4), make.blocks(4), validate=False), N(0, shared, validate=False)],
        "prior": tg.Wishart([3.5, 9], S),
        "own": Laplace(2, tg.Symmetric(S)),
        "free": (tg.Symmetric(-S), tg.Triangular(S, unit_diagonal=True), np.ones(2), 7, "name"),
    }
    u = tg.unconstrained(model)
    assert [np.size(x) for x in jax.tree.leaves(u["free"])] == [3, 1, 2, 1, 1]
    assert [x.size for x in jax.tree.leaves(u["q"])] == [12, 18, 4, 4, 12]
    back = tg.constrained(u)
    assert back["free"][3:] == (7, "name")
    assert_close(
        [back[k] for k in ("q", "prior", "own")], [model[k] for k in ("q", "prior", "own")]
    )
    assert_close(list(map(twin, back["free"][:2])), list(map(twin, model["free"][:2])))
    far = tg.constrained(jax.tree.map(lambda x: x - 20, u["prior"]))
    assert np.all(far.df > 1)
    draws = jax.tree.map(lambda x: jnp.stack([x, x]), u["own"])
    assert tg.constrained(draws).batch_shape == (2,)
    assert_close(tg.log_jacobian(draws, of="fields"), 2 * tg.log_jacobian(u["own"], of="fields"))


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (tg.LowRankPlusDiagonal([[1], [1]], [0, 1]), r"\.diag is on the boundary.*keep_positive"),
        ({"a": tg.Semidefinite([[1, 1], [1, 1]])}, r"\['a'\] is on the boundary"),
        (tg.Cholesky([[1, 0], [1, 0]]), "boundary"),
        (tg.MvStudentT(np.inf, 0, S), "boundary"),
        (Maker().toeplitz(3), "no map.*keep_positive"),
        (tg.PDMat(1j * S), "complex"),
    ],
)
def test_refusals_name_the_remedy(x, words):
    with pytest.raises(tg.TangentError, match=words):
        tg.unconstrained(x)


def test_jacobian_has_no_default():
    with pytest.raises(TypeError):
        tg.log_jacobian({})
    with pytest.raises(tg.TangentError, match='"fields" or "matrix"'):
        tg.log_jacobian({}, of="entries")


def run(optimizer, loss, params, steps):
    def step(carry, _):
        params, state = carry
        value, gradient = jax.value_and_grad(loss)(params)
        extra = {"value": value, "grad": gradient, "value_fn": loss}
        updates, state = optimizer.update(gradient, state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[0][0]


def test_lbfgs_converges_on_free_parameters_and_is_refused_otherwise():
    def loss(u):
        return tg.kl_divergence(N(0, 0.1 * np.eye(2)), N(0, tg.constrained(u)))

    start = tg.unconstrained(tg.PDMat(np.eye(2)))
    assert loss(run(optax.lbfgs(), loss, start, 20)) < 1e-12
    point, unravel = ravel_pytree(start)
    flat = jax.jit(jax.value_and_grad(lambda x: loss(unravel(x))))
    assert scipy.optimize.minimize(flat, point, jac=True, method="L-BFGS-B").fun < 1e-8
    with pytest.raises(tg.TangentError, match="unconstrained"):
        keep_positive(optax.lbfgs()).init(tg.PDMat(np.eye(2)))
    keep_positive(optax.lbfgs()).init(start)


@pytest.mark.covering("PDMat-float32")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["PDMat", "SymmetricBanded"])
def test_adam_reaches_a_nearly_singular_optimum(name, dtype):
    target = N(0, np.array([[1, 0.999], [0.999, 1]], dtype))
    start = getattr(tg, name)(np.array(np.eye(2) if name == "PDMat" else [[1, 1], [0, 0]], dtype))

    def loss(p):
        return tg.kl_divergence(N(0, p.cov), target)

    assert loss(run(keep_positive(optax.adam(0.01)), loss, N(0, start), 5000)) < 1e-3


def test_optimiser_that_stores_the_parameters_sees_the_matrix_itself():
    inner, A = optax.contrib.schedule_free(optax.rmsprop(1e-4), 1e-4), tg.PDMat(S)
    found = [run(optimizer, tg.logdet, A, 3) for optimizer in (inner, keep_positive(inner))]
    assert_close(*found, 1e-6)


@pytest.mark.parametrize("frozen", ["factor", "diag"])
@pytest.mark.parametrize("with_frozen_value", [False, True])
def test_other_fields_move_when_one_is_frozen(frozen, with_frozen_value):
    A = tg.LowRankPlusDiagonal([[1.0], [2]], [0.1, 0.2])
    moving = eqx.tree_at(lambda A: getattr(A, frozen), jax.tree.map(lambda _: True, A), False)
    gradient, params = eqx.filter(jax.grad(tg.trace)(A), moving), eqx.filter(A, moving)
    optimizer = keep_positive(optax.sgd(0.25))
    updates, _ = optimizer.update(
        gradient, optimizer.init(params), A if with_frozen_value else params
    )
    moved = eqx.apply_updates(A, updates)
    assert getattr(updates, frozen) is None
    assert np.all(moved.diag > 0) and tg.trace(moved) < tg.trace(A) - 0.1


@pytest.fixture
def nnx():
    """Flax 0.12.12 imports a private name that JAX 0.12.2 has dropped."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.mark.parametrize(
    "optimizer", [keep_positive(optax.sgd(0.5)), keep_positive(optax.adam(0.5))]
)
def test_leaves_in_flax_params_stay_positive(optimizer, nnx):
    def step(A):
        gradient = jax.tree.map(jnp.ones_like, A)
        return optax.apply_updates(A, optimizer.update(gradient, optimizer.init(A), A)[0])

    A = tg.PDMat([[0.1]])
    moved = step(jax.tree.map(nnx.Param, A))
    assert isinstance(moved.matrix, nnx.Param)
    assert 0 < moved.matrix[0, 0] == step(A).matrix[0, 0] < 0.1


def test_flax_params_in_the_other_routes(nnx):
    p = N([1], [[0.1]])
    wrapped, optimizer = jax.tree.map(nnx.Param, p), fisher_descent(0.1)
    for route in (
        lambda p: tg.constrained(tg.unconstrained(p)),
        lambda p: retract(p, jax.tree.map(lambda x: -9 * x, p)),
        lambda p: optimizer.update(p, optimizer.init(p), p)[0],
    ):
        assert jax.tree.structure(route(wrapped)) == jax.tree.structure(wrapped)
        assert_close(route(wrapped), route(p))


def test_declared_fields_of_any_distribution_stay_valid():
    model = Laplace(0.1, tg.Diagonal([0.1])), tg.Wishart(1.1, S), tg.MvStudentT(0.1, 0, S)
    own, wishart, t = retract(model, jax.tree.map(lambda x: -9 * x, model))
    assert 0 < own.rate < 0.1 and 0 < own.metric.diag[0] < 0.1
    assert 1 < wishart.df < 1.1 and 0 < t.df < 0.1
    with pytest.raises(tg.TangentError, match="rate must be greater than 0"):
        Laplace(-1, S)


HOLDERS = {
    "dense": tg.PDMat(np.eye(2)),
    "cholesky": tg.Cholesky(np.eye(2)),
    "inverse_cholesky": tg.Inverse(tg.Cholesky(np.eye(2))),
    "inverse_dense": tg.Inverse(tg.PDMat(np.eye(2))),
}


@pytest.mark.whole
@pytest.mark.parametrize("name", HOLDERS)
def test_nuts_recovers_the_wisharts_moments(name):
    """One pivot too many in the Jacobian would move a mean by a sixth of itself."""
    prior = tg.Wishart(6, S)

    def potential(u):
        return -prior.log_prob(tg.constrained(u)) - tg.log_jacobian(u, of="matrix")

    mcmc = MCMC(NUTS(potential_fn=potential), num_warmup=300, num_samples=5000, progress_bar=False)
    mcmc.run(jax.random.key(0), init_params=tg.unconstrained(HOLDERS[name]))
    draws = np.asarray(tg.to_dense(tg.constrained(mcmc.get_samples())))
    assert_close(draws.mean(0), 6 * S, 0.05)
    assert_close(draws.var(0), 6 * (S**2 + np.outer(S.diagonal(), S.diagonal())), 0.15)
