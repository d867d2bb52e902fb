"""A registered constraint and retraction hold wherever their type stands."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tangents as tg
from tangents.optim import fisher_descent, keep_positive, register_retraction, retract
from tangents.testing import check_matrix, check_projection, check_rule
from tests.zoo import assert_close


class Direction(eqx.Module):
    unit: jax.Array


tg.register(
    Direction,
    constrain=lambda x, g: Direction(g.unit - x.unit * (x.unit @ g.unit)),
    ranks={"unit": 1},
)


@register_retraction(Direction)
def _(x, t):
    return Direction((x.unit + t.unit) / jnp.linalg.norm(x.unit + t.unit))


class Spiked(tg.AbstractPDMatrix):
    """I + 3uuᵀ, whose `logdet` is right only on the sphere."""

    direction: Direction

    def to_dense(self):
        u = self.direction.unit
        return jnp.eye(len(u)) + 3 * jnp.outer(u, u)

    def logdet(self):
        return jnp.log(4.0)


class Orthonormal(eqx.Module):
    columns: jax.Array


def _skew_part(x, g):
    Q, G = x.columns, g.columns
    return Orthonormal(Q @ (Q.T @ G - G.T @ Q) / 2)


tg.register(Orthonormal, constrain=_skew_part)


@register_retraction(Orthonormal)
def _(x, t):
    left, _, right = jnp.linalg.svd(x.columns + t.columns)
    return Orthonormal(left @ right)


class Eigenpairs(tg.AbstractPDMatrix):
    basis: Orthonormal
    values: jax.Array

    positive_fields = ("values",)

    def to_dense(self):
        return self.basis.columns * self.values[None] @ self.basis.columns.T

    def inverse_form(self):
        return Eigenpairs(self.basis, 1 / self.values)

    def logdet(self):
        return jnp.sum(jnp.log(self.values))


class Careless(Eigenpairs):
    def logdet(self):
        return jnp.sum(jnp.log(jnp.abs(self.values)))


def eigenpairs(cls=Eigenpairs):
    Q, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))
    return cls(Orthonormal(jnp.asarray(Q)), jnp.array([1.0, 2, 4]))


PLACES = {
    "alone": lambda A: A.direction,
    "matrix": lambda A: A,
    "block": lambda A: tg.BlockDiagonal([A, tg.Diagonal([1.0])]),
    "kronecker": lambda A: tg.Kronecker(tg.Diagonal([1.0, 2]), A),
    "precision": tg.Inverse,
    "distribution": lambda A: tg.MvNormal(jnp.zeros(2), A),
    "dictionary": lambda A: {"q": tg.MvNormal(jnp.zeros(4), tg.Kronecker(A, np.eye(2)))},
}


def _is_direction(x):
    return isinstance(x, Direction)


def unit_in(tree):
    (found,) = filter(_is_direction, jax.tree.leaves(tree, is_leaf=_is_direction))
    return found.unit


@pytest.mark.parametrize("place", PLACES)
def test_retraction_applies_wherever_the_type_stands(place):
    x = PLACES[place](Spiked(Direction(jnp.array([1.0, 0]))))
    zero = jax.tree.map(jnp.zeros_like, x)
    step = eqx.tree_at(unit_in, zero, jnp.array([0, 0.75]))
    assert_close(unit_in(retract(x, tg.Structural.of(step))), [0.8, 0.6])


@pytest.mark.parametrize(
    "optimiser",
    [keep_positive(optax.sgd(0.3)), keep_positive(optax.adam(0.03)), fisher_descent(0.5)],
    ids=["sgd", "adam", "fisher"],
)
def test_a_fit_stays_on_the_sphere_and_ends_at_the_true_minimum(optimiser, standard_promotion):
    wanted = np.array([0.6, 0.8])
    target = tg.MvNormal(0, np.eye(2) + 8 * np.outer(wanted, wanted))

    def advance(carry, _):
        q, state = carry
        step, state = optimiser.update(jax.grad(tg.kl_divergence)(q, target), state, q)
        return (optax.apply_updates(q, step), state), None

    q = tg.MvNormal(jnp.zeros(2), Spiked(Direction(jnp.array([1.0, 0]))))
    (q, _), _ = jax.lax.scan(advance, (q, optimiser.init(q)), length=400)
    assert_close(unit_in(q), wanted, 1e-5)
    assert_close(tg.kl_divergence(q, target), (4 / 9 - 1 - np.log(4 / 9)) / 2, 1e-8)


def test_free_parameters_refuse_a_type_that_they_would_take_off_its_manifold():
    with pytest.raises(tg.TangentError, match="retraction"):
        tg.unconstrained(tg.MvNormal(0, eigenpairs()))


def test_checkers_respect_a_constrained_field():
    check_matrix(eigenpairs())
    check_projection(eigenpairs())
    check_rule(tg.logdet, eigenpairs())
    check_rule(lambda A: tg.MvNormal(0, A).log_prob(jnp.ones(3)), eigenpairs())


def test_checker_still_tries_the_other_fields():
    with pytest.raises(AssertionError, match="must be NaN or infinite"):
        check_matrix(eigenpairs(Careless))
