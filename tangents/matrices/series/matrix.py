"""The covariance of a series that is read from a small state."""

from dataclasses import replace
from functools import partial
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array

from tangents.core.batching import align_batches
from tangents.core.errors import TangentError, require_formable
from tangents.core.registry import register
from tangents.kernels.arrays import diagonal, matmul, nan_unless, stack, symmetric_part, times
from tangents.kernels.indexing import identity_columns
from tangents.kernels.linalg.rank import has_root, sampling_root
from tangents.kernels.units import root_or_zero
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.dispatch.table import BY_CLASS, Plan, built_in, register_pair
from tangents.matrices.inverse import Inverse
from tangents.matrices.reading.inputs import ArrayInput, as_field, common_dtype, with_precision
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.series.factor import (
    FactorisedSeries,
    QuasiseparableFactor,
    SourceRoot,
    on_complex_columns,
    outer_at_each_time,
    read_states,
    read_variances,
)
from tangents.matrices.series.kernels import kalman
from tangents.matrices.series.kernels.loops import prepended
from tangents.matrices.series.kernels.recurrences import congruences, vectors


@final
class Quasiseparable(AbstractMatrix):
    """The covariance of yₜ = `readout`ₜ · xₜ + εₜ, where xₜ₊₁ = `transition`ₜ xₜ + ηₜ.

    It is what `StateSpace.covariance` and the kernels of `tangents.processes` give. Its operations
    cost O(n d³). It may be singular, and then has no solves, density or KL divergence. As a
    covariance, each of its own covariances must be semidefinite.

    Args:
        start: The covariance of x₀, `(..., d, d)`.
        transition: Shape `(..., n − 1, d, d)`.
        noise: The covariance of each η, `(..., n − 1, d, d)`.
        readout: Shape `(..., n, d)`.
        diag: The variance of each ε, `(..., n)`.

    Examples:
        >>> import tangents as tg
        >>> walk = tg.Quasiseparable([[1]], [[[1]]], [[[2]]], [[1], [1]], [0, 0])
        >>> tg.to_dense(walk).tolist()
        [[1.0, 1.0], [1.0, 3.0]]
    """

    start: Array
    transition: Array
    noise: Array
    readout: Array
    diag: Array

    leaf_ranks = {"start": 2, "transition": 3, "noise": 3, "readout": 2, "diag": 1}
    method_costs = {"*": Cost.LINEAR, "smooth_root": Cost.DENSE}
    matrix_traits = Traits(
        hermitian=True, symmetric=True, may_be_singular=True, solved_as_definite=True
    )
    covariance_fields, positive_fields = ("start", "noise"), ("diag",)
    has_direct_solve = True

    def __init__(
        self,
        start: ArrayInput,
        transition: ArrayInput,
        noise: ArrayInput,
        readout: ArrayInput,
        diag: ArrayInput,
    ):
        require_one_order({"readout's rows": (readout, 0), "diag": (diag, -1)})
        require_one_order(both_axes("start", start) | {"readout's columns": (readout, -1)})
        names = "d, d", "n − 1, d, d", "n − 1, d, d", "n, d", "n"
        given = zip((start, transition, noise, readout, diag), self.leaf_ranks, names, strict=True)
        fields = [as_field(x, f"Quasiseparable's {name}", shape) for x, name, shape in given]
        (n, d), ranks = fields[3].shape[-2:], [*self.leaf_ranks.values()]
        shapes = [x.shape[x.ndim - rank :] for x, rank in zip(fields, ranks, strict=True)]
        if (
            shapes != [(d, d), (n - 1, d, d), (n - 1, d, d), (n, d), (n,)]
            or not d
            or any(map(jnp.iscomplexobj, fields))
        ):
            raise TangentError(
                f"Quasiseparable needs real fields of shapes {', '.join(f'({x})' for x in names)}, "
                f"but got {shapes}. For a constant one, use `jnp.broadcast_to`."
            )
        fields = align_batches(with_precision(fields, common_dtype(fields)), ranks)
        self.start, self.transition, self.noise, self.readout, self.diag = fields

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.diag.shape[-1], self.diag.shape[-1]

    @property
    def dtype(self) -> Any:
        return self.diag.dtype

    def to_dense(self) -> Array:
        return symmetric_part(self.matmul_columns(jnp.eye(len(self.diag), dtype=self.dtype)))

    def matmul_columns(self, x: Array) -> Array:
        def product(x: Array) -> Array:
            pulls = vectors(self.transition.mT, outer_at_each_time(self.readout, x), reverse=True)
            states = vectors(self.transition, matmul(sources(self), pulls))
            return read_states(self.readout, states) + self.diag[:, None] * x

        return on_complex_columns(product, self, x)

    def diagonal(self) -> Array:
        return read_variances(self.readout, congruences(self.transition, sources(self))) + self.diag

    def solve_columns(self, x: Array) -> Array:
        return self.covariance_form().solve_columns(x)

    def logdet(self) -> Array:
        return self.covariance_form().logdet()

    def inverse_diagonal(self) -> Array:
        return self.covariance_form().inverse_diagonal()

    def cholesky(self) -> AbstractMatrix:
        return self.covariance_form().cholesky()

    def root(self) -> AbstractMatrix:
        roots = jax.vmap(sampling_root)(sources(self))
        return SourceRoot(self.transition, roots, self.readout, root_or_zero(self.diag))

    def smooth_root(self) -> AbstractMatrix:
        """Only dense results use it. The spare columns of `root` would leave them rounding."""
        return Semidefinite(self.checked_dense()).root()

    def semidefiniteness(self) -> Array:
        fixed = lax.stop_gradient(self)
        is_finite = stack([jnp.all(jnp.isfinite(x)) for x in jax.tree.leaves(fixed)])
        return (
            jnp.all(jax.vmap(has_root)(sources(fixed)))
            & jnp.all(fixed.diag >= 0)
            & jnp.all(is_finite)
        )

    def covariance_form(self) -> AbstractMatrix:
        gains = kalman.gains(chain := as_chain(self))
        valid = kalman.has_clear_variances(chain, diagonal(gains.predicted), gains.variances())
        pivots = nan_unless(valid, gains.whitener.factors[:, 0, 0, 0])
        factor = QuasiseparableFactor(self.transition, self.readout, gains.gain[..., 0], pivots)
        return FactorisedSeries(self, valid, factor)

    @whole_batch()
    def conjugate_form(self) -> AbstractMatrix:
        return self

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        start, noise, diag = (
            times(factor[(..., *[None] * rank)], x)
            for x, rank in [(self.start, 2), (self.noise, 3), (self.diag, 1)]
        )
        return Quasiseparable(start, self.transition, noise, self.readout, diag)

    def marginal_form(self, indices: range | Array) -> AbstractMatrix:
        if not isinstance(indices, range):
            require_formable((len(self.diag), len(indices)), self)
            chosen = identity_columns(len(self.diag), indices.astype(int), self.dtype)
            return Semidefinite(self.matmul_columns(chosen)[indices])
        first, stop = indices.start, indices.stop
        start = congruences(self.transition[:first], sources(self)[: first + 1])[-1]
        F, Q = self.transition[first : stop - 1], self.noise[first : stop - 1]
        return Quasiseparable(start, F, Q, self.readout[first:stop], self.diag[first:stop])

    def positive_step(self, tangent: "Quasiseparable") -> "Quasiseparable":
        moved = Semidefinite(sources(self)).positive_step(Semidefinite(sources(tangent))).matrix
        transition, readout = self.transition + tangent.transition, self.readout + tangent.readout
        return Quasiseparable(
            moved[0], transition, moved[1:], readout, jnp.maximum(self.diag + tangent.diag, 0)
        )


