import dataclasses
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO

import tangents as tg
from tests.zoo import M, Maker, S, assert_close, equations, largest_array, twin

I2, I3 = np.eye(2), np.eye(3)


def test_known_projections():
    assert_close(tg.project(tg.Diagonal(np.ones(3)), M).diag, [1, 5, 9])
    assert_close(tg.project(tg.Symmetric(I3), M).matrix, [[1, 3, 5], [3, 5, 7], [5, 7, 9]])
    unit = tg.Triangular(I3, lower=False, unit_diagonal=True)
    assert_close(tg.project(unit, M).matrix, [[0, 4, 7], [0, 0, 8], [0, 0, 0]])
    hermitian = tg.project(tg.Hermitian(I2 + 0j), [[1 + 1j, 2 + 3j], [4 - 1j, 5 + 2j]])
    assert_close(hermitian.matrix, [[1, 3 + 2j], [3 - 2j, 5]])


def test_the_four_maps_on_types_that_read_differently():
    scaled, banded = tg.ScaledIdentity(2, 3), tg.SymmetricBanded(np.ones((2, 3)))
    assert tg.project(scaled, M).scale == 15
    assert tg.project_tangent(scaled, M).scale == 5
    assert_close(tg.to_dense(tg.to_natural(scaled, tg.project(scaled, M))), 5 * I3)
    assert_close(tg.to_dense(tg.pushforward(scaled, tg.Structural(scale=4))), 4 * I3)
    assert_close(tg.project(banded, M).bands[1], [6, 14, 0])
    assert_close(tg.project_tangent(banded, M).bands[1], [3, 7, 0])


def test_precision_is_cast_and_a_real_primal_takes_the_real_part():
    result = tg.project(np.zeros(3, np.float32), (1, 2, 3 + 4j))
    assert result.dtype == np.float32
    assert_close(result, [1, 2, 3])
    assert_close(tg.project(np.zeros(2), 1j * tg.Thunk(lambda: np.array([1j, 2]))), [-1, 0])


def test_natural_and_structural_cotangents_add():
    A, expected = np.array([[4.0, 2], [2, 5]]), np.array([[21, -2], [-2, 20]]) / 16
    natural = tg.Diagonal([1, 1])
    assert_close(tg.accumulate(tg.PDMat(A), natural, tg.Structural(chol=I2)).matrix, expected)
    factored = tg.Cholesky.from_matrix(A)
    total = tg.project(factored, tg.Structural(factor=I2) + natural)
    assert_close(total.factor, [[5, 0], [2, 5]])
    assert_close(tg.to_dense(tg.to_natural(factored, total)), expected)


def test_arithmetic_between_every_two_kinds():
    primal, x = tg.PDMat(S), np.array([1.0, 2])
    named = [
        tg.Natural(tg.Cholesky(S)),
        tg.Outer(x, x[::-1]),
        tg.Structural(matrix=tg.Outer(x, x)),
        tg.Structural(chol=I2),
        tg.Structural.of(primal),
        tg.Thunk(lambda: S),
        tg.ZeroTangent(),
        tg.NoTangent(),
    ]
    alone = [
        (v, tg.project(primal, v).matrix) for v in [*named, S, jnp.asarray(S), tg.Diagonal(x), None]
    ]
    for (a, ga), (b, gb) in itertools.product(alone[: len(named)], alone):
        assert_close(tg.project(primal, np.float64(2) * a - b).matrix, 2 * ga - gb)
        assert_close(tg.project(primal, b - a / 2).matrix, gb - ga / 2)
    assert_close(tg.project(primal, sum(named)).matrix, sum(g for _, g in alone[: len(named)]))
    assert_close((tg.Structural(a=x) + 2 * tg.Structural(a=x, b=x)).a, 3 * x)
    assert_close(tg.to_dense(tg.Natural(S) - 2 * tg.Outer(x, x)), S - 2 * np.outer(x, x))


