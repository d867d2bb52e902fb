"""Sparse types: their input, their algebra, and their factorisation on irregular patterns."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.experimental.sparse import BCOO, BCSR

import tangents as tg
from tangents.matrices.sparse.analysis import analysis_of, plan_of
from tests.zoo import Maker, assert_close, graph, largest_array, twin

WHOLE = np.array([[2.0, -1, 0, 0], [-1, 3, 0, 1], [0, 0, 1, 0], [0, 1, 0, 4]])
FORMATS = [
    getattr(sp, f"{name}_{kind}")
    for name in ("bsr", "coo", "csc", "csr", "dia", "dok", "lil")
    for kind in ("array", "matrix")
]


@pytest.mark.parametrize("dtype", [float, np.int8])
def test_every_format_gives_one_matrix(dtype):
    expected = tg.SparseSymmetric.from_matrix(WHOLE)
    assert expected.pattern.rows.tolist() == [0, 1, 1, 2, 3, 3]
    padded = [lambda a, cls=cls: cls.fromdense(a, nse=11) for cls in (BCOO, BCSR)]
    for convert in [*FORMATS, *padded, np.ndarray.tolist]:
        given = convert(WHOLE.astype(dtype))
        for cls in (tg.SparseMatrix, tg.SparseSymmetric):
            A = cls.from_matrix(given)
            assert A.dtype == float
            np.testing.assert_array_equal(twin(A), WHOLE)


def test_duplicates_add_up_and_stored_zeros_stay():
    untidy = sp.coo_array((np.int8([100, 0, 100, 5]), ([2, 0, 2, 0], [1, 2, 1, 0])), (4, 3))
    A = tg.SparseMatrix.from_matrix(untidy)
    assert A.pattern == tg.SparsePattern([0, 0, 2], [0, 2, 1], (4, 3))
    assert A.values.tolist() == [5, 0, 200]
    assert tg.SparseMatrix.from_matrix(sp.eye_array(2, dtype=bool)).values.tolist() == [1, 1]
    assert (tg.SparseMatrix.from_matrix(sp.csr_array((2, 3))) @ np.ones(3)).tolist() == [0, 0]


@pytest.mark.whole
def test_traced_values_of_a_bcoo_keep_their_gradient():
    A = BCOO.fromdense(WHOLE)

    def logdet(data):
        return tg.logdet(tg.SparseSymmetric.from_matrix(BCOO((data, A.indices), shape=A.shape)))

    assert_close(jax.grad(logdet)(A.data), np.linalg.inv(WHOLE)[WHOLE != 0])
    assert np.isnan(jax.vmap(logdet)(A.data.at[1].set(0.5)[None]))  # no longer symmetric


def test_pattern_is_static_and_compares_by_content():
    pattern = tg.SparsePattern([1, 0], [0, 0], (2, 2))
    same = [
        pickle.loads(pickle.dumps(pattern)),
        tg.SparsePattern(np.uint8([1, 0]), [0.0, 0], [2, 2]),
    ]
    assert {pattern, *same} == {pattern}
    assert pattern != tg.SparsePattern([0, 1], [0, 0], (2, 2))
    assert pattern != tg.SparsePattern([1, 0], [0, 0], (2, 3))
    with pytest.raises(ValueError, match="read-only"):
        pattern.rows[0] = 0


LOWER = tg.SparsePattern([0, 1, 1], [0, 0, 1], (2, 2))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tg.SparsePattern([0, 2], [0, 0], (2, 2)), "rows are out of range"),
        (lambda: tg.SparsePattern([0], [-1], (2, 2)), "columns are out of range"),
        (lambda: tg.SparsePattern([1, 0, 1], [0, 0, 0], (2, 2)), r"duplicate: entry \(1, 0\)"),
        (lambda: tg.SparsePattern([0.5], [0], (2, 2)), "integers"),
        (lambda: tg.SparsePattern([0, 1], [0], (2, 2)), "one column for each row"),
        (lambda: tg.SparsePattern([0], [0], 2), "shape"),
        (lambda: jax.jit(lambda i: tg.SparsePattern(i, i, (2, 2)))(np.arange(2)), "traced"),
        (lambda: jax.jit(tg.SparseMatrix.from_matrix)(BCOO.fromdense(WHOLE)), "traced"),
        (lambda: jax.jit(tg.SparseMatrix.from_matrix)(WHOLE), "traced"),
        (lambda: tg.SparseMatrix([1, 2], LOWER), "wrong length"),
        (lambda: tg.SparseMatrix([1, 2, 3], WHOLE), "from_matrix"),
        (lambda: tg.SparseSymmetric([1], tg.SparsePattern([0], [1], (2, 2))), "upper entries"),
        (lambda: tg.SparseSymmetric.from_matrix(sp.tril(WHOLE)), "single triangle"),
        (lambda: tg.MvNormal.from_precision(0, sp.triu(WHOLE)), "single triangle"),
        (lambda: tg.SparseSymmetric.from_matrix(WHOLE + np.eye(4, k=1)), "not symmetric"),
        (lambda: tg.SparseSymmetric.from_matrix(np.ones((2, 3))), "square"),
        (lambda: tg.solve(tg.SparseSymmetric([1, 2, 1], LOWER), [1, 1]), "indefinite"),
        (lambda: tg.MvNormal.from_precision(0, tg.SparseSymmetric([1, 2, 1], LOWER)), "definite"),
    ],
)
def test_bad_input_names_its_cause(call, words):
    with pytest.raises(tg.TangentError, match=words):
        call()


def test_algebra_stays_sparse():
    make = Maker()
    S, T, A, B = make.sparse(6), make.sparse(6), make.sparse_matrix(4, 6), make.sparse_matrix(6, 6)
    d, band, blocks = make.diagonal(6), make.banded(6), make.blocks(6)
    upper, kron = (
        tg.TriangularBanded(make.normal(2, 6), False),
        tg.Kronecker(make.dense(2), make.sparse(3)),
    )

    def results(S, T, A, B, d, band, blocks, upper, kron, add, congruence):
        symmetric = [S + T, S - 2 * d, band + S, add(S, blocks), add(kron, S), S.T]
        symmetric += [congruence(S, A), congruence(d, A), congruence(S, d), congruence(band, A)]
        general = [S + B, B - upper, A @ S, S @ T, A.T @ A, A @ d, band @ S, A @ kron, A @ blocks]
        return symmetric, [*general, congruence(B, A)]

    parts = S, T, A, B, d, band, blocks, upper, kron
    symmetric, general = jax.jit(lambda *xs: results(*xs, tg.add, tg.congruence))(*parts)
    assert {type(x) for x in symmetric} == {tg.SparseSymmetric}
    assert {type(x) for x in general} == {tg.SparseMatrix}
    dense = jax.jit(lambda xs: [*map(twin, xs)])
    expected = results(*map(np.asarray, dense(parts)), np.add, lambda a, b: b @ a @ b.T)
    assert_close((dense(symmetric), dense(general)), expected)
    for x in (*symmetric[:5], *general):
        assert np.all(np.diff(x.pattern.rows * 6 + x.pattern.columns) > 0)


def test_scipy_matrix_is_accepted_wherever_a_matrix_is():
    A, d, x = sp.csc_matrix(WHOLE), tg.Diagonal([1, 2, 3, 4]), np.arange(4.0)
    assert isinstance(tg.MvNormal(0, A).cov, tg.SparseSymmetric)
    nested = tg.MvNormal(0, tg.Inverse(tg.Kronecker(A, d)), validate=False)
    assert isinstance(nested.cov.operand.a, tg.SparseSymmetric)
    for result in (d + A, A + d, A @ d, d @ A, tg.scale(A, 2), tg.congruence(A, d)):
        assert isinstance(result, tg.SparseMatrix)
    assert_close((tg.to_dense(A), tg.PDMat(A).matrix), (WHOLE, WHOLE))
    assert_close((tg.solve(A, x), tg.matmul(A, x)), (np.linalg.solve(WHOLE, x), WHOLE @ x))
    assert_close(tg.project(d, A).diag, WHOLE.diagonal())


@pytest.mark.covering("False")
@pytest.mark.parametrize("symmetric", [True, False])
def test_any_cotangent_projects_without_being_formed(symmetric):
    n, make = 100, Maker()
    A = make.sparse(n, 0.03) if symmetric else make.sparse_matrix(n, n, 0.03)
    other = make.sparse_matrix(n, n, 0.03)
    naturals = [make(name, n) for name in ("diagonal", "low_rank", "kronecker", "banded", "blocks")]
    naturals += [other, make.sparse(n, 0.03), BCOO.fromdense(twin(other))]
    naturals += [tg.Outer(make.normal(n), make.normal(n))]

    def project(A, naturals):
        return [tg.project(A, G) for G in naturals]

    by_law = jax.jit(lambda A, Gs: [jax.vjp(twin, A)[1](tg.to_dense(G))[0] for G in Gs])
    assert_close(jax.jit(project)(A, naturals), by_law(A, naturals))
    assert largest_array(project, A, naturals) < n * n // 4


@pytest.mark.covering("*mesh-float64*")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", ["chain", "star", "grid", "mesh", "crossed", "pieces"])
def test_factorisation_matches_dense_autodiff(name, dtype, method):
    """Values, gradients and Hessians, on trees of fronts with several levels."""
    A = graph(name, 80, dtype)
    assert len(analysis_of(A.pattern).levels) > 1
    make = Maker(1, dtype)
    x, direction = make.normal(A.shape[0]), make.normal(len(A.pattern))

    def ours(values):
        B = tg.SparseSymmetric(values, A.pattern)
        return tg.logdet(B) + tg.invquad(B, x) + jnp.sum(x * tg.diag(tg.inv(B)))

    def dense(values):
        a, b = twin(tg.SparseSymmetric(values, A.pattern)), x.astype(float)
        return (
            jnp.linalg.slogdet(a)[1] + b @ jnp.linalg.inv(a) @ b + b @ jnp.diag(jnp.linalg.inv(a))
        )

    def derivatives(f, *point):
        return jax.jit(lambda x, dx: jax.jvp(jax.value_and_grad(f), (x,), (dx,)))(*point)

    expected = derivatives(dense, A.values.astype(float), direction.astype(float))
    assert_close(derivatives(ours, A.values, direction), expected, 300 * np.finfo(dtype).eps)


@pytest.mark.covering("mesh")
@pytest.mark.parametrize("name", ["chain", "mesh", "hub_last"])
def test_roots(name):
    A = graph(name, 200 if name == "hub_last" else 40)
    identity = np.eye(A.shape[0])
    root, whitener, factor = jax.jit(
        lambda A: (tg.unwhiten(A, identity).T, tg.whiten(A, identity).T, tg.cholesky(A))
    )(A)
    expected = np.linalg.cholesky(twin(A))
    assert_close((root @ root.T, whitener @ root, twin(factor)), (twin(A), identity, expected))
    assert len(factor.pattern) == np.count_nonzero(expected)
    assert_close(tg.solve(factor.T, identity[0] + 1), np.linalg.solve(expected.T, identity[0] + 1))


@pytest.mark.covering("native-mesh-float32")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", ["chain", "mesh"])
def test_singular_matrix_gives_no_number(name, dtype, method):
    """A graph's Laplacian is singular, but rounding often leaves it a positive last pivot."""
    pattern, rng = graph(name, 300).pattern, np.random.default_rng(0)
    rows, columns = pattern.rows, pattern.columns
    weights = np.where(rows > columns, rng.uniform(0.5, 2, (40, len(rows))), 0)
    degrees = np.stack([np.bincount(rows, w) + np.bincount(columns, w) for w in weights])
    values = np.where(rows > columns, -weights, degrees[:, rows])
    values[0] *= np.where(rows > columns, 1, 1 + 1000 * np.finfo(dtype).eps)  # only nearly singular
    logdets = jax.jit(tg.logdet)(tg.SparseSymmetric(values.astype(dtype), pattern))
    assert np.isfinite(logdets).tolist() == [True] + [False] * 39


