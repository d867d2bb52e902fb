"""The bounds in docs/limits.md, on fewer draws than `make accuracy` takes."""

from functools import partial

import jax
import mpmath
import numpy as np
import pytest
import scipy.linalg

import tangents as tg
from benchmarks import accuracy, oracles
from tangents.kernels.scalar import excess_over_log
from tests.zoo import Maker, assert_close, dense_kl

pytestmark = pytest.mark.usefixtures("optimised")
# One size for each path: plain loops, one tile, and tiles of unequal sizes.
CASES = list(accuracy.cases(sizes=(3, 8, 261)))


@pytest.mark.covering("*-3-*", "*-8-*")
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_kl_is_within_its_bound(case):
    (errors,) = accuracy.worst_errors(case, count=3 if case.n < 64 else 1)
    assert np.all(errors <= case.bound), errors
    _, _, mean, q = next(case.draws(1))
    assert not any(np.any(x) for x in accuracy.ours(case.form, mean, q, mean, q))


@pytest.mark.covering("*n=3,*", "*n=8,*")
@pytest.mark.parametrize("case", [c for c in CASES if c.form == "dense" and c.scale == 1], ids=str)
def test_log_prob_is_as_accurate_as_cho_solve(case):
    ours, theirs = accuracy.log_prob_errors(case, count=10)
    assert np.all(ours <= 10 * theirs), (ours, theirs)


@pytest.mark.covering("*float32*")
@pytest.mark.parametrize(
    "case",
    [c for c in accuracy.cases([6]) if c.form != "diagonal" and c.scale == 1]
    + [accuracy.Case("dense", 17, "float64", 1e12, kernel=True)],
    ids=str,
)
def test_batches_of_small_matrices_are_within_the_bound(case):
    draws = list(case.draws(4))  # enough of them to be eliminated by rows
    results = jax.vmap(partial(accuracy.ours, case.form))(*map(np.stack, zip(*draws, strict=True)))
    for args, *result in zip(draws, *map(np.asarray, results), strict=True):
        errors = oracles.errors(result, oracles.exact_kl(case.form, *args), case.dtype)
        assert np.all(errors <= case.bound), errors


@pytest.mark.whole
@pytest.mark.parametrize("n", [100, 300])
def test_nearly_singular_kernel_has_a_density(n):
    """Blocks that are multiplied by an inverse, without refinement, make this indefinite."""
    x = np.sort(np.random.default_rng(0).uniform(0, 1, n))
    kernel = np.exp(-(((x[:, None] - x) / 0.1) ** 2) / 2)
    kernel = kernel / np.linalg.norm(kernel, 2) + 1e-12 * np.eye(n)
    args = np.zeros(n), kernel, np.linalg.cholesky(kernel) @ np.cos(np.arange(n))
    errors = oracles.errors(accuracy.our_log_prob(*args), oracles.log_prob_by_scipy(*args), float)
    assert np.all(errors <= 1e12), errors


@pytest.mark.whole
def test_largest_tiles_are_within_the_bound():
    for options in ({}, {"condition": 1e5, "kernel": True}):
        case = accuracy.Case("dense", 770, "float32", **options)
        (errors,) = accuracy.worst_errors(case, count=1, distances=(1e-6, 1e3))
        assert np.all(errors <= case.bound), errors


@pytest.mark.covering("float32")
@pytest.mark.parametrize("dtype", accuracy.DTYPES)
def test_blocks_are_as_accurate_as_their_parts(dtype):
    rng = np.random.default_rng(0)
    for distance in accuracy.DISTANCES:
        m, P, k, Q = map(
            np.stack,
            zip(
                *(oracles.draw_pair(rng, "dense", 3, distance, dtype) for _ in range(2)),
                strict=True,
            ),
        )
        p, q = (tg.MvNormal(x.ravel(), tg.BlockDiagonal(A)) for x, A in ((m, P), (k, Q)))
        exact = oracles.exact_kl(
            "dense", m.ravel(), scipy.linalg.block_diag(*P), k.ravel(), scipy.linalg.block_diag(*Q)
        )
        exact = [np.stack([x[:3, :3], x[3:, 3:]]) if x.ndim == 2 else x for x in exact]
        assert np.all(oracles.errors(accuracy.our_kl(p, q), exact, dtype) <= [50, 100])
        assert not any(np.any(x) for x in accuracy.our_kl(q, q))


@pytest.mark.parametrize("form", ["dense", "diagonal"])
@pytest.mark.parametrize(
    ("p_scale", "q_scale", "distance"), [(1e-30, 1e30, 1), (1e15, 1e-8, 1), (1e-33, 1e-33, 1e-5)]
)
def test_scales_at_the_ends_of_the_range(form, p_scale, q_scale, distance):
    _, p, _, q = oracles.draw_pair(np.random.default_rng(0), form, 8, distance, float)
    args = [x.astype("float32") for x in (np.zeros(8), p * p_scale, np.zeros(8), q * q_scale)]
    errors = oracles.errors(accuracy.ours(form, *args), oracles.exact_kl(form, *args), "float32")
    assert np.all(errors <= [50, 100]), errors


@pytest.mark.covering("dense-*", "diagonal-*")
@pytest.mark.parametrize(
    ("name", "n"),
    [("dense", 2), ("dense", 9), ("cholesky", 3), ("diagonal", 3), ("blocks", 4), ("low_rank", 3)],
)
def test_hessian_at_equality(name, n):
    p, t = Maker(0).gaussian(name, n), (Maker(1).gaussian(name, n), Maker(2).gaussian(name, n))

    def along(kl):
        return jax.jit(lambda p, t: jax.jvp(jax.value_and_grad(kl, (0, 1)), (p, p), t)[1])(p, t)

    assert_close(along(tg.kl_divergence), along(dense_kl))


def test_other_pairs_are_never_negative_and_keep_their_gradient():
    kl = jax.jit(jax.vmap(jax.value_and_grad(lambda p, q: tg.kl_divergence(p, q))))
    make = Maker(0, "float32", (200,))
    q = make.gaussian("banded", 6)
    p = jax.tree.map(lambda x: x * np.float32(1.00001), tg.MvNormal(q.mean, tg.to_dense(q.cov)))
    values, gradients = kl(p, q)
    assert values.min() == 0
    assert np.all(np.any(gradients.mean != 0, axis=1))


@pytest.mark.whole
def test_low_rank_part_that_dwarfs_the_diagonal():
    _, dwarfed = accuracy.structured_covariances(np.random.default_rng(0), "float32")
    for A in dwarfed:
        error, value = accuracy.absolute_error(A, A)
        assert error < 10 and value >= 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_excess_over_log_and_its_derivatives_keep_their_relative_accuracy(dtype):
    def excess(e):
        return excess_over_log(e, jax.numpy.log1p(e))

    points = np.array([0, 1e-12, -1e-5, 0.3, -0.499, 0.5, -0.999, 40], dtype)
    for order in range(3):
        with mpmath.workdps(60):
            exact = [mpmath.diff(lambda e: e - mpmath.log1p(e), float(e), order) for e in points]
        found = jax.jit(jax.vmap(excess))(points)
        np.testing.assert_allclose(found, np.array(exact, float), 8 * np.finfo(dtype).eps, 1e-50)
        excess = jax.grad(excess)
