"""The Rényi divergence against mpmath, and the Wasserstein distance of singular Gaussians."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg

import tangents as tg
from tests.zoo import Maker, assert_close, dense_kl, graph, largest_array, twin

N = tg.MvNormal


def dense_renyi(p, q, alpha):
    P, Q, offset = twin(p.cov), twin(q.cov), p.mean - q.mean
    M = alpha * Q + (1 - alpha) * P
    of_m, of_p, of_q = (jnp.linalg.slogdet(a)[1] for a in (M, P, Q))
    volume = (of_m - (1 - alpha) * of_p - alpha * of_q) / (1 - alpha)
    return (alpha * offset @ jnp.linalg.solve(M, offset) + volume) / 2


def test_known_values():
    found = tg.renyi_divergence(N(0, [[1]]), N(1, [[2]]), [0.5, 2])
    assert_close(found, [0.2255582, 0.4771744], 1e-7)


PAIRS = [
    (x, x) for x in ("dense", "cholesky", "diagonal", "low_rank", "kronecker", "blocks", "ragged")
]
PAIRS += [(x, x) for x in ("banded", "chain", "sparse", "quasiseparable", "toeplitz", "noisy_grid")]
PAIRS += [(f"inverse_{x}",) * 2 for x in ("banded", "sparse", "low_rank", "kronecker")]
PAIRS += [("low_rank", "diagonal"), ("scaled", "low_rank"), ("diagonal", "inverse_sparse")]
PAIRS += [("kronecker", "scaled"), ("scaled", "kronecker"), ("blocks", "diagonal")]
PAIRS += [("low_rank", "inverse_banded"), ("diagonal", "quasiseparable"), ("banded", "sparse")]


@pytest.mark.covering("inverse_banded-inverse_banded")
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_value_and_gradients_on_both_sides_of_one(first, second):
    p, q = Maker(0).gaussian(first, 6), Maker(1).gaussian(second, 6)
    ours, theirs = (
        jax.jit(jax.value_and_grad(f, (0, 1, 2))) for f in (tg.renyi_divergence, dense_renyi)
    )
    spread = scipy.linalg.eigvalsh(twin(p.cov), twin(q.cov))[-1]
    edge = spread / (spread - 1) if spread > 1 else 9
    for alpha in (0.3, 0.95, (1 + edge) / 2, 1 + (edge - 1) * 0.98):
        assert_close(ours(p, q, alpha), theirs(p, q, alpha), 1e-8)
    of_kl = jax.jit(jax.value_and_grad(dense_kl, (0, 1)))(p, q)
    slope = (theirs(p, q, 1 + 1e-4)[0] - theirs(p, q, 1 - 1e-4)[0]) / 2e-4
    for alpha in (1 - 1e-13, 1.0, 1 + 1e-13):
        value, (*gradients, in_alpha) = ours(p, q, alpha)
        assert_close((value, *gradients), of_kl, 1e-9)
        assert_close(in_alpha, slope, 1e-4)
    assert (ours(p, q, 1.02 * edge)[0] == np.inf) == (spread > 1)
    assert np.isnan(ours(p, q, -1.0)[0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_order_is_accurate_under_a_vague_p(dtype):
    alphas = np.array([1 - x for x in 10.0 ** -np.arange(0.5, 15, 0.5)], dtype)
    alphas = alphas[alphas < 1]
    run = jax.jit(
        lambda p: tg.renyi_divergence(N(0, tg.Diagonal(p)), N(0, tg.Diagonal(p**0)), alphas)
    )
    for p in ([0.5, 2], [1e-9, 30], [3, 1e5], [3, 1e12]):
        p = np.array(p, dtype)
        with mpmath.workdps(50):
            ts, ps = [1 - mpmath.mpf(float(a)) for a in alphas], list(map(mpmath.mpf, p.tolist()))
            exact = [
                float(sum(mpmath.log(1 - t + t * x) / t - mpmath.log(x) for x in ps) / 2)
                for t in ts
            ]
        assert (
            np.max(np.abs(np.array(run(p)) - exact) / (2 + np.abs(exact)))
            < 20 * np.finfo(dtype).eps
        )


@pytest.mark.covering("low_rank")
@pytest.mark.parametrize(
    "name",
    [
        "low_rank",
        "kronecker",
        "inverse_kronecker",
        "blocks",
        "inverse_chain",
        "quasiseparable",
        "graph",
    ],
)
def test_renyi_keeps_the_structure(name):
    q = N(0, tg.inv(graph("grid", 1600)) if name == "graph" else Maker()(name, 1600))
    assert largest_array(jax.grad(tg.renyi_divergence, (0, 1, 2)), q, q, 2.0) < 1600**2 / 8


@pytest.mark.whole
def test_renyi_hessian_at_p_equal_to_q_and_alpha_one():
    q = Maker().gaussian("low_rank", 4)

    def along(divergence):
        def at(x):
            return divergence(jax.tree.map(lambda y: y * (1 + x[0] * jnp.cos(y)), q), q, x[1])

        return jax.jit(jax.hessian(at))(np.array([0.0, 1]))

    assert_close(along(tg.renyi_divergence), along(lambda p, q, _: dense_kl(p, q)))


@pytest.mark.whole
def test_renyi_on_a_subspace():
    A = np.ones((1, 4))
    B, (p, q) = (
        scipy.linalg.null_space(A),
        (Maker(i).gaussian("diagonal", 4).restrict(A) for i in (0, 1)),
    )
    within = (N(B.T @ x.mean, B.T @ twin(x.cov) @ B) for x in (p, q))
    assert_close(tg.renyi_divergence(p, q, 0.4), dense_renyi(*within, 0.4))
    assert tg.renyi_divergence(p, Maker().gaussian("diagonal", 4).restrict(A, 1), 0.4) == np.inf


@pytest.mark.parametrize("alpha", [0, -1, np.inf, np.nan, [0.5, 0], 1j])
def test_bad_order_is_refused(alpha):
    with pytest.raises(tg.TangentError, match="alpha must be"):
        tg.renyi_divergence(N(0, [[1]]), N(0, [[1]]), alpha)


def test_wasserstein_of_two_lines():
    assert tg.wasserstein2(N(0, tg.LowRank([[1], [0]])), N(0, tg.LowRank([[0], [1]]))) == 2


@pytest.mark.covering("factor-2-factor", "entries-1-dense")
@pytest.mark.parametrize("second", ["factor", "entries", "dense"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("first", ["factor", "entries"])
def test_singular_wasserstein_to_second_order(first, rank, second):
    make = Maker()
    U, V, dU, dV = (make.normal(5, k) for k in (rank, 5 if second == "dense" else 2) * 2)
    kinds = {
        "factor": tg.LowRank,
        "entries": lambda R: tg.Semidefinite(R @ R.T),
        "dense": lambda R: R @ R.T,
    }

    def ours(x):
        return tg.wasserstein2(
            N(0, kinds[first](U + x[0] * dU)), N(1, kinds[second](V + x[1] * dV))
        )

    def theirs(x):
        a, b = U + x[0] * dU, V + x[1] * dV
        return 5 + jnp.sum(a * a) + jnp.sum(b * b) - 2 * jnp.linalg.svdvals(a.T @ b).sum()

    found, exact = (
        jax.jit(lambda x, f=f: (f(x), jax.grad(f)(x), jax.hessian(f)(x)))(np.zeros(2))
        for f in (ours, theirs)
    )
    assert_close(found, exact, 1e-8)


def test_singular_wasserstein_at_p_equal_to_q_and_at_a_large_size():
    p = N(0, tg.LowRank(Maker().normal(1000, 3) * [1, 1, 0]))
    run = jax.value_and_grad(tg.wasserstein2)
    assert_close(run(p, p), (0.0, jax.tree.map(jnp.zeros_like, p)))
    assert largest_array(run, p, p) <= 3000
