"""The covariance of a series that is read from a small state, and its Cholesky factor."""

from dataclasses import replace
from functools import partial
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.batching import align_batches
from tangents.core.errors import TangentError, require_formable
from tangents.core.exporting import register_for_export
from tangents.core.registry import register
from tangents.kernels.arrays import cast, diagonal, matmul, nan_unless, stack, symmetric_part, times
from tangents.kernels.dense.semidefinite import has_root, sampling_root
from tangents.kernels.series import kalman
from tangents.kernels.series.loops import prepended
from tangents.kernels.series.recurrences import congruences, vectors
from tangents.kernels.units import root_or_zero, sum_of_logs
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.factorised import AbstractChecked, on_real_columns
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.dispatch.table import BY_CLASS, Plan, built_in, register_pair
from tangents.matrices.inverse import Inverse
from tangents.matrices.reading.inputs import ArrayInput, as_field, common_dtype, with_precision
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.semidefinite import Semidefinite


def _forms(h: Array, X: Array) -> Array:
    """hᵀ X h at each time."""
    return jnp.sum(h[:, :, None] * X * h[:, None], axis=(1, 2))


def _read(h: Array, states: Array) -> Array:
    return jnp.sum(h[:, :, None] * states, axis=1)


def _spread(h: Array, x: Array) -> Array:
    return h[:, :, None] * x[:, None]


def _by_parts(method: Any, A: AbstractMatrix, x: Array) -> Array:
    """`method(x)` for a real matrix, and columns that may be complex."""
    return on_real_columns(lambda x: method(cast(x, A.dtype)), x)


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
            pulls = vectors(self.transition.mT, _spread(self.readout, x), reverse=True)
            states = vectors(self.transition, matmul(sources(self), pulls))
            return _read(self.readout, states) + self.diag[:, None] * x

        return _by_parts(product, self, x)

    def diagonal(self) -> Array:
        return _forms(self.readout, congruences(self.transition, sources(self))) + self.diag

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
        return _SourceRoot(self.transition, roots, self.readout, root_or_zero(self.diag))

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
            chosen = jnp.arange(len(self.diag))[:, None] == indices.astype(int)[None]
            return Semidefinite(self.matmul_columns(chosen.astype(self.dtype))[indices])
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


def sources(A: Quasiseparable) -> Array:
    """The covariance of what each time adds to one matrix's state: the start, then the noise."""
    return symmetric_part(prepended(A.start, A.noise))


def as_chain(A: Quasiseparable) -> kalman.Chain:
    """One matrix, as the kernels take it."""
    rows = kalman.Rows(A.readout[:, None], A.diag[:, None], jnp.ones_like(A.diag, bool)[:, None])
    moves = A.transition, symmetric_part(A.noise)
    return kalman.Chain(symmetric_part(A.start), kalman.Steps.of(*moves, rows))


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
class _SourceRoot(_AbstractRoot):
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
        return _read(self.readout, states) + self.deviations[:, None] * draws[:, 0]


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
            return _read(
                self.readout,
                vectors(G, jnp.pad(_spread(self.pushes(), x[:-1]), [(1, 0), (0, 0), (0, 0)])),
            )
        pulls = vectors(G.mT, _spread(self.readout, x), reverse=True)
        return jnp.pad(_read(self.pushes(), pulls[1:]), [(0, 1), (0, 0)])

    def matmul_columns(self, x: Array) -> Array:
        return _by_parts(
            lambda x: self.pivots[:, None] * x + self._off_diagonal(self.transition, x), self, x
        )

    def solve_columns(self, x: Array) -> Array:
        def solve(x: Array) -> Array:
            pivots = self.pivots[:, None]
            return (x - self._off_diagonal(self.closed(), x / pivots)) / pivots

        return _by_parts(solve, self, x)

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
        return (1 + jnp.pad(_forms(L.pushes(), later[1:]), (0, 1))) / L.pivots / L.pivots

    @whole_batch()
    def conjugate_form(self) -> AbstractMatrix:
        return self

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        return self.matrix.positive_multiple(factor, root).covariance_form()


def side_by_side(a: Array, b: Array) -> Array:
    """Two square matrices, or two series of them, as the blocks of one."""
    lead, i, j = [(0, 0)] * (a.ndim - 2), a.shape[-1], b.shape[-1]
    return jnp.concatenate(
        [jnp.pad(a, [*lead, (0, 0), (0, j)]), jnp.pad(b, [*lead, (0, 0), (i, 0)])], -2
    )


@register_pair("add", Quasiseparable, AbstractMatrix, priority=BY_CLASS)
def _add(A: Quasiseparable, B: AbstractMatrix) -> Any:
    if isinstance(B, Quasiseparable):
        start, F, Q = map(
            side_by_side, (A.start, A.transition, A.noise), (B.start, B.transition, B.noise)
        )
        return Quasiseparable(start, F, Q, jnp.hstack([A.readout, B.readout]), A.diag + B.diag)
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
    transition = side_by_side(P.transition, L.closed())
    transition += jnp.pad(
        fed[:, :, None] * P.readout[:-1, None], [(0, 0), (d, 0), (0, fed.shape[1])]
    )
    of_solve = jnp.pad(
        P.diag[:-1, None, None] * fed[:, :, None] * fed[:, None], [(1, 0), (0, 0), (0, 0)]
    )
    covs = congruences(transition, side_by_side(sources(P), of_solve))
    return jnp.sum(
        (_forms(jnp.hstack([P.readout, -L.readout]), covs) + P.diag) / L.pivots / L.pivots
    )


@built_in("trace_product", Inverse.of_class(FactorisedSeries), FactorisedSeries)
def _by_filtering(A: Inverse, B: FactorisedSeries) -> Plan:
    return Plan("filtering", Cost.LINEAR, partial(_whitened_trace, A.operand.factor, B.matrix))


def _symmetrised(g: Quasiseparable) -> Quasiseparable:
    return eqx.tree_at(lambda A: (A.start, A.noise), g, replace_fn=symmetric_part)


register(Quasiseparable, mask=_symmetrised)


register_for_export("tangents", [QuasiseparableFactor])
