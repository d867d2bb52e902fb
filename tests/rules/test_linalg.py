import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tangents as tg
from tangents.testing import check_rule
from tests.zoo import Maker, S, assert_close


def test_known_determinants():
    assert_close(jax.grad(tg.logdet)(tg.PDMat(S)).matrix, np.array([[2, -1], [-1, 2]]) / 3)
    U = [[1, 2], [0, 3]]
    assert_close((tg.logdet(U), tg.logdet(tg.Kronecker(U, U))), (np.log(3), 4 * np.log(3)))
    assert_close(tg.logdet(tg.Cholesky([[-2, 0], [1, 3]])), np.log(36))


def test_gradient_reaches_stacked_blocks_in_their_own_shape():
    def f(E):
        return jnp.sum(tg.cholesky(tg.BlockDiagonal(E)) @ np.arange(1, 5)[:, None])

    expected = [[[0.5, 0.5], [0.5, 1]], [[1.5, 1.5], [1.5, 2]]]
    assert_close(jax.grad(f)(np.stack([np.eye(2)] * 2)), expected)


def test_indefinite_band_with_a_zero_pivot():
    A = tg.SymmetricBanded([[0, 0], [2, np.nan]])
    assert_close((tg.solve(A, [2, 4]), tg.logdet(A)), (np.array([2, 1]), np.log(4)))


@pytest.mark.covering("dense-*", "scaled-*")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("array", "complex128"),
        ("dense", "complex128"),
        ("cholesky", "float64"),
        ("scaled", "float32"),
        ("inverse_low_rank", "float64"),
        ("banded", "float64"),
    ],
)
def test_rules_pass_check_rule(name, dtype):
    def operations(A, x):
        results = [tg.logdet(A), tg.trace(A), tg.solve(A, x), tg.quad(A, x), tg.invquad(A, x)]
        return results if name == "array" else [*results, tg.cholesky(A), tg.whiten(A, x)]

    make = Maker(0, dtype)
    check_rule(operations, make(name, 3), make.normal(3), forward_mode=True)


def test_shapes_follow_numpy():
    make = Maker()
    A, x = tg.PDMat(make.within(4, 1).spd(3)), make.normal(5, 3)
    assert_close(tg.solve(A, x[0]), np.linalg.solve(A.matrix, x[0]))
    assert_close(tg.solve(A, x[..., None]), np.linalg.solve(A.matrix, x[..., None]))
    assert_close(tg.quad(A, x), np.einsum("bi,aij,bj->ab", x, A.matrix[:, 0], x))
    for bad, words in [
        (lambda: tg.solve(A, x), "as columns"),
        (lambda: A @ np.ones(1), "as columns"),
        (lambda: tg.quad(A, np.ones(1)), "not broadcast"),
        (lambda: tg.quad(A, np.ones((3, 1, 3))), "do not broadcast"),
        (lambda: tg.logdet(x), "square"),
        (lambda: tg.cholesky(tg.Triangular(S)), r"Cholesky\(L\)"),
    ]:
        with pytest.raises(tg.TangentError, match=words):
            bad()


def test_real_matrix_with_complex_vector_of_another_precision():
    A, z = tg.Cholesky(S.astype("float32")), np.array([1 + 2j, -1j])
    value, (in_A, in_z) = jax.value_and_grad(tg.invquad, (0, 1))(A, z)
    solved = np.linalg.solve(np.tril(S) @ np.tril(S).T, z)
    assert_close((value, in_z), (z.conj() @ solved, 2 * solved.conj()))
    assert (value.dtype, in_A.factor.dtype) == (np.float64, np.float32)


def test_known_complex_gradients():
    x, y = np.array([1.0, 2]), np.array([2 + 3j, -1 + 1j])
    losses = [
        lambda x: abs(tg.vdot(x, y)) ** 2,
        lambda x: tg.vdot(x, y).imag,
        lambda x: tg.vdot(y, x).imag,
    ]
    assert_close(np.stack([jax.grad(f)(x) for f in losses]), [[30, 10], [3, 1], [-3, -1]])
    assert_close(jax.grad(lambda z: tg.vdot(z, z).real)(np.array([1 + 2j])), [2 - 4j])


DTYPES = ["float32", "float64", "complex64", "complex128"]


@pytest.mark.covering("float32", "complex128")
@pytest.mark.parametrize("first", DTYPES)
def test_inner_products_give_each_argument_its_own_dtype(first):
    for second in DTYPES:
        x, y = Maker(0, first).normal(2, 3), Maker(1, second).normal(3)
        value, (in_x, in_y) = jax.jit(
            jax.value_and_grad(lambda x, y: tg.vdot(x, y).real.sum(), (0, 1))
        )(x, y)
        assert (in_x.dtype, in_y.dtype) == (first, second)
        expected = x.conj().sum(0)
        assert_close(
            (value, in_y),
            ((expected @ y).real, expected if "complex" in second else expected.real),
            1e-6,
        )
    check_rule(lambda x, y: (tg.dot(x, y), tg.vdot(x, y)), x, y, forward_mode=True)
