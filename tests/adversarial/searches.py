"""Whole searches of `laplace` in float32, against Newton's method in float64.

Each problem is drawn near the origin in units of 1, where the oracle solves it. Ours is given it
shifted and rescaled. A shift leaves η fewer digits for its own changes, so κ is the size of η, or
the distance that slopes which cancel at the mode would each move it. The terms' weights differ by
up to a million between groups.
"""

from functools import cache, partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse

import tangents as tg
from tests.adversarial.measure import U, generators, in_dtype, norm, worst_of

DESIGN = np.repeat(np.eye(4), 2, axis=0)

# Each is a function of η and of a number between 0 and 1, which stands for the data.
TERMS = {
    "binomial": lambda eta, y: y * eta - jnp.logaddexp(0, eta),
    "Poisson": lambda eta, y: 9 * y * eta - jnp.exp(eta),
    "robust": lambda eta, y: -jnp.sqrt(1 + (12 * y - 6 - eta) ** 2),
}
PRIORS = {
    "diagonal": lambda v: (tg.Diagonal(v), None),
    "dense": lambda v: (tg.Cholesky(jnp.diag(jnp.sqrt(v))), DESIGN.astype("float32")),
    "sparse": lambda v: (tg.Diagonal(v), scipy.sparse.csr_array(DESIGN.astype("float32"))),
}


@cache
def _oracle(terms, direct):
    H = np.eye(4) if direct else DESIGN

    def loss(x, mean, variances, weights, y):
        return jnp.sum((x - mean) ** 2 / variances) / 2 - weights @ TERMS[terms](H @ x, y)

    slope, curvature = jax.jit(jax.grad(loss)), jax.jit(jax.hessian(loss))

    def evidence(mean, variances, weights, y, x):
        model = mean, variances, weights, y
        x -= jnp.linalg.solve(curvature(x, *model), slope(x, *model))  # gives x its derivatives
        volume = jnp.linalg.slogdet(curvature(x, *model))[1] + jnp.log(variances).sum()
        size = weights @ (1 + jnp.abs(TERMS[terms](H @ x, y))) + jnp.abs(loss(x, *model))
        pulls = jnp.abs(jax.grad(lambda eta: weights @ TERMS[terms](eta, y))(H @ x)) @ H
        return -loss(x, *model) - volume / 2, (x, curvature(x, *model), size, pulls)

    at_mode = jax.jit(jax.value_and_grad(evidence, (0, 1), has_aux=True))

    def answer(*model):
        """The groups are independent, so each coordinate is the root of its own slope."""

        def root(i):
            return scipy.optimize.brentq(lambda x: slope(np.full(4, x), *model)[i], -500, 500)

        return at_mode(*model, np.array([root(i) for i in range(4)]))

    return answer


def errors(terms, prior, draws):
    @jax.jit
    @partial(jax.value_and_grad, argnums=(0, 1), has_aux=True)
    def run(mean, variances, weights, y, origin, unit):
        cov, H = PRIORS[prior](variances * unit**2)
        q, evidence = tg.MvNormal((mean + origin) * unit, cov).laplace(
            H, lambda eta: weights * TERMS[terms](eta / unit - origin, y)
        )
        return evidence, (q.mean / unit - origin, q.variance() / unit**2)

    def one(rng):
        count = 4 if prior == "diagonal" else 8
        mean = np.round(rng.normal(size=4) * rng.choice([1, 5, 20]))
        variances = 10.0 ** rng.integers(-1, 4, 4)
        weights = np.repeat(10.0 ** rng.choice([0, 1, 3, 6], 4), count // 4)
        y = rng.choice([0.007, 0.3, 0.5, 0.9], count)
        origin, unit = rng.choice([0, 0, 100, 3000]), 2.0 ** rng.choice([0, -14, 14])
        model = in_dtype("float32", (mean, variances, weights, y))
        (value, (mode, precision, size, pulls)), gradient = in_dtype(
            float, _oracle(terms, count == 4)(*in_dtype(float, model))
        )
        (evidence, (x, spread)), found = in_dtype(
            float, run(*model, *in_dtype("float32", (origin, unit)))
        )
        posterior = 1 / np.diag(precision)
        kappa = 1 + origin + np.max(np.abs([mean, mode, pulls * posterior]))
        in_value = [
            abs(evidence - value) / size,
            np.max(np.abs(x - mode) / np.maximum(1, posterior**0.5)),
            np.max(np.abs(spread / posterior - 1)),
        ]
        # These are the gradients in the prior's deviations, and in the logarithms of its variances.
        units = np.stack([variances**0.5, variances])
        in_gradient = norm(np.subtract(found, gradient) * units) / (4 + norm(gradient * units))
        return np.max(in_value) / kappa / U, in_gradient / kappa / U

    return worst_of(map(one, islice(generators(terms, prior), draws)))


ROWS = {
    f"search with {terms} terms and a {prior} model": partial(errors, terms, prior)
    for terms in TERMS
    for prior in PRIORS
}
