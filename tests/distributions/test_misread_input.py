"""Input that could be read as something else, and invalid input that could pass for valid."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg

import tangents as tg
from tests.zoo import Maker, S, assert_close, twin

N, f32 = tg.MvNormal, np.float32
C = np.array([[2, 0.6], [0.6, 1]])


def test_upper_cholesky_factor():
    upper = scipy.linalg.cholesky(C)
    for build in (tg.Cholesky, lambda A: jax.jit(lambda: tg.Cholesky(A))()):
        for factor in (upper, np.stack([upper.T, upper])):
            with pytest.raises(tg.TangentError, match="lower=False"):
                build(factor)
    readings = [tg.Cholesky(*scipy.linalg.cho_factor(C, lower=side)) for side in (False, True)]
    readings += [tg.Cholesky(tg.Triangular(upper, lower=False), lower=False)]
    for A in readings:
        assert_close(N(0, A).log_prob([1, -1]), -3.3657130, 1e-7)
    assert_close(readings[0].factor, upper.T)
    assert_close(tg.to_dense(tg.Cholesky(upper, lower=True)), np.diag(np.diag(upper) ** 2))
    hermitian = Maker(0, "complex128").spd(3)
    assert_close(tg.to_dense(tg.Cholesky(*scipy.linalg.cho_factor(hermitian))), hermitian)
    with pytest.raises(tg.TangentError, match="lower=False"):
        tg.Cholesky(tg.Triangular(upper, lower=False))


@pytest.mark.parametrize("units", [(1, 1, 1), (1e-9, 1e9, 1)])
def test_asymmetry_is_judged_in_each_entrys_own_units(units):
    scale = np.outer(units, units)
    with pytest.raises(tg.NotPositiveDefiniteError, match="not symmetric"):
        N(0, np.array([[1e4, 0, 0], [0, 1, 0.8], [0, -0.8, 1]]) * scale)
    assert N(0, np.array([[1e4, 1e-3, 0], [0, 1, 0.8], [0, 0.8001, 1]]) * scale).event_size == 3


def kernel(jitter):
    t = np.linspace(0, 1, 100)
    return f32(np.exp(-((t[:, None] - t[None]) ** 2) / 0.02) + jitter * np.eye(100))


def test_singular_covariance_has_no_density_and_still_samples():
    p = np.array([0.1, 0.4, 0.5])
    singular, identity = f32(np.diag(p) - np.outer(p, p)), np.eye(3, dtype=f32)
    nested = tg.Kronecker(identity, singular)
    for cov in (singular, nested, tg.Symmetric(singular), np.stack([identity, singular])):
        gaussian = N(0, cov)
        with pytest.raises(tg.NotPositiveDefiniteError, match=r"singular.*float64"):
            gaussian.entropy()
        assert np.isfinite(gaussian.sample(jax.random.key(0))).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("n", [3, 10, 40])
def test_singular_covariance_never_passes_in_silence(n, dtype):
    """Rounding leaves about half of these a Cholesky factor."""

    @jax.jit
    def densities(cov):
        p, q = N(0, cov), N(0, jnp.eye(n, dtype=dtype))
        own = p.log_prob(q.mean), p.entropy()
        return jnp.stack([*own, tg.kl_divergence(p, q), tg.kl_divergence(q, p)])

    for seed in range(30):
        x = Maker(seed, dtype).normal(n, n - 1)
        proportions = np.random.default_rng(seed).dirichlet(np.ones(n), 200)
        for cov in (x @ x.T, np.cov(proportions.T).astype(dtype)):
            assert np.isnan(densities(cov)).all()
            with pytest.raises(tg.NotPositiveDefiniteError, match="singular"):
                N(0, cov).entropy()


def test_ill_conditioned_covariance_keeps_its_density():
    for cov in (kernel(1e-4), np.diag(f32([1e-20, 1e20])), [[1, 1 - 1e-13], [1 - 1e-13, 1]]):
        expected = np.linalg.slogdet(2 * np.pi * np.e * np.asarray(cov, float))[1] / 2
        assert_close(N(0, cov).entropy(), expected, 1e-3)


INVALID = {
    "diagonal": tg.Diagonal([-1, 1, 1, 1]),
    "dense": tg.PDMat(scipy.linalg.block_diag([[1, 2], [2, 1]], S)),
    "low_rank": tg.LowRankPlusDiagonal(np.ones((4, 1)), [-3, 1, 1, 1]),
    "blocks": tg.BlockDiagonal(np.stack([-S, S])),
    "kronecker": tg.Kronecker(-S, -S),
    "banded_precision": tg.Inverse(tg.SymmetricBanded([[1, 1, 1, 1], [2, 0, 0, 0]])),
    "cholesky": tg.Cholesky(np.diag([np.nan, 1, 1, 1])),
}


@pytest.mark.covering("dense", "diagonal")
@pytest.mark.parametrize("name", INVALID)
def test_invalid_covariance_stays_invalid(name):
    last, identity = np.eye(4)[2:], tg.ScaledIdentity(1, 4)

    @jax.jit
    def results(cov):
        p, valid = N(0, cov), N(0, identity)
        moved = [
            p.condition(identity, np.ones(4), tg.ScaledIdentity(0.01, 4)),
            p.condition(last, np.ones(2), S),
            valid.condition(identity, np.ones(4), cov),
            p.affine(last),
            p.marginal(slice(2, 4)),
            p.marginal([3]),
        ]
        return [(q.mean, q.variance(), q.entropy()) for q in moved]

    assert all(np.isnan(x).all() for x in jax.tree.leaves(results(INVALID[name])))


def test_invalid_member_spoils_only_itself_and_no_shared_leaf():
    cov = tg.LowRankPlusDiagonal(np.ones((2, 1)), [[1, 1], [-1, 1]])
    image = N(0, cov, validate=False).affine(tg.ScaledIdentity(2, 2))
    assert (image.mean.shape, image.cov.factor.shape) == ((1, 2), (1, 2, 1))
    assert_close(image.variance()[0], [8, 8])
    assert np.isnan(image.variance()[1]).all()


def test_singular_image_can_be_mapped_and_marginalised():
    tall = N(0, C).affine([[1, 0], [0, 1], [1, 1]])
    assert_close(tall.marginal([0, 1]).cov.matrix, C)
    assert_close(tall.affine([[0, 0, 1]]).variance(), [4.2])
    flattened = N(0, tg.Diagonal([2, 3])).affine(tg.Diagonal([1, 0]))
    assert_close((flattened.variance()[1], flattened.marginal([0]).variance()[0]), (0, 2))


@pytest.mark.parametrize("name", ["dense", "diagonal", "low_rank", "inverse_low_rank"])
def test_traced_indices_that_repeat_leave_no_density(name):
    entropy = jax.jit(lambda i: Maker().gaussian(name, 4).marginal(i).entropy())
    assert np.isfinite(entropy(jnp.array([1, -1])))
    assert np.isnan(entropy(jnp.array([3, -1])))


def test_sums_and_congruences_are_judged_by_their_result():
    A, low_rank = tg.PDMat(S), tg.LowRankPlusDiagonal([[2], [1]], [1, 1])
    for refused in (
        lambda: tg.add(A, tg.Diagonal([-3, 0])),
        lambda: tg.add(tg.SymmetricBanded([[0, 0], [2, 0]]), A),
        lambda: tg.add(low_rank, tg.Diagonal([-1.1, 0])),
        lambda: tg.add(tg.BlockDiagonal([A, A]), tg.ScaledIdentity(-2, 4)),
        lambda: tg.congruence(tg.Diagonal([-1, 1]), S),
    ):
        with pytest.raises(tg.NotPositiveDefiniteError, match=r"[AB] is a .* negative term"):
            refused()
    assert_close(tg.solve(tg.add(A, tg.Diagonal([-1, 0])), [1, 1]), [1, 0])
    assert_close(tg.logdet(tg.congruence(tg.Diagonal([-1, 1]), [[1, 2]])), np.log(3))
    remedy = tg.add(A, tg.Symmetric(tg.to_dense(tg.Diagonal([-3, 0]))))
    assert_close(tg.solve(remedy, [1, 1]), [-1 / 3, 2 / 3])


@pytest.mark.parametrize("name", ["inverse_banded", "inverse_low_rank"])
def test_precision_cannot_hold_a_projection(name):
    with pytest.raises(tg.TangentError, match="marginal"):
        Maker().gaussian(name, 3).affine(tg.Diagonal([1, 0, 1]))


@pytest.mark.parametrize("name", ["dense", "cholesky", "low_rank", "kronecker", "ragged"])
def test_congruence_is_smooth_at_a_scale_of_zero(name):
    A = Maker()(name, 4)
    slope = jax.grad(lambda s: tg.trace(tg.congruence(A, tg.ScaledIdentity(s, 4))))
    assert_close(jax.jit(jax.value_and_grad(slope))(0.0), (0, 2 * np.trace(twin(A))))


@pytest.mark.parametrize(
    "large", [np.int64(5 * 10**9), np.uint64(5 * 10**9), 5 * 10**9, 5 * 10**25]
)
def test_integers_do_not_wrap(large):
    with jax.enable_x64(False):
        one = tg.Diagonal([1])
        results = [
            tg.Diagonal([large]).diag,
            tg.ScaledIdentity(large, 1).scale,
            N([large], one).mean,
            tg.solve(one, [large]),
            (large * one).diag,
            tg.to_dense(large * tg.Natural(one)),
            tg.to_dense(tg.Outer([large], [1])),
            tg.to_dense(tg.Outer([int(large) // 10**5], [10**5])),
            tg.project(one, [[large]]).diag,
        ]
    np.testing.assert_allclose([np.ravel(x)[0] for x in results], float(large), rtol=1e-7)


@pytest.mark.parametrize(
    "name", ["dense", "cholesky", "diagonal", "low_rank", "kronecker", "inverse_banded"]
)
def test_infinite_point_has_no_density(name):
    x = np.array([[np.inf] * 4, [0, -np.inf, np.inf, 0], [np.inf, np.nan, 0, 0], [0, 0, 0, 0]])
    p = Maker().gaussian(name, 4)
    values = p.log_prob(x)
    assert values[:2].tolist() == [-np.inf] * 2
    assert np.isnan(values[2])
    assert np.isfinite(values[3])
    assert np.isnan(jax.tree.map(lambda x: x * np.nan, p).log_prob(x)).all()


AB, BA = ["a", "b"], ["b", "a"]
frame, flipped = pd.DataFrame(C, AB, AB), pd.DataFrame(C, AB, AB).loc[BA, BA]
series = pd.Series([1.0, 2], AB)


@pytest.mark.parametrize(
    "call",
    [
        lambda other: N(series, other),
        lambda other: N.from_precision(series, other),
        lambda other: N(0, frame[other.columns]),
        lambda other: tg.PDMat(frame[other.columns]),
        lambda other: tg.LowRankPlusDiagonal(other, series),
        lambda other: tg.solve(other, series),
        lambda other: tg.invquad(other, series),
        lambda other: tg.add(frame, other),
        lambda other: tg.congruence(frame, other),
        lambda other: tg.dot(series, other["a"]),
        lambda other: N(0, C).affine(other, series),
        lambda other: N(0, C).condition(other, series, C),
        lambda other: N(0, C).condition(C, series, other),
    ],
)
def test_labels_in_different_orders_are_refused(call):
    with pytest.raises(tg.TangentError, match=r"labels in different orders.*'[ab]', '[ab]'"):
        call(flipped)
    assert jax.tree.leaves(call(frame))


def test_unrelated_labels_are_read_by_position():
    assert_close(N(series, pd.DataFrame(C, ["x", "y"])), N([1, 2], C))
