"""Each dense method, at a size and a batch that select it, against dense autodiff or NumPy."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tangents as tg
from tangents.matrices.dense.kernels import gaussian
from tests.zoo import Maker, assert_close, dense_kl

SHAPES = {"tiny": (2, (5,)), "lanes": (5, (3, 4)), "members": (41, (7,)), "tiles": (131, (2,))}
pytestmark = pytest.mark.usefixtures("method")


def kl(mean, P, Q):
    return tg.kl_divergence(tg.MvNormal(mean, P), tg.MvNormal(0, Q))


def batched_dense_kl(mean, P, Q):
    def one(mean, P, Q):
        p, q = (SimpleNamespace(mean=m, cov=(A + A.T) / 2) for m, A in ((mean, P), (0, Q)))
        return dense_kl(p, q)

    # One at a time, because JAX's own batched calls can hang.
    n, P = len(mean), jnp.broadcast_to(P, Q.shape)
    flat = P.reshape(-1, n, n), Q.reshape(-1, n, n)
    return jax.lax.map(lambda pair: one(mean, *pair), flat).reshape(Q.shape[:-2])


def arguments(seed, n, batch):
    """A shared p, and a batch of q whose first member is ill-conditioned."""
    Q = np.array(Maker(seed, batch=batch).spd(n))
    Q.reshape(-1, n, n)[0] += 30
    return Maker(seed).normal(n), Maker(seed + 10).spd(n), Q


@pytest.mark.covering("*lanes")
@pytest.mark.parametrize("name", SHAPES)
def test_two_orders_of_derivative(name):
    args, direction = (arguments(seed, *SHAPES[name]) for seed in (0, 1))

    def derivatives(f):
        gradient = jax.value_and_grad(lambda *args: f(*args).sum(), (0, 1, 2))
        return jax.jit(lambda args, direction: jax.jvp(gradient, args, direction))(args, direction)

    assert_close(derivatives(kl), derivatives(batched_dense_kl))


@pytest.mark.covering("native*", "*tiny", "*lanes")
@pytest.mark.parametrize("name", SHAPES)
def test_invalid_member_spoils_itself_alone(name):
    n, batch = SHAPES[name]
    mean, P, Q = arguments(0, n, batch)
    expected = np.array(batched_dense_kl(mean, P, Q))
    run = jax.jit(kl)
    expected.flat[-1] = np.nan
    for place, entry in ((0, 0), -1), ((-1, -1), -1), ((-1, 0), np.nan), ((1, 1), np.inf):
        spoiled = Q.copy()
        spoiled.reshape(-1, n, n)[-1][place] = entry
        np.testing.assert_allclose(run(mean, P, spoiled), expected, rtol=1e-9)


@pytest.mark.parametrize(("n", "members"), [(5, 64), (20, 15)])
def test_complex_batches_are_factorised_and_solved(n, members):
    make = Maker(0, "complex128", (members,))
    A, b = make.spd(n), make.normal(n, 2)
    assert_close(tg.to_dense(tg.cholesky(tg.PDMat(A))), np.linalg.cholesky(A))
    assert_close(tg.solve(tg.PDMat(A), b), np.linalg.solve(A, b))


@pytest.mark.whole
def test_large_batch_of_small_products_has_two_orders_of_derivative():
    make = Maker(0, batch=(400,))
    mean, P, Q = Maker(0).normal(7), make.spd(7), make.spd(7)

    def curvature(f):
        gradient = jax.grad(lambda P: f(mean, P, Q).sum())
        return jax.jit(jax.value_and_grad(lambda P: jnp.sum(gradient(P) * Q)))(P)

    assert_close(curvature(kl), curvature(batched_dense_kl))


@pytest.mark.covering("native*")
@pytest.mark.parametrize("factors", [(False, False), (True, True), (True, False)])
def test_tangents_of_every_result_are_those_of_the_definition(factors):
    def draw(seed):
        make, units = Maker(seed), np.array([1e-3, 1, 50, 7])
        pair = (units[:, None] * make.spd(4) * units for _ in factors)
        return make.normal(4), *(
            np.linalg.cholesky(a) if f else a for a, f in zip(pair, factors, strict=True)
        )

    def defined(x, p, q):
        value, excess, of_means, z, solved, in_p, in_q, scale, whitener = gaussian._portable_kl(
            x[None], p, q, p_is_factor=factors[0], q_is_factor=factors[1]
        )
        return value + of_means[0], excess, in_p, in_q, scale, z.T, solved.T, whitener

    def ours(*args):
        return gaussian.divergence(*args, factors)

    assert_close(*(jax.jit(partial(jax.jvp, f))(draw(0), draw(1)) for f in (ours, defined)))
