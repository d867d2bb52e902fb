"""`variational` beside `laplace`, and Fisher descent beside Adam."""

import math
import time

import numpy as np
import scipy.sparse.linalg

MODELS = {"Poisson field": 100**2, "binary outcomes under a Matérn process": 10**5}
WORK = tuple(f"{call}: {model}" for call in ("laplace", "variational") for model in MODELS)
RATES = {"fisher_descent": (0.3, 0.5, 0.7, 1), "Adam": (0.001, 0.003, 0.005, 0.01, 0.03, 0.1, 0.3)}
MOST_STEPS = 30_000


def prepare(job):
    """The evidence or the bound, with its gradient in two parameters."""
    import jax
    import jax.numpy as jnp

    import tangents as tg
    from tangents.processes import Matern

    jax.config.update("jax_enable_x64", True)
    rng, (call, model) = np.random.default_rng(0), job.work.split(": ")
    if model == "Poisson field":
        side = math.isqrt(job.n)
        grid = scipy.sparse.linalg.LaplacianNd((side, side), boundary_conditions="neumann")
        G, data = tg.SparseSymmetric.from_matrix(-grid.tosparse()), [rng.poisson(2, job.n) * 1.0]

        def parts(x, y):
            p = tg.MvNormal.from_precision(0, x[0] * G + tg.ScaledIdentity(0.1, job.n))
            return p, lambda eta: y * (eta + x[1]) - jnp.exp(eta + x[1])

    else:
        times = rng.exponential(0.3, job.n).cumsum()
        data = [times, np.sign(np.sin(times) + rng.logistic(size=job.n))]

        def parts(x, times, y):
            p = tg.MvNormal(0, Matern(1.5, x[0], x[1]).covariance(times))
            return p, lambda eta: jax.nn.log_sigmoid(y * eta)

    def value(*args):
        p, terms = parts(*args)
        return getattr(p, call)(None, terms)[1]

    run, args = jax.jit(jax.value_and_grad(value)), jax.device_put([np.ones(2), *data])
    return lambda: jax.block_until_ready(run(*args))


def descent(name, n=1000, rank=5):
    """At the best rate: that rate, the steps to a KL of 1e-3, their time, and the first call's."""
    import jax
    import jax.numpy as jnp
    import optax

    import tangents as tg
    from tangents.optim import fisher_descent

    jax.config.update("jax_enable_x64", True)
    rng, units = np.random.default_rng(0), np.geomspace(0.1, 10, n)
    mean, factor, guess = (rng.normal(size=shape) for shape in (n, (n, rank), (n, rank)))
    cov = tg.LowRankPlusDiagonal(units[:, None] * factor / (2 * rank) ** 0.5, units**2 / 2)
    target = tg.MvNormal(units * mean, cov)
    start = tg.MvNormal(0, tg.LowRankPlusDiagonal(guess / 10, np.ones(n)))

    def loss(q):
        return tg.kl_divergence(tg.constrained(q), target)

    @jax.jit
    def steps_needed(rate):
        # Adam does better on free parameters than under `keep_positive`.
        is_adam = name == "Adam"
        optimizer = optax.adam(rate) if is_adam else fisher_descent(rate)
        point = tg.unconstrained(start) if is_adam else start

        def step(state):
            q, memory, _, count = state
            value, gradient = jax.value_and_grad(loss)(q)
            updates, memory = optimizer.update(gradient, memory, q)
            return optax.apply_updates(q, updates), memory, value, count + 1

        first = point, optimizer.init(point), jnp.inf, -1
        *_, value, count = jax.lax.while_loop(
            lambda x: (x[2] > 1e-3) & (x[3] < MOST_STEPS), step, first
        )
        return jnp.where(value <= 1e-3, count, MOST_STEPS)

    def timed(rate):
        began = time.perf_counter()
        return int(steps_needed(float(rate))), time.perf_counter() - began, rate

    first_call = timed(RATES[name][-1])[1]
    steps, seconds, rate = min(map(timed, RATES[name]))
    return rate, steps, seconds, first_call
