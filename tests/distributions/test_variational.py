"""`expected` and `variational`, against Newton's method on the bound in a dense mean and factor."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.scipy import stats

import tangents as tg
from tests.distributions.test_any_likelihood import FIVE, MAPS, PRIORS, UNIT
from tests.distributions.test_improper import DESIGN, DESIGNS, OnSubspace, prior
from tests.zoo import Maker, assert_close, graph, largest_array, twin

N = tg.MvNormal
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(20)


def by_quadrature(f, mean, variances):
    values = jax.vmap(lambda z: f(mean + z * jnp.sqrt(variances)))(NODES.astype(mean.dtype))
    return (WEIGHTS / WEIGHTS.sum()).astype(mean.dtype) @ values


def dense_optimum(log_prior, H, origin, f, mean, cov, steps=2):
    """The best mean, covariance and bound near a start, differentiated through Newton's steps."""
    n, lower = len(mean), np.tril_indices(len(mean))

    def parts(x):
        return x[:n], jnp.zeros((n, n)).at[lower].set(x[n:])

    def bound(x):
        mean, L = parts(x)
        fit = by_quadrature(f, origin + H @ mean, jnp.sum((H @ L) ** 2, axis=1)).sum()
        of_prior = log_prior(mean) + jnp.sum(jax.hessian(log_prior)(mean) * (L @ L.T)) / 2
        return fit + of_prior + jnp.log(jnp.diag(L)).sum() + n * np.log(2 * np.pi * np.e) / 2

    def step(x, _):
        return x - jnp.linalg.solve(jax.hessian(bound)(x), jax.grad(bound)(x)), None

    x = jax.lax.scan(step, jnp.append(mean, jnp.linalg.cholesky(cov)[lower]), length=steps)[0]
    return parts(x)[0], parts(x)[1] @ parts(x)[1].T, bound(x)


def likelihood(kind, rows, s):
    y = s * np.where(np.arange(rows) == 1, 6.0, 0.5)
    return {
        "Poisson": lambda eta: y * eta - jnp.exp(eta),
        "logistic": lambda eta: jax.nn.log_sigmoid((y - 1) * eta / 2),
        "Student": lambda eta: stats.t.logpdf(y, 4, eta),
    }[kind]


def test_known_answer():
    q, bound = UNIT.variational(None, lambda eta: 3 * eta - jnp.exp(eta))
    assert (q.mean[0], q.variance()[0], bound) == pytest.approx(
        (0.6874227, 0.3018798, -0.7363872), abs=1e-7
    )


CASES = [(name, "direct", kind, True) for name in PRIORS for kind in ("Poisson", "Student")]
CASES += [
    (name, "direct", "logistic", True)
    for name in ("kronecker", "inverse_chain", "toeplitz", "inverse_low_rank")
]
CASES += [("diagonal", design, "logistic", True) for design in ("few", "many", "sparse")]
CASES += [("kronecker", "few", "logistic", False), ("diagonal", "few", "Student", False)]


@pytest.mark.covering("diagonal-direct-Poisson-True")
@pytest.mark.parametrize(("name", "design", "kind", "dense"), CASES)
def test_optimum_and_its_derivatives(name, design, kind, dense):
    cov, H = Maker()(name, 6), MAPS[design]
    h = np.eye(6) if H is None else sp.csr_array(H).toarray()

    def model(x):
        return N(x[2], tg.scale(cov, x[0])), likelihood(kind, len(h), x[1])

    def ours(x):
        p, f = model(x)
        q, bound = p.variational(H, f, dense=dense)
        of_laplace = jax.eval_shape(lambda: p.laplace(H, f, dense=dense)[0])
        assert jax.tree.structure(q) == jax.tree.structure(of_laplace)
        return ((q.mean, tg.to_dense(q.cov), bound),) * 2

    def theirs(x, *start):
        def log_prior(z):
            return stats.multivariate_normal.logpdf(z, jnp.full(6, x[2]), x[0] * twin(cov))

        return (dense_optimum(log_prior, h, 0, model(x)[1], *start),) * 2

    x = np.array([0.3, 1, 0.2])
    found = jax.jit(jax.jacrev(ours, has_aux=True))(x)
    assert_close(found, jax.jit(jax.jacfwd(theirs, has_aux=True))(x, *found[1][:2]), 1e-8)


