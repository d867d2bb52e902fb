"""Input as users bring it, and input that is wrong."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import tangents as tg
from tests.zoo import STRUCTURES, Maker, S, assert_close, dense_kl

N, kl = tg.MvNormal, tg.kl_divergence


@pytest.mark.parametrize(
    ("mean", "cov"),
    [
        ([1, 0], [[2, 1], [1, 2]]),
        ((True, False), S.astype(int)),
        (pd.Series([1, 0]), pd.DataFrame(S)),
        (
            pd.Series([1, 0], dtype="Int64"),
            pd.DataFrame({"a": [2, 1], "b": [1.0, 2]}).convert_dtypes(),
        ),
        (np.float32([1, 0]), S),
        (np.float64([1, 0]), tg.Kronecker(np.float32(S), [[1]])),
    ],
)
def test_any_container_gives_the_clean_result(mean, cov):
    p = N(mean, cov)
    assert {leaf.dtype for leaf in jax.tree.leaves(p)} == {np.dtype("float64")}
    assert_close(p.log_prob(pd.Series([0, 0])), -2.7205165441)


def test_scalars_and_integers_follow_the_other_argument():
    single = np.float32(S)
    for p in (N(0.5, single), N([1, 2], single), N(single[0], tg.ScaledIdentity(2.0, 2))):
        assert p.log_prob([1, 0]).dtype == np.float32
    gradient = jax.grad(lambda A: kl(N(0, A), N(0, 2 * S)))(single)
    assert gradient.dtype == np.float32
    assert_close(gradient, -np.linalg.inv(S) / 4, 1e-7)


L = np.linalg.cholesky(S)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: N(0, [1, 2]), r"variances or deviations.*Diagonal"),
        (lambda: N([0], 2.0), "ScaledIdentity"),
        (lambda: N([0], S), r"\(\.\.\., 2\).*\(1,\)"),
        (lambda: N(np.zeros((2, 1)), S), "last axis"),
        (lambda: N(0, np.ones((2, 3))), "square"),
        (lambda: N(np.zeros((3, 2)), np.stack([S, S])), "do not broadcast"),
        (lambda: N(0, L), r"Cholesky\(L\)"),
        (lambda: N(0, tg.Kronecker(S, tg.Triangular(L))), r"Cholesky\(L\)"),
        (lambda: N(0, S + 0j), "real"),
        (lambda: N(0, S.astype("float16")), "float16.*float32"),
        (lambda: tg.Diagonal(jnp.ones(2, jnp.bfloat16)), "bfloat16"),
        (lambda: N(0, [[1, 0], [1]]), "rectangular"),
        (lambda: N(["a", "b"], S), "numbers"),
        (lambda: N(0, S).log_prob([1]), "not broadcast"),
        (lambda: kl(N(0, [[1]]), N(0, S)), "size 1 .* size 2"),
        (lambda: kl(tg.PDMat(S), tg.PDMat(S)), "MvNormal"),
        (lambda: tg.LowRankPlusDiagonal(np.ones((2, 5)), np.ones(5)), "transpose"),
        (lambda: tg.SymmetricBanded(np.ones((5, 2))), "transpose"),
        (lambda: tg.ScaledIdentity(3, 0.5), "scale comes first"),
        (lambda: tg.BlockDiagonal(S), "Stack"),
    ],
)
def test_refusals_name_the_remedy(build, words):
    with pytest.raises(tg.TangentError, match=words):
        build()


@pytest.mark.parametrize(
    ("cov", "words"),
    [
        ([[1, 2], [2, 1]], "not positive definite"),
        ([[np.inf, 0], [0, 1]], "not finite"),
        ([[2, 1], [1.01, 2]], "not symmetric"),
        (np.stack([S, -S]), r"index \(1,\)"),
        (tg.Diagonal([1, -1]), "not positive definite"),
        (tg.Cholesky([[1, 0], [1, np.nan]]), "not finite"),
        (tg.Kronecker(-S, -S), "not positive definite"),
        (tg.BlockDiagonal(np.stack([S, L])), "triangular"),
    ],
)
def test_validation(cov, words):
    with pytest.raises(tg.NotPositiveDefiniteError, match=words):
        N(0, cov)
    with pytest.raises(tg.NotPositiveDefiniteError, match=words):
        jax.jit(lambda mean: N.from_precision(mean, cov))(0.0)
    assert N(0, cov, validate=False).event_size in (2, 4)


def test_validate_true_raises_under_jit():
    f = eqx.filter_jit(jax.grad(lambda A: N(0, A, validate=True).entropy()))
    assert_close(f(S), np.linalg.inv(S) / 2)
    with pytest.raises(RuntimeError, match="positive definite"):
        f(-S)


def spoil(cov, name, fault):
    """Member 1 of the batch, with one entry of its last leaf made bad."""
    leaves, structure = jax.tree.flatten(cov)
    leaf = np.array(leaves[-1])
    by_factor = name.endswith(("cholesky", "kronecker"))
    leaf.reshape(len(leaf), -1)[1, 0] = 0 if by_factor and fault == -1 else fault
    return structure.unflatten([*leaves[:-1], leaf])


@pytest.mark.covering("dense", "*diagonal", "scaled", "toeplitz")
@pytest.mark.parametrize(
    "name", [*STRUCTURES, "inverse_low_rank", "inverse_banded", "inverse_diagonal", "toeplitz"]
)
def test_invalid_member_gives_nan_for_itself_alone(name):
    p, q = (Maker(seed, batch=(2,)).gaussian(name, 6) for seed in (0, 1))
    results = [
        lambda p: kl(p, q),
        lambda p: kl(q, p),
        lambda p: p.log_prob(q.mean),
        lambda p: p.entropy(),
        lambda p: p.sample(jax.random.key(0))[:, -1],
    ]

    @jax.jit
    def run(cov):
        pairs = [jax.vjp(lambda cov, f=f: f(N(p.mean, cov)), cov) for f in results]
        return [(value, pullback(jnp.ones(2))[0]) for value, pullback in pairs]

    clean = run(p.cov)
    # A pivot of zero, or an infinite precision, leaves a singular Gaussian, which has samples.
    singular = {"cholesky": -1, "kronecker": -1, "inverse_low_rank": np.inf}.get(name)
    for fault in (-1, np.nan, np.inf):
        found = run(spoil(p.cov, name, fault))
        assert_close(*jax.tree.map(lambda x: x[0], (found, clean)))
        if fault == singular:
            assert np.isfinite(found.pop()[0][1])
        for value, gradient in found:
            assert np.isnan(value[1])
            assert all(np.isnan(leaf[1]).any() for leaf in jax.tree.leaves(gradient))


@pytest.mark.covering("cholesky")
@pytest.mark.parametrize("name", ["cholesky", "inverse_banded"])
def test_junk_in_unread_storage_changes_nothing(name):
    p, q = Maker(0).gaussian(name, 5), Maker(1).gaussian(name, 5)
    unread = tg.project(p, jax.tree.map(jnp.ones_like, p))
    junk = jax.tree.map(lambda x, read: jnp.where(read == 0, jnp.nan, x), p, unread)
    assert np.isnan(jax.tree.leaves(junk)[1]).any()

    @jax.jit
    @jax.value_and_grad
    def everything(p):
        moved = p.affine(tg.Diagonal(q.mean)).marginal(slice(0, 3))
        own = p.log_prob(p.sample(jax.random.key(0))) + p.variance().sum() + moved.entropy()
        return kl(p, q) + kl(q, p) + own + tg.trace(tg.scale(p.cov, 2))

    assert_close(everything(N(junk.mean, junk.cov)), everything(p), 0)


@pytest.mark.covering("0")
@pytest.mark.parametrize("rank", [0, 5])
def test_rank_zero_and_rank_above_n(rank):
    p, q = (N(1, Maker(seed).low_rank(3, rank)) for seed in (0, 1))
    ours, dense = (jax.jit(jax.value_and_grad(f, (0, 1)))(p, q) for f in (kl, dense_kl))
    assert_close(ours, dense)
    assert_close(tg.whiten(p.cov, tg.unwhiten(p.cov, p.mean)), p.mean)


@pytest.mark.whole
def test_one_dimension():
    covs = [
        [[2]],
        tg.Cholesky([[2**0.5]]),
        tg.SymmetricBanded([[2]]),
        tg.LowRankPlusDiagonal([[1]], [1]),
    ]
    covs += [tg.Kronecker([[1]], [[2]]), tg.BlockDiagonal([[[2]]])]
    for cov in covs:
        assert_close(kl(N(0, cov), N(1, tg.Inverse(tg.scale(cov, 0.25)))), 0.25)


@pytest.mark.covering("dense", "blocks", "banded")
@pytest.mark.parametrize("name", ["dense", "low_rank", "blocks", "banded"])
def test_empty_batch(name):
    p = N(0, Maker(batch=(0,))(name, 6))
    assert kl(p, p).shape == p.log_prob(np.zeros(6)).shape == (0,)
    assert p.sample(jax.random.key(0), 2).shape == (2, 0, 6)
    tg.check_tangent(p, jax.grad(lambda p: kl(p, p).sum())(p))
