"""An improper or restricted covariance, as a proper one plus a correction of low rank."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import nan_unless, with_value
from tangents.kernels.singularity import least_share_left, probes
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.covariance.factor import Factor, factorise
from tangents.matrices.improper.directions import Directions
from tangents.matrices.improper.subspace import Subspace, offset_within


class Constrained(NamedTuple):
    directions: Directions
    proper: Factor  # with anchors, and with no restriction
    subspace: Subspace  # the correction, which makes the restrictions and takes out the anchors
    is_proper: Array  # whether the restrictions leave no direction flat

    @property
    def valid(self) -> Array:
        return self.proper.status.ok & self.subspace.valid

    def logdet(self) -> Array:
        """What a density on the subspace has in place of a log-determinant."""
        return self.proper.as_definite().logdet() + self.subspace.correction

    def squares(self, x: Array) -> Array:
        """xᵀ Q x for columns x within the subspace, with the improper precision Q."""
        return self.directions.squares(self.proper.as_definite().matrix, x)

    def offset(self, x: Array, mean: Array) -> tuple[Array, Array]:
        """x − `mean` as a column within the subspace, and whether x lies outside that."""
        return offset_within(self.directions.rows, self.subspace.units[:, 0], x, mean)

    def if_proper(self, x: Array) -> Array:
        return nan_unless(self.valid & self.is_proper, x)

    def variances(self, of_base: Array, apply: Any, sizes: Array) -> Array:
        """Those of M x, from the proper Gaussian's and a function for M.

        `sizes` are the squared norms of the rows of M, in the subspace's units. What the
        restrictions fix has a variance of exactly zero. Any other is NaN if the subtraction would
        leave under a third of its digits.
        """
        subspace, least = self.subspace, least_share_left(sizes)
        points = subspace.projected(subspace.units * probes(len(subspace.units), sizes.dtype))
        removed, added, moved = (
            jnp.sum(apply(x) ** 2, axis=1) for x in (subspace.removed, subspace.added, points)
        )
        rest, is_fixed = of_base - removed + added, moved <= least**2 * sizes
        has_digits = is_fixed | (rest >= least * of_base)
        return self.if_proper(
            nan_unless(has_digits, jnp.where(is_fixed, with_value(0.0, rest), rest))
        )


def on_subspace(cov: AbstractMatrix, dtype: Any) -> Constrained:
    """For one covariance that holds an improper type."""
    prior = factorise(cov, "improper", dtype)
    directions, (proper, anchors) = prior.all_directions(dtype), prior.tied_down()
    return Constrained(directions, proper, *directions.subspace(proper.cov, proper.matrix, anchors))
