"""The laws, over random nestings of types, batch shapes and dtypes, with leak checking on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import tangents as tg
from tangents.testing import random_tangent
from tests.zoo import Maker, assert_close, twin

quick = settings(
    max_examples=8,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
LEAVES = ["dense", "cholesky", "diagonal", "scaled", "low_rank", "banded"]
trees = st.recursive(
    st.sampled_from(LEAVES),
    lambda parts: (
        st.tuples(st.sampled_from(["inverse", "stacked"]), parts)
        | st.tuples(st.sampled_from(["kronecker", "listed"]), parts, parts)
    ),
    max_leaves=2,
).filter(lambda tree: not isinstance(tree, str))
batches = st.sampled_from([(), (2,), (2, 1)])


def build(tree, make):
    match tree:
        case "inverse", part:
            return tg.Inverse(build(part, make))
        case "stacked", part:
            return tg.BlockDiagonal(build(part, make.within(*make.batch, 2)))
        case "kronecker", a, b:
            return tg.Kronecker(build(a, make), build(b, make.within()))
        case "listed", a, b:
            return tg.BlockDiagonal([build(a, make.within()), build(b, make)])
    return make.banded(2, 1) if tree == "banded" else make(tree, 2)


def tolerance(dtype):
    return 1e-3 if np.finfo(dtype).bits == 32 else 1e-10


def run(function, *args):
    with jax.checking_leaks():
        traced = jax.jit(function).trace(*args)
    return traced.lower().compile()(*args)


def pairing(a, b):
    return sum(jnp.sum(x * y).real for x, y in zip(*map(jax.tree.leaves, (a, b)), strict=True))


@quick
@given(
    trees, batches, st.sampled_from(["float32", "float64", "complex128"]), st.permutations(range(3))
)
def test_laws_of_projection(tree, batch, dtype, order):
    make = Maker(0, dtype, batch)
    A = build(tree, make)
    n, draw = A.shape[-1], Maker(1, A.dtype, A.shape[:-2])

    def laws(A, G, u, v):
        def law(G):
            return jax.grad(lambda A: jnp.sum(G * tg.to_dense(A)).real)(A)

        outer, t = u[..., None] * v[..., None, :], random_tangent(jax.random.key(0), A)
        forms = [G, tg.Thunk(lambda: tg.Outer(u, v)), tg.Structural.of(law(G))]
        first, second, third = (forms[i] for i in order)
        return [
            (tg.project(A, G), law(G)),
            (tg.project(A, tg.project(A, G)), law(G)),
            (tg.accumulate(A, first, second + third), law(2 * G + outer)),
            (pairing(tg.project(A, G), t), pairing(G, tg.to_dense(tg.pushforward(A, t)))),
        ]

    for actual, expected in run(laws, A, draw.normal(n, n), draw.normal(n), draw.normal(n)):
        assert_close(actual, expected, tolerance(dtype))


def test_kl_of_one_nesting_is_the_same_from_any_representation():
    assert_same_from_any_representation(("listed", "scaled", ("inverse", "dense")), (2,), "float32")


@pytest.mark.whole
@quick
@given(trees, batches, st.sampled_from(["float32", "float64"]))
def test_kl_is_the_same_from_any_representation(tree, batch, dtype):
    assert_same_from_any_representation(tree, batch, dtype)


def assert_same_from_any_representation(tree, batch, dtype):
    P, Q = build(tree, Maker(0, dtype, batch)), build(tree, Maker(1, dtype))

    def results(P, Q):
        def kl(P, Q, represent):
            first, second = represent(P, Q)
            return tg.kl_divergence(tg.MvNormal(1, first), tg.MvNormal(0, second)).sum()

        ways = [
            lambda P, Q: (tg.to_dense(P), twin(Q)),
            lambda P, Q: (P, Q),
            lambda P, Q: (P, tg.Inverse(tg.Cholesky.from_matrix(jnp.linalg.inv(twin(Q))))),
        ]
        return [jax.value_and_grad(kl, (0, 1))(P, Q, way) for way in ways]

    dense, *others = run(results, P, Q)
    for other in others:
        assert_close(other, dense, tolerance(dtype))
