"""Sums over many rows in float32, against closed forms in float64.

Rows that are alike are the worst case, because each addition then rounds the same way. A stretch of
a few thousand terms may still be added in turn, which κ allows for. A longer one fails.
"""

from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO

import tangents as tg
from tests.adversarial.measure import (
    U,
    condition_number,
    flat,
    generators,
    in_dtype,
    norm,
    worst_of,
)

STRETCH = 128  # the factor on κ
DESIGNS = {
    "dense": lambda H: H.toarray(),
    "sparse": tg.SparseMatrix.from_matrix,
    "BCOO": BCOO.from_scipy_sparse,
}
PRIORS = {
    "diagonal": lambda v: tg.ScaledIdentity(v, 2),
    "Cholesky": lambda v: tg.Cholesky(jnp.sqrt(v) * jnp.eye(2, dtype=v.dtype)),
    "LowRank": lambda v: tg.LowRank(jnp.sqrt(v) * jnp.eye(2, dtype=v.dtype)),
}


def _evidence(variance, noise, mean, gram, moments, squares, rows):
    """Of a regression, from HᵀH, Hᵀy and yᵀy. Also the posterior's mean and covariance."""
    precision = jnp.eye(2) / variance + gram / noise
    surprise = (moments - gram @ mean) / noise
    shift = jnp.linalg.solve(precision, surprise)
    fit = (squares - 2 * mean @ moments + mean @ gram @ mean) / noise - shift @ surprise
    volume = jnp.linalg.slogdet(variance * precision)[1] + rows * jnp.log(2 * np.pi * noise)
    return -(fit + volume) / 2, (mean + shift, jnp.linalg.inv(precision))


def regression_errors(rows, design, prior, draws):
    """Each row sees one of two coordinates."""
    places = np.arange(rows), np.arange(rows) % 2

    @jax.jit
    @partial(jax.value_and_grad, argnums=(0, 1, 2), has_aux=True)
    def run(variance, noise, mean, H, y):
        p = tg.MvNormal(mean, PRIORS[prior](variance))
        q, evidence = p.update(H, y, tg.ScaledIdentity(noise, rows))
        return evidence, (q.mean, tg.to_dense(q.cov))

    def one(rng):
        scatter = rng.choice([0, 1])
        entries = rng.choice([1, 0.7]) + scatter * rng.normal(size=rows) / 8
        H = scipy.sparse.csr_array((entries.astype("float32"), places), (rows, 2))
        y = (H @ rng.uniform(2, 8, 2) + scatter * rng.normal(size=rows)).astype("float32")
        model = in_dtype("float32", (rng.uniform(0.5, 2), rng.choice([10, 3]), rng.normal(size=2)))
        h, z = H.astype(float), y.astype(float)
        sums = (h.T @ h).toarray(), h.T @ z, z @ z, rows
        oracle = jax.value_and_grad(_evidence, (0, 1, 2), has_aux=True)
        (value, (mean, cov)), gradient = in_dtype(float, oracle(*in_dtype(float, model), *sums))
        (evidence, found), slopes = in_dtype(float, run(*model, DESIGNS[design](H), y))
        in_value = [
            abs(evidence - value) / (rows + abs(value)),
            norm(found[0] - mean) / norm(mean),
            norm(found[1] - cov) / norm(cov),
        ]
        kappa = STRETCH * condition_number(cov)
        in_gradient = norm(flat(slopes) - flat(gradient)) / (rows + norm(flat(gradient)))
        return np.max(in_value) / kappa / U, in_gradient / kappa / U

    return worst_of(map(one, islice(generators(rows, design, prior), max(2, draws // 8))))


def low_rank_errors(rows, draws):
    """The density of d I + c² 1 1ᵀ, whose eigenvalues are d and d + n c², and its variances."""

    def ours(c, d, x):
        ones = jnp.ones(rows, x.dtype)
        A = tg.LowRankPlusDiagonal(c * ones[:, None], d * ones)
        return tg.MvNormal(0, A).log_prob(x), tg.logdet(A) - rows * jnp.log(d)

    def exact(c, d, x):
        top, along = d + rows * c * c, jnp.sum(x) ** 2 / rows
        squares = (x @ x - along) / d + along / top
        return -(squares + rows * jnp.log(2 * np.pi * d) + jnp.log(top / d)) / 2, jnp.log(top / d)

    run, oracle = (jax.jit(jax.value_and_grad(f, (0, 1), has_aux=True)) for f in (ours, exact))

    def one(rng):
        x = rng.uniform(0.5, 2) + rng.choice([0, 1]) * rng.normal(size=rows)
        model = in_dtype("float32", (rng.uniform(1, 2) / rows**0.5, 1, x))
        found, expected = flat(run(*model)), flat(oracle(*in_dtype(float, model)))
        sizes = np.abs(expected) + np.array([rows, 1, rows**1.5, rows])
        error = np.abs(found - expected) / sizes / STRETCH / U
        return np.max(error[:2]), np.max(error[2:])

    return worst_of(map(one, islice(generators(rows), max(2, draws // 8))))


ROWS = {
    f"tall regression on {rows:,} rows, with a {design} design and a {prior} prior": partial(
        regression_errors, rows, design, prior
    )
    for rows in (4000, 10**6)
    for design in DESIGNS
    for prior in PRIORS
} | {f"tall low-rank density on {n:,} rows": partial(low_rank_errors, n) for n in (4000, 10**6)}
