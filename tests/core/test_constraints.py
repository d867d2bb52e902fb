"""A constraint reaches the gradient by every route, and fields are never confused."""

from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tangents as tg
from tests.zoo import assert_close


class Centred(tg.AbstractMatrix):
    entries_: jax.Array

    def to_dense(self):
        return jnp.diag(self.entries_)


class CentredDiagonal(Centred):
    def transpose(self):
        return tg.Diagonal(self.entries_)


tg.register(Centred, constrain=lambda _, g: jax.tree.map(lambda x: x - x.mean(), g))
first_entry = tg.custom_jvp(lambda A: A.entries_[0])
first_entry.defjvps(lambda t, _, A: t.entries_[0])
CORNER = np.diag([1.0, 0])

ROUTES = {
    "to_dense": lambda A: tg.to_dense(A)[0, 0],
    "to_dense of a Natural": lambda A: tg.to_dense(tg.Natural(A))[0, 0],
    "method": lambda A: A.to_dense()[0, 0],
    "mT": lambda A: tg.trace(A.mT @ CORNER),
    "H": lambda A: tg.to_dense(A.H)[0, 0],
    "from_matrix": lambda A: tg.Cholesky.from_matrix(A).factor[0, 0] ** 2,
    "custom_jvp": first_entry,
    "nested": lambda A: tg.to_dense(tg.Kronecker(A, [[1]]).mT)[0, 0],
    "affine": lambda A: tg.MvNormal([1, 0], np.eye(2)).affine(A).mean[0],
}


@pytest.mark.parametrize("cls", [Centred, CentredDiagonal])
@pytest.mark.parametrize("route", ROUTES)
def test_constraint_applies(route, cls):
    assert_close(jax.grad(ROUTES[route])(cls(jnp.array([2.0, 3]))).entries_, [0.5, -0.5])


def test_constraint_does_not_change_the_embeddings_jacobian():
    A, t = Centred(jnp.array([2.0, 3])), Centred(jnp.array([1.0, 0]))
    assert_close(tg.to_dense(tg.pushforward(A, t)), CORNER)
    assert_close(tg.project_tangent(A, CORNER), t)


def test_keys_that_print_alike_are_kept_apart():
    primal, cotangent = (OrderedDict([(1, a), ("1", b)]) for a, b in [(0.0, 0.0), (2.0, 3.0)])
    assert (
        tg.project(primal, cotangent)
        == tg.project(primal, tg.Structural.of(cotangent))
        == cotangent
    )
    assert tg.project(primal, tg.Structural(**{"1": 3.0})) == {1: 0, "1": 3}


def test_gradient_does_not_depend_on_earlier_calls():
    """Inside an embedding no constraint applies, and that trace must not serve a later call."""

    class Fresh(Centred):
        pass

    class Wrapper(tg.AbstractMatrix):
        inner: Fresh

        def to_dense(self):
            return jnp.diag(tg.diag(self.inner))

    A = Fresh(jnp.array([2.0, 3]))
    tg.to_dense(Wrapper(A))
    assert_close(jax.grad(lambda A: tg.diag(A)[0])(A).entries_, [0.5, -0.5])
