import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tangents as tg
from tangents.testing import check_matrix, check_projection, check_rule
from tests.zoo import M, Maker, S, Toeplitz, assert_close


class Circulant:
    """A third party's pytree, registered with JAX without field names."""

    def __init__(self, column):
        self.column = column


def circulant(x):
    return jnp.stack([jnp.roll(x.column, k) for k in range(len(x.column))], axis=1)


jax.tree_util.register_pytree_node(
    Circulant, lambda x: ([x.column], None), lambda _, c: Circulant(*c)
)
tg.register(Circulant, embed=circulant, views={"total": lambda x: x.column.sum()})


def test_embed_alone_is_enough():
    C = Circulant(jnp.array([3.0, 1, 1]))
    check_projection(C)
    assert_close(tg.project(C, M + tg.Structural(column=[1, 0, 0], total=2)).column, [18, 17, 17])
    assert_close(tg.project_tangent(C, M).column, [5, 5, 5])
    assert_close(tg.to_dense(tg.to_natural(C, tg.project(C, M))), np.full((3, 3), 5))
    assert_close(tg.project(tg.Diagonal(np.ones(3)), C).diag, [3, 3, 3])
    assert_close(jax.grad(lambda C: tg.MvNormal(0, C).entropy())(C).column, [0.6, -0.15, -0.15])


class Unit(eqx.Module):
    v: jax.Array


tg.register(Unit, constrain=lambda x, g: Unit(g.v - x.v * (x.v @ g.v)), ranks={"v": 1})


def test_constraint_runs_last_and_over_a_batch():
    points = {"u": Unit(jnp.eye(2))}
    check_projection(points)
    gradient = jax.grad(lambda x: jnp.sum(S * tg.projected(x)["u"].v))(points)
    assert_close(gradient["u"].v, [[0, 1], [1, 0]])
    check_rule(lambda u: tg.projected(u).v[0] ** 3, Unit(jnp.array([0.6, 0.8])))


@pytest.mark.whole
def test_registering_again_replaces_and_reaches_nested_values():
    class Correlation(Toeplitz):
        pass

    def gradients():
        A = Correlation(jnp.array([1.0, 0.5]))
        q = tg.MvNormal(0, tg.Kronecker(A, np.eye(1)))
        in_kl = jax.grad(tg.kl_divergence, 1)(tg.MvNormal(0, tg.Diagonal([1, 2])), q).cov.a
        return jax.grad(tg.logdet)(A).column[0], in_kl.column[0]

    free = gradients()
    assert all(free)
    tg.register(Correlation, constrain=lambda _, g: Correlation(g.column * np.array([0.0, 1])))
    assert not any(gradients())
    tg.register(Correlation)
    assert_close(gradients(), free)


def test_fast_projection_sees_one_matrix_and_is_inherited():
    class Rank1(eqx.Module):
        u: jax.Array
        s: jax.Array

    class Child(Rank1):
        pass

    shapes = set()

    def project(x, G):
        shapes.add(G.shape)
        return type(x)(x.s * (G + G.T) @ x.u, x.u @ G @ x.u)

    tg.register(
        Rank1, embed=lambda x: x.s * jnp.outer(x.u, x.u), project=project, ranks={"u": 1, "s": 0}
    )
    check_projection(Child(Maker().normal(4, 3), jnp.array([2.0])))
    assert shapes == {(3, 3)}


def test_users_iterative_solver_works_in_both_modes():
    class Iterative(Toeplitz):
        def solve_columns(self, x):
            return jax.scipy.sparse.linalg.cg(self.matmul_columns, x, tol=1e-14)[0]

    A = Iterative(jnp.array([2.0, 0.5, 0.1]))
    check_rule(lambda A, b: (tg.solve(A, b), tg.invquad(A, b)), A, M[0], order=1, forward_mode=True)


@pytest.mark.whole
def test_users_general_type_with_a_size_and_a_real_parameter():
    class Twisted(tg.AbstractMatrix):
        angle: jax.Array
        n: int

        def to_dense(self):
            turn = jnp.exp(1j * self.angle.astype(complex))
            return 2 * jnp.eye(self.n, dtype=complex) + turn * jnp.eye(self.n, k=1, dtype=complex)

    check_matrix(Twisted(jnp.array(0.3), 3))


def test_type_without_ranks_is_batched_only_inside_vmap():
    columns = jnp.array([[2.0, 1], [3, 1]])
    entropy = jax.vmap(lambda c: tg.MvNormal(np.zeros((5, 2)), Toeplitz(c)).entropy())(columns)
    assert_close(entropy[:, 0], np.log([3, 8]) / 2 + 1 + np.log(2 * np.pi))
    with pytest.raises(tg.TangentError, match="leaf_ranks"):
        tg.logdet(Toeplitz(columns))


def test_register_refuses_what_is_no_pytree():
    with pytest.raises(tg.TangentError, match="pytree class"):
        tg.register(type("Plain", (), {}), embed=np.asarray)