_series_of_blocks = jax.vmap(block_diag)


def sources(A: Quasiseparable) -> Array:
    """The covariance of what each time adds to one matrix's state: the start, then the noise."""
    return symmetric_part(prepended(A.start, A.noise))


def as_chain(A: Quasiseparable) -> kalman.Chain:
    """One matrix, as the kernels take it."""
    rows = kalman.Rows(A.readout[:, None], A.diag[:, None], jnp.ones_like(A.diag, bool)[:, None])
    moves = A.transition, symmetric_part(A.noise)
    return kalman.Chain(symmetric_part(A.start), kalman.Steps.of(*moves, rows))


@register_pair("add", Quasiseparable, AbstractMatrix, priority=BY_CLASS)
def _add(A: Quasiseparable, B: AbstractMatrix) -> Any:
    if isinstance(B, Quasiseparable):
        F, Q = map(_series_of_blocks, (A.transition, A.noise), (B.transition, B.noise))
        return Quasiseparable(
            block_diag(A.start, B.start), F, Q, jnp.hstack([A.readout, B.readout]), A.diag + B.diag
        )
    is_real_diagonal = B.matrix_traits.diagonal and B.matrix_traits.hermitian
    return replace(A, diag=A.diag + B.diagonal()) if is_real_diagonal else NotImplemented


@register_pair("congruence", Quasiseparable, AbstractMatrix, priority=BY_CLASS)
def _rescale(A: Quasiseparable, B: AbstractMatrix) -> Any:
    if not (B.matrix_traits.diagonal and B.matrix_traits.hermitian):
        return NotImplemented
    scale = B.diagonal()
    return replace(A, readout=scale[:, None] * A.readout, diag=scale * A.diag * scale)


def _whitened_trace(L: QuasiseparableFactor, P: Quasiseparable) -> Array:
    """The sum of the variances of L⁻¹ y, for y with covariance P.

    That is a series too, whose state is P's beside the solve's, and so takes in P's ε as noise.
    """
    fed, d = L.pushes() / L.pivots[:-1, None], P.readout.shape[1]
    transition = _series_of_blocks(P.transition, L.closed())
    transition += jnp.pad(
        fed[:, :, None] * P.readout[:-1, None], [(0, 0), (d, 0), (0, fed.shape[1])]
    )
    of_solve = jnp.pad(
        P.diag[:-1, None, None] * fed[:, :, None] * fed[:, None], [(1, 0), (0, 0), (0, 0)]
    )
    covs = congruences(transition, _series_of_blocks(sources(P), of_solve))
    return jnp.sum(
        (read_variances(jnp.hstack([P.readout, -L.readout]), covs) + P.diag) / L.pivots / L.pivots
    )


@built_in("trace_product", Inverse.of_class(FactorisedSeries), FactorisedSeries)
def _by_filtering(A: Inverse, B: FactorisedSeries) -> Plan:
    return Plan("filtering", Cost.LINEAR, partial(_whitened_trace, A.operand.factor, B.matrix))


def _symmetrised(g: Quasiseparable) -> Quasiseparable:
    return eqx.tree_at(lambda A: (A.start, A.noise), g, replace_fn=symmetric_part)


register(Quasiseparable, mask=_symmetrised)
