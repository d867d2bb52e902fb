"""Whole filters and smoothers in float32, against the dense Gaussian of all their steps.

κ is that of the observed series. A `Cholesky` state holds a root, and loses only the root of it. A
`Semidefinite` may give no number where κ is large, but a number that it gives must be right.
"""

from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import tangents as tg
from tests.adversarial.measure import (
    REFUSED,
    WORST_CONDITION,
    U,
    condition_number,
    generators,
    in_dtype,
    norm,
    worst_of,
)

STEPS = 24
MAY_REFUSE_FROM = 1e4


def run_filter(start, F, Q, H, R, ys):
    def step(p, y):
        p, evidence = p.update(H, y, R, observed=~jnp.isnan(y))
        return p.affine(F, noise=Q), (p, evidence)

    filtered, evidence = jax.lax.scan(step, start, ys)[1]
    return filtered, evidence.sum()


def run_smoother(filtered, F, Q):
    def back(smoothed, p):
        gain, offset, cov = p.reverse(F, noise=Q)
        smoothed = smoothed.affine(gain, offset, noise=cov)
        return smoothed, smoothed

    return jax.lax.scan(back, filtered[-1], filtered[:-1], reverse=True)[1]


def _polynomial(rng, degree, radius):
    return np.poly(rng.uniform(-radius, radius, degree))


def _stationary(F, shocks, noise):
    root = np.linalg.cholesky(scipy.linalg.solve_discrete_lyapunov(F, shocks @ shocks.T))
    return root, F, shocks, np.eye(1, len(F)), noise


def _vague(rng, F, shocks, H):
    deviation = 10.0 ** rng.choice([0, 1, 2, 3, 4, 6])
    return deviation * np.eye(len(F)), F, shocks * rng.uniform(0.05, 1), H, rng.uniform(0.3, 1)


def moving_average(rng, noise=0.0):
    shocks = np.append(1, rng.choice([-1, 1], 2) * rng.uniform(0.2, 0.9, 2))[:, None]
    return _stationary(np.eye(3, k=1), shocks, noise)


def autoregression(rng):
    F = np.vstack([-_polynomial(rng, 3, 0.7)[1:], np.eye(2, 3)])
    return _stationary(F, np.eye(3, 1), 0.0)


def smooth_trend(rng):
    return _vague(rng, np.eye(2) + np.eye(2, k=1), np.eye(2)[:, 1:], np.eye(1, 2))


def seasons(rng):
    F = scipy.linalg.block_diag(1, np.vstack([-np.ones(3), np.eye(2, 3)]))
    return _vague(rng, F, np.eye(4, 2), np.array([[1.0, 1, 0, 0]]))


# Each draws the root of the first state, F, the root of its noise, H, and the observations' noise.
MODELS = {
    "a moving average": moving_average,
    "a noisy moving average": partial(moving_average, noise=0.3),
    "an autoregression": autoregression,
    "a smooth trend": smooth_trend,
    "a level and seasons": seasons,
}
EXACT = ("a moving average", "an autoregression")


@jax.jit
def _dense(scales, root, F, shocks, H, noise, ys):
    """The evidence, every state's mean and deviation given all the data, and the series' matrix.

    All is found by QR from a root, since a vague start would cost float64 its lead over float32.
    """
    d, k, seen = len(F), shocks.shape[1], ~jnp.isnan(ys[:, 0])
    states = [jnp.pad(scales[0] * root, [(0, 0), (0, (STEPS - 1) * k + STEPS)])]
    for t in range(STEPS - 1):
        states.append((F @ states[-1]).at[:, d + t * k : d + (t + 1) * k].add(scales[1] * shocks))
    states = jnp.stack(states)
    series = jnp.where(seen[:, None], (H @ states)[:, 0], 0)
    series = series.at[:, -STEPS:].add(jnp.diag(jnp.where(seen, scales[2] * noise, 1)))
    basis, upper = jnp.linalg.qr(series.T)
    white = jnp.linalg.solve(upper.T, jnp.where(seen, ys[:, 0], 0))
    evidence = -(white @ white + seen.sum() * np.log(2 * np.pi)) / 2
    evidence -= jnp.log(jnp.abs(jnp.diag(upper))).sum()
    rest = states - states @ basis @ basis.T
    return evidence, (states @ basis @ white, jnp.linalg.norm(rest, axis=2), series @ series.T)


def draw(model, rng):
    """The arguments of `_dense`, in float32."""
    root, F, shocks, H, noise = MODELS[model](rng)
    x, ys = rng.normal(size=len(F)), []
    for _ in range(STEPS):
        ys.append(H @ x + noise * rng.normal())
        x = F @ x + shocks @ rng.normal(size=shocks.shape[1])
    ys = np.where(rng.random((STEPS, 1)) < rng.choice([0, 0.1, 0.3]), np.nan, ys)
    return in_dtype("float32", (np.ones(3), root, F, shocks, H, noise, ys))


def exact(*arrays):
    return in_dtype(float, _dense_with_gradient(*in_dtype(float, arrays)))


def errors(model, state, smooth, draws):
    def evidence(scales, root, F, shocks, H, noise, ys):
        root, shocks, noise = scales[0] * root, scales[1] * shocks, scales[2] * noise
        cov = tg.Cholesky(root) if state == "Cholesky" else tg.Semidefinite(root @ root.T)
        Q, R = tg.Semidefinite(shocks @ shocks.T), tg.ScaledIdentity(noise**2, 1)
        p, total = run_filter(tg.MvNormal(0, cov), F, Q, H, None if model in EXACT else R, ys)
        return total, (p, Q)

    @jax.jit
    def run(*arrays):
        (total, (p, Q)), gradient = jax.value_and_grad(evidence, has_aux=True)(*arrays)
        p = run_smoother(p, arrays[2], Q) if smooth else p[-1:]
        return total, gradient, p.mean, p.variance()

    def one(rng):
        arrays = draw(model, rng)
        (total, (means, deviations, series)), gradient = exact(*arrays)
        found, kappa = in_dtype(float, run(*arrays)), condition_number(series)
        if state == "Semidefinite" and kappa > MAY_REFUSE_FROM and np.isnan(found[0]):
            # No float32 matrix can hold a variance of 1 / u beside one of 1, so those do not count.
            return (0, 0) if U * np.max(arrays[1]) ** 2 > 1 else REFUSED
        steps, size = slice(-1) if smooth else slice(-1, None), STEPS + abs(total)
        means, variances = means[steps], deviations[steps] ** 2
        unit = np.max(variances) + np.sum(arrays[3] ** 2)
        in_value = [
            abs(found[0] - total) / size,
            np.max(np.abs(found[2] - means)) / (np.max(np.abs(means)) + unit**0.5),
            np.max(np.abs(found[3] - variances)) / unit,
        ]
        kappa = min(kappa**0.5 if state == "Cholesky" else kappa, WORST_CONDITION)
        return np.max(in_value) / kappa / U, norm(found[1] - gradient) / size / kappa / U

    return worst_of(map(one, islice(generators(model, state), draws)))


_dense_with_gradient = jax.jit(jax.value_and_grad(_dense, has_aux=True))

ROWS = {
    f"{'smoother' if smooth else 'filter'} for {model}, from a {state}": partial(
        errors, model, state, smooth
    )
    for model in MODELS
    for state in ["Semidefinite"] + ["Cholesky"] * (model not in EXACT)
    # Any other singular state is beyond a smoother that is built on `reverse`, which refuses it.
    for smooth in [state == "Cholesky" or model == "an autoregression"]
}
