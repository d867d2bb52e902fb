"""`laplace` with terms that are not concave or have several predictors, against dense Newton."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.scipy import stats

import tangents as tg
from tests.distributions.test_improper import DESIGN, DESIGNS, OnSubspace, prior
from tests.zoo import Maker, assert_close, twin

UNIT, FIVE = tg.MvNormal(0, [[1]]), np.ones((5, 1))


def test_students_t():
    y = np.array([0, 0.1, -0.2, 0.3, 4])
    posterior, evidence = UNIT.laplace(FIVE, lambda eta: stats.t.logpdf(y, 4, eta))
    assert (posterior.mean[0], evidence) == pytest.approx((0.2181, -9.7433), abs=1e-4)
    assert 1 / posterior.variance()[0] == pytest.approx(5.63, abs=0.005)


def test_zero_inflation():
    y = np.array([0.0, 0, 3, 4, 5])

    def terms(eta):
        return jnp.log(0.3 * (y == 0) + 0.7 * stats.poisson.pmf(y, jnp.exp(eta)))

    posterior, evidence = UNIT.laplace(FIVE, terms)
    found = posterior.mean[0], 1 / posterior.variance()[0], evidence
    assert found == pytest.approx((1.2321162, 10.230187, -10.5111246), abs=1e-6)


def test_varying_scale():
    def terms(eta):
        return stats.norm.logpdf(np.array([1.0, 2, 4]), eta[:, 0], jnp.exp(eta[:, 1]))

    p = tg.MvNormal(0, tg.ScaledIdentity(1, 2))
    posterior, evidence = p.laplace(np.tile(np.eye(2), (3, 1)), terms, width=2)
    assert (*posterior.mean, evidence) == pytest.approx(
        (1.3328676, 0.4058726, -7.8520518), abs=1e-7
    )


def by_newton(log_joint, start):
    """The mode near `start`, its covariance and the evidence, differentiated through the steps."""
    for _ in range(2):
        start -= jnp.linalg.solve(jax.hessian(log_joint)(start), jax.grad(log_joint)(start))
    precision = -jax.hessian(log_joint)(start)
    evidence = log_joint(start) - jnp.linalg.slogdet(precision / (2 * np.pi))[1] / 2
    return start, jnp.linalg.inv(precision), evidence


def likelihood(rows, width, s):
    """Cauchy's terms with an outlier, or a normal of varying scale, or a softmax."""
    y = s * np.where(np.arange(rows // width) == 1, 9.0, 0.5)
    return {
        1: lambda eta: -jnp.log1p((y - eta) ** 2),
        2: lambda eta: stats.norm.logpdf(y / 4, eta[:, 0], 3 * jnp.exp(eta[:, 1] / 3)),
        3: lambda eta: y * jax.nn.log_softmax(eta)[:, 0],
    }[width]


MAPS = {
    "direct": None,
    "few": DESIGN[:3, :6],
    "many": DESIGN[:, :6],
    "sparse": sp.csr_array(DESIGN[:6, :6]),
}
PRIORS = [
    "diagonal",
    "cholesky",
    "inverse_dense",
    "low_rank",
    "blocks",
    "inverse_banded",
    "inverse_sparse",
    "quasiseparable",
    "semidefinite",
    "wide_factor",
]
CASES = [(name, "direct", 1, True) for name in PRIORS]
CASES += [("diagonal", "many", 1, True), ("diagonal", "sparse", 1, True), ("dense", "few", 1, True)]
CASES += [
    ("diagonal", "few", 1, False),
    ("kronecker", "few", 1, False),
    ("inverse_low_rank", "direct", 1, False),
]
CASES += [
    ("diagonal", "direct", 2, True),
    ("inverse_banded", "direct", 3, True),
    ("diagonal", "few", 3, True),
    ("diagonal", "sparse", 2, True),
    ("low_rank", "few", 3, False),
]


@pytest.mark.covering("diagonal-direct-1-True")
@pytest.mark.parametrize(("name", "design", "width", "dense"), CASES)
def test_mode_covariance_evidence_and_their_derivatives(name, design, width, dense):
    cov, H = Maker()(name, 6), MAPS[design]
    h = np.eye(6) if H is None else sp.csr_array(H).toarray()

    def ours(x):
        p = tg.MvNormal(0, tg.scale(cov, x[0]))
        posterior, evidence = p.laplace(
            H, likelihood(len(h), width, x[1]), width=width, dense=dense
        )
        return ((posterior.mean, tg.to_dense(posterior.cov), evidence),) * 2

    def theirs(x, start):
        def log_joint(z):
            eta = (h @ z).reshape(-1, width) if width > 1 else h @ z
            return likelihood(len(h), width, x[1])(eta).sum() + stats.multivariate_normal.logpdf(
                z, 0 * z, x[0] * twin(cov)
            )

        return (by_newton(log_joint, start),) * 2

    x = np.array([0.3, 1])
    found = jax.jit(jax.jacfwd(ours, has_aux=True))(x)
    assert_close(found, jax.jit(jax.jacfwd(theirs, has_aux=True))(x, found[1][0]), 1e-8)


@pytest.mark.whole
@pytest.mark.parametrize("design", ["sparse", "dense"])
@pytest.mark.parametrize("name", ["fixed and random", "spline", "map"])
def test_improper_and_restricted_priors(name, design):
    def terms(eta):
        return (
            stats.t.logpdf(np.where(np.arange(9) == 1, 9.0, 0.5), 4, eta)
            + 2 * eta
            - jnp.exp(eta / 2)
        )

    def ours(t):
        posterior, evidence = prior(name, t).laplace(DESIGNS[design], terms)
        return evidence, (posterior.mean, posterior.variance())

    def theirs(t, start):
        p = OnSubspace.of(name, t)
        z, cov, evidence = by_newton(
            lambda z: p.log_prob(z) + terms(DESIGN @ (p.point + p.B @ z)).sum(),
            p.B.T @ (start - p.point),
        )
        return evidence, (p.point + p.B @ z, jnp.diag(p.B @ cov @ p.B.T))

    found = jax.jit(jax.value_and_grad(ours, has_aux=True))(1.7)
    assert_close(
        found, jax.jit(jax.value_and_grad(theirs, has_aux=True))(1.7, found[0][1][0]), 1e-8
    )


@pytest.mark.whole
def test_start_chooses_the_mode_and_a_saddle_is_refused():
    def terms(eta):
        return -jnp.log1p((np.array([-5.0, 5]) - eta) ** 2)

    p, H = tg.MvNormal(0, [[100]]), np.ones((2, 1))
    modes = p.laplace(H, terms, start=[[-1], [0.1], [30]])[0].mean[:, 0]
    assert_close(jax.vmap(jax.grad(lambda x: terms(x).sum() - x * x / 200))(modes), np.zeros(3))
    assert_close(modes, np.array([-1.0, 1, 1]) * modes[2])
    with pytest.raises(tg.TangentError, match=r"saddle.*`start`"):
        p.laplace(H, terms)


def test_class_that_cannot_hold_negative_curvature_names_the_remedy():
    with pytest.raises(tg.TangentError, match="dense=False"):
        tg.MvNormal(0, tg.ScaledIdentity(1, 6)).laplace(MAPS["few"], likelihood(3, 1, 1))


SIGNS = np.float32([1, -1, 1, 1, 1])
WITHOUT_A_MODE = {
    "separated": (np.ones((5, 1)), jax.nn.log_sigmoid),
    "one group separated": (
        np.eye(2)[[0, 0, 0, 1, 1]],
        lambda x: jax.nn.log_sigmoid(jnp.where(SIGNS > 0, x, -x)),
    ),
    "no counts": (np.eye(2)[[0, 0, 0, 1, 1]], lambda x: jnp.where(SIGNS < 0, x, 0) - jnp.exp(x)),
    "no weight": (np.eye(2)[[0, 1, 0, 0, 0]], lambda x: jnp.where(SIGNS > 0, -x * x, 0)),
}


@pytest.mark.covering("separated-float64")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", WITHOUT_A_MODE)
def test_data_that_leave_a_flat_prior_without_a_mode_are_refused(name, dtype):
    H, terms = WITHOUT_A_MODE[name]
    p = tg.MvNormal(np.zeros(H.shape[1], dtype), tg.Flat(H.shape[1]))
    with pytest.raises(tg.TangentError, match=r"no maximum|flat along"):
        p.laplace(H.astype(dtype), terms)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"width": 2}, "divides the 5 rows"),
        ({"width": 5}, "one term for each group"),
        ({"start": [1, 2]}, "start must have"),
    ],
)
def test_bad_arguments_name_their_cause(options, words):
    with pytest.raises(tg.TangentError, match=words):
        UNIT.laplace(FIVE, jnp.sin, **options)
