from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import tangents as tg
from tangents.testing import check_rule
from tests.zoo import Maker, assert_close, equations, twin


def rotated(values, dtype="float64", seed=0):
    basis = np.linalg.qr(Maker(seed, dtype).normal(len(values), len(values)))[0]
    return (basis * values @ basis.conj().T).astype(dtype)


@pytest.mark.covering("complex128")
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_eig_and_eigh_pass_check_rule(dtype):
    A = Maker(3, dtype, (2,)).normal(3, 3)
    values, vectors = map(np.asarray, tg.eig(A))
    assert np.abs(values.imag).max() > 0.1
    assert_close(A @ vectors, vectors * values[:, None])
    assert_close(np.linalg.norm(vectors, axis=1), np.ones((2, 3)))
    assert_close(vectors.real.max(axis=1), np.abs(vectors).max(axis=1))
    check_rule(tg.eig, A, forward_mode=True)
    check_rule(tg.eigh, tg.Hermitian(A), forward_mode=True)


def test_eig_at_a_size_that_takes_real_products():
    def gradient(eig):
        def loss(A):
            return sum(jnp.sum(jnp.abs(x) ** 4) for x in eig(A))

        return jax.jit(jax.grad(loss))(Maker().normal(130, 130) / 12)

    theirs = partial(jax.lax.linalg.eig, compute_left_eigenvectors=False, enable_eigvec_derivs=True)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        expected = gradient(theirs)
    assert_close(gradient(tg.eig), expected)


def test_largest_eigenvalue_to_second_order():
    def top(t):
        return jnp.max(tg.eig([[1, 2], [t, 4]])[0].real)

    assert_close((top(0.0), jax.grad(top)(0.0), jax.hessian(top)(0.0)), (4, 2 / 3, -8 / 27))


def test_eig_skips_the_terms_of_an_unused_output():
    def products(output):
        _, pullback = jax.vjp(lambda A: tg.eig(A)[output], Maker().normal(5, 5))
        ct = np.ones((5,) * (output + 1), complex)
        return sum(e.primitive.name == "dot_general" for e in equations(pullback, ct))

    assert (products(0), products(1)) == (1, 3)