@pytest.mark.whole
def test_hessian_in_the_prior_the_design_and_the_likelihood():
    def ours(x):
        q, bound = N(0, tg.Diagonal(x[0] * np.ones(6))).variational(
            x[2] * MAPS["many"], likelihood("logistic", 9, x[1])
        )
        return jnp.stack([bound, q.mean[0], q.variance()[0]]), q

    def theirs(x, q):
        def log_prior(z):
            return stats.norm.logpdf(z, 0, x[0] ** 0.5).sum()

        f = likelihood("logistic", 9, x[1])
        mean, cov, bound = dense_optimum(
            log_prior, x[2] * MAPS["many"], 0, f, q.mean, twin(q.cov), 3
        )
        return jnp.stack([bound, mean[0], cov[0, 0]])

    x = np.array([0.3, 1, 0.7])
    found, q = jax.jit(jax.hessian(ours, has_aux=True))(x)
    assert_close(found, jax.jit(jax.jacfwd(jax.jacfwd(theirs)))(x, q), 1e-7)


@pytest.mark.whole
@pytest.mark.parametrize("design", ["sparse", "dense"])
@pytest.mark.parametrize("name", ["fixed and random", "spline", "map"])
def test_improper_and_restricted_priors(name, design):
    f = likelihood("Poisson", 9, 3)

    def ours(t):
        q, bound = prior(name, t).variational(DESIGNS[design], f)
        return ((q.mean, tg.to_dense(q.cov), bound),) * 2

    def theirs(t, mean, cov):
        p = OnSubspace.of(name, t)
        start = p.B.T @ (mean - p.point), p.B.T @ cov @ p.B
        z, cov, bound = dense_optimum(p.log_prob, DESIGN @ p.B, DESIGN @ p.point, f, *start)
        return ((p.point + p.B @ z, p.B @ cov @ p.B.T, bound),) * 2

    found = jax.jit(jax.jacfwd(ours, has_aux=True))(1.7)
    assert_close(found, jax.jit(jax.jacfwd(theirs, has_aux=True))(1.7, *found[1][:2]), 1e-8)


@pytest.mark.whole
@pytest.mark.parametrize("name", ["factor_only", "singular", "cholesky"])
def test_gaussian_terms_give_the_update_in_a_batch(name):
    y = Maker().normal(6)

    def both(p):
        q, bound = p.variational(None, lambda eta: stats.norm.logpdf(y, eta, 0.5))
        exact, evidence = p.update(None, y, tg.ScaledIdentity(0.25, 6))
        return [(x.mean, tg.to_dense(x.cov), z) for x, z in [(q, bound), (exact, evidence)]]

    assert_close(*jax.jit(both)(Maker(batch=(2,)).gaussian(name, 6)))


@pytest.mark.whole
def test_gradient_at_a_variance_of_zero_and_with_traced_integers():
    @jax.jit
    @jax.value_and_grad
    def bound(variance, counts):
        p = N(0, tg.Semidefinite(variance * np.eye(1)))
        return p.variational(FIVE, lambda eta: counts.astype(float) * eta - jnp.exp(eta))[1]

    # To first order in the variance, the evidence gains (slope² + second derivative) / 2.
    assert_close(bound(0.0, np.arange(5)), (-5, (5**2 - 5) / 2))


@pytest.mark.whole
def test_no_step_lowers_the_bound(monkeypatch):
    from tangents.inference.approximate import search

    bounds, step = [], search._step

    def watched(*args):
        state = step(*args)
        jax.debug.callback(bounds.append, state.best.bound, ordered=True)
        return state

    monkeypatch.setattr(search, "_step", watched)
    N(0, tg.Diagonal([300.0, 100, 1])).variational(None, lambda eta: -jnp.exp(eta), points=100)
    assert len(bounds) > 10
    assert np.diff(bounds).min() > -1e-10


