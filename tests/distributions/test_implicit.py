"""Posteriors with `dense=False`, against dense algebra, and at sizes where that is refused."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import tangents as tg
from tests.adversarial.measure import in_dtype
from tests.distributions.test_sparse_models import dense_update, with_gradient
from tests.zoo import Maker, assert_close, largest_array, twin


class Ring(tg.AbstractPDMatrix):
    """A user's type that has no inverse of its own class, but can take noise."""

    diag: jax.Array

    def to_dense(self):
        return self.matmul_columns(jnp.eye(len(self.diag)))

    def matmul_columns(self, x):
        return self.diag[:, None] * x + (jnp.roll(x, 1, 0) + jnp.roll(x, -1, 0)) / 4


tg.register_pair("add", Ring, tg.ScaledIdentity)(lambda A, B: Ring(A.diag + B.scale))

DESIGNS = {
    "whole": lambda make: (None, make.scaled(6)),
    "multiple": lambda make: (make.scaled(6), make.scaled(6)),
    "few": lambda make: (make.normal(2, 6), make.dense(2)),
    "exact": lambda make: (make.normal(2, 6), None),
    "grid noise": lambda make: (None, make.kronecker(6)),
}
PRIORS = {
    "singular grid": lambda make: tg.Kronecker(make.singular(3), make.dense(2)),
    "ring": lambda make: Ring(make.positive(6)),
}


def prior(name, make):
    cov = PRIORS[name](make) if name in PRIORS else make(name, 6)
    return tg.MvNormal(make.normal(6), cov, validate=False)


def densely(mean, cov, H, y, noise):
    H = jnp.eye(6) if H is None else twin(H)
    return dense_update(mean, cov, H, y, jnp.zeros((2, 2)) if noise is None else twin(noise))


def dense_of(cov):
    return cov.to_dense() if isinstance(cov, Ring) else twin(cov)


def observations(design, make):
    H, noise = DESIGNS[design](make)
    return H, make.normal(2 if design in ("few", "exact") else 6), noise


@pytest.mark.covering("noisy_grid-whole")
@pytest.mark.parametrize(
    ("name", "design"),
    [(name, "whole") for name in ("kronecker", "noisy_grid", "singular grid", "banded", "ring")]
    + [
        (name, "few")
        for name in ("low_rank", "kronecker", "inverse_sparse", "singular grid", "ring")
    ]
    + [("kronecker", "multiple"), ("kronecker", "grid noise"), ("banded", "exact")],
)
def test_posterior_matches_dense_algebra(name, design):
    make = Maker()
    p, data, A = prior(name, make), observations(design, make), make.normal(2, 6)

    def ours(p, data):
        q, evidence = p.update(*data, dense=False)
        assert isinstance(q.cov, tg.Conditioned)
        return q.mean, evidence, q.variance(), q.variance(A), tg.to_dense(q.marginal([4, 1]).cov)

    def dense(p, data):
        mean, cov, evidence = densely(p.mean, dense_of(p.cov), *data)
        return mean, evidence, jnp.diag(cov), jnp.diag(A @ cov @ A.T), cov[4::-3, 4::-3]

    assert_close(with_gradient(ours)(p, data), with_gradient(dense)(p, data), 1e-9)


@pytest.mark.covering("singular grid-whole")
@pytest.mark.parametrize("design", ["whole", "few", "exact"])
@pytest.mark.parametrize("name", ["banded", "singular grid"])
def test_samples_have_the_posteriors_covariance(name, design):
    make = Maker()
    p, data = prior(name, make), observations(design, make)
    x = jax.jit(lambda p: p.condition(*data, dense=False).sample(jax.random.key(0), 40_000))(p)
    mean, cov, _ = densely(p.mean, twin(p.cov), *data)
    assert_close((np.mean(x, 0), np.cov(x.T)), (mean, cov), 0.03)


@pytest.mark.covering("few-few")
@pytest.mark.parametrize("second", ["whole", "multiple", "few"])
@pytest.mark.parametrize("first", ["multiple", "few"])
def test_posterior_can_be_updated_again(first, second):
    make = Maker()
    p, steps = prior("kronecker", make), [observations(x, make) for x in (first, second)]

    @jax.jit
    def ours(p):
        q, evidence = p.condition(*steps[0], dense=False).update(*steps[1])
        assert isinstance(q.cov, tg.Conditioned)
        return q.mean, twin(q.cov), evidence

    assert_close(ours(p), densely(*densely(p.mean, twin(p.cov), *steps[0])[:2], *steps[1]))


@pytest.mark.whole
def test_batches_and_second_derivatives():
    make = Maker()
    p, ys = prior("kronecker", make), make.normal(2, 6)

    def ours(noise):
        q, evidence = p.update(None, ys, tg.ScaledIdentity(noise, 6), dense=False)
        return jnp.sum(evidence) + jnp.sum(q.variance() * q.mean)

    def dense(noise):
        found = (
            densely(p.mean, twin(p.cov), None, y, r * jnp.eye(6))
            for y, r in zip(ys, noise, strict=True)
        )
        return sum(evidence + jnp.diag(cov) @ mean for mean, cov, evidence in found)

    assert_close(*(jax.jit(jax.hessian(f))(jnp.array([0.5, 2])) for f in (ours, dense)), 1e-9)


@pytest.mark.whole
def test_laplace_stays_implicit():
    make = Maker()
    p, H = prior("kronecker", make), make.normal(3, 6) / 2

    def fit(p, dense):
        q, evidence = p.laplace(H, lambda eta: 2 * eta - jnp.exp(eta), dense=dense)
        assert isinstance(q.cov, tg.Cholesky if dense else tg.Restricted)
        assert dense or isinstance(q.cov.cov, tg.Conditioned)
        return q.mean, twin(q.cov), evidence

    assert_close(*(with_gradient(lambda p, x=x: fit(p, x))(p) for x in (False, True)), 1e-9)


