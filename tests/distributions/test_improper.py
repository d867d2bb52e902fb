"""Flat and intrinsic priors and restrictions, against dense algebra on the restricted subspace."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp

import tangents as tg
from tests.zoo import Maker, assert_close, largest_array, twin

N = 7
RNG = np.random.default_rng(0)
# A graph of three pieces: a path of three nodes, a pair, and an isolated node.
LAPLACIAN = scipy.linalg.block_diag([[1, -1, 0], [-1, 2, -1], [0, -1, 1]], [[2, -2], [-2, 2]], 0.0)
PIECES = scipy.linalg.block_diag(np.ones((3, 1)), np.ones((2, 1)), 1)
SECOND = np.diff(np.eye(N), 2, axis=0)
WALK, TREND = SECOND.T @ SECOND, np.column_stack([np.ones(N), 2000 + np.arange(N)])
DESIGN = RNG.normal(size=(9, N)) * (RNG.random((9, N)) < 0.6)
Y, MEAN, DENSE = RNG.normal(size=9), RNG.normal(size=N), twin(Maker().dense(N))
SPARSE_LAPLACIAN = tg.SparseSymmetric.from_matrix(LAPLACIAN)


def bands(a):
    return tg.SymmetricBanded([np.pad(np.diag(a, -k), (0, k)) for k in range(3)])


def field(tau):
    return tg.inv(tg.Intrinsic(tau * SPARSE_LAPLACIAN, sp.csr_array(PIECES)))


def beside_zero(*blocks):
    return jax.scipy.linalg.block_diag(0.0, *blocks)


# Each gives a covariance and its dense precision from one parameter, and then the restrictions.
SUMS = np.column_stack([np.zeros(3), PIECES.T])
PRIORS = {
    "fixed and random": (
        lambda t: (
            tg.BlockDiagonal([tg.Flat(1), tg.ScaledIdentity(t, 6)]),
            beside_zero(jnp.eye(6) / t),
        ),
        None,
    ),
    "spline": (lambda t: (tg.inv(tg.Intrinsic(t * bands(WALK), TREND)), t * WALK), None),
    "dense walk": (lambda t: (tg.inv(tg.Intrinsic(t * WALK, TREND)), t * WALK), np.eye(1, N)),
    "map": (lambda t: (tg.BlockDiagonal([tg.Flat(1), field(t)]), beside_zero(t * LAPLACIAN)), SUMS),
    "proper": (lambda t: (tg.PDMat(t * DENSE), jnp.linalg.inv(t * DENSE)), DESIGN[:2]),
    "semidefinite": (
        lambda t: (
            tg.BlockDiagonal([tg.Flat(1), tg.Semidefinite(t * DENSE[1:, 1:])]),
            beside_zero(jnp.linalg.inv(t * DENSE[1:, 1:])),
        ),
        DESIGN[:1],
    ),
}
DESIGNS = {"sparse": sp.csr_array(DESIGN), "dense": DESIGN, "direct": None}


def prior(name, t):
    build, A = PRIORS[name]
    p = tg.MvNormal(MEAN, build(t)[0])
    return p if A is None else p.restrict(A, np.arange(len(A)) + 1.0)


class OnSubspace(NamedTuple):
    """x = point + B z, where z has the precision Q and the mean `centre`."""

    point: np.ndarray
    B: np.ndarray
    Q: jax.Array
    centre: jax.Array
    flat: np.ndarray

    @classmethod
    def of(cls, name, t):
        build, A = PRIORS[name]
        B = np.eye(N) if A is None else scipy.linalg.null_space(A)
        point = np.zeros(N) if A is None else np.linalg.lstsq(A, np.arange(len(A)) + 1.0)[0]
        with jax.ensure_compile_time_eval():
            flat = scipy.linalg.null_space(B.T @ np.array(build(1.0)[1]) @ B, rcond=1e-10)
        whole = build(t)[1]
        Q = B.T @ whole @ B
        return cls(
            point, B, Q, jnp.linalg.solve(Q + flat @ flat.T, B.T @ whole @ (MEAN - point)), flat
        )

    def log_prob(self, z):
        logdet, rank = (
            jnp.linalg.slogdet(self.Q + self.flat @ self.flat.T)[1],
            len(z) - self.flat.shape[1],
        )
        return (
            logdet - (z - self.centre) @ self.Q @ (z - self.centre) - rank * np.log(2 * np.pi)
        ) / 2

    def updated(self, H, y, variance):
        G, y = H @ self.B, y - H @ self.point
        Q = self.Q + G.T @ G / variance
        posterior = self._replace(
            Q=Q,
            centre=jnp.linalg.solve(Q, self.Q @ self.centre + G.T @ y / variance),
            flat=self.flat[:, :0],
        )
        z = posterior.centre
        likelihood = -jnp.sum((y - G @ z) ** 2 / variance + jnp.log(2 * np.pi * variance)) / 2
        return posterior, likelihood + self.log_prob(z) - posterior.log_prob(z)

    @property
    def mean(self):
        return self.point + self.B @ self.centre

    @property
    def cov(self):
        return self.B @ jnp.linalg.solve(self.Q, self.B.T)


def with_jacobian(function, *point):
    return jax.jit(jax.jacfwd(lambda x: (function(*x),) * 2, has_aux=True))(np.array(point))


@pytest.mark.covering("fixed and random-sparse", "spline-direct")
@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("name", PRIORS)
def test_update_and_its_derivatives(name, design):
    H, y = (np.eye(N), Y[:N]) if design == "direct" else (DESIGN, Y)

    def ours(t, noise):
        posterior, evidence = prior(name, t).update(
            DESIGNS[design], y, tg.ScaledIdentity(noise, len(y))
        )
        return evidence, posterior.mean, posterior.variance()

    def theirs(t, noise):
        posterior, evidence = OnSubspace.of(name, t).updated(H, y, noise)
        return evidence, posterior.mean, jnp.diag(posterior.cov)

    assert_close(with_jacobian(ours, 1.7, 0.4), with_jacobian(theirs, 1.7, 0.4), 1e-9)


@pytest.mark.whole
@pytest.mark.parametrize("name", PRIORS)
def test_hessian_of_the_evidence(name):
    def ours(x):
        return prior(name, x[0]).update(DESIGNS["sparse"], Y, tg.ScaledIdentity(x[1], 9))[1]

    def theirs(x):
        return OnSubspace.of(name, x[0]).updated(DESIGN, Y, x[1])[1]

    assert_close(*(jax.jit(jax.hessian(f))(np.array([1.7, 0.4])) for f in (ours, theirs)), 1e-8)


@pytest.mark.covering("fixed and random", "dense walk")
@pytest.mark.parametrize("name", PRIORS)
def test_prior_density(name):
    exact = OnSubspace.of(name, 1.0)
    z = np.cos(np.arange(exact.B.shape[1]))
    found = with_jacobian(
        lambda t, s: prior(name, t).log_prob(exact.point + s * exact.B @ z), 1.7, 1
    )
    assert_close(
        found, with_jacobian(lambda t, s: OnSubspace.of(name, t).log_prob(s * z), 1.7, 1), 1e-9
    )


@pytest.mark.whole
@pytest.mark.parametrize("name", ["map", "dense walk", "proper"])
def test_posterior_lives_on_its_subspace(name):
    H, noise, A = DESIGNS["sparse"], tg.ScaledIdentity(0.4, 9), PRIORS[name][1]

    @jax.jit
    def ours(t):
        p, q = (prior(name, s).condition(H, y, noise) for s, y in [(t, Y), (2.0, -Y)])
        draws, (again, evidence) = p.sample(jax.random.key(0), 20_000), p.update(H, 2 * Y, noise)
        found = (
            p.entropy(),
            tg.kl_divergence(p, q),
            p.log_prob(draws[0]),
            p.variance(H),
            evidence,
            again.mean,
        )
        return found, draws, p.log_prob(draws[0] + 1e-9 * A[0])

    found, draws, off = ours(1.7)
    p, q = (OnSubspace.of(name, s).updated(DESIGN, y, 0.4)[0] for s, y in [(1.7, Y), (2.0, -Y)])
    entropy = len(p.Q) / 2 - p.log_prob(p.centre)
    kl = jnp.trace(q.Q @ jnp.linalg.inv(p.Q)) / 2 - q.log_prob(p.centre) - entropy
    again, evidence = p.updated(DESIGN, 2 * Y, 0.4)
    log_prob, variances = (
        p.log_prob(p.B.T @ (draws[0] - p.point)),
        jnp.diag(DESIGN @ p.cov @ DESIGN.T),
    )
    assert_close(found, (entropy, kl, log_prob, variances, evidence, again.mean), 1e-9)
    assert_close((draws.mean(0), np.cov(draws.T)), (p.mean, p.cov), 0.03)
    assert off == -np.inf


WALK_OF_3 = tg.MvNormal.from_precision(0, tg.Intrinsic(LAPLACIAN[:3, :3], np.ones(3)))


def test_walk_that_sums_to_zero():
    assert_close(WALK_OF_3.restrict([[1, 1, 1]]).variance(), np.array([5, 2, 5]) / 9)
    assert_close(WALK_OF_3.restrict([[1, 0, 0]], 4).variance(), np.array([0, 1, 2]))


@pytest.mark.covering("low_rank", "inverse_banded")
@pytest.mark.parametrize(
    "name",
    [
        "diagonal",
        "cholesky",
        "low_rank",
        "kronecker",
        "blocks",
        "inverse_banded",
        "inverse_sparse",
        "singular",
        "quasiseparable",
        "toeplitz",
    ],
)
def test_restrict_is_conditioning_for_every_type(name):
    p, A = Maker().gaussian(name, 6), DESIGN[:1, :6]
    found = jax.jit(lambda p: jnp.vstack([(r := p.restrict(A, 1)).mean, r.variance()]))(p)
    cov = twin(p.cov)
    gain = cov @ A[0] / (A[0] @ cov @ A[0])
    assert_close(
        found,
        jnp.vstack([p.mean + gain * (1 - A[0] @ p.mean), jnp.diag(cov) - gain * (cov @ A[0])]),
    )


def test_flat_prior_far_from_the_data_in_float32():
    x = np.arange(200, dtype="float32") / 200
    X, y = np.column_stack([np.ones_like(x), x]), 1e4 + 3 * x + np.cos(1e3 * x)
    prior = tg.MvNormal(np.zeros(2, "float32"), tg.Flat(2))
    posterior, evidence = prior.update(X, y, tg.ScaledIdentity(np.float32(1), 200))
    X, y = X.astype(float), y.astype(float)
    beta, squares = np.linalg.lstsq(X, y)[:2]
    assert evidence.dtype == "float32"
    assert_close(
        evidence, -(squares[0] + np.linalg.slogdet(X.T @ X)[1] + 198 * np.log(2 * np.pi)) / 2, 1e-4
    )
    assert_close((posterior.mean, twin(posterior.cov)), (beta, np.linalg.inv(X.T @ X)), 1e-6)


@pytest.mark.whole
def test_large_restricted_field_forms_nothing_dense():
    grid = sp.linalg.LaplacianNd((200, 200), boundary_conditions="neumann")
    G, n = tg.SparseSymmetric.from_matrix(-grid.tosparse()), 40_000
    H = sp.hstack([np.ones((n, 1)), sp.eye_array(n)])

    def work(tau, y):
        cov = tg.BlockDiagonal([tg.Flat(1), tg.inv(tg.Intrinsic(tau * G, np.ones(n)))])
        p = tg.MvNormal(0, cov).restrict(np.append(0, np.ones(n))[None])
        posterior, evidence = p.update(H, y, tg.ScaledIdentity(1, n))
        return evidence, posterior.variance(H), posterior.sample(jax.random.key(0))

    assert largest_array(work, 1.0, np.ones(n)) < 200 * n


COLLINEAR = np.column_stack([np.ones(9), DESIGN[:, 0], 0.3 + 0.7 * DESIGN[:, 0]])
NOISE = tg.ScaledIdentity(1, 9)
FAULTS = {
    "collinear": (
        lambda s: tg.MvNormal(0, tg.Flat(3)).update(s * COLLINEAR, Y, NOISE)[1],
        "collinear",
    ),
    "sparse collinear": (
        lambda s: tg.MvNormal(0, tg.Flat(3)).update(
            s * tg.SparseMatrix.from_matrix(COLLINEAR), Y, NOISE
        )[1],
        "collinear",
    ),
    "contrasts": (
        lambda s: WALK_OF_3.update(s * np.array([[0.1, 0.2, -0.3]]), [1], [[1]])[1],
        "flat along",
    ),
    "too small": (
        lambda s: tg.MvNormal.from_precision(0, tg.Intrinsic(s * bands(WALK), np.ones(N))).log_prob(
            MEAN
        ),
        "too small",
    ),
    "not null": (
        lambda s: tg.MvNormal.from_precision(0, tg.Intrinsic(s * WALK, TREND**2)).log_prob(MEAN),
        "not null",
    ),
    "dependent": (
        lambda s: tg.MvNormal.from_precision(0, tg.Intrinsic(s * WALK, np.ones((N, 2)))).log_prob(
            MEAN
        ),
        "depend on",
    ),
    "redundant": (
        lambda s: WALK_OF_3.restrict(s * np.array([[1, 1, 1], [0.3, 0.3, 0.3]])).mean,
        "redundant",
    ),
    "still flat": (
        lambda s: WALK_OF_3.restrict(s * np.array([[1.0, -1, 0]])).variance(),
        "still flat",
    ),
}


@pytest.mark.covering("collinear", "redundant", "too small")
@pytest.mark.parametrize("name", FAULTS)
def test_fault_names_its_cause(name):
    with pytest.raises(tg.NotPositiveDefiniteError, match=FAULTS[name][1]):
        FAULTS[name][0](0.7)


@pytest.mark.covering("collinear", "not null")
@pytest.mark.parametrize("name", FAULTS)
def test_traced_fault_gives_nan(name):
    assert np.isnan(jax.jit(FAULTS[name][0])(0.7)).all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: WALK_OF_3.sample(jax.random.key(0)), "improper"),
        (lambda: WALK_OF_3.variance(), "improper"),
        (lambda: WALK_OF_3.entropy(), "improper"),
        (lambda: WALK_OF_3.marginal([0]), "improper"),
        (lambda: WALK_OF_3.affine(np.eye(3)), "improper"),
        (lambda: tg.kl_divergence(WALK_OF_3, WALK_OF_3), "improper"),
        (lambda: WALK_OF_3.restrict([[1, 1]]), r"\(..., m, 3\)"),
        (lambda: WALK_OF_3.restrict(np.eye(3)), "from 1 to 2 rows"),
        (lambda: WALK_OF_3.restrict([[1, 1, 1]], [1, 2]), "values must have shape"),
        (lambda: tg.MvNormal(0, WALK_OF_3.cov.operand), "Intrinsic is a precision"),
        (lambda: tg.MvNormal(0, tg.Kronecker(WALK_OF_3.cov, np.eye(2))), "inside the Intrinsic"),
        (lambda: tg.Intrinsic(WALK, np.ones((2, N))), "a column for each"),
        (
            lambda: tg.MvNormal.from_precision(0, SPARSE_LAPLACIAN),
            r"Intrinsic\(matrix, null_space\)",
        ),
    ],
)
def test_bad_input_names_its_cause(call, words):
    with pytest.raises(tg.TangentError, match=words):
        call()
