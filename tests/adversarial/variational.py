"""`variational` and Fisher gradients in float32, against dense algebra in float64.

A search is drawn as in `searches.py`, and κ is as there, times the posterior's. F has the square of
the covariance's κ, and a Fisher gradient is judged by the residual of F x = g in balanced units.
"""

from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np

import tangents as tg
from tangents.optim import fisher_gradient
from tests.adversarial.measure import (
    U,
    condition_number,
    flat,
    generators,
    in_dtype,
    norm,
    worst_of,
)
from tests.adversarial.searches import DESIGN, PRIORS, TERMS
from tests.distributions.test_variational import by_quadrature, dense_optimum
from tests.optim.test_fisher import information
from tests.zoo import Maker, twin


def search_errors(terms, prior, draws):
    H = np.eye(4) if prior == "diagonal" else DESIGN

    @jax.jit
    @partial(jax.value_and_grad, argnums=(0, 1), has_aux=True)
    def run(mean, variances, weights, y, origin, unit):
        cov, H = PRIORS[prior](variances * unit**2)
        q, bound = tg.MvNormal((mean + origin) * unit, cov).variational(
            H, lambda eta: weights * TERMS[terms](eta / unit - origin, y)
        )
        return bound, (q.mean / unit - origin, q.variance() / unit**2)

    @jax.jit
    @partial(jax.value_and_grad, argnums=(0, 1), has_aux=True)
    def exact(mean, variances, weights, y, x, spread):
        def log_prior(z):
            return jax.scipy.stats.norm.logpdf(z, mean, variances**0.5).sum()

        def f(eta):
            return weights * TERMS[terms](eta, y)

        x, cov, bound = dense_optimum(log_prior, H, 0, f, x, jnp.diag(spread), 4)
        size = jnp.sum(weights + jnp.abs(by_quadrature(f, H @ x, H @ jnp.diag(cov)))) + abs(bound)
        return bound, (x, jnp.diag(cov), size)

    def one(rng):
        mean, variances = (
            np.round(rng.normal(size=4) * rng.choice([1, 3])),
            10.0 ** rng.integers(-2, 1, 4),
        )
        weights = np.repeat(10.0 ** rng.choice([0, 1, 3, 6], 4), len(H) // 4)
        y = rng.choice([0.007, 0.3, 0.5, 0.9], len(H))
        origin, unit = rng.choice([0, 0, 100]), 2.0 ** rng.choice([0, -14, 14])
        model = in_dtype("float32", (mean, variances, weights, y))
        (bound, (x, spread)), found = in_dtype(
            float, run(*model, *in_dtype("float32", (origin, unit)))
        )
        (value, (best, posterior, size)), gradient = in_dtype(
            float, exact(*in_dtype(float, model), x, spread)
        )
        kappa = 1 + origin + np.max(np.abs([mean, best, (weights @ H) * posterior]))
        in_value = [
            abs(bound - value) / size,
            np.max(np.abs(x - best)),
            np.max(np.abs(spread / posterior - 1)),
        ]
        units = np.stack([variances**0.5, variances])
        in_gradient = norm(np.subtract(found, gradient) * units) / (4 + norm(gradient * units))
        return np.max(in_value) / kappa / U, in_gradient / kappa / U

    return worst_of(map(one, islice(generators(terms, prior), draws)))


def fisher_errors(name, draws):
    def one(rng):
        cov = tg.scale(Maker(rng.integers(2**31))(name, 6), 4.0 ** rng.choice([-14, 0, 14]))
        q = in_dtype("float32", tg.MvNormal(0, cov))
        F = np.asarray(information(in_dtype(float, q)))
        scales = np.where(np.diag(F) > 0, np.diag(F), np.inf) ** -0.5
        point, unravel = jax.flatten_util.ravel_pytree(q)
        g = (F @ (scales * rng.normal(size=point.size))).astype("float32")
        residual = F @ flat(fisher_gradient(q, unravel(g))) - g
        kappa = condition_number(np.asarray(twin(in_dtype(float, q.cov)))) ** 2
        return norm(scales * residual) / norm(scales * g) / kappa / U, 0

    return worst_of(map(one, islice(generators(name), draws)))


ROWS = {
    f"best Gaussian for {terms} terms and a {prior} model": partial(search_errors, terms, prior)
    for terms in ("binomial", "Poisson")
    for prior in PRIORS
} | {
    f"Fisher gradient of {name}": partial(fisher_errors, name)
    for name in ("cholesky", "low_rank", "kronecker", "banded", "inverse_chain", "inverse_sparse")
}
