"""`one_step` and `leave_one_out` against dense conditioning, and what a notebook's user expects."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tangents as tg
from tangents.core.staging import traced_steps
from tangents.processes import Matern

pytestmark = pytest.mark.usefixtures("standard_promotion")

RANDOM = np.random.default_rng(1)
F, H = np.array([[0.9, 0.4], [0, 0.7]]), RANDOM.normal(size=(6, 2, 2))
Q, R, YS = np.diag([0.5, 0.2]), np.array([[1, 0.6], [0.6, 2]]), RANDOM.normal(size=(6, 2))
SEEN = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [1, 1], [0, 0]], bool)


def dense_one_step(scale, start, R):
    """From the joint Gaussian of the whole series."""
    powers = [jnp.linalg.matrix_power(scale * F, k) for k in range(6)]
    moves = jnp.block([[powers[t - s] if s <= t else 0 * F for s in range(6)] for t in range(6)])
    reads = jax.scipy.linalg.block_diag(*H) @ moves
    S = reads @ jax.scipy.linalg.block_diag(start, *[Q] * 5) @ reads.T + np.kron(np.eye(6), R)
    mean, found = reads @ np.r_[1, 2, [0.3] * 10] - 1, []
    for i in range(12):
        past = np.flatnonzero(SEEN.ravel()[: i // 2 * 2])
        gain = jnp.linalg.solve(S[np.ix_(past, past)], S[past, i]) if len(past) else np.zeros(0)
        found.append([mean[i] + gain @ (YS.ravel() - mean)[past], S[i, i] - gain @ S[past, i]])
    return jnp.array(found).T.reshape(2, 6, 2)


@pytest.mark.covering("native-flat", "portable-proper")
@pytest.mark.parametrize("start", ["proper", "flat"])
def test_one_step(method, start):
    cov, noise = (tg.Flat(2), np.diag([1, 2.0])) if start == "flat" else (np.eye(2), R)
    first = 3 if start == "flat" else 0

    def ours(scale):
        given = tg.Diagonal(np.diag(noise)) if start == "flat" else noise
        model = tg.StateSpace(
            tg.MvNormal([1, 2], cov),
            scale * F,
            Q,
            H,
            given,
            drift=0.3,
            offset=-1,
            varying="observation",
        )
        return jnp.stack(model.one_step(np.where(SEEN, YS, np.nan), observed=SEEN))

    def oracle(scale):
        return dense_one_step(scale, np.eye(2) * (1e7 if start == "flat" else 1), noise)[:, first:]

    found = ours(1.0)
    assert np.isinf(found[1, :first]).all()
    assert_allclose(found[:, first:], oracle(1.0), 1e-4, 1e-5)
    slope = jax.jit(jax.grad(lambda scale: ours(scale)[:, first:].sum()))(1.0)
    assert_allclose(slope, (oracle(1.001) - oracle(0.999)).sum() / 0.002, 1e-3)


T = np.arange(9.0)
K, X, Y = np.exp(-np.abs(T[:, None] - T) / 2), np.column_stack([np.ones(9), T]), np.sin(T)
BANDS = np.stack([np.diag(np.linalg.inv(K)), np.r_[np.diag(np.linalg.inv(K), 1), 0]])
PRIORS = {
    "dense": (K, None, K),
    "wide": (K, K[:4] - 0.1, (K[:4] - 0.1) @ K @ (K[:4] - 0.1).T),
    "process": (Matern(0.5, 1, 2).covariance(T), None, K),
    "tall": (np.eye(2), X, X @ X.T),
    "precision": (tg.Inverse(tg.SymmetricBanded(BANDS)), None, K),
    "flat": (tg.Flat(2), X, 1e7 * X @ X.T),
}


def refitted(S, y):
    found = []
    for i, rest in enumerate(~np.eye(len(y), dtype=bool)):
        gain = np.linalg.solve(S[rest][:, rest], S[rest, i])
        found.append([gain @ y[rest], S[i, i] - gain @ S[rest, i]])
    return np.transpose(found)


@pytest.mark.parametrize("name", PRIORS)
def test_leave_one_out(name):
    cov, H, S = PRIORS[name]
    y, noise = Y[: len(S)], np.linspace(0.2, 1, len(S))

    def ours(scale):
        return jnp.stack(tg.MvNormal(0, cov).leave_one_out(H, y, tg.Diagonal(scale * noise)))

    ahead, here, behind = (refitted(S + np.diag(s * noise), y) for s in (1.01, 1, 0.99))
    assert_allclose(ours(1.0), here, 1e-5, 1e-6)
    slope = jax.jit(jax.grad(lambda scale: ours(scale).sum()))(1.0)
    assert_allclose(slope, (ahead - behind).sum() / 0.02, 1e-3)


def test_leave_one_out_keeps_its_digits_or_refuses(single_precision):
    noise = tg.ScaledIdentity(1e-7, 9)
    for cov in (K, Matern(0.5, 1, 2).covariance(T)):
        found = tg.MvNormal(0, cov).leave_one_out(None, np.stack([Y, 2 * Y]), noise)
        assert_allclose([x[0] for x in found], refitted(K, Y), 1e-4, 1e-5)

    def alone(y):
        H = np.column_stack([np.ones(9), T == 0])
        return tg.MvNormal(0, tg.Flat(2)).leave_one_out(H, y, tg.ScaledIdentity(1, 9))

    with pytest.raises(tg.TangentError, match="only one to fix a flat effect"):
        alone(Y)
    assert_allclose(jax.jit(alone)(Y)[1], [np.nan] + [8 / 7] * 8, 1e-5)
    with pytest.raises(tg.TangentError, match="diagonal noise"):
        tg.MvNormal(0, K).leave_one_out(None, Y, K)


@pytest.mark.parametrize(
    "cov",
    [
        K,
        np.stack([K, 2 * K]),
        tg.LowRankPlusDiagonal(X, np.ones(9)),
        PRIORS["precision"][0],
        PRIORS["process"][0],
    ],
    ids=["dense", "batch", "low_rank", "precision", "process"],
)
def test_sample_and_log_prob(cov):
    p, key = tg.MvNormal(T, cov), jax.random.key(0)
    draws, densities = p.sample_and_log_prob(key, 3)
    assert_allclose(draws, p.sample(key, 3), 1e-12)
    assert_allclose(densities, p.log_prob(draws), 1e-10)
    assert_allclose(p.stddev() ** 2, np.diagonal(tg.to_dense(p.cov), 0, -2, -1), 1e-10)


def test_draws_and_densities_share_one_factorisation():
    def total(K):
        return tg.MvNormal(0, K).sample_and_log_prob(jax.random.key(0), 2)[1].sum()

    assert_allclose(jax.grad(total)(K), -np.linalg.inv(K), atol=1e-10)
    alone = jax.make_jaxpr(lambda K: tg.MvNormal(0, K).sample(jax.random.key(0), 2))
    counts = [
        sum(
            "cholesky" in str(step.primitive) + str(step.params.get("kernel", ""))
            for step, _ in traced_steps(f(K).jaxpr)
        )
        for f in (jax.make_jaxpr(total), alone)
    ]
    assert counts[0] == counts[1] > 0


def test_small_concrete_objects_print_their_values():
    assert (
        repr(tg.MvNormal([1, 2], tg.Diagonal([3, 4.5])))
        == "MvNormal(mean=[1., 2.], cov=Diagonal(diag=[3. , 4.5]))"
    )
    assert "length=2." in str(Matern(0.5, 1, 2))
    assert repr(tg.Diagonal(np.ones(100))) == "Diagonal(diag=f64[100])"
    shown = []
    jax.jit(lambda d: shown.append(repr(tg.Diagonal(d))))(np.ones(2))
    assert shown == ["Diagonal(diag=f64[2])"]
