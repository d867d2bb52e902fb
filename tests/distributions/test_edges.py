"""Well-conditioned problems at the edges where optimisers go, in float32, with known answers."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tangents as tg
from tests.zoo import Factored, Maker, assert_close, dense_kl, largest_array, twin

N, kl, f32 = tg.MvNormal, tg.kl_divergence, np.float32
U = np.finfo(f32).eps
C = np.array([[2, 0.6], [0.6, 1]])
value_and_gradient = jax.jit(jax.value_and_grad(kl, (0, 1)))


def in_float64(tree):
    return jax.tree.map(lambda x: np.asarray(x, float), tree)


def dense_precision(A):
    return tg.Inverse(tg.to_dense(tg.inv(A)))


def exact_kl(P, Q):
    """Between zero-mean Gaussians, for float64 matrices, to 50 digits."""
    with mpmath.workdps(50):
        ratio = mpmath.matrix(np.asarray(Q).tolist()) ** -1 * mpmath.matrix(np.asarray(P).tolist())
        return float(
            (sum(ratio[i, i] - 1 for i in range(len(P))) - mpmath.log(mpmath.det(ratio))) / 2
        )


@jax.jit
@jax.value_and_grad
def against_one_factor(e):
    diag = jnp.full(4, 0.5, f32).at[0].set(e)
    q = N(0, tg.LowRankPlusDiagonal(f32([[1], [0.8], [0.6], [0.5]]), diag))
    return kl(N(0, np.eye(4, dtype=f32)), q)


@pytest.mark.parametrize(
    ("e", "expected"),
    [
        (1e-4, (1.709592, -6.869578)),
        (1e-5, (1.710211, -6.874458)),
        (1e-8, (1.710279, -6.875)),
        (0, (1.710279, -6.875)),
    ],
)
def test_low_rank_as_a_variance_vanishes(e, expected):
    assert_allclose(against_one_factor(f32(e)), expected, rtol=3e-6)


@pytest.mark.parametrize(
    ("factor", "diag"),
    [
        ([[1], [1], [1]], [0, 0, 1]),
        ([[0.3, 0.7], [0.9, 2.1], [1, 0]], [0, 0, 1]),
        ([[0], [1], [1]], [0, 1, 1]),
        ([[2], [1], [1]], [-0.01, 1, 1]),
    ],
    ids=["too many zeros", "dependent rows", "empty row", "negative"],
)
def test_invalid_low_rank_is_refused(factor, diag):
    with pytest.raises(tg.NotPositiveDefiniteError):
        N(0, tg.LowRankPlusDiagonal(f32(factor), f32(diag))).entropy()


@pytest.mark.parametrize("least", [0.5, 1e-9, 0])
@pytest.mark.parametrize("rank", [2, 5])
def test_low_rank_root_is_the_documented_one(rank, least):
    factor, diag = Maker().normal(4, rank), np.array([1, least, 2, 1e-7])
    with mpmath.workdps(80):
        deviations = mpmath.diag([mpmath.sqrt(max(d, 1e-40)) for d in diag])
        w = deviations**-1 * mpmath.matrix(factor.tolist())
        middle = (mpmath.eye(rank) + mpmath.cholesky(mpmath.eye(rank) + w.T * w)) ** -1
        expected = np.array((deviations * (mpmath.eye(4) + w * middle * w.T)).tolist(), float)
    A = tg.LowRankPlusDiagonal(factor, diag)
    assert_close(tg.unwhiten(A, np.eye(4)).T, expected)
    assert_close(tg.whiten(A, expected.T), np.eye(4))


@pytest.mark.whole
def test_noise_and_distances_have_derivatives_at_a_vanishing_variance():
    make = Maker()
    A, H, y = (
        tg.LowRankPlusDiagonal(make.normal(3, 1), [0, 1, 2]),
        make.normal(3, 3),
        make.normal(3),
    )

    def results(cov):
        p = N(0, np.eye(3))
        return p.condition(H, y, cov).log_prob(y) + tg.wasserstein2(p, N(0, cov))

    ours, dense = (jax.jit(jax.grad(f))(A) for f in (results, lambda A: results(twin(A))))
    assert_close(ours, dense)


def test_tall_low_rank_pair_runs_in_chunks_to_the_same_result():
    """Repeating a block of rows r times is the block alone, with its factor √r times as large."""
    block, repeats = 7, 9500
    small = [Maker(seed).low_rank(block) for seed in (0, 1)]

    def tall(A):
        return N(
            0, tg.LowRankPlusDiagonal(jnp.tile(A.factor, (repeats, 1)), jnp.tile(A.diag, repeats))
        )

    def by_symmetry(P, Q):
        shared = [N(0, tg.LowRankPlusDiagonal(A.factor * repeats**0.5, A.diag)) for A in (P, Q)]
        rest = [N(0, tg.Diagonal(A.diag)) for A in (P, Q)]
        return dense_kl(*shared) + (repeats - 1) * dense_kl(*rest)

    ours = jax.jit(jax.value_and_grad(lambda P, Q: kl(tall(P), tall(Q)), (0, 1)))(*small)
    assert_close(ours, jax.jit(jax.value_and_grad(by_symmetry, (0, 1)))(*small), 1e-9)


@pytest.mark.covering("H0-*")
@pytest.mark.parametrize(
    "wrap",
    [lambda A: A, tg.to_dense, dense_precision],
    ids=["scaled", "dense", "precision"],
)
@pytest.mark.parametrize(
    ("H", "y", "mean", "cov"),
    [
        ([[1, 1], [1, -1]], [1, 2], [1.5, -0.5], 0.005 * np.eye(2)),
        (
            [[1, 0, 0], [1, 1, 0]],
            [1, 2],
            [1, 1, 0],
            [[0.01, -0.01, 0], [-0.01, 0.02, 0], [0, 0, 1e6]],
        ),
    ],
)
def test_vague_prior(H, y, mean, cov, wrap):
    prior = N(0, wrap(tg.ScaledIdentity(f32(1e6), len(mean))))
    posterior = prior.condition(f32(H), f32(y), tg.ScaledIdentity(f32(0.01), 2))
    scale = np.sqrt(np.outer(np.diag(cov), np.diag(cov)))
    assert_allclose(posterior.mean, mean, atol=2e-6)
    assert_allclose(posterior.variance(), np.diag(cov), rtol=10 * U)
    assert_allclose(np.asarray(tg.to_dense(posterior.cov)) / scale, cov / scale, atol=10 * U)


@pytest.mark.covering("1000000.0-to_dense")
@pytest.mark.parametrize("wrap", [lambda A: A, tg.to_dense, dense_precision])
@pytest.mark.parametrize("variance", [1e2, 1e6, 1e10])
def test_unobserved_directions_stay_put_under_a_vague_prior(variance, wrap):
    H, y = Maker(0, "float32").normal(3, 4), f32([1, 2, 3])
    prior = N(0, wrap(tg.ScaledIdentity(f32(variance), 4)))
    posterior = prior.condition(H, y, tg.ScaledIdentity(f32(1e-6), 3))
    inverse = np.linalg.pinv(H.astype(float))
    assert_close(np.asarray(posterior.mean), inverse @ y, 2e-5)
    assert_close(np.asarray(posterior.variance()) / variance, 1 - np.diag(inverse @ H), 1e-5)


def test_one_well_measured_coordinate_among_vague_ones():
    prior = N(0, tg.ScaledIdentity(f32(1e6), 3))
    posterior = prior.condition(
        f32([[1, 1, 1], [1, 1, 0]]), f32([3, 1]), tg.ScaledIdentity(f32(0.01), 2)
    )
    assert_allclose(posterior.variance(), [5e5, 5e5, 0.02], rtol=1e-5)


@pytest.mark.covering("dense")
@pytest.mark.parametrize(
    "cov", [tg.ScaledIdentity(f32(1e4), 3), f32(1e4 * np.eye(3))], ids=["scaled", "dense"]
)
def test_rows_one_at_a_time(cov):
    p = N(0, cov)
    for row in f32([[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 1, 1], [1, 0, 1]]):
        p = p.condition(row[None], (row @ f32([1, 2, 3]))[None], tg.ScaledIdentity(f32(0.01), 1))
    assert_allclose(p.mean, [1, 2, 3], atol=1e-5)
    assert_allclose(p.variance(), [0.0041667, 0.0066667, 0.0066667], rtol=2e-5)


def test_repeated_nearly_exact_observations():
    H, noise = f32([[1, 2, 0]] * 3), tg.ScaledIdentity(f32(1e-8), 3)
    posterior = N(0, tg.Diagonal(f32([1, 1, 1]))).condition(H, f32([5, 5, 5]), noise)
    assert_allclose(posterior.mean, [1, 2, 0], atol=1e-3)
    assert_allclose(posterior.variance(), [0.8, 0.2, 1], rtol=1e-3)
    assert_allclose(tg.logdet(posterior.cov), -np.log(1.5e9), rtol=1e-5)


@pytest.mark.whole
@pytest.mark.usefixtures("optimised")
def test_kronecker_kernel_against_itself():
    t = np.linspace(0, 1, 100)
    K = f32(np.exp(-((t[:, None] - t[None]) ** 2) / 0.02) + 1e-4 * np.eye(100))
    p = N(0, tg.Kronecker(K, K))
    assert_close(value_and_gradient(p, p), (0, tg.zero_tangent((p, p))), 0)


@pytest.mark.parametrize("c", [4, 3, 1.01, 1e-20])
def test_scale_moved_between_kronecker_factors_changes_nothing(c):
    a, b = f32(Maker(0).spd(4)), f32(Maker(1).spd(30))
    p, q = N(0, tg.Kronecker(f32(c) * a, b / f32(c))), N(0, tg.Kronecker(a, b))
    assert kl(p, q) <= (0 if c == 4 else 120 * (10 * U) ** 2)


@pytest.mark.covering("banded")
@pytest.mark.parametrize("name", ["low_rank", "kronecker", "banded", "inverse_low_rank", "nested"])
def test_hessian_where_p_equals_q(name):
    make = Maker()
    cov = (
        tg.Kronecker(make("inverse_banded", 3), make.diagonal(2))
        if name == "nested"
        else make(name, 4)
    )
    p = N(0, cov)
    direction = [jax.tree.map(lambda x: make.normal(*x.shape), p) for _ in range(2)]

    def curvature(f):
        return jax.jit(lambda *t: jax.jvp(jax.grad(f, (0, 1)), (p, p), t)[1])(*direction)

    assert_close(curvature(kl), curvature(dense_kl))


def test_low_rank_pair_near_and_far_in_one_batch():
    q = Maker().gaussian("low_rank", 5)
    p = jax.tree.map(lambda x: np.stack([x, x * (1 + 1e-7), 3 * x]), N(0, q.cov))
    values = kl(p, N(0, q.cov))
    members = [jax.tree.map(lambda x, i=i: x[i], p.cov) for i in range(3)]
    assert_allclose(
        values, [exact_kl(twin(A), twin(q.cov)) for A in members], rtol=1e-7, atol=1e-40
    )


@pytest.mark.whole
def test_low_rank_pair_of_different_ranks():
    p, q = (N(1, Maker(rank).low_rank(5, rank)) for rank in (1, 3))
    assert_close(value_and_gradient(p, q), jax.jit(jax.value_and_grad(dense_kl, (0, 1)))(p, q))


@pytest.mark.whole
def test_large_equal_matrices_in_any_units():
    identity = np.eye(1000, dtype=f32)
    for scale in f32([1.1, 1.1e6, 1.1e-20]):
        p, q = N(0, tg.ScaledIdentity(scale, 10**6)), N(0, tg.Kronecker(scale * identity, identity))
        assert kl(p, q) <= 2 * U * 10**6


@pytest.mark.whole
def test_dense_covariance_in_mixed_units():
    variances, x = f32([1e-20, 1e20]), f32([1e-10, -2e10])
    other = f32([3e-20, 2e20])

    def results(wrap, variances):
        p = N(0, wrap(variances))
        terms = p.log_prob(x), kl(p, N(x, wrap(other))), kl(N(x, tg.Diagonal(other)), p)
        return sum(terms), terms  # the terms are compared apart, since their sum nearly cancels

    dense, diagonal = (
        jax.grad(results, 1, has_aux=True)(wrap, variances) for wrap in (jnp.diag, tg.Diagonal)
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=10 * U), dense, diagonal)


class Stored(tg.AbstractPDMatrix):
    matrix: jax.Array

    def to_dense(self):
        return self.matrix


class Factorising(Stored):
    def cholesky(self):
        return tg.Triangular(jnp.linalg.cholesky(self.matrix))


class Solving(Stored):
    def solve_columns(self, x):
        return jnp.linalg.solve(self.matrix, x)

    def logdet(self):
        return jnp.log(jnp.linalg.eigvalsh(self.matrix)).sum()


class Deviations(tg.AbstractPDMatrix):
    deviations: jax.Array

    def to_dense(self):
        return jnp.diag(self.deviations**2)

    def root(self):
        return tg.Diagonal(self.deviations)


@pytest.mark.covering("Stored*", "Factored*")
@pytest.mark.parametrize(
    ("cls", "field"),
    [
        (Stored, C),
        (Factorising, C),
        (Solving, C),
        (Factored, np.linalg.cholesky(C)),
        (Deviations, [1.3, -0.7]),
    ],
)
def test_no_override_makes_a_near_pair_worse(cls, field):
    P, Q = cls(jnp.array(field, f32)), cls(jnp.array(f32(1.0001) * f32(field)))
    exact = exact_kl(*(A.to_dense() for A in in_float64((P, Q))))
    assert_allclose(kl(N(0, P), N(0, Q)), exact, rtol=20 * U)
    assert_close(value_and_gradient(N(0, P), N(0, P)), (0, tg.zero_tangent((N(0, P),) * 2)), 0)


def test_users_structured_factor_is_not_formed():
    p = N(0, Deviations(jnp.ones(1000)))
    assert largest_array(value_and_gradient, p, p) <= 2000
