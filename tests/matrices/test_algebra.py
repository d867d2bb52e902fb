import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tangents as tg
from tests.zoo import Maker, S, assert_close, twin


def example(name, seed):
    make = Maker(seed)
    if name in ("lower", "symmetric"):
        return (tg.Triangular if name == "lower" else tg.Symmetric)(make.array(4))
    return jnp.asarray(make.array(4)) if name == "array" else make(name, 4)


def check(operation, dense, first, second, result):
    A, B = example(first, 0), example(second, 1)
    actual, expected = jax.jit(lambda A, B: (operation(A, B), dense(twin(A), twin(B))))(A, B)
    assert isinstance(actual, result)
    assert_close(tg.to_dense(actual), expected)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("scaled", "scaled", tg.ScaledIdentity),
        ("scaled", "diagonal", tg.Diagonal),
        ("scaled", "low_rank", tg.LowRankPlusDiagonal),
        ("low_rank", "low_rank", tg.LowRankPlusDiagonal),
        ("banded", "diagonal", tg.SymmetricBanded),
        ("blocks", "blocks", tg.BlockDiagonal),
        ("diagonal", "ragged", tg.BlockDiagonal),
        ("lower", "scaled", tg.Triangular),
        ("dense", "scaled", tg.PDMat),
        ("cholesky", "kronecker", tg.PDMat),
        ("dense", "symmetric", tg.Symmetric),
        ("lower", "dense", jax.Array),
    ],
)
def test_add(first, second, result):
    check(tg.add, jnp.add, first, second, result)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("kronecker", "scaled", tg.Kronecker),
        ("scaled", "diagonal", tg.Diagonal),
        ("low_rank", "diagonal", tg.LowRankPlusDiagonal),
        ("inverse_banded", "diagonal", tg.Inverse),
        ("cholesky", "lower", tg.Cholesky),
        ("blocks", "diagonal", tg.BlockDiagonal),
        ("kronecker", "kronecker", tg.Kronecker),
        ("low_rank", "array", tg.PDMat),
        ("symmetric", "array", tg.Symmetric),
        ("array", "banded", jax.Array),
    ],
)
def test_congruence(first, second, result):
    check(tg.congruence, lambda a, b: b @ a @ b.T, first, second, result)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("scaled", "scaled", tg.ScaledIdentity),
        ("diagonal", "scaled", tg.Diagonal),
        ("kronecker", "kronecker", tg.Kronecker),
        ("blocks", "diagonal", tg.BlockDiagonal),
        ("array", "banded", jax.Array),
        ("dense", "low_rank", jax.Array),
    ],
)
def test_products_and_solves_between_matrices(first, second, result):
    check(lambda A, B: A @ B, jnp.matmul, first, second, result)
    check(tg.solve, jnp.linalg.solve, first, second, result)


@pytest.mark.parametrize(
    "name", ["cholesky", "scaled", "inverse_low_rank", "kronecker", "blocks", "banded"]
)
def test_scale_keeps_the_class_and_takes_a_batch(name):
    A = example(name, 0)
    scaled = tg.scale(A, [2, 3])
    assert jax.tree.structure(scaled) == jax.tree.structure(A)
    assert_close(jax.jit(tg.to_dense)(scaled), np.multiply.outer([2, 3], jax.jit(twin)(A)))
    with pytest.raises(tg.TangentError, match="positive"):
        tg.scale(A, -1)


def test_inv_and_cholesky_keep_structure():
    assert_close(tg.inv(tg.Diagonal([2, 4])).diag, [0.5, 0.25])
    assert tg.inv(tg.ScaledIdentity(4, 2)).scale == 0.25
    assert isinstance(tg.inv(tg.inv(tg.PDMat(S))), tg.PDMat)
    shapes = {
        name: jax.eval_shape(tg.cholesky, example(name, 0))
        for name in ["kronecker", "blocks", "banded", "low_rank"]
    }
    factors = shapes["kronecker"].a, shapes["blocks"].blocks, shapes["low_rank"]
    assert all(isinstance(factor, tg.Triangular) for factor in factors)
    assert isinstance(shapes["banded"], tg.TriangularBanded)


def test_operators_on_linearly_stored_types():
    A, D = tg.PDMat(S), tg.Diagonal([1, 2])
    assert isinstance(A - 0.1 * A, tg.PDMat)
    assert_close(tg.to_dense(-A / 2 + np.float64(3) * D - sum([D, D])), np.diag([1, 2]) - S / 2)
    assert_close(S - D, S - np.diag([1, 2]))
    assert_close(np.array([1, 1]) @ tg.Triangular(S), [3, 2])
    for bad, words in [
        (lambda: A * S, "@"),
        (lambda: 1j * A, "not Hermitian"),
        (lambda: A + 1, "shape"),
        (lambda: A + tg.Diagonal([1]), "one size"),
    ]:
        with pytest.raises(tg.TangentError, match=words):
            bad()


@pytest.mark.parametrize(
    "name", ["cholesky", "inverse_dense", "kronecker", "low_rank", "ragged", "toeplitz"]
)
def test_operators_refuse_where_fields_and_matrix_differ(name):
    A = example(name, 0)
    for bad in (lambda: 2 * A, lambda: A + A, lambda: -A, lambda: np.eye(4) - A):
        with pytest.raises(tg.TangentError, match=r"`add` and `scale`.*`Natural`.*`accumulate`"):
            bad()


def test_forming_a_huge_matrix_is_refused_while_tracing():
    n = 2**15 + 2
    A, B = Maker().low_rank(n, 1), Maker().banded(n)
    refused = [
        lambda A, B: tg.add(A, B),
        lambda A, B: A @ B,
        lambda A, B: tg.solve(A, B),
        lambda A, B: tg.cholesky(A),
        lambda A, B: tg.eigh(A),
        lambda A, B: tg.congruence(A, B),
        lambda A, B: tg.wasserstein2(tg.MvNormal(0, A), tg.MvNormal(0, B)),
    ]
    for operation in refused:
        with pytest.raises(tg.TangentError, match=r"LowRankPlusDiagonal.*to_dense"):
            jax.eval_shape(operation, A, B)
    assert jax.eval_shape(lambda A: tg.cholesky(tg.to_dense(A)), A).shape == (n, n)


@pytest.mark.covering("complex128-*")
@pytest.mark.parametrize(("dtype", "tol"), [("float32", 1e-4), ("complex128", 1e-10)], ids=str)
def test_many_quadratic_forms_of_a_kronecker_product_have_two_derivatives(dtype, tol):
    def point(seed):
        make = Maker(seed, dtype)
        return make.spd(2), make.spd(3), make.normal(6, 4)

    def ours(a, b, x):
        return tg.Kronecker(tg.PDMat(a), tg.PDMat(b)).quad_columns(x)

    def dense(a, b, x):
        return jnp.diag(x.conj().T @ jnp.kron(a + a.conj().T, b + b.conj().T) @ x) / 4

    def derivatives(f):
        gradient = jax.value_and_grad(lambda args: jnp.sum(jnp.log(f(*args).real)))
        return jax.jit(lambda at, along: jax.jvp(gradient, (at,), (along,)))(point(0), point(1))

    assert_close(derivatives(ours), derivatives(dense), tol)
