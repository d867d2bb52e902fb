import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tangents as tg
from tangents.testing import check_rule
from tests.zoo import Maker, S, assert_close, largest_array, twin


def moments(p):
    return jax.jit(lambda p: (p.mean, twin(p.cov)))(p)


def classes(cov):
    return f"Inverse({classes(cov.operand)})" if isinstance(cov, tg.Inverse) else type(cov).__name__


def test_affine():
    p, A = Maker().gaussian("low_rank", 4), Maker(1).normal(2, 4)
    mean, cov = moments(p)
    assert_close(moments(p.affine(A, [1, 2])), (A @ mean + np.array([1.0, 2]), A @ cov @ A.T))
    assert classes(p.affine(tg.Diagonal([1, 2, 3, 4]), 1).cov) == "LowRankPlusDiagonal"
    tall = tg.MvNormal(0, S).affine(A.T)
    assert_close(tall.variance(), np.diag(A.T @ S @ A))


@pytest.mark.parametrize(
    ("name", "indices", "result"),
    [
        ("dense", [4, -1, 0], "PDMat"),
        ("cholesky", slice(3), "Cholesky"),
        ("scaled", slice(None, None, 2), "ScaledIdentity"),
        ("diagonal", np.arange(6) > 3, "Diagonal"),
        ("low_rank", jnp.array([3, 1]), "LowRankPlusDiagonal"),
        ("inverse_low_rank", [3, 1], "Inverse(LowRankPlusDiagonal)"),
        ("banded", slice(1, 5), "SymmetricBanded"),
        ("inverse_banded", [0, 5], "PDMat"),
        ("kronecker", slice(3, None), "Kronecker"),
        ("kronecker", slice(2, 4), "PDMat"),
        ("blocks", slice(2, 6), "BlockDiagonal"),
        ("ragged", slice(2, 6), "BlockDiagonal"),
    ],
)
def test_marginal(name, indices, result):
    p = Maker().gaussian(name, 6)
    (mean, cov), chosen = map(np.asarray, moments(p)), np.arange(6)[indices]
    part = p.marginal(indices)
    assert classes(part.cov) == result
    assert_close(moments(part), (mean[chosen], cov[np.ix_(chosen, chosen)]))


@pytest.mark.parametrize("indices", [[0, 0], [1, -1], [2], 0, [], [0.5], [True]])
def test_marginal_refuses(indices):
    with pytest.raises(tg.TangentError, match="marginal needs"):
        tg.MvNormal(0, S).marginal(indices)


def test_traced_index_out_of_range_gives_nan():
    mean = jax.jit(lambda i: tg.MvNormal([3, 4], S).marginal(i).mean)
    assert mean(jnp.array([1])) == 4
    assert np.isnan(mean(jnp.array([2])))


@pytest.mark.parametrize(
    ("name", "rows", "result"),
    [
        ("scaled", 2, "Inverse(LowRankPlusDiagonal)"),
        ("inverse_low_rank", 2, "Inverse(LowRankPlusDiagonal)"),
        ("diagonal", 6, "Cholesky"),
        ("dense", 2, "Cholesky"),
        ("kronecker", 6, "Cholesky"),
        ("inverse_dense", 2, "Inverse(Cholesky)"),
        ("scaled", None, "Diagonal"),
        ("inverse_banded", None, "Inverse(SymmetricBanded)"),
    ],
)
def test_condition(name, rows, result):
    make = Maker()
    p, m = make.gaussian(name, 4), rows or 4
    H, noise = (make.normal(m, 4), make.dense(m)) if rows else (make.diagonal(4), make.scaled(4))
    y = make.normal(3, m)
    (mean, cov), h = map(np.asarray, moments(p)), np.asarray(twin(H))
    gain = np.linalg.solve(h @ cov @ h.T + twin(noise), h @ cov).T
    posterior = p.condition(H, y, noise)
    assert classes(posterior.cov) == result
    assert_close(posterior.mean, mean + (y - h @ mean) @ gain.T)
    assert_close(jax.jit(tg.to_dense)(posterior.cov), (cov - gain @ h @ cov)[None])


@pytest.mark.whole
@pytest.mark.parametrize("name", ["dense", "diagonal"])
def test_transforms_pass_check_rule(name):
    def f(p, H, y, noise):
        return p.condition(H, y, noise).marginal([2, 0]).affine(H[:, :2])

    make = Maker()
    check_rule(
        f,
        make.gaussian(name, 3),
        make.normal(2, 3),
        make.normal(2),
        make.diagonal(2),
        order=1,
        forward_mode=True,
    )


@pytest.mark.covering("scaled", "inverse_low_rank")
@pytest.mark.parametrize("name", ["diagonal", "scaled", "inverse_low_rank"])
def test_conditioning_at_scale_forms_no_dense_matrix(name):
    n, make = 10**5, Maker()

    def f(p, H):
        posterior = p.condition(H, np.ones(10), tg.ScaledIdentity(0.1, 10))
        assert classes(posterior.cov) == "Inverse(LowRankPlusDiagonal)"
        return posterior.log_prob(p.mean) + posterior.variance().sum()

    assert largest_array(jax.grad(f, (0, 1)), make.gaussian(name, n), make.normal(10, n)) <= 12 * n


@pytest.mark.parametrize("name", ["dense", "diagonal"])
def test_precise_observations_stay_definite_in_float32(name):
    p, H = Maker(0, "float32").gaussian(name, 50), np.eye(50, dtype="float32")[:10]
    posterior = p.condition(H, np.ones(10, "float32"), tg.ScaledIdentity(1e-10, 10))
    checked = tg.MvNormal(posterior.mean, posterior.cov, validate=True)
    assert checked.mean.dtype == np.float32
    assert_close(checked.mean[:10], np.ones(10), 1e-5)
    assert np.all(checked.variance() > 0)


def test_condition_refuses_ambiguous_noise():
    with pytest.raises(tg.TangentError, match=r"The noise .*ScaledIdentity"):
        tg.MvNormal(0, S).condition([[1, 0]], [1], 0.1)
