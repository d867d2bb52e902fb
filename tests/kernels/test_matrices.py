"""The compiled kernels for matrices, at seeded random sizes and patterns, against NumPy.

`make test-sanitized` runs this folder with every access to memory checked.
"""

from functools import partial

import jax
import numpy as np
import pytest
import scipy.linalg

from tangents.kernels.linalg.orthonormal import orthonormalise
from tangents.kernels.linalg.packed import solve_packed
from tangents.kernels.linalg.rank import any_root, has_root, pivoted_root
from tangents.kernels.linalg.triangular import cholesky, has_clear_pivots, solve_triangular
from tangents.kernels.xla import native
from tangents.matrices.banded.kernels import band_factor, band_pivoting, banded
from tangents.matrices.dense.kernels import gaussian
from tangents.matrices.low_rank.kernels import row_gradients
from tangents.matrices.low_rank.kernels.woodbury import _smallest_kernel
from tangents.matrices.sparse.kernels import products, substitution
from tangents.matrices.sparse.kernels import sparse_factor as sparse
from tangents.matrices.toeplitz.kernels import schur

pytestmark = pytest.mark.clears_caches


def draws(*ranges):
    """A generator, a dtype and a size from each range, with the two dtypes taken in turn."""
    for seed, (low, high) in enumerate(ranges * 2):
        rng = np.random.default_rng(seed)
        yield (
            rng,
            np.dtype("float32" if seed < len(ranges) else "float64"),
            int(rng.integers(low, high + 1)),
        )


def close(found, expected, slack=200):
    tolerance = slack * np.finfo(found.dtype).eps * np.max(np.abs(expected), initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, equal_nan=False)


def definite(rng, dtype, *shape):
    x = rng.normal(size=(*shape, shape[-1]))
    return (x @ x.mT / max(shape[-1], 1) + np.eye(shape[-1])).astype(dtype)


def wide(*arrays):
    return [np.asarray(x, float) for x in arrays]


DENSE = (0, 0), (1, 1), (2, 8), (9, 32), (33, 100), (150, 300)


@pytest.mark.parametrize("members", [0, 1, 19])
def test_cholesky_and_solves(members):
    for rng, dtype, n in draws(*DENSE):
        a, b = definite(rng, dtype, members, n), rng.normal(size=(members, n, rng.integers(80)))
        expected = np.linalg.cholesky(*wide(a))
        close(cholesky(a), expected)
        for lower, triangle in (True, expected), (False, expected.mT):
            solve = jax.jit(partial(solve_triangular, lower=lower))
            close(solve(triangle.astype(dtype), b.astype(dtype)), np.linalg.solve(triangle, b))


@pytest.mark.parametrize(
    ("members", "factors"), [(1, (0, 0)), (7, (0, 0)), (1, (1, 1)), (7, (0, 1))]
)
def test_kl(members, factors):
    for rng, dtype, n in draws(*DENSE):
        (p, q), x = definite(rng, dtype, 2, members, n), rng.normal(size=(members, n)).astype(dtype)
        P, Q, offset = wide(p, q, x[..., None])
        given = [np.linalg.cholesky(A) if f else A for A, f in zip((P, Q), factors, strict=True)]
        run = jax.jit(jax.vmap(partial(gaussian.divergence, factors=tuple(map(bool, factors)))))
        value, excess, found, _ = run(x, *(A.astype(dtype) for A in given))
        precision = np.linalg.inv(Q)
        trace = np.sum(precision * P, (1, 2)) - n
        logs = np.linalg.slogdet(Q)[1] - np.linalg.slogdet(P)[1]
        close(value, (trace + logs + (offset.mT @ precision @ offset)[:, 0, 0]) / 2, 1000)
        close(excess + n, trace + n)
        scale = np.asarray(found.q_scale)[..., None]
        close(scale * np.asarray(found.solved), precision @ offset)
        in_q = np.asarray(found.q) * (1 if factors[1] else scale * scale.mT)
        expected = (precision - np.linalg.inv(P)) / 2, (precision - precision @ P @ precision) / 2
        for ours, g, A, f in zip((found.p, in_q), expected, given, factors, strict=True):
            close(ours, np.tril(2 * g @ A) if f else g, 1000)
        if factors[0] == factors[1]:
            value, _, found, _ = run(0 * x, *[given[0].astype(dtype)] * 2)
            assert not (np.any(value) or np.any(found.p) or np.any(found.q))