def test_a_factor_for_each_member_of_a_batch():
    primal, weights, x = tg.Diagonal(np.ones((2, 2))), jnp.array([1.0, 10]), np.array([1.0, 2])
    assert_close(tg.project(primal, weights * tg.Outer(x, x)).diag, [[1, 4], [10, 40]])
    assert_close(tg.project(primal, weights * tg.Natural(tg.Diagonal(x))).diag, [[1, 2], [10, 20]])
    with pytest.raises(tg.TangentError, match="Only a scalar"):
        weights * tg.Structural(diag=x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    weights: jax.Array
    count: jax.Array


class Model(eqx.Module):
    cov: tg.AbstractMatrix
    activation: object


def test_containers_give_what_jax_grad_would():
    primal = {
        "a": [Record(np.ones(2), np.arange(3)), (1.0,)],
        "m": Model(tg.Diagonal([1, 2]), jnp.tanh),
    }
    cotangent = {"a": [tg.Structural(weights=[1, 2]), (3,)], "m": tg.Structural(cov=S)}
    result = tg.project(primal, cotangent)
    for canonical in (result, tg.project(primal, result), tg.zero_tangent(primal)):
        tg.check_tangent(primal, canonical)
    assert result["a"][0].count.dtype == jax.dtypes.float0
    assert result["m"].activation is None
    assert_close(
        [result["a"][0].weights, result["a"][1][0], result["m"].cov.diag],
        (np.array([1, 2]), 3, np.array([2, 2])),
    )


def test_a_views_pullback_runs_once():
    def factorisations(count):
        parts = [tg.Structural(chol=I2)] * count
        return [
            e.primitive.name for e in equations(lambda A: tg.accumulate(A, *parts), tg.PDMat(S))
        ].count("tangents_cholesky")

    assert factorisations(1) == factorisations(3) == 1


def test_gaussian_gives_a_structural_of_naturals():
    p = tg.MvNormal([1, 0], tg.Cholesky.from_matrix(S))
    natural = tg.to_natural(p, jax.grad(lambda p: p.entropy())(p))
    assert isinstance(natural, tg.Structural)
    assert_close((natural.mean, tg.to_dense(natural.cov)), (np.zeros(2), np.linalg.inv(S) / 2))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (n, "float64")
        for n in [
            "banded",
            "low_rank",
            "kronecker",
            "ragged",
            "toeplitz",
            "inverse_scaled",
            "inverse_banded",
        ]
    ]
    + [(n, "complex128") for n in ["cholesky", "inverse_cholesky", "blocks", "low_rank"]],
)
def test_conversions_match_the_pseudoinverse(name, dtype):
    make = Maker(0, dtype)
    A, V = make(name, 4), make.normal(4, 4)

    def real(tree):
        parts = [np.ravel(x) for x in jax.tree.leaves(tree)]
        return np.concatenate([np.r_[x.real, x.imag] if np.iscomplexobj(x) else x for x in parts])

    leaves, structure = jax.tree.flatten(A)
    image = jax.jit(lambda t: jax.jvp(twin, (A,), (t,))[1])
    columns = []
    for i, leaf in enumerate(leaves):
        for unit in (1, 1j) if jnp.iscomplexobj(leaf) else (1,):
            for entry in np.eye(leaf.size, dtype=leaf.dtype):
                t = [np.zeros(x.shape, x.dtype) for x in leaves]
                t[i] = (unit * entry).reshape(leaf.shape)
                columns.append(real(image(structure.unflatten(t))))
    J = np.stack(columns, axis=1)
    inverse = np.linalg.pinv(J, rcond=1e-10)

    @jax.jit
    def ours(A, V):
        fitted, natural = tg.project_tangent(A, V), tg.to_natural(A, tg.project(A, V))
        return fitted, tg.to_dense(tg.pushforward(A, fitted)), tg.to_dense(natural).conj()

    expected = inverse @ real(V), J @ inverse @ real(V), J @ inverse @ real(V.conj())
    assert_close(tuple(map(real, ours(A, V))), expected, 1e-9)


def test_conversions_allow_for_a_factor_that_a_batch_shares():
    A = tg.BlockDiagonal([tg.Diagonal(np.ones((3, 1))), tg.ScaledIdentity(1, 2)])
    natural = tg.to_natural(A, tg.project(A, np.broadcast_to(I3, (3, 3, 3))))
    assert_close(tg.to_dense(natural), np.broadcast_to(I3, (3, 3, 3)))


LAZY = ["scaled", "low_rank", "kronecker", "blocks", "banded", "inverse_banded", "sparse"]


def lazy(name, n, seed):
    make = Maker(seed)
    if name == "sparse":
        return BCOO.fromdense(np.eye(n, k=1) * make.normal(n) + np.eye(n, k=-3))
    return tg.Outer(make.normal(n), make.normal(n)) if name == "outer" else make(name, n)


@pytest.mark.covering("sparse")
@pytest.mark.parametrize("target", LAZY)
def test_lazy_cotangents_project_without_being_formed(target):
    sources = [
        "outer",
        "inverse_low_rank",
        "inverse_kronecker",
        "blocks",
        "banded",
        "inverse_banded",
        "sparse",
    ]

    def all_of(primal, cotangents):
        return [
            eqx.filter(tg.project(primal, tg.Natural(G)), eqx.is_inexact_array) for G in cotangents
        ]

    primal, cotangents = lazy(target, 6, 0), [lazy(name, 6, 1) for name in sources]
    expected = jax.jit(all_of)(primal, jax.jit(lambda Gs: [*map(tg.to_dense, Gs)])(cotangents))
    assert_close(jax.jit(all_of)(primal, cotangents), expected)
    n = 400  # a band's pivoted factorisation holds 48 numbers for each row
    assert (
        largest_array(all_of, lazy(target, n, 0), [lazy(name, n, 1) for name in sources])
        < n * n // 4
    )


@pytest.mark.usefixtures("standard_promotion")
def test_sparse_primal_takes_the_cotangent_on_its_pattern():
    primal = BCOO.fromdense(np.array([[1.0, 0, 2], [0, 0, 0], [0, 3, 0]]))
    gradient = tg.project(primal, M)
    tg.check_tangent(primal, gradient)
    assert_close(gradient.data, [1, 7, 6])
    assert_close(tg.project(primal, gradient).data, [1, 7, 6])
    # Three entries too, but in other places, so they must not be read as fields.
    assert_close(tg.project(primal, BCOO.fromdense(np.diag([4.0, 5, 6]))).data, [4, 0, 0])
    assert_close(tg.to_dense(tg.to_natural(primal, gradient)), [[1, 0, 7], [0, 0, 0], [0, 6, 0]])
    assert_close(tg.project(I3, primal), primal.todense())
