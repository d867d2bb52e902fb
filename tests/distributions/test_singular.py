"""Singular Gaussians: what they can do, and that what they lack is never a number."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tangents as tg
from tangents.optim import keep_positive
from tangents.testing import check_rule
from tests.zoo import Maker, assert_close, twin

C = np.array([[2, 0.6], [0.6, 1]])
TALL = np.array([[1.0, 0], [0, 1], [1, 1]])
key = jax.random.key(0)
dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])


@pytest.mark.covering("float32")
@dtypes
def test_tall_image_samples_on_its_plane_and_has_no_density(dtype):
    p = tg.MvNormal(0, C.astype(dtype)).affine(TALL.astype(dtype))
    assert type(p.cov) is tg.Semidefinite and isinstance(p.cov, tg.Symmetric)
    x = np.asarray(p.sample(key, 20_000))
    assert_close(x[:, 2], x[:, 0] + x[:, 1], 10 * np.finfo(dtype).eps)
    assert_close(np.cov(x.T), TALL @ C @ TALL.T, 0.03)
    assert_close(p.marginal([0, 1]).entropy(), tg.MvNormal(0, C).entropy(), 1e-6)
    assert np.isfinite(p.log_prob(x[0], observed=[True, False, True]))


@pytest.mark.parametrize("name", ["singular", "factor_only"])
@pytest.mark.parametrize(
    "call",
    [
        lambda p: p.log_prob(p.mean),
        lambda p: p.log_prob(p.mean, observed=[True, True, False, True]),
        lambda p: p.entropy(),
        lambda p: tg.kl_divergence(p, tg.MvNormal(0, tg.ScaledIdentity(1, 4))),
        lambda p: tg.kl_divergence(tg.MvNormal(0, tg.ScaledIdentity(1, 4)), p),
        lambda p: p.natural()[0].sum(),
    ],
    ids=["log_prob", "masked", "entropy", "kl from", "kl to", "natural"],
)
@pytest.mark.covering("log_prob-*", "masked-*", "kl from-singular", "natural-factor_only")
def test_what_needs_a_density_raises_or_is_nan(call, name):
    p = Maker().gaussian(name, 4)
    with pytest.raises(tg.NotPositiveDefiniteError, match="singular"):
        call(p)
    value, gradient = jax.jit(jax.value_and_grad(call))(p)
    assert np.isnan(value) and np.isnan(jax.tree.leaves(gradient.cov)[0]).any()


@pytest.mark.whole
@pytest.mark.usefixtures("optimised")
@dtypes
def test_no_singular_draw_gives_a_number(dtype):
    """A Cholesky factorisation succeeds by rounding on many of these."""
    make, n = Maker(0, dtype, (500,)), 5
    units = 2.0 ** make.rng.integers(-12, 12, (500, n))

    @jax.jit
    @jax.vmap
    def results(root, H, units):
        H = H / units[None]
        p = tg.MvNormal(0, tg.Cholesky(units[:, None] * root, lower=True))
        fixed, evidence = p.update(H, H[:, 0], None)
        coordinate = p.condition(jnp.eye(1, n, dtype=dtype), units[:1], None)
        repeated = jnp.vstack([H, H[:1] / 3 + H[1:]])
        return evidence, [
            fixed.entropy(),
            fixed.update(H[:1], H[:1, 0], None)[1],
            fixed.affine(H[:1]).entropy(),
            coordinate.marginal([0]).entropy(),
            coordinate.given([0], units[:1]).mean.sum(),
            p.update(repeated, repeated[:, 0], None)[1],
            p.affine(repeated, noise=tg.LowRank(repeated[:, :1])).entropy(),
            tg.MvNormal(0, tg.LowRank(repeated)).entropy(),
        ]

    evidence, spoiled = results(make.array(n), make.normal(2, n), units.astype(dtype))
    assert np.isfinite(evidence).all()
    assert [int(np.sum(~np.isnan(x))) for x in spoiled] == [0] * len(spoiled)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tg.MvNormal(0, C).update(TALL, [1, 1, 2], None), "redundant"),
        (lambda: tg.MvNormal(0, tg.LowRank([[1], [2], [3]])).given([0, 1], [1, 2]), "redundant"),
        (lambda: tg.product(*[tg.MvNormal(0, tg.LowRank([[1], [2]]))] * 2), "common direction"),
        (
            lambda: tg.MvNormal(0, tg.Cholesky(np.eye(2))).affine(TALL, noise=tg.LowRank(TALL)),
            "Start from a Semidefinite",
        ),
        (
            lambda: tg.MvNormal(0, tg.Cholesky(np.eye(3))).update(None, [1] * 3, tg.LowRank(TALL)),
            "Start from a Semidefinite",
        ),
        (lambda: tg.MvNormal(0, tg.Semidefinite([[1, 2], [2, 1]])), "negative eigenvalue"),
    ],
)
def test_concrete_singular_results_are_refused(call, words):
    with pytest.raises(tg.NotPositiveDefiniteError, match=words):
        call()


def test_diagonal_process_noise_may_hold_zeros():
    p = tg.MvNormal(0, tg.Cholesky.from_matrix(C)).affine(np.eye(2), noise=tg.Diagonal([1, 0]))
    assert_close(twin(p.cov), C + np.diag([1, 0]))


@pytest.mark.whole
def test_gain_at_a_singular_prediction_is_the_pseudoinverse():
    make = Maker()

    def ours(U, A):
        gain, _, cov = tg.MvNormal(0, tg.Semidefinite(U @ U.T)).reverse(A, noise=None)
        return gain, cov.matrix

    U, A = make.normal(4, 2), make.normal(3, 4)
    expected = U @ U.T @ A.T @ np.linalg.pinv(A @ U @ U.T @ A.T, hermitian=True, rtol=1e-10)
    assert_close(jax.jit(ours)(U, A), (expected, np.zeros((4, 4))))
    check_rule(lambda U, A: ours(U, A)[0], U, A, order=1)


@pytest.mark.whole
def test_samples_have_derivatives_that_keep_the_rank():
    def draw(U):
        return tg.MvNormal(0, tg.Semidefinite(U @ U.T)).sample(key)

    check_rule(draw, np.array([[1.0, 0], [0, 1], [1, 1]]))


def test_composite_with_a_singular_part():
    p = tg.MvNormal(0, tg.Kronecker(C, tg.Diagonal([1, 4]))).affine(tg.Kronecker(TALL, np.eye(2)))
    assert type(p.cov.a) is tg.Semidefinite
    q = tg.MvNormal(0, tg.BlockDiagonal([p.cov, tg.LowRank([[1], [2]])]))
    assert_close(np.cov(np.asarray(q.sample(key, 20_000)).T), twin(q.cov), 0.03)
    assert_close(q.variance(), np.diag(twin(q.cov)))
    with pytest.raises(tg.NotPositiveDefiniteError, match="singular"):
        q.entropy()


def test_optimiser_takes_a_variance_to_zero_and_back():
    optimizer = keep_positive(optax.sgd(1.0))

    @jax.jit
    def step(p, direction):
        gradient = jax.grad(lambda p: p.variance() @ direction)(p)
        return optax.apply_updates(p, optimizer.update(gradient, optimizer.init(p), p)[0])

    p = step(tg.MvNormal(0, tg.Semidefinite(np.diag([1.0, 0]))), jnp.array([5.0, -1]))
    assert_close(p.variance(), [0, 1])


def test_images_of_what_is_already_singular():
    flat = tg.MvNormal(0, C).affine([[1, 0], [0, 0]])  # a PDMat, since the map is square
    assert_close(flat.affine(TALL).variance(), [2, 0, 2])
    blocks = tg.BlockDiagonal([tg.Semidefinite(np.ones((2, 2))), C])
    image = tg.MvNormal(0, blocks).affine(tg.Diagonal([1, 3, 1, 1]))
    x = image.sample(key)
    assert_close(x[1], 3 * x[0])


def test_image_of_a_type_with_no_traits_is_a_pdmat():
    class Plain(tg.AbstractMatrix):
        a: jax.Array

        def to_dense(self):
            return self.a

    assert type(tg.MvNormal(0, Plain(jnp.asarray(C))).affine(C).cov) is tg.PDMat


def test_gradient_of_a_compiled_batch_of_updates():
    """The batch is as long as the state, so that a confusion of their axes would raise no error."""
    covs, (H, y) = Maker(0, batch=(2,)).spd(2), (Maker(1).array(2), Maker(2).normal(2))

    def evidence(cov):
        return tg.MvNormal(0, tg.Semidefinite(cov)).update(H, y, None)[1].sum()

    def dense(cov):
        cov = H @ (cov + cov.T) @ H.T / 2
        return jax.scipy.stats.multivariate_normal.logpdf(y, 0 * y, cov)

    assert_close(jax.jit(jax.grad(evidence))(covs), jax.jit(jax.vmap(jax.grad(dense)))(covs))


@pytest.mark.covering("dense-float32")
@dtypes
@pytest.mark.parametrize("name", ["dense", "cholesky", "diagonal", "low_rank"])
def test_map_that_loses_rank_is_noticed(name, dtype):
    maps = np.stack([np.eye(3), np.eye(3) - 1 / 3]).astype(dtype)  # the second centres a vector
    entropy = jax.jit(lambda p, maps: p.affine(maps).entropy())
    for seed in range(10):  # rounding leaves some of these images a Cholesky factor
        p = Maker(seed, dtype).gaussian(name, 3)
        with pytest.raises(tg.NotPositiveDefiniteError, match=r"index \(1,\)"):
            p.affine(maps).entropy()
        assert np.isnan(entropy(p, maps)).tolist() == [False, True]
    invalid = tg.MvNormal(p.mean, jax.tree.map(lambda x: x * np.nan, p.cov), validate=False)
    assert np.isnan(invalid.affine(maps).mean).all()
