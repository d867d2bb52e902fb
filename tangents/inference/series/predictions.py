"""Each observation of a series, given those at earlier times."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.inference.series.passes import Problem
from tangents.kernels.arrays import at_least, epsilon, matmul, nan_unless, with_value
from tangents.kernels.singularity import rounding_of_root
from tangents.matrices.series.kernels import regression, square_root
from tangents.matrices.series.kernels.kalman import as_first_column
from tangents.matrices.series.kernels.loops import over, prepended


def one_step(model: Any, ys: Array, seen: Array, starts_hidden: bool) -> tuple[Any, Array]:
    """The means and the variances, and then the faults.

    A prediction is formed as a function of the start's unknowns, before those are fitted. So it is
    finite where it does not read a flat direction, even if each state that it reads is flat.
    """
    problem, T = Problem.of(model, ys, seen, starts_hidden), len(ys)
    (chain, series), rows = problem[:2], problem.chain.steps.rows
    states, is_clear = square_root.states(chain, series, smooths=False)
    F, Q, drift = over((chain.steps.transition, chain.steps.noise, series.drift), T - 1)
    H, before = over(rows.readout, T), states.means[:-1]
    ahead = matmul(F, before) + as_first_column(drift, before.shape[-1])
    moved = matmul(H, prepended(series.start, ahead))
    sizes = matmul(
        jnp.abs(H), prepended(jnp.abs(series.start), matmul(jnp.abs(F), jnp.abs(before)))
    )
    covs = prepended(chain.start, matmul(matmul(F, states.covs[:-1]), F.mT) + Q)

    # With an empty time in front, the fit at t is that to the data before t.
    innovations, rounding = (
        prepended(jnp.zeros_like(x[0]), x) for x in (states.innovations, problem.rounding(states))
    )
    fit = regression.running_fit(innovations, problem.start.precisions, rounding)

    def along(directions: Array, share: float) -> tuple[Array, Array]:
        """How far each prediction moves in these directions, and whether that is not rounding."""
        found = matmul(moved[..., 1:], directions[:-1])
        return found, jnp.abs(found) > share * matmul(sizes[..., 1:], jnp.abs(directions[:-1]))

    spread, is_real = along(fit.root, rounding_of_root(ys, len(chain.start)))
    spread = jnp.where(is_real, spread, with_value(0.0, spread))
    is_flat = jnp.any(along(fit.flat, epsilon(ys) ** 0.7)[1], axis=2)
    # A time that fixes a direction has read it, however faintly.
    fixes = jnp.diff(jnp.sum(jnp.any(fit.flat != 0, axis=1), axis=1)) < 0
    is_flat |= seen & (fixes & ~jnp.any(is_flat & seen, axis=1))[:, None]

    means = moved[..., 0] + matmul(moved[..., 1:], fit.mean[:-1])[..., 0] + problem.offset
    variances = at_least(0.0, jnp.sum(matmul(H, covs) * H, axis=2)) + rows.variances
    variances = jnp.where(is_flat, jnp.inf, variances + jnp.sum(spread * spread, axis=2))
    faults = problem.with_reach(prepended(~is_clear, fit.faults))
    valid = problem.valid & ~jnp.any(faults) & ~problem.is_infinite
    return (nan_unless(valid, means), nan_unless(valid, variances)), faults
