"""Uncentred regressors, strong likelihoods and mixed units, against NumPy in float64."""

from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp

import tangents as tg
from tangents.processes import Matern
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
from tests.zoo import band_of

N, COUNT = tg.MvNormal, 60


def regression_errors(call, draws):
    """κ is that of the design, with its columns scaled to 1."""

    @jax.enable_x64(False)
    @jax.jit
    @partial(jax.value_and_grad, has_aux=True)
    def run(r, X, y):
        if call == "update":
            q, evidence = N(0, tg.Flat(2)).update(X, y, tg.ScaledIdentity(r, COUNT))
            return evidence, (q.mean, q.variance())
        noise = tg.ScaledIdentity(r, 1)
        rows = X[:, None]
        model = tg.StateSpace(
            N(0, tg.Flat(2)), jnp.eye(2, dtype=X.dtype), None, rows, noise, varying="observation"
        )
        if call == "filter":
            states, terms = model.filter(y)
            return terms.sum(), (states.mean[-1], states.variance()[-1])
        path = model.smooth(y)
        return path.log_evidence, (path.marginals.mean[0], path.marginals.variance()[0])

    def one(rng):
        x = rng.choice([0, 30, 2000]) + np.arange(COUNT) / rng.choice([1, 12])
        design = np.column_stack([np.ones(COUNT), x * 10.0 ** rng.choice([-6, 0, 6])])
        arrays = in_dtype(
            "float32", (rng.uniform(0.3, 3), design, rng.normal(size=COUNT) + x - x[0])
        )
        (value, (mean, variances)), slope = in_dtype(float, run(*arrays))
        r, X, y = in_dtype(float, arrays)
        sizes = norm(X, axis=0)
        basis, upper = np.linalg.qr(X / sizes)
        inverse, squares = np.linalg.inv(upper), norm(y - basis @ (y @ basis)) ** 2
        total = -(squares / r + (COUNT - 2) * np.log(2 * np.pi * r)) / 2
        total -= np.log(np.abs(np.diag(upper)) * sizes).sum()
        size, best = COUNT + abs(total) + norm(y) * squares**0.5 / r, inverse @ (y @ basis)
        in_value = [
            abs(value - total) / size,
            norm(mean * sizes - best) / (norm(best) + norm(y)),
            norm(variances * sizes**2 / (r * np.sum(inverse**2, axis=1)) - 1),
        ]
        kappa = np.linalg.cond(upper)
        if np.isnan(value) and kappa**2 > WORST_CONDITION:
            return REFUSED
        in_gradient = abs(slope * r - (squares / r - (COUNT - 2)) / 2) / size
        return max(in_value) / kappa / U, in_gradient / kappa / U

    return worst_of(map(one, islice(generators(call), draws)))


TIMES = np.arange(12.0)
GRAM = np.exp(-np.abs(np.subtract.outer(TIMES, TIMES)) / 2)
PRECISION = np.linalg.inv(GRAM).round(12)
PRIORS = {
    "series": lambda v: Matern(0.5, v, 2 + 0 * v).covariance(TIMES.astype("float32")),
    "dense": lambda v: v * GRAM.astype("float32"),
    "banded": lambda v: tg.inv(band_of(PRECISION.astype("float32") / v)),
    "sparse": lambda v: tg.inv(
        1 / v * tg.SparseSymmetric.from_matrix(sp.csr_array(PRECISION.astype("float32")))
    ),
}


