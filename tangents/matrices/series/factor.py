"""The Cholesky factor of a `Quasiseparable`, and its root for sampling."""

from dataclasses import replace
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.exporting import register_for_export
from tangents.kernels.arrays import cast, matmul
from tangents.kernels.units import sum_of_logs
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.factorised import AbstractChecked, on_real_columns
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.reading.inputs import common_dtype
from tangents.matrices.series.kernels.recurrences import congruences, vectors


def read_variances(h: Array, X: Array) -> Array:
    """hᵀ X h at each time."""
    return jnp.sum(h[:, :, None] * X * h[:, None], axis=(1, 2))


def read_states(h: Array, states: Array) -> Array:
    return jnp.sum(h[:, :, None] * states, axis=1)


def outer_at_each_time(h: Array, x: Array) -> Array:
    return h[:, :, None] * x[:, None]


def on_complex_columns(method: Any, A: AbstractMatrix, x: Array) -> Array:
    """`method(x)` for a real matrix, and columns that may be complex."""
    return on_real_columns(lambda x: method(cast(x, A.dtype)), x)


class _AbstractRoot(AbstractMatrix):
    method_costs = {"*": Cost.LINEAR}
    has_direct_solve = True

    @property
    def dtype(self) -> Any:
        return common_dtype(self)

    def to_dense(self) -> Array:
        return self.matmul_columns(jnp.eye(self.matrix_shape[1], dtype=self.dtype))

    @whole_batch()
    def conjugate_form(self) -> AbstractMatrix:
        return self


@final
class SourceRoot(_AbstractRoot):
    """A root with a column for each source of randomness, which needs no factorisation."""

    transition: Array
    roots: Array
    readout: Array
    deviations: Array

    leaf_ranks = {"transition": 3, "roots": 3, "readout": 2, "deviations": 1}

    @property
    def matrix_shape(self) -> tuple[int, int]:
        n, d = self.readout.shape[-2:]
        return n, n * (d + 1)

    def matmul_columns(self, x: Array) -> Array:
        draws = x.reshape(len(self.readout), self.readout.shape[1] + 1, x.shape[1])
        states = vectors(self.transition, matmul(self.roots, draws[:, 1:]))
        return read_states(self.readout, states) + self.deviations[:, None] * draws[:, 0]


@final
class QuasiseparableFactor(_AbstractRoot):
    """The Cholesky factor of a `Quasiseparable`, or its transpose, as a Kalman filter finds it.

    Its diagonal is `pivots`. Below it, entry (t, s) is `readout`ₜ · Fₜ₋₁ ⋯ Fₛ `gain`ₛ.
    """

    transition: Array
    readout: Array
    gain: Array
    pivots: Array
    lower: bool = eqx.field(static=True, default=True)

    leaf_ranks = {"transition": 3, "readout": 2, "gain": 2, "pivots": 1}

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.pivots.shape[-1], self.pivots.shape[-1]

    @property
    def matrix_traits(self) -> Traits:
        return Traits(triangle="lower" if self.lower else "upper")

    def transpose(self) -> AbstractMatrix:
        return replace(self, lower=not self.lower)

    def pushes(self) -> Array:
        """What each whitened innovation adds to the next state."""
        return matmul(self.transition, self.gain[:-1, :, None])[..., 0]

    def closed(self) -> Array:
        """The transitions of a solve's state, which feeds each innovation back."""
        seen = self.readout[:-1] / self.pivots[:-1, None]
        return self.transition - self.pushes()[:, :, None] * seen[:, None]

    def _off_diagonal(self, G: Array, x: Array) -> Array:
        if self.lower:
            return read_states(
                self.readout,
                vectors(
                    G, jnp.pad(outer_at_each_time(self.pushes(), x[:-1]), [(1, 0), (0, 0), (0, 0)])
                ),
            )
        pulls = vectors(G.mT, outer_at_each_time(self.readout, x), reverse=True)
        return jnp.pad(read_states(self.pushes(), pulls[1:]), [(0, 1), (0, 0)])

    def matmul_columns(self, x: Array) -> Array:
        return on_complex_columns(
            lambda x: self.pivots[:, None] * x + self._off_diagonal(self.transition, x), self, x
        )

    def solve_columns(self, x: Array) -> Array:
        def solve(x: Array) -> Array:
            pivots = self.pivots[:, None]
            return (x - self._off_diagonal(self.closed(), x / pivots)) / pivots

        return on_complex_columns(solve, self, x)

    def logdet(self) -> Array:
        return sum_of_logs(self.pivots)

    def diagonal(self) -> Array:
        return self.pivots


@final
class FactorisedSeries(AbstractChecked):
    """A `Quasiseparable` with its Cholesky factor, which is NaN unless it is definite."""

    factor: QuasiseparableFactor

    leaf_ranks = {"matrix": 2, "valid": 0, "factor": 2}
    method_costs = {"*": Cost.LINEAR}
    matrix_traits = Traits(definite=True, symmetric=True)

    def cholesky(self) -> AbstractMatrix:
        return self.factor

    def matmul_columns(self, x: Array) -> Array:
        return self.matrix.matmul_columns(x)

    def diagonal(self) -> Array:
        return self.matrix.diagonal()

    def logdet(self) -> Array:
        return 2 * self.factor.logdet()

    def inverse_diagonal(self) -> Array:
        """The squared norm of each column of L⁻¹."""
        L = self.factor
        seen = L.readout / L.pivots[:, None]
        later = congruences(L.closed().mT, seen[:, :, None] * seen[:, None], reverse=True)
        return (1 + jnp.pad(read_variances(L.pushes(), later[1:]), (0, 1))) / L.pivots / L.pivots

    @whole_batch()
    def conjugate_form(self) -> AbstractMatrix:
        return self

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        return self.matrix.positive_multiple(factor, root).covariance_form()


register_for_export("tangents", [QuasiseparableFactor])
