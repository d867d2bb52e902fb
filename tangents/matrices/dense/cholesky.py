"""A positive definite matrix, stored as its Cholesky factor."""

from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from tangents.core.custom_vjp import with_constraints
from tangents.core.errors import TangentError
from tangents.core.registry import Shortcuts, register
from tangents.core.staging import compiled, eagerly_if_known
from tangents.core.structural import Structural
from tangents.core.trees import is_traced
from tangents.kernels import packing
from tangents.kernels.arrays import (
    adjoint,
    cast,
    diagonal,
    diagonal_matrix,
    hermitian_part,
    matmul,
    nan_unless,
    squared_magnitude,
    times,
)
from tangents.kernels.linalg.triangular import factor_tangent, solve_triangular
from tangents.kernels.units import unit_of_deviation
from tangents.kernels.xla.checks import nan_unless_passes
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.base import AbstractMatrix, Balanced, MatrixLike
from tangents.matrices.abstract.definite import definite
from tangents.matrices.abstract.linear import log_volume_of_inverse
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.positive import AbstractPDMatrix
from tangents.matrices.abstract.steps import step_entries
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.dense.triangular import Triangular
from tangents.matrices.diagonal.matrix import Diagonal
from tangents.matrices.dispatch.table import BY_CLASS, built_in
from tangents.matrices.reading.inputs import as_field
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import as_matrix, as_operand, require_square


@final
class Cholesky(AbstractPDMatrix):
    """L Lᴴ, where L is the lower triangle of `factor`, of shape `(..., n, n)`.

    The diagonal may have either sign. The root for whitening and sampling is L as stored.

    Args:
        factor: An array, or what `cholesky` returns.
        lower: With `False`, the upper triangle is read as Lᴴ, so that
            `Cholesky(*scipy.linalg.cho_factor(A))` is right. The field holds L all the same.
            `None` reads the lower triangle, but refuses an array that is upper triangular.
            Traced, that gives NaN.

    Examples:
        >>> import tangents as tg
        >>> tg.Cholesky([[2, 1], [0, 3]], lower=False).factor.tolist()
        [[2.0, 0.0], [1.0, 3.0]]
    """

    factor: Array

    leaf_ranks = {"factor": 2}
    conjugates_by_field = has_direct_solve = True

    def __init__(self, factor: MatrixLike, lower: bool | None = None):
        if isinstance(factor, AbstractMatrix):  # such as what `cholesky` returns
            factor = _triangle_of(factor, lower)
        with eagerly_if_known(factor):
            factor = as_field(factor, "Cholesky's factor", "n, n", square=True)
            if lower is None:
                factor = _unless_upper(factor)
        # For a batch, SciPy repeats its flag for each member.
        self.factor = factor if lower is None or np.all(lower) else jnp.tril(adjoint(factor))

    @classmethod
    def from_matrix(cls, A: MatrixLike) -> "Cholesky":
        """Factorise a positive definite array or matrix. The factor is NaN if it is not one."""
        require_one_order(both_axes("A", A))
        matrix = require_square(
            as_matrix(with_constraints(as_operand(A, "A"))), "Cholesky.from_matrix"
        )
        return cls(_factor_of(matrix), lower=True)

    def to_dense(self) -> Array:
        lower = jnp.tril(self.factor)
        return matmul(lower, adjoint(lower))

    def matmul_columns(self, x: Array) -> Array:
        lower = jnp.tril(self.factor)
        return matmul(lower, matmul(adjoint(lower), x))

    def quad_columns(self, x: Array) -> Array:
        return jnp.sum(squared_magnitude(matmul(adjoint(jnp.tril(self.factor)), x)), axis=0)

    def diagonal(self) -> Array:
        return cast(jnp.sum(squared_magnitude(jnp.tril(self.factor)), axis=1), self.dtype)

    def cholesky(self) -> AbstractMatrix:
        pivots = diagonal(self.factor)
        # A real sign is exact. JAX takes a complex one to have no derivative, which is wrong.
        real = not jnp.iscomplexobj(pivots)
        signs = jnp.where(pivots.real < 0, -1, 1).astype(pivots.dtype)
        phase = signs if real else times(pivots.conj(), 1 / jnp.abs(pivots))
        return Triangular(jnp.tril(self.factor) * phase[None])

    def root(self) -> AbstractMatrix:
        return Triangular(self.factor)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.factor.shape[-2], self.factor.shape[-1]

    @property
    def matrix_traits(self) -> Traits:
        return Traits(definite=True, stores_dense=True)

    @whole_batch()
    def covariance_form(self) -> AbstractMatrix:
        finite = jnp.all(jnp.isfinite(jnp.tril(self.factor)), axis=(-2, -1))
        ok = finite & jnp.all(diagonal(self.factor) != 0, axis=-1)
        return Cholesky(nan_unless(ok[..., None, None], self.factor), lower=True)

    def semidefiniteness(self) -> Array:
        return jnp.all(jnp.isfinite(jnp.tril(self.factor)))

    @whole_batch()
    def balanced_form(self) -> Balanced:
        unit = unit_of_deviation(diagonal(self.factor))
        factor = power_of_two(-unit, self.dtype)[:, None] * self.factor
        return Balanced.of(Cholesky(factor, lower=True), unit)

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        return Cholesky(times(root[..., None, None], jnp.tril(self.factor)), lower=True)

    @whole_batch()
    def logdet_cotangent(self) -> PyTree:
        return Structural(factor=Diagonal(2 / diagonal(self.factor)))

    def marginal_form(self, indices: range | Array) -> AbstractMatrix | None:
        if not isinstance(indices, range) or indices.start:
            return None
        return Cholesky(self.factor[: indices.stop, : indices.stop], lower=True)

    @whole_batch(2)
    def positive_step(self, tangent: "Cholesky") -> "Cholesky":
        x, t = self.factor, tangent.factor
        pivots = diagonal_matrix(step_entries(diagonal(x), diagonal(t)))
        return Cholesky(jnp.triu(x, 1) + pivots + jnp.tril(x + t, -1), lower=True)

    def to_free(self) -> Array:
        """The lower triangle, with each column's sign set so that its pivot has a logarithm."""
        return packing.lower_factor(self.matrix_shape[0]).pack(self.cholesky().to_dense())

    def from_free(self, free: Array) -> "Cholesky":
        return Cholesky(packing.lower_factor(self.matrix_shape[0]).unpack(free), lower=True)

    def free_log_jacobian(self, free: Array) -> Array:
        return jnp.sum(packing.lower_factor(self.matrix_shape[0]).log_pivots(free))

    def log_volume(self, inverted: bool) -> Array:
        n, logs = self.matrix_shape[0], jnp.log(jnp.abs(diagonal(self.factor)))
        volume = packing.lower_factor(n).log_volume_of_square(logs)
        return volume + log_volume_of_inverse(self) if inverted else volume