values_gradient = jax.jit(jax.grad(lambda A: jnp.sum(tg.eig(A)[0] ** 2).real))
vectors_gradient = jax.jit(jax.grad(lambda A: jnp.sum(jnp.abs(tg.eig(A)[1]) ** 4)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_eig_gives_nan_where_there_is_no_derivative(dtype):
    for seed in range(20):
        basis = np.linalg.qr(Maker(seed).normal(3, 3))[0]
        for shift in (0, 100):
            jordan = np.array([[1.0, 1, 0], [0, 1, 0], [0, 0, 3]]) + shift * np.eye(3)
            assert np.isnan(values_gradient((basis @ jordan @ basis.T).astype(dtype))).all()
        repeated = rotated([2, 2, 5], dtype, seed)
        assert np.isnan(vectors_gradient(repeated)).all()
        assert_close(values_gradient(repeated), 2 * repeated, 1e-5)


def test_eigh_at_repeated_eigenvalues():
    def rebuilt(A):
        values, vectors = tg.eigh(A)
        return jnp.sum(vectors * values[None] @ vectors.T)

    def symmetric(A):
        return jnp.sum(jnp.log(tg.eigh(A)[0]))

    for A in (np.eye(3), rotated([2, 2, 5])):
        assert_close(jax.grad(symmetric)(A), np.linalg.inv(A))
        assert np.isnan(jax.grad(rebuilt)(A)).all()
        assert np.isnan(jax.hessian(symmetric)(A)).all()


def test_selected_simple_eigenpair_beside_repeated_ones():
    def corner(A):
        u = tg.eigh(A, select=slice(-1, None))[1][:, 0]
        return u[0] * u[2]

    assert_close(jax.grad(corner)(np.diag([2.0, 2, 5])), [[0, 0, 1 / 6], [0, 0, 0], [1 / 6, 0, 0]])
    check_rule(
        lambda A: tg.eigh(A, slice(2, 3)), rotated([2, 2, 5], "complex128"), forward_mode=True
    )


def test_known_gradients_at_the_identity():
    for f, scale, slope in [(tg.sqrtmh, 4, 0.25), (tg.logmh, 4, 0.25), (tg.expmh, 0, 1)]:
        assert_close(jax.grad(lambda A, f=f: f(A).sum())(scale * np.eye(3)), np.full((3, 3), slope))


def sylvester(A, E):
    root = scipy.linalg.sqrtm(A)
    return scipy.linalg.solve_sylvester(root, root, E)


def frechet(A, E):
    return scipy.linalg.expm_frechet(A, E, compute_expm=False)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(
    ("function", "error", "largest"),
    [
        (tg.sqrtmh, lambda A, E, D: (D, sylvester(A, E)), 12),
        (lambda A: tg.powmh(A, 0.5), lambda A, E, D: (D, sylvester(A, E)), 12),
        (tg.logmh, lambda A, E, D: (frechet(scipy.linalg.logm(A), D), E), 12),
        (tg.expmh, lambda A, E, D: (D, frechet(A, E)), 1),
        (lambda A: tg.funmh(A, jnp.expm1), lambda A, E, D: (D, frechet(A, E)), 1),
    ],
    ids=["sqrt", "pow", "log", "exp", "fun"],
)
def test_matrix_functions_match_scipy_at_every_gap_and_scale(function, error, largest, dtype):
    derivative = jax.jit(lambda A, E: jax.jvp(function, (A,), (E,))[1])
    E = rotated([1, -2, 3, 0.5], dtype, 1)
    for power in (-12, -4, 0, largest):
        for gap in (*10.0 ** -np.arange(17), 0):
            A = rotated(10.0**power * np.array([1, 1 + gap, 3, 3]), dtype)
            actual, expected = error(A, E, np.asarray(derivative(A, E)))
            assert np.linalg.norm(actual - expected) < 1e-10 * np.linalg.norm(expected), (
                power,
                gap,
            )


@pytest.mark.whole
def test_divided_differences_where_values_agree_or_are_graded():
    def corner(f, values):
        return jax.grad(lambda A: 2 * tg.funmh(A, f)[-1, -2])(np.diag(values))[-1, -2]

    assert_close(corner(jnp.cos, [1.0, 1 + 2 * np.pi]), 0)
    assert_close(corner(jnp.tanh, [-1e3, 1e3]), 1e-3)
    assert_close(corner(jnp.log, [1, 1e-20, 1e-18]), np.log(100) / 99e-20)


@pytest.mark.whole
def test_matrix_functions_pass_check_rule():
    def functions(A, t):
        return tg.logmh(A), tg.expmh(A), tg.powmh(A, t), tg.funmh(A, lambda w: jnp.sin(t * w))

    check_rule(functions, tg.PDMat(rotated([1, 2, 3], "complex128")), 0.7, forward_mode=True)


def test_second_derivatives_at_repeated_eigenvalues():
    check_rule(tg.sqrtmh, rotated([2, 2, 5], "complex128"), forward_mode=True)
    hessian = jax.jit(jax.hessian(lambda A: tg.logmh(A).sum()))
    assert all(np.isnan(hessian(rotated([2, 2 + gap, 5]))).all() for gap in (0, 1e-10))


def test_values_at_singular_and_indefinite_matrices():
    assert_close(tg.sqrtmh(rotated([0, 0, 4])), rotated([0, 0, 2]), 1e-7)
    A = rotated([-1, 2, 3])
    assert np.isnan(tg.sqrtmh(A)).all()
    assert_close(jax.grad(lambda A: tg.powmh(A, 3).trace())(A), 3 * A @ A)


@pytest.mark.parametrize("name", ["scaled", "diagonal", "blocks", "dense"])
def test_matrix_functions_keep_structure(name):
    A = Maker(batch=(2,))(name, 4)
    result = tg.expmh(A)
    assert jax.tree.structure(result) == jax.tree.structure(A)
    assert_close(tg.to_dense(result), scipy.linalg.expm(jax.vmap(twin)(A)))