def count_errors(prior, draws):
    """Poisson terms, with counts of up to 10⁷. κ is the prior's, times the size of η."""

    def terms(y, eta):
        return y * (eta - jnp.log(y)) - y * jnp.expm1(eta - jnp.log(y))

    @jax.enable_x64(False)
    @jax.jit
    @partial(jax.value_and_grad, has_aux=True)
    def run(v, y):
        q, evidence = N(0, PRIORS[prior](v)).laplace(None, partial(terms, y))
        return evidence, (q.mean, q.variance())

    def exact(v, y):
        x = np.log(y)
        for _ in range(50):
            curvature = PRECISION / v + np.diag(np.exp(x))
            x = x + np.linalg.solve(curvature, y - np.exp(x) - PRECISION @ x / v)
        volume = np.linalg.slogdet(curvature @ GRAM * v)[1]
        total = np.sum(terms(y, x)) - (x @ PRECISION @ x / v + volume) / 2
        return float(total), x, np.diag(np.linalg.inv(curvature))

    def one(rng):
        strengths = 10.0 ** rng.choice([0, 2, 5, 7], rng.choice([1, len(TIMES)]))
        y = np.ceil(strengths * np.exp(np.sin(TIMES + rng.normal()) - 1))
        arrays = in_dtype("float32", (10.0 ** rng.choice([0, 1, 3]), y))
        (value, (mean, variances)), slope = in_dtype(float, run(*arrays))
        v, y = in_dtype(float, arrays)
        total, mode, spread = exact(v, y)
        in_log = (exact(v * 1.0001, y)[0] - exact(v * 0.9999, y)[0]) / 2e-4
        size, kappa = len(y) + abs(total), condition_number(GRAM) + np.abs(mode).max()
        in_value = [
            abs(value - total) / size,
            np.abs(mean - mode).max(),
            np.abs(variances / spread - 1).max(),
        ]
        return max(in_value) / kappa / U, abs(v * slope - in_log) / size / kappa / U

    return worst_of(map(one, islice(generators(prior), draws)))


def restriction_errors(kind, draws):
    """Each problem is drawn in units of 1, and given in units from 2⁻²⁰ to 2²⁰."""

    @jax.enable_x64(False)
    @jax.jit
    @partial(jax.value_and_grad, has_aux=True)
    def run(S, rows, values, units):
        cov = S * units[:, None] * units[None]
        cov = {"diagonal": tg.Diagonal(jnp.diag(cov)), "dense": cov}.get(kind)
        cov = tg.inv(band_of(S / units[:, None] / units[None])) if cov is None else cov
        q = N(0, cov).restrict(rows / units[None], values)
        variances = q.variance() / units**2
        return variances.sum(), (q.mean / units, variances)

    def exact(S, rows, values):
        S = np.diag(np.diag(S)) if kind == "diagonal" else S
        S = np.linalg.inv(S) if kind == "banded" else S
        gain = np.linalg.solve(rows @ S @ rows.T, rows @ S).T
        return gain @ values, np.diag(S - gain @ rows @ S), rows @ S @ rows.T

    def one(rng):
        S = np.diag(rng.uniform(1, 2, 5)) + 0.4 * (np.eye(5, k=1) + np.eye(5, k=-1))
        units = 2.0 ** rng.choice([-20, -10, 0, 10, 20], 5)
        arrays = in_dtype("float32", (S, rng.normal(size=(2, 5)), rng.normal(size=2), units))
        (_, (mean, variances)), gradient = in_dtype(float, run(*arrays))
        if np.isnan(mean).all():
            return REFUSED
        S, rows, values, _ = in_dtype(float, arrays)
        best, spread, seen = exact(S, rows, values)
        change = np.diag(rng.normal(size=5))
        ahead, behind = (exact(S + h * change, rows, values)[1].sum() for h in (1e-6, -1e-6))
        in_gradient = abs(np.sum(gradient * change) - (ahead - behind) / 2e-6) / norm(change)
        in_value = max(norm(mean - best) / norm(best), norm(variances - spread) / norm(spread))
        kappa = condition_number(S) * condition_number(seen)
        return in_value / kappa / U, in_gradient / kappa / U

    return worst_of(map(one, islice(generators(kind), draws)))


ROWS = {
    f"uncentred regressor in {call}": partial(regression_errors, call)
    for call in ("update", "filter", "smooth")
}
ROWS |= {f"large counts under a {name} prior": partial(count_errors, name) for name in PRIORS}
ROWS |= {
    f"mixed units in a {kind} restriction": partial(restriction_errors, kind)
    for kind in ("diagonal", "dense", "banded")
}
