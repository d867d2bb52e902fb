"""Improper and restricted models in float32, against dense algebra on the subspace in float64.

κ is the larger of the prior's and the posterior's, each where it is proper.
"""

from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse as sp

import tangents as tg
from tests.adversarial.measure import U, generators, in_dtype, norm, worst_of
from tests.distributions.test_any_likelihood import by_newton

N, ROWS_OF_H = 12, 30
STEPS = np.diff(np.eye(N - 1), axis=0)
WALK = STEPS.T @ STEPS
DESIGN = np.column_stack([np.ones(ROWS_OF_H), np.eye(N - 1)[np.arange(ROWS_OF_H) % (N - 2)]])
SUM = np.append(0, np.ones(N - 1))[None]


def _prior(effects, tau):
    if effects == "independent":
        return tg.MvNormal(0, tg.BlockDiagonal([tg.Flat(1), tg.ScaledIdentity(1 / tau, N - 1)]))
    walk = tg.SparseSymmetric.from_matrix(WALK.astype("float32"))
    field = tg.inv(tg.Intrinsic(tau * walk, np.ones(N - 1, "float32")))
    return tg.MvNormal(0, tg.BlockDiagonal([tg.Flat(1), field])).restrict(SUM.astype("float32"))


def _terms(likelihood, y, scale, eta):
    z = (y - eta) / scale
    normal = -(z * z + np.log(2 * np.pi).item()) / 2
    return (normal if likelihood == "normal" else -2.5 * jnp.log1p(z * z / 4)) - jnp.log(scale)


def errors(effects, design, likelihood, draws):
    H = (sp.csr_array if design == "sparse" else np.asarray)(DESIGN.astype("float32"))
    B = np.eye(N) if effects == "independent" else scipy.linalg.null_space(SUM)
    unit = B.T @ scipy.linalg.block_diag(0, np.eye(N - 1) if effects == "independent" else WALK) @ B
    spectrum = np.linalg.eigvalsh(unit)[1:]

    def ours(logs, y, origin):
        tau, scale = jnp.exp(logs)
        if likelihood == "normal":
            noise = tg.ScaledIdentity(scale**2, ROWS_OF_H)
            posterior, evidence = _prior(effects, tau).update(H, y, noise)
        else:
            terms, start = (
                partial(_terms, likelihood, y, scale),
                origin * jnp.eye(N, dtype=y.dtype)[0],
            )
            posterior, evidence = _prior(effects, tau).laplace(H, terms, start=start)
        return evidence, (posterior.mean, posterior.variance())

    def theirs(logs, y, start):
        tau, scale = jnp.exp(logs)

        def log_joint(z):
            of_prior = jnp.sum(jnp.log(tau * spectrum / (2 * np.pi))) - tau * z @ unit @ z
            return of_prior / 2 + _terms(likelihood, y, scale, DESIGN @ B @ z).sum()

        z, cov, evidence = by_newton(log_joint, B.T @ start)
        return evidence, (B @ z, jnp.diag(B @ cov @ B.T), cov)

    run, exact = (jax.jit(jax.value_and_grad(f, has_aux=True)) for f in (ours, theirs))

    def one(rng):
        scale, origin = 10.0 ** rng.choice([-6, 0, 6]), rng.choice([0, 30])
        y = scale * (origin + rng.normal(size=ROWS_OF_H) + 8 * (rng.random(ROWS_OF_H) < 0.05))
        tau = 10.0 ** rng.choice([-1, 0, 2]) / scale**2
        logs, y, origin = in_dtype("float32", (np.log([tau, scale]), y, origin * scale))
        (value, (mean, variances)), gradient = in_dtype(float, run(logs, y, origin))
        (total, expected), slope = in_dtype(float, exact(*in_dtype(float, (logs, y, mean))))
        deviations = np.sqrt(np.diag(expected[2]))
        kappa = max(
            np.linalg.cond(expected[2] / np.outer(deviations, deviations)),
            spectrum[-1] / spectrum[0],
        )
        # The data are rounded relative to their origin, and the evidence feels that in every term.
        reach = 1 + origin / scale
        size = ROWS_OF_H * reach + abs(total)
        in_value = [
            abs(value - total) / size,
            norm(mean - expected[0]) / (norm(expected[0]) + scale),
            norm(variances - expected[1]) / norm(expected[1]) / reach,
        ]
        return np.max(in_value) / kappa / U, norm(gradient - slope) / size / kappa / U

    return worst_of(map(one, islice(generators(effects, design, likelihood), draws)))


ROWS = {
    f"flat intercept, {effects} effects, {design} design, {likelihood} terms": partial(
        errors, effects, design, likelihood
    )
    for effects in ("independent", "restricted walk")
    for design in ("sparse", "dense")
    for likelihood in ("normal", "Student")
}