def operations(A):
    return jax.jit(jax.grad(tg.logdet)).lower(A).as_text().count("stablehlo.")


@pytest.mark.covering("chain")
@pytest.mark.parametrize("name", ["chain", "star", "grid", "mesh", "crossed"])
def test_portable_program_grows_slowly(name, portable):
    small, large = (operations(graph(name, n)) for n in (500, 8000))
    assert large < 4 * small


def test_native_program_does_not_grow():
    assert operations(graph("grid", 40_000)) == operations(graph("grid", 100))


def test_one_plan_and_one_factorisation_serve_a_gradient(optimised):
    A = graph("grid", 50)
    work = jax.value_and_grad(lambda A: tg.MvNormal.from_precision(0, A).log_prob(jnp.ones(49)))
    plans, analyses = plan_of.cache_info().misses, analysis_of.cache_info().misses
    assert jax.jit(work).lower(A).compile().as_text().count('"sparse_factorise"') == 1
    assert plan_of.cache_info().misses - plans <= 1
    assert analysis_of.cache_info().misses == analyses  # the portable method's is never made


@pytest.mark.whole
def test_too_much_fill_is_refused_while_tracing():
    pytest.importorskip("pymetis", reason="minimum degree takes many minutes on this graph")
    n, rng = 150_000, np.random.default_rng(0)
    links = sp.coo_array((np.ones(4 * n), rng.integers(n, size=(2, 4 * n))), (n, n))
    A = tg.SparseSymmetric.from_matrix(links + links.T + 50 * sp.eye_array(n))
    with pytest.raises(tg.TangentError, match=r"at least [\d,]{13,} entries.*2\*\*30"):
        jax.eval_shape(tg.logdet, A)


def test_product_with_too_many_terms_is_refused():
    row = tg.SparseMatrix.from_matrix(np.ones((1, 20_000)))
    with pytest.raises(tg.TangentError, match="400,000,000 terms"):
        row.T @ row


def test_batches_are_transposed_and_multiplied():
    rng = np.random.default_rng(0)
    pattern = tg.SparsePattern([0, 0, 1, 2], [0, 2, 1, 0], (3, 3))
    A, B = (tg.SparseMatrix(rng.normal(size=(*batch, 4)), pattern) for batch in ((2, 1), (3,)))
    a, b = np.asarray(tg.to_dense(A)), np.asarray(tg.to_dense(B))
    assert_close(tg.to_dense(A.mT), a.mT)
    assert_close(tg.to_dense(tg.matmul(A, B)), a @ b)
    assert_close(tg.to_dense(tg.congruence(A, B)), b @ a @ b.mT)
    assert_close(tg.trace_product(A, B), np.einsum("...ij,...ji", a, b))