_factor_of = compiled(lambda A: definite(A).cholesky().checked_dense())


def _triangle_of(factor: AbstractMatrix, lower: bool | None) -> Array:
    expected = lower is None or bool(lower)
    if factor.matrix_traits.triangle == ("upper" if expected else "lower"):
        raise TangentError(
            f"Cholesky was to read {'a lower' if expected else 'an upper'} triangle, but this "
            f"{type(factor).__name__} holds the other one. Pass lower={not expected}."
        )
    return factor.checked_dense()


@jax.jit
def _is_not_upper(factor: Array) -> Array:
    above = jnp.triu(factor, 1)
    is_filled = jnp.any(jnp.isfinite(above) & (above != 0), axis=(-2, -1), keepdims=True)
    return ~is_filled | jnp.any(jnp.tril(factor, -1) != 0, axis=(-2, -1), keepdims=True)


def _unless_upper(factor: Array) -> Array:
    if is_traced(factor):
        return nan_unless_passes(_is_not_upper, factor)
    if not _is_not_upper(factor).all():
        raise TangentError(
            "Cholesky's factor is upper triangular, as SciPy's is by default, so its lower "
            "triangle is only a diagonal. Pass lower=False to read it as an upper factor, or "
            "lower=True to ignore what is above the diagonal."
        )
    return factor


@built_in("congruence", Cholesky, AbstractMatrix, BY_CLASS)
def _multiply_factor(A: Cholesky, B: AbstractMatrix) -> Any:
    traits = B.matrix_traits
    if not (traits.diagonal or (traits.triangle == "lower" and traits.stores_dense)):
        return NotImplemented
    return Cholesky(B.matmul_columns(jnp.tril(A.factor)), lower=True)


def _fit(x: Cholesky, direction: Any) -> Cholesky:
    factor = jnp.tril(x.factor)
    target = hermitian_part(cast(as_matrix(direction).checked_dense(), x.dtype))
    step = factor_tangent(
        factor, solve_triangular(factor, adjoint(solve_triangular(factor, target)))
    )
    if jnp.iscomplexobj(factor):
        # Turning the phase of a column leaves L Lᴴ as it is, so the smallest step does not turn.
        turn = diagonal(matmul(adjoint(factor), step)).imag / jnp.sum(jnp.abs(factor) ** 2, -2)
        step = step - times(factor, 1j * cast(turn, x.dtype)[..., None, :])
    return Cholesky(step, lower=True)


register(
    Cholesky,
    mask=lambda g: Cholesky(jnp.tril(g.factor), lower=True),
    shortcuts=Shortcuts(project_tangent=_fit),
)
