"""A start that may be vague or flat, as a well-scaled one plus unknowns.

A filter in covariance form subtracts what it learns from what it did not know, so a vague start
would leave only rounding. Instead the start is written as μ + e + B z. The part e has about the
variance that the data leave, and goes through the filter. The columns of B go through it
beside the mean, and `regression.py` then finds z. A flat direction is an entry of z with precision
zero, since a flat prior plus any finite variance is the same flat prior.

How the start is divided changes the rounding and nothing else. So the division is made in powers of
two, and has no derivative.
"""

from math import log, pi
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import (
    argmax,
    diagonal,
    diagonal_matrix,
    matmul,
    varying_like,
    with_value,
)
from tangents.kernels.singularity import least_nonzero_eigenvalue
from tangents.kernels.units import log_of_power, unit_of_deviation
from tangents.kernels.xla.exponents import power_of_two
from tangents.kernels.xla.kernel import Kernel
from tangents.matrices.series.kernels.kalman import Rows, Steps

# The scales of a model that varies in time are taken from this many of its transitions.
SAMPLED_STEPS = 8


class Start(NamedTuple):
    cov: Array  # of e
    columns: Array  # B
    precisions: Array  # of z
    log_constants: Array  # of the density of each entry of z, times √(2π)


def _portable_sharpness(F: Array, Q: Array, *arrays: Array) -> list[Array]:
    """For each coordinate, about 1 over the deviation with which the data fix it.

    A longer stretch of data says more, until the state's own noise has hidden where it began. So
    this takes the best of the stretches whose lengths are powers of two.
    """
    rows = Rows(*arrays)
    (readout, variances), seen = rows.inert(), rows.seen.astype(F.dtype)
    shares = jnp.mean(seen, axis=0)
    # Each row is taken at its average over the times at which it is seen.
    squares, variances = (
        jnp.mean(x, axis=0) / jnp.where(shares > 0, shares, 1)[:, None]
        for x in (readout * readout, (seen * variances)[..., None])
    )

    def double(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        power, noise, information, last, best = state
        spread = variances + jnp.sum(
            squares * jnp.mean(diagonal(noise), axis=0)[None], 1, keepdims=True
        )
        weights = jnp.sum(jnp.where(spread > 0, shares[:, None] * squares / spread, 0), axis=0)
        # What was gathered at the last length's weights is scaled to these.
        kept = jnp.max(jnp.where(last > 0, weights / last, 0))
        information = kept * information + diagonal_matrix(jnp.where(last > 0, 0, weights))[None]
        information += matmul(matmul(power.mT, information), power)
        found = jnp.mean(diagonal(information), axis=0)
        best = jnp.where(found < jnp.finfo(F.dtype).max ** 0.9, jnp.maximum(best, found), best)
        noise += matmul(matmul(power, noise), power.mT)
        return matmul(power, power), noise, information, weights, best

    zero = jnp.zeros_like(F)
    start = F, jnp.mean(Q, axis=0)[None] + zero, zero, zero[0, 0], zero[0, 0]
    return [jnp.sqrt(lax.fori_loop(0, max(1, (len(seen) - 1).bit_length()), double, start)[-1])]


_sharpness = Kernel("series_sharpness", "Fdd,Qdd,Hmd,Rm,tm->d", _portable_sharpness)


def is_reached(steps: Steps, flat: np.ndarray) -> Array:
    """Whether every flat coordinate reaches an observation, by more than the rounding of F.

    A rotation by π that is built from its sine has off-diagonal entries of about u. A change of
    units could make one of the two so small, but not both.
    """
    if not flat.any():
        return jnp.array(True)
    F = jnp.abs(lax.stop_gradient(steps.transition))
    own = jnp.maximum(diagonal(F)[:, :, None], diagonal(F)[:, None])
    is_faint = (F > 0) & (least_nonzero_eigenvalue(F) * own >= F)
    links = jnp.any((F > 0) & ~(is_faint & is_faint.mT), axis=0)
    start = jnp.any(steps.rows.inert()[0] != 0, axis=(0, 1)) | jnp.zeros_like(links[0])
    found = lax.fori_loop(
        0, len(links), lambda _, x: x | jnp.any(x[:, None] & links, axis=0), start
    )
    return jnp.all(found[np.flatnonzero(flat)])


def _vague_columns(cov: Array, sharpness: Array, most: int) -> tuple[Array, Array]:
    """L and C with `cov` = L Lᵀ + C: Cholesky's method, which stops when nothing vague is left."""
    places, floors = (
        jnp.arange(len(cov), dtype=jnp.int32),
        least_nonzero_eigenvalue(cov) * diagonal(cov),
    )

    def eliminate(rest: Array, _: None) -> tuple[Array, Array]:
        scores = sharpness * jnp.sqrt(jnp.abs(diagonal(lax.stop_gradient(rest))))
        is_pivot = (places == argmax(scores)) & (scores > 2)
        row = jnp.sum(jnp.where(is_pivot[:, None], rest, 0), axis=0)
        column = row / jnp.sqrt(
            jnp.sum(jnp.where(is_pivot, row, 0))
            + jnp.where(jnp.any(is_pivot), 0, 1).astype(cov.dtype)
        )
        rest = jnp.where(
            is_pivot[:, None] | is_pivot[None], 0, rest - column[:, None] * column[None]
        )
        # A coordinate that follows from the vague ones is left with their rounding.
        is_rounding = diagonal(rest) <= floors
        return jnp.where(
            is_rounding[:, None] | is_rounding[None], with_value(0.0, rest), rest
        ), column

    rest, columns = lax.scan(eliminate, varying_like(cov, sharpness), length=most)
    return columns.T, rest


def divided(finite: Array, is_root: bool, flat: np.ndarray, steps: Steps) -> Start:
    """The start with this covariance or root, which is also flat where the mask `flat` says.

    Both are for its leading coordinates. The others start at zero.
    """
    sampled = [x[:: -(-len(x) // SAMPLED_STEPS)] for x in steps[:2]]
    (sharpness,) = _sharpness(*lax.stop_gradient((*sampled, *steps.rows)))
    count = int(np.sum(~flat))
    root, rest = finite, jnp.zeros_like(finite, shape=(len(finite),) * 2)
    if not is_root:
        root, rest = _vague_columns(finite, sharpness[: len(finite)], count)
    extra, flat = len(sharpness) - len(finite), np.flatnonzero(flat)
    root, rest = jnp.pad(root, [(0, extra), (0, 0)]), jnp.pad(rest, (0, extra))
    dtype = root.dtype
    sizes = jnp.max(jnp.abs(root) * sharpness[:, None], axis=0)
    unit = jnp.maximum(unit_of_deviation(sizes), 0)
    # With c = 4 ** −unit, a share c of each column's variance stays in e, and 1 − c goes to z.
    shrink = power_of_two(-unit, dtype)
    own, is_vague = root * shrink[None], unit > 0
    left = jnp.where(is_vague, 1 - shrink * shrink, 1)
    flat_unit = jnp.where(sharpness[flat] > 0, -unit_of_deviation(sharpness[flat]), 0)
    of_flat = np.eye(len(root), dtype=dtype)[:, flat] * power_of_two(flat_unit, dtype)[None]
    both = jnp.hstack([of_flat, own])
    return Start(
        matmul(both, both.T) + rest,
        jnp.hstack([of_flat, jnp.where(is_vague[None], own, 0)]),
        jnp.pad(shrink * shrink / left, (len(flat), 0)),
        jnp.hstack(
            [
                log_of_power(flat_unit, dtype) + log(2 * pi) / 2,
                log_of_power(-unit, dtype) - jnp.log(left) / 2,
            ]
        ),
    )
