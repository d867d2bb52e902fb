"""An improper covariance, for coordinates of which nothing is known."""

from math import log, pi
from typing import final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike

from tangents.core.errors import TangentError
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.improper import AbstractImproper
from tangents.matrices.covariance.factor import Factor
from tangents.matrices.covariance.status import Status
from tangents.matrices.diagonal.matrix import ScaledIdentity
from tangents.matrices.improper.directions import Directions, SingularPrecision
from tangents.matrices.inverse import Inverse


@final
class Flat(AbstractImproper):
    """A covariance that is flat in all n directions, with density 1 for each unit of length.

    It is a prior for `update` and `laplace`, or the start of a `StateSpace`, alone or as a block of
    a `BlockDiagonal`. No large number stands in for it, so it has no dense form, and whatever needs
    a proper Gaussian is refused.

    Examples:
        >>> import tangents as tg
        >>> tg.MvNormal(0, tg.BlockDiagonal([tg.Flat(1), [[2]]])).variance().tolist()
        [inf, 2.0]
    """

    n: int = eqx.field(static=True)

    leaf_ranks = {}
    method_costs = {"*": Cost.LINEAR}
    conjugates_by_field = True

    def __init__(self, n: int):
        if not isinstance(n, int | np.integer) or n < 0:
            raise TangentError(f"Flat's n must be a count of coordinates, but is {n!r}.")
        self.n = int(n)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.n, self.n

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("float32")  # the narrowest, so that the blocks beside it decide

    def to_dense(self) -> Array:
        raise TangentError(
            "A Flat covariance is improper: it has no matrix, and its Gaussian has no samples, "
            "entropy or KL divergence. Call `update` first, or give those coordinates a variance."
        )

    def diagonal(self) -> Array:
        return jnp.full(self.n, jnp.inf, self.dtype)

    def semidefiniteness(self) -> Array:
        return jnp.array(True)

    def as_prior(self, dtype: DTypeLike) -> Factor:
        zero = ScaledIdentity(jnp.zeros((), dtype), self.n)
        whole = SingularPrecision(zero, jnp.array(True), jnp.asarray(self.n * log(2 * pi), dtype))
        directions = Directions.empty(self, Inverse(whole), dtype)
        return Factor(self, self, False, directions._replace(is_flat=~directions.is_flat), Status())

    def marginal_form(self, indices: range | Array) -> AbstractMatrix:
        return Flat(len(indices))