@pytest.mark.parametrize(("members", "points"), [(0, 2), (1, 0), (1, 70), (21, 2)])
def test_density(members, points):
    for rng, dtype, n in draws(*DENSE):
        a, x = definite(rng, dtype, members, n), rng.normal(size=(members, points, n)).astype(dtype)
        run = jax.vmap(jax.vmap(gaussian.log_density, (0, None), gaussian.Density(0, 0, None)))
        found, precision = jax.jit(run)(x, a), np.linalg.inv(*wide(a))
        logdets = np.linalg.slogdet(precision / 2 / np.pi)[1][:, None]
        close(found.value, (logdets - np.sum(x @ precision * x, -1)) / 2)
        close(found.solved, x @ precision)
        close(found.precision, precision)


@pytest.mark.parametrize("n", [1, 3, 40])
@pytest.mark.parametrize("entry", [np.nan, np.inf, -np.inf, -1, 0])
def test_invalid_member_spoils_itself_alone(n, entry):
    a = definite(np.random.default_rng(0), "float32", 20, n)
    a[3, -1, -1] = entry
    x, other = a[:, 0] * 0 if n > 1 else np.zeros((20, 1), a.dtype), np.tile(a[:1], (20, 1, 1))
    kl = jax.vmap(partial(gaussian.divergence, factors=(False, False)))
    found = [kl(x, *pair) for pair in ((a, other), (other, a))]
    results = [cholesky(a), *jax.vmap(gaussian.log_density)(x, a)]
    for result in results + [y for x in found for y in (x.value, *x.gradients[:2])]:
        spoiled = np.isnan(result).reshape(20, -1)
        assert spoiled[3].all() and not np.delete(spoiled, 3, 0).any()


@pytest.mark.parametrize("n", [1, 2, 3, 4, 5, 8, 9])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_lanes_keep_each_member_apart(n, dtype):
    rng = np.random.default_rng(n)
    (p, q), x = definite(rng, dtype, 2, 37, n), rng.normal(size=(37, n)).astype(dtype)
    run = partial(gaussian.divergence, factors=(False, False))
    together = jax.tree.leaves(jax.vmap(run)(x, p, q))
    alone = zip(*map(jax.tree.leaves, map(run, x, p, q)), strict=True)
    for found, expected in zip(together, alone, strict=True):
        close(found, np.array(expected))


