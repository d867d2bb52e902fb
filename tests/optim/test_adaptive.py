"""`keep_positive` tells adaptive optimisers from plain ones by what they compute."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tangents as tg
from tangents.optim import keep_positive, retract
from tests.zoo import Maker, S, assert_close

pytestmark = pytest.mark.usefixtures("standard_promotion")

STEPS = 4000
RATE = optax.cosine_decay_schedule(0.03, STEPS)
ADAPTIVE = {
    "adam": optax.adam(RATE),
    "ema": optax.chain(optax.adam(RATE), optax.ema(0.5)),
    "flatten": optax.flatten(optax.adam(RATE)),
    "lion": optax.lion(lambda step: RATE(step) / 10, weight_decay=0),
    "adan": optax.adan(RATE),
    "adafactor": optax.adafactor(RATE, multiply_by_parameter_scale=False),
    "rmsprop": optax.rmsprop(RATE),
}
PLAIN = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.sgd(0.1, momentum=0.9, nesterov=True),
    "clip": optax.chain(optax.clip(0.1), optax.sgd(0.1)),
    "global clip": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(RATE)),
    "decay": optax.chain(optax.add_decayed_weights(0.1), optax.zero_nans(), optax.sgd(0.1)),
}


def first_step(optimizer, A, gradient):
    return jax.jit(optimizer.update)(gradient, optimizer.init(A), A)[0]


@pytest.mark.covering("flatten", "lion")
@pytest.mark.parametrize("name", ADAPTIVE)
def test_adaptive_optimiser_reaches_an_ill_conditioned_target(name):
    basis = np.linalg.qr(Maker().normal(8, 8))[0]
    target = tg.MvNormal(0, basis @ np.diag(np.logspace(-3, 0, 8)) @ basis.T)
    optimizer, start = keep_positive(ADAPTIVE[name]), tg.PDMat(np.eye(8))

    def loss(cov):
        return tg.kl_divergence(tg.MvNormal(0, cov), target)

    def step(_, carried):
        updates, state = optimizer.update(jax.grad(loss)(carried[0]), carried[1], carried[0])
        return optax.apply_updates(carried[0], updates), state

    fit = jax.jit(lambda A: loss(jax.lax.fori_loop(0, STEPS, step, (A, optimizer.init(A)))[0]))
    assert fit(start) < 1e-5


@pytest.mark.parametrize("name", ADAPTIVE)
def test_adaptive_optimiser_steps_the_factor(name):
    root = jnp.linalg.cholesky(S)
    in_factor = jax.grad(lambda L: jnp.sum(S * (jnp.tril(L) @ jnp.tril(L).T)))(root)
    moved = retract(tg.Cholesky(root), tg.Cholesky(first_step(ADAPTIVE[name], root, in_factor)))
    found = first_step(keep_positive(ADAPTIVE[name]), tg.PDMat(S), tg.PDMat(S))
    assert_close(S + found.matrix, tg.to_dense(moved))


@pytest.mark.parametrize("name", PLAIN)
def test_plain_descent_steps_the_matrix(name):
    A = tg.PDMat(S)
    found = first_step(keep_positive(PLAIN[name]), A, A)
    assert_close(optax.apply_updates(A, found), retract(A, first_step(PLAIN[name], A, A)))


def test_optimiser_that_holds_the_parameters_warns():
    with pytest.warns(UserWarning, match="keeps the parameters' values"):
        first_step(keep_positive(optax.contrib.schedule_free_adamw(0.1)), tg.PDMat(S), tg.PDMat(S))
