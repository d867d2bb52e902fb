"""Each method for a band against dense algebra, the accelerators' depth, and `BlockTridiagonal`."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import tangents as tg
from tangents.matrices.banded.kernels import band_blocks, banded
from tests.adversarial.series import run_filter, run_smoother
from tests.zoo import Maker, assert_close, equations, largest_array, twin


def bands_of(a, count):
    return np.stack([np.pad(np.diag(a, -k), (0, k)) for k in range(count)])


def dense_of(bands):
    return sum(np.diag(band[: len(band) - k], -k) for k, band in enumerate(np.asarray(bands)))


def recurrence(name, *arrays, **options):
    """Its portable method. `tests/kernels` has the compiled one."""
    return jax.jit(partial(getattr(band_blocks, name), **options))(*arrays)


@pytest.mark.covering("23-3")
@pytest.mark.parametrize(("n", "width"), [(23, 3), (9, 1), (5, 0), (7, 6), (110, 50)])
def test_recurrences_solve_their_equations(n, width):
    def draw(seed):
        bands = Maker(seed).normal(width + 1, n) / (4 * width + 1)
        return np.asarray(banded.masked(bands + 2 * (np.arange(width + 1) == 0)[:, None]))

    def whole(bands):
        return dense_of(bands) + np.tril(dense_of(bands), -1).T

    P, Q, right, b = draw(0), draw(1), draw(2), Maker().normal(n, 2)
    p, q = (np.linalg.cholesky(whole(x)) for x in (P, Q))
    factors = bands_of(p, width + 1), bands_of(q, width + 1)
    assert_close(recurrence("cholesky", P), factors[0])
    assert_close(recurrence("factor_change", *factors, P - Q), factors[0] - factors[1])
    inverse = banded.masked(recurrence("takahashi", factors[0]))
    assert_close(inverse, bands_of(np.linalg.inv(whole(P)), width + 1))
    solved = whole(recurrence("takahashi", factors[0], right))
    assert_close(bands_of(solved @ p, width + 1), right)
    for lower, triangle in ((True, p), (False, p.T)):
        assert_close(triangle @ recurrence("substitute", factors[0], b, lower=lower), b)


@pytest.mark.whole
def test_parallel_factor_of_a_smooth_prior_is_as_accurate_as_lapacks():
    """A second-order random walk with a weak ridge, whose condition number is 1e5, in float32."""
    bands = np.asarray(banded.masked(np.outer([6.00016, -4, 1], np.ones(600)).astype("float32")))
    factor = np.asarray(recurrence("cholesky", bands), float)
    assert_close(banded.gram(factor), bands, 4 * np.finfo("float32").eps)
    b = np.cos(np.arange(600, dtype="float32") / 50)[:, None]
    exact = scipy.linalg.solve_banded((2, 0), factor, b)
    assert_close(recurrence("substitute", factor.astype("float32"), b, lower=True), exact, 1e-3)


def gradient_of_density(A):
    return jax.grad(lambda A: tg.MvNormal.from_precision(0, A).log_prob(jnp.ones(A.shape[0])))(A)


@pytest.mark.whole
@pytest.mark.parametrize("name", ["banded", "chain"])
def test_depth_on_an_accelerator_is_logarithmic(name):
    """A program whose only loops are over a block's columns is about as deep as it is long."""

    def length(n):
        traced = jax.jit(gradient_of_density).trace(Maker()(name, n))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        trips = re.findall(r"cond \{\s+%\w+ = stablehlo.constant dense<(\d+)>", text)
        assert len(trips) == text.count("stablehlo.while") and all(int(k) <= 3 for k in trips)
        return len(re.findall("= stablehlo|= call", text))

    assert length(2**12) < 3 * length(2**6)


def test_wide_band_needs_little_memory_and_no_long_program():
    def work(A):
        p, q = tg.MvNormal.from_precision(0, A), tg.MvNormal.from_precision(0, 2 * A)
        return tg.kl_divergence(p, q) + jnp.sum(p.variance() + p.sample(jax.random.key(0)))

    narrow, wide = (Maker().banded(3000, width) for width in (20, 200))
    assert largest_array(jax.grad(work), wide) <= 4 * wide.bands.size
    assert len(equations(gradient_of_density, narrow)) == len(equations(gradient_of_density, wide))


