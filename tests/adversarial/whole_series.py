"""A `StateSpace` and a Gaussian process in float32, against the dense Gaussian of all their steps.

A `StateSpace` keeps a vague start apart, so its κ is that of the series from a start of size 1.
"""

from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np

import tangents as tg
from tangents.processes import Matern, Oscillator
from tests.adversarial import series
from tests.adversarial.measure import (
    WORST_CONDITION,
    U,
    condition_number,
    generators,
    in_dtype,
    norm,
    worst_of,
)
from tests.series.test_processes import gram


def model_errors(name, draws):
    def build(scales, root, F, shocks, H, noise):
        R = None if name in series.EXACT else tg.ScaledIdentity((scales[2] * noise) ** 2, 1)
        start = tg.MvNormal(0, tg.Semidefinite(scales[0] ** 2 * root @ root.T))
        return tg.StateSpace(start, F, tg.LowRank(scales[1] * shocks), H, R)

    @jax.jit
    def run(scales, *arrays):
        *arrays, ys = arrays
        seen = ~jnp.isnan(ys)
        total, gradient = jax.value_and_grad(
            lambda s: build(s, *arrays).log_prob(ys, observed=seen)
        )(scales)
        model = build(scales, *arrays)
        path, (states, terms) = model.smooth(ys, observed=seen), model.filter(ys, observed=seen)
        means = jnp.vstack([path.marginals.mean, states.mean[-1:]])
        variances = jnp.vstack([path.marginals.variance(), states.variance()[-1:]])
        return jnp.stack([total, path.log_evidence, terms.sum()]), gradient, means, variances

    def one(rng):
        arrays = series.draw(name, rng)
        (total, (means, deviations, _)), gradient = series.exact(*arrays)
        tamed = (
            arrays[1] / max(1, np.abs(arrays[1]).max()) if name not in series.EXACT else arrays[1]
        )
        kappa = min(
            condition_number(series.exact(arrays[0], tamed, *arrays[2:])[0][1][2]), WORST_CONDITION
        )
        found, size = in_dtype(float, run(*arrays)), series.STEPS + abs(total)
        means, variances = (np.vstack([x, x[-1:]]) for x in (means, deviations**2))
        unit = np.max(variances) + np.sum(arrays[3] ** 2)
        in_value = [
            np.max(np.abs(found[0] - total)) / size,
            np.max(np.abs(found[2] - means)) / (np.max(np.abs(means)) + unit**0.5),
            np.max(np.abs(found[3] - variances)) / unit,
        ]
        return np.max(in_value) / kappa / U, norm(found[1] - gradient) / size / kappa / U

    return worst_of(map(one, islice(generators(name), draws)))


# Each makes a kernel from its variance, its length and its quality.
KERNELS = {
    "Matérn 1/2": lambda v, length, _: Matern(0.5, v, length),
    "Matérn 5/2": lambda v, length, _: Matern(2.5, v, length),
    "an oscillator": lambda v, length, q: Oscillator(v, 1 / length, q),
    "a sum and a product": lambda v, length, q: (
        Matern(1.5, 1 + 0 * v, 9 * length) * Oscillator(v, 1 / length, q)
        + Matern(0.5, v / 9, length)
    ),
}
TIMES = 40


def process_errors(name, draws):
    def ours(x, times, y):
        kernel, noise = KERNELS[name](*x[:3]), tg.ScaledIdentity(x[3], TIMES)
        posterior, evidence = tg.MvNormal(0, kernel.covariance(times)).update(None, y, noise)
        means, variances = kernel.predict(times, y, noise, times)
        return evidence, (
            jnp.stack([means, posterior.mean]),
            jnp.stack([variances, posterior.variance()]),
        )

    def theirs(x, times, y):
        K = gram(KERNELS[name](*x[:3]), times, times)
        S = K + x[3] * np.eye(TIMES)
        share = jnp.linalg.solve(S, K)
        return jax.scipy.stats.multivariate_normal.logpdf(y, 0 * y, S), (
            y @ share,
            x[3] * jnp.diag(share),
            S,
        )

    run, exact = (jax.jit(jax.value_and_grad(f, has_aux=True)) for f in (ours, theirs))

    def one(rng):
        times = np.cumsum(rng.choice([0, 1e-5, 0.03, 0.3, 1], TIMES) * rng.uniform(0.5, 1, TIMES))
        x = [
            rng.choice([0, 1, 1, 1]),
            10.0 ** rng.choice([0, 0, 1, 5]),
            rng.choice([0.1, 0.5, 0.5001, 3, 1e3]),
            10.0 ** rng.integers(-3, 1),
        ]
        arrays = in_dtype(
            "float32",
            (
                np.array(x),
                times,
                x[0] * np.sin(times / x[1] + 1) + x[3] ** 0.5 * rng.normal(size=TIMES),
            ),
        )
        (total, (means, variances, S)), gradient = in_dtype(float, exact(*in_dtype(float, arrays)))
        (value, found), slope = in_dtype(float, run(*arrays))
        size, kappa = TIMES + abs(total), condition_number(S)
        in_value = [
            abs(value - total) / size,
            np.max(np.abs(found[0] - means)) / np.max(np.abs(arrays[2])),
            np.max(np.abs(found[1] - variances)) / (np.max(variances) or 1),
        ]
        # Each gradient is taken in its parameter's own units, and a variance of 0 in the noise's.
        units = np.array([x[0] or x[3] / TIMES, *x[1:]])
        return np.max(in_value) / kappa / U, norm(units * (slope - gradient)) / size / kappa / U

    return worst_of(map(one, islice(generators(name), draws)))


ROWS = {f"StateSpace for {name}": partial(model_errors, name) for name in series.MODELS}
ROWS |= {f"process of {name}": partial(process_errors, name) for name in KERNELS}