def test_roots_of_any_rank():
    for rng, dtype, n in draws(*DENSE[1:5], *DENSE[1:5]):
        for rank in {0, n // 2, n}:
            basis = np.linalg.qr(rng.normal(size=(n, n)))[0][:, :rank] * rng.uniform(1, 2, rank)
            units = 10 ** rng.uniform(-4, 4, (n, 1))
            a = (units * (basis @ basis.T) * units.T).astype(dtype)
            root, kept = pivoted_root(a)
            assert kept.sum() == rank and has_root(a)
            assert has_clear_pivots(cholesky(a)) == (rank == n)
            for found in np.asarray(root) / units, np.asarray(any_root(a)) / units:
                close((found @ found.T).astype(dtype), basis @ basis.T)
        for entry in -1, np.nan, np.inf:
            a[-1, -1] = entry
            assert not has_root(a) and any_root(a).shape == a.shape


def test_orthonormal_bases():
    for rng, dtype, n in draws((0, 0), (1, 1), (2, 40), (300, 600), (9000, 20_000)):
        k = rng.integers(1, 40)
        a = (rng.normal(size=(n, k)) * 10 ** rng.uniform(-2, 2, (n, 1))).astype(dtype)
        diag = rng.uniform(0.1, 1, k).astype(dtype)
        basis, factor, inverse = found = jax.jit(orthonormalise)(a, diag)
        stacked = np.vstack([*wide(basis), np.sqrt(diag)[:, None] * wide(inverse)[0]])
        close((stacked.T @ stacked).astype(dtype), np.eye(k))
        close(np.asarray(basis) @ np.asarray(factor).T, a)
        assert not np.triu(found.factor, 1).any()


def test_places_of_smallest():
    scores = np.array([3, np.nan, 1, np.inf, 1, -2.0])
    assert _smallest_kernel(scores, k=5)[0].tolist() == [5, 2, 4, 0, 1]


def test_rows_of_a_low_rank_kl_are_those_of_the_portable_method():
    for rng, dtype, n in draws((1, 1), (2, 20), (200, 400)):
        k = rng.integers(1, 20)
        a, sides = min(n, k), []
        for _ in range(2):
            aside = rng.permutation(n)[:a].astype("int32")
            kept = ~np.isin(np.arange(n), aside)
            sides += [kept, rng.normal(size=n), rng.normal(size=(n, k)) * kept[:, None], aside]
        shapes = (n, k), (n, k), n, (7, k, k), (4, a, k), (3, a)
        u, v, e, *summary = (rng.normal(size=shape) for shape in shapes)
        arrays = [x.astype(dtype) if x.dtype == float else x for x in (u, v, e, *sides, *summary)]
        jax.tree.map(
            close, row_gradients._kernel(*arrays), [*jax.jit(row_gradients._portable)(*arrays)]
        )


def bands_of(a, count):
    return np.stack([np.pad(np.diag(a, -k), (0, min(k, len(a)))) for k in range(count)])


def test_bands():
    for rng, dtype, n in draws((1, 1), (2, 9), (10, 40), (41, 90), (100, 300), (100, 300)):
        for count in {1, rng.integers(min(n, 12)) + 1, rng.integers(n) + 1, n + 1}:
            inside = np.abs(np.subtract.outer(*[np.arange(n)] * 2)) < count
            P, Q, R = (
                inside * (x + x.T) / (8 * count) + np.eye(n) for x in rng.uniform(-1, 1, (3, n, n))
            )
            p, q, b = np.linalg.cholesky(P), np.linalg.cholesky(Q), rng.normal(size=(n, n % 7))
            R[np.diag_indices(n)] *= rng.choice([-1, 1], n)
            R = R if count == 1 or n % 2 else R + inside * np.kron(np.eye(n // 2), [[0, 3], [3, 0]])

            @jax.jit
            def run(P, p, q, D, R, b):
                return (
                    *band_factor.checked_factor(P),
                    band_factor.factor_difference(D, p, q),
                    band_factor._inverse(p),
                    band_factor._takahashi(p, R),
                    band_factor.substitute(p, b),
                    band_pivoting.solve(R, b),
                    *band_pivoting._logdet(R),
                )

            given = [*(bands_of(x, count) for x in (P, p, q, P - Q, R)), b]
            factor, valid, change, inverse, z, x, y, logdet, slope = run(
                *(x.astype(dtype) for x in given)
            )
            assert valid
            close(factor, given[1])
            close(change + 1, bands_of(p - q, count) + 1)
            close(inverse, bands_of(np.linalg.inv(P), count))
            z = sum(np.diag(band[: n - k], -k) for k, band in enumerate(np.asarray(z)[:n]))
            close(bands_of((z + np.tril(z, -1).T) @ p, count).astype(dtype), given[4])
            close(x, np.linalg.solve(P, b))
            close(y, np.linalg.solve(R, b))
            close(logdet + n, np.linalg.slogdet(R)[1] + n)
            close(slope, bands_of(np.linalg.inv(R) * (2 - np.eye(n)), count))


def test_batch_of_bands_shares_the_lanes_of_vectors():
    def run(P, Q):
        (factor, valid), (q, _) = map(band_factor.checked_factor, (P, Q))
        change = band_factor.factor_difference(P - Q, factor, q)
        z = band_factor._takahashi(factor, q)
        return valid, factor, change + 1, band_factor._inverse(factor), z

    for rng, dtype, n in draws((1, 1), (2, 20), (30, 90)):
        count = min(n, 16)
        P, Q = rng.uniform(-1, 1, (2, 19, count, n)).astype(dtype) / (4 * count)
        P[:, 0], Q[:, 0], P[3, 0, 0] = 1, 1, -1
        valid, *found = jax.jit(jax.vmap(run))(P, Q)
        assert valid.tolist() == [i != 3 for i in range(19)]
        for i in (0, 2, 4, 18):
            for x, alone in zip(found, jax.jit(run)(P[i], Q[i])[1:], strict=True):
                close(x[i], alone)


def test_products_of_two_bands():
    for rng, dtype, n in draws((1, 1), (2, 20), (520, 600)):
        count = int(rng.integers(min(n, 30))) + 1
        given = rng.normal(size=(3, count, n)).astype(dtype)
        X, Y, C = (sum(np.diag(x[: n - k], -k) for k, x in enumerate(A)) for A in wide(*given))
        close(banded.paired_product(*given[:2]), bands_of(X @ Y.T + Y @ X.T, count))
        close(banded.paired_gradient(given[2], given[1]), bands_of((C + C.T) @ Y, count))


def test_products_with_bands():
    for rng, dtype, n in draws((1, 1), (2, 20), (1100, 1200)):
        count, k = int(rng.integers(min(n, 20))) + 1, rng.integers(7)
        bands, d, (x, y) = (
            rng.normal(size=(count, n)),
            rng.normal(size=n),
            rng.normal(size=(2, n, k)),
        )
        lower = sum(np.diag(band[: n - i], -i) for i, band in enumerate(bands))
        A, outer = lower + np.tril(lower, -1).T, y @ x.T + x @ y.T
        bands, d, x, y = (z.astype(dtype) for z in (bands, d, x, y))
        image, pullback = jax.vjp(banded.symmetric_product, bands, x)
        close(image, A @ x)
        close(pullback(y)[0], bands_of(outer - np.diag(np.diag(outer)) / 2, count))
        close(banded.scaled_on_both_sides(bands, d), bands_of(d[:, None] * A * d, count))


def test_sparse_products():
    for rng, dtype, count in draws((0, 0), (1, 9), (10, 5000), (10, 5000)):
        (m, n, v), k = map(int, rng.integers(1, 50, 3)), rng.integers(7)
        terms = products.Terms(*(rng.integers(size, size=count) for size in (m, n, v)))
        values, x, y = (rng.normal(size=shape).astype(dtype) for shape in (v, (n, k), (m, k)))
        A = np.zeros((m, n, v))
        np.add.at(A, (terms.rows, terms.columns, terms.places), 1)
        image, pullback = jax.vjp(partial(products.multiply, terms, m), values, x)
        close(image, A @ values @ x)
        close(pullback(y)[0], np.einsum("ijv,ik,jk->v", A, y, x))
        close(pullback(y)[1], (A @ values).T @ y)


def random_pattern(rng, n, links):
    a = np.zeros((n, n))
    a[rng.integers(max(n, 1), size=links), rng.integers(max(n, 1), size=links)] = rng.normal(
        size=links
    )
    a += a.T
    a[np.diag_indices(n)] = np.abs(a).sum(1) + 1
    a /= np.sqrt(np.outer(np.diag(a), np.diag(a)))
    rows, columns = rng.permutation(np.argwhere(np.tril(a))).T
    order = rng.permutation(n)
    return a, (rows, columns), order, sparse.plan_for(rows, columns, order, None)


@pytest.mark.parametrize("links", [0, 0.5, 1.5, 6])
def test_sparse(links):
    for rng, dtype, n in draws((0, 0), (1, 1), (2, 20), (21, 100), (200, 400)):
        a, places, order, plan = random_pattern(rng, n, int(links * n))
        b, change = rng.normal(size=(n, rng.integers(70))), np.cos(a) * (a != 0)

        @jax.jit
        def run(values, direction, b, plan=plan):
            factor, logdet, valid = sparse.checked_factor(plan, values)
            inverse = lambda x: sparse.selected_inverse(plan, x, factor)  # noqa: E731
            flags = [(i, t) for i in (False, True) for t in (False, True)]
            images = [sparse.apply(plan, values, factor, b, *x) for x in flags]
            return logdet, valid, jax.jvp(inverse, (values,), (direction,)), images

        logdet, valid, inverses, images = run(
            *(x.astype(dtype) for x in (a[places], change[places], b))
        )
        root, inverse = np.zeros((n, n)), np.linalg.inv(a)
        root[np.ix_(order, order)] = np.linalg.cholesky(a[np.ix_(order, order)])
        assert valid
        close(logdet + n, np.linalg.slogdet(a)[1] + n)
        close(inverses[0], inverse[places])
        close(inverses[1], -(inverse @ change @ inverse)[places])
        maps = root, root.T, np.linalg.inv(root), np.linalg.inv(root).T
        for image, matrix in zip(images, maps, strict=True):
            close(image, matrix @ b)


@pytest.mark.parametrize("entry", [np.nan, np.inf, -1])
def test_invalid_sparse_or_banded_member_is_flagged_alone(entry):
    a, places, _, plan = random_pattern(np.random.default_rng(0), 60, 90)
    both = np.stack([a, a])
    both[1, 30, 30] = entry
    assert jax.vmap(partial(sparse.checked_factor, plan))(both[:, *places])[2].tolist() == [1, 0]
    for count in 3, 60:
        bands = np.stack([bands_of(x, count) for x in both])
        assert jax.vmap(band_factor.checked_factor)(bands)[1].tolist() == [1, 0]


def test_a_damaged_plan_is_refused_or_harmless():
    """No table may lead outside an array, which the sanitizers would report."""
    rng = np.random.default_rng(0)
    a, places, _, plan = random_pattern(rng, 80, 60)
    like = [jax.ShapeDtypeStruct(shape, float) for shape in [(plan.size,), (), (len(places[0]),)]]

    @jax.jit
    def run(values, *tables):
        factor, logdet = native.call("sparse_factorise", [values, *tables], like[:2], 0)
        return logdet, native.call(
            "sparse_curvature", [values, factor, values, *tables], like[2:], 0
        )

    refusals = 0
    for _ in range(300):
        tables = [x.copy() for x in plan.tables]
        table = tables[rng.integers(4)].ravel()
        table[rng.integers(len(table))] = rng.choice([-1, 2**31 - 1, rng.integers(80)])
        try:
            jax.block_until_ready(run(a[places], *tables))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            refusals += "The kernel sparse_" in str(error)
    assert refusals > 150


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("dense_cholesky", (2, 3), "disagree"),
        ("dense_cholesky", (2,), "rank"),
        ("dense_solve", (2, 2), "dense_solve failed"),
        ("unknown", (2, 2), "no such kernel"),
    ],
)
def test_arrays_of_the_wrong_shape_are_refused(name, shape, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        like = [jax.ShapeDtypeStruct(shape, float)]
        jax.block_until_ready(native.call(name, [np.ones(shape)], like, 0))


def test_toeplitz_predictor():
    for rng, dtype, n in draws((1, 1), (2, 9), (10, 200)):
        columns = (rng.uniform(-0.8, 0.8, (2, 1)) ** np.arange(n)).astype(dtype)
        columns[1, -1] = np.nan
        predictors, pivots = jax.vmap(schur.predictor_and_pivots)(columns)
        factor = np.linalg.cholesky(scipy.linalg.toeplitz(columns[0].astype(float)))
        close(pivots[0], np.diag(factor))
        close(predictors[0], np.linalg.inv(factor)[-1, ::-1])
        assert np.isnan(pivots[1, -1])
    assert schur.predictor_and_pivots(np.zeros(0))[0].shape == (0,)


def test_packed_solve():
    for rng, dtype, width in draws((0, 0), (1, 1), (2, 25)):
        count = int(rng.integers(2, 40))
        a, b = definite(rng, dtype, count, width), rng.normal(size=(width, count)).astype(dtype)
        expected = np.linalg.solve(*wide(a, b.T[..., None]))[..., 0].T
        a[0] *= -1
        found = solve_packed(a[:, *np.tril_indices(width)].T, b)
        close(found[:, 1:], expected[:, 1:])
        assert np.isnan(found[:, 0]).all()


def test_sparse_substitution():
    for rng, dtype, n in draws((3, 9), (10, 120)):
        order, kept = rng.permutation(n), np.tril(rng.random((n, n)) < 0.3, -1)
        kept[1, 0] = True
        rows, columns = order[rng.permutation(np.argwhere(kept)).T]
        values, pivots = (
            (rng.normal(size=len(rows)) / n).astype(dtype),
            rng.uniform(1, 2, n).astype(dtype),
        )
        a, b = np.diag(pivots.astype(float)), rng.normal(size=(n, rng.integers(7))).astype(dtype)
        a[rows, columns], plan = values, substitution.Triangle.of(rows, columns, n)
        for transposed in (False, True):
            found = substitution.substitute(plan, values, pivots, b, transposed)
            close(found, np.linalg.solve(a.T if transposed else a, b))