@pytest.mark.covering("12")
@pytest.mark.parametrize("width", [2, 12, 50])
def test_derivatives_to_second_order(width):
    n = width + 5
    A, direction, x = Maker().banded(n, width), Maker(1).banded(n, width), Maker().normal(n)

    def ours(A):
        p = tg.MvNormal(0, A)
        return p.log_prob(x) + x @ (tg.MvNormal.from_precision(0, A).variance() + tg.whiten(A, x))

    def dense(A):
        rows, columns = np.indices((n, n))
        offsets = np.abs(rows - columns)
        a = jnp.where(
            offsets <= width, A.bands[offsets % (width + 1), np.minimum(rows, columns)], 0
        )
        rest = jnp.diag(jnp.linalg.inv(a)) + jnp.linalg.solve(jnp.linalg.cholesky(a), x)
        return jax.scipy.stats.multivariate_normal.logpdf(x, 0 * x, a) + x @ rest

    found = [
        jax.jit(lambda f=f: jax.jvp(jax.value_and_grad(f), (A,), (direction,)))()
        for f in (ours, dense)
    ]
    assert_close(*found)


@pytest.mark.whole
def test_chain_agrees_with_the_smoother():
    make, count = Maker(), 6
    F, Q, H, R, ys = (
        make.array(2) / 2,
        make.spd(2),
        make.normal(1, 2),
        make.spd(1),
        make.normal(count, 1),
    )
    ys[2] = np.nan

    @jax.jit
    @jax.value_and_grad
    def by_smoother(F):
        filtered, evidence = run_filter(tg.MvNormal(0, tg.Cholesky(np.eye(2))), F, Q, H, R, ys)
        smoothed = run_smoother(filtered, F, Q)
        return (
            evidence
            + jnp.sum(jnp.sin(smoothed.mean) + smoothed.variance())
            + smoothed.variance(H).sum()
        )

    @jax.jit
    @jax.value_and_grad
    def by_precision(F):
        weight = np.linalg.inv(Q)
        own = jnp.stack([np.eye(2), *[weight] * (count - 1)])
        blocks = own.at[:-1].add((F.T @ weight @ F)[None])
        prior = tg.MvNormal.from_precision(
            0, tg.BlockTridiagonal(blocks, jnp.stack([-weight @ F] * (count - 1)))
        )
        design, noise = (tg.BlockDiagonal(np.stack([x] * count)) for x in (H, R))
        p, evidence = prior.update(design, ys.ravel(), noise, observed=~np.isnan(ys.ravel()))
        assert isinstance(p.cov.operand, tg.BlockTridiagonal)
        return (
            evidence
            + jnp.sum((jnp.sin(p.mean) + p.variance())[:-2])
            + p.variance(design)[:-1].sum()
        )

    assert_close(by_precision(F), by_smoother(F))


def test_chain_keeps_its_class():
    make = Maker()
    A, others = make.chain(6), [make.chain(6), make.diagonal(6), make.blocks(6), make.banded(6, 2)]

    @jax.jit
    def results(A, others):
        p = tg.MvNormal.from_precision(0, A)
        rest = p.given(slice(2), np.ones(2)), p.condition(None, np.ones(6), others[1])
        sums = [tg.add(B, A) for B in others]
        return [*sums, tg.congruence(A, others[2]), *(q.cov.operand for q in rest)]

    found, a, dense = results(A, others), twin(A), list(map(twin, others))
    assert {type(x) for x in found} == {tg.BlockTridiagonal}
    expected = [a + b for b in dense] + [
        dense[2] @ a @ dense[2],
        a[2:, 2:],
        a + np.linalg.inv(dense[1]),
    ]
    assert_close(tuple(map(twin, found)), tuple(expected))
    assert_close(twin(A + make.chain(6, 3) * 0), a)
    with pytest.raises(tg.TangentError, match="T − 1"):
        tg.BlockTridiagonal(np.ones((3, 2, 2)), np.ones((3, 2, 2)))


@pytest.mark.whole
@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(("n", "width"), [(1, 0), (2, 0), (2, 1), (5, 2), (70, 9)])
def test_constant_arguments_of_a_recurrence(n, width):
    """XLA aborts the process if it finds an argument of a compiled loop to be unread."""
    bands = np.vstack([np.full(n, 3.0), np.full((width, n), 0.1)])

    def work(bands, b):
        A = tg.SymmetricBanded(bands)
        p, unit = tg.MvNormal.from_precision(0, A), tg.SymmetricBanded(jnp.ones((1, n)))
        found = p.log_prob(b), tg.whiten(A, b), p.variance(), tg.MvNormal(0, A).log_prob(b)
        return *found, tg.kl_divergence(p, tg.MvNormal.from_precision(0, unit))

    def with_tangents(bands, b, fill):
        return jax.jvp(work, (bands, b), (jnp.full(bands.shape, fill), jnp.full(n, fill)))

    expected = jax.jit(with_tangents)(bands, np.zeros(n), 0.0)
    assert_close(jax.jit(lambda A: with_tangents(A, jnp.zeros(n), 0.0))(bands), expected)
    assert_close(jax.jit(lambda b: with_tangents(bands, b, 0.0))(np.zeros(n)), expected)