@pytest.mark.covering("few")
@pytest.mark.parametrize("design", ["few", "whole"])
def test_vague_or_faint_prior_in_float32(design):
    """The plain difference would keep no digit of these variances."""
    H = np.eye(6)[[0, 0, 3]] if design == "few" else np.eye(6)
    a, b, y = np.array([[1, 0.5], [0.5, 1]]), np.eye(3) + 0.25, np.arange(len(H))

    @jax.jit
    def ours(a, b, H, y):
        p, noise = tg.MvNormal(0, tg.Kronecker(a, b)), tg.ScaledIdentity(jnp.float32(1), len(y))
        q, evidence = p.update(H if design == "few" else None, y, noise, dense=False)
        return q.variance(), evidence

    for size in (2.0**-26, 2.0**26):
        with mpmath.workdps(50):
            P, h = (mpmath.matrix(x.tolist()) for x in (np.kron(size * a, b), H))
            S = h * P * h.T + mpmath.eye(len(H))
            cov, z = P - P * h.T * S**-1 * h * P, mpmath.matrix(y.tolist())
            exact = -((z.T * S**-1 * z)[0] + mpmath.log(mpmath.det(2 * mpmath.pi * S))) / 2
        variances, evidence = ours(*(x.astype("float32") for x in (size * a, b, H, y)))
        assert np.allclose(variances, [float(cov[i, i]) for i in range(6)], rtol=2e-5, atol=0)
        assert_close(evidence, float(exact), 1e-5)


IN_UNITS = {
    "diagonal": lambda make, units: tg.Diagonal(make.positive(6) * units**2),
    "low_rank": lambda make, units: tg.LowRankPlusDiagonal(
        make.normal(6, 2) * units[:, None], make.positive(6) * units**2
    ),
    "kronecker": lambda make, units: tg.Kronecker(
        tg.PDMat(twin(make.dense(3)) * np.outer(units[:3], units[:3])), make.dense(2)
    ),
    "banded": lambda make, units: tg.SymmetricBanded(
        np.array([2.5 * units, np.roll(units, -1)]) * units
    ),
}


def ends_of_a_job(mean, _, evidence):
    return jnp.stack([evidence, mean[0], mean[3]])


def implicitly(cov, H, y, noise):
    q, evidence = tg.MvNormal(0, cov).update(H, y, tg.Diagonal(noise), dense=False)
    return ends_of_a_job(q.mean, q.cov, evidence)


def explicitly(cov, H, y, noise):
    return ends_of_a_job(*dense_update(jnp.zeros(6), twin(cov), H, y, jnp.diag(noise)))


@pytest.mark.covering("diagonal", "banded")
@pytest.mark.parametrize("name", IN_UNITS)
def test_gradients_beside_one_faint_or_vague_coordinate_in_float32(name):
    """Through the derivative of a root or of S's factor, these would keep no digit."""
    ours, dense = (jax.jit(jax.jacrev(f, (0, 1))) for f in (implicitly, explicitly))
    for deviation in (1e-5, 1e3):
        make, units = Maker(), np.array([deviation, 1, 1, 1, 1, 1])
        model = IN_UNITS[name](make, units), make.normal(4, 6), make.normal(4), make.positive(4)
        model = in_dtype("float32", model)
        assert_close(ours(*model), dense(*in_dtype("float64", model)), 1e-3)


@pytest.mark.whole
@pytest.mark.parametrize("name", IN_UNITS)
def test_second_derivatives_of_few_observations(name):
    make = Maker()
    cov, H, y = IN_UNITS[name](make, np.ones(6)), make.normal(4, 6), make.normal(4)
    fields, unravel = ravel_pytree((cov, H, y, make.positive(4)))
    steps = make.normal(len(fields), 2)

    def hessian(f):
        return jax.jit(jax.hessian(lambda t: f(*unravel(fields + steps @ t))))(jnp.zeros(2))

    assert_close(hessian(implicitly), hessian(explicitly), 1e-9)


def test_variance_that_rounding_would_decide_is_no_number():
    """One observation fixes a vague level, and with it all 100 coordinates."""
    p = tg.MvNormal(0, tg.LowRankPlusDiagonal(np.full((100, 1), 1e7), np.ones(100)))
    q = p.condition(np.eye(1, 100), [0], [[1]], dense=False)
    with pytest.raises(tg.NotPositiveDefiniteError, match=r"variance\(A\)"):
        q.variance()
    assert np.isnan(jax.jit(lambda q: q.variance())(q)).all()
    assert_close(q.variance(np.eye(100)[[0, 99]]), [1, 3], 1e-7)


@pytest.mark.covering("noisy_grid", "low_rank")
@pytest.mark.parametrize("name", ["kronecker", "noisy_grid", "low_rank"])
def test_large_posterior_forms_no_dense_matrix(name):
    n = 40_000
    p, noise = Maker().gaussian(name, n), tg.ScaledIdentity(1, n)
    H = tg.ScaledIdentity(1, n) if name == "low_rank" else None

    def work(p, dense=False):
        q, evidence = p.update(H, jnp.ones(n), noise, dense=dense)
        assert isinstance(q.cov, tg.LowRankPlusDiagonal if H else tg.Conditioned)
        return evidence + jnp.sum(q.mean + q.variance() + q.sample(jax.random.key(0)))

    assert largest_array(work, p) <= 8 * n
    with pytest.raises(tg.TangentError, match="dense=False"):
        jax.eval_shape(lambda p: work(p, dense=True), p)