@pytest.mark.whole
@pytest.mark.parametrize("name", ["graph", "quasiseparable"])
def test_no_square_array(name):
    p = N(0, tg.inv(graph("grid", 1600)) if name == "graph" else Maker()(name, 1600))
    run = jax.grad(lambda p: p.variational(None, jax.nn.log_sigmoid)[1])
    assert largest_array(run, p) < 1600**2 / 8


FAULTS = {
    "coupled": (N(0, tg.Diagonal([1.0, 1])), None, lambda eta: -(eta[::-1] ** 2), "entry by entry"),
    "infinite": (UNIT, None, lambda eta: jnp.log(eta + 1), "not finite"),
    "NaN data": (UNIT, None, lambda eta: -((eta - np.nan) ** 2), "not finite"),
    "coarse": (N(0, tg.Diagonal([400.0])), None, jax.nn.log_sigmoid, "Leave `points` out"),
    "unbounded": (UNIT, None, lambda eta: eta**2, "its sign"),
    "flat": (N(0, tg.Flat(2)), np.ones((5, 2)), lambda eta: -(eta**2), "flat along"),
    "separated": (N(0, tg.Flat(1)), FIVE, jax.nn.log_sigmoid, "no maximum|flat along"),
    "narrow": (
        N(0, tg.ScaledIdentity(0.3, 6)),
        MAPS["few"],
        likelihood("Student", 3, 1),
        "dense=False",
    ),
}


@pytest.mark.covering("coarse")
@pytest.mark.parametrize("name", FAULTS)
def test_faults_name_their_cause(name):
    p, H, f, words = FAULTS[name]
    with pytest.raises(tg.TangentError, match=words):
        p.variational(H, f, points=20)


@pytest.mark.whole
def test_traced_fault_is_nan_in_values_and_gradients():
    def run(p):
        q, bound = p.variational(None, jax.nn.log_sigmoid, points=2)
        return bound, q

    found = jax.jit(jax.value_and_grad(run, has_aux=True))(N(0, tg.Diagonal([9.0])))
    assert all(np.isnan(x).all() for x in jax.tree.leaves(found))


def test_bad_arguments_and_no_rows():
    for call in (UNIT.variational, UNIT.expected):
        with pytest.raises(tg.TangentError, match="points must be"):
            call(None, jnp.sin, points=0)
        with pytest.raises(tg.TangentError, match="Do not sum"):
            call(None, jnp.sum)
    assert UNIT.variational(np.ones((0, 1)), jnp.sin)[1] == 0
    with pytest.raises(tg.TangentError, match="entry by entry"):
        UNIT.expected(FIVE, lambda eta: jnp.cumsum(eta) ** 2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_expectation_to_second_order_down_to_a_variance_of_zero(dtype):
    def ours(x):
        return N(x[0], tg.Semidefinite(x[1][None, None])).expected(
            None, lambda eta: jnp.exp(x[2] * eta)
        )[0]

    def exact(x):
        return jnp.exp(x[2] * x[0] + x[2] ** 2 * x[1] / 2)

    run, oracle = (
        jax.jit(lambda x, f=f: (f(x), jax.grad(f)(x), jax.hessian(f)(x))) for f in (ours, exact)
    )
    for variance in (0, 1e-30, 1e-12, 1e-6, 1e-2, 1):
        x = np.array([0.5, variance, 1.25], dtype)
        assert_close(run(x), oracle(x.astype(float)), 50 * np.finfo(dtype).eps)


def test_expectation_has_its_own_gradient_at_a_kink():
    q, H = Maker(batch=(2,)).gaussian("diagonal", 6), MAPS["sparse"]

    def theirs(q):
        h = H.toarray()
        return jax.vmap(lambda m, v: by_quadrature(jnp.abs, h @ m, h**2 @ v))(
            q.mean, q.cov.diag
        ).sum()

    found = jax.jit(jax.value_and_grad(lambda q: q.expected(H, jnp.abs, points=20).sum()))(q)
    assert_close(found, jax.value_and_grad(theirs)(q))


def test_flat_gaussian_has_no_expectations():
    with pytest.raises(tg.TangentError, match="improper"):
        N(0, tg.Flat(2)).expected(None, jnp.sin)
