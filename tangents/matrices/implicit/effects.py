"""The joint covariance of a few dense effects and a structured block that depends on them."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import MATRIX, align_batches
from tangents.core.errors import TangentError
from tangents.kernels.arrays import matmul, plus
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike, may_be_singular
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.definite import marginal_of
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.covariance.arguments import as_covariance
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.validity import has_image
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.implicit.base import AbstractImplicit
from tangents.matrices.implicit.conditioned import Conditioned
from tangents.matrices.inverse import holds_inverse
from tangents.matrices.low_rank.gram import LowRank
from tangents.matrices.reading.inputs import ArrayInput, as_field, in_common_precision
from tangents.matrices.reading.operands import as_matrix, as_result
from tangents.matrices.sums.matrix import Sum


@final
class WithEffects(AbstractImplicit):
    """The covariance of k effects β, and of `gain` β + f, where f is independent of β.

    It is what `update` gives with `dense=False` for a few effects beside a structured prior. Each
    operation costs what it does for `rest`, plus n k.

    Args:
        effects: The covariance of β, `(..., k, k)`.
        gain: Shape `(..., n, k)`.
        rest: The covariance of f, of any type.
        start: How many of the effects come before the n other coordinates. By default all do.

    Examples:
        >>> import tangents as tg
        >>> tg.to_dense(tg.WithEffects([[1]], [[2]], tg.Diagonal([3]))).tolist()
        [[1.0, 2.0], [2.0, 7.0]]
    """

    effects: Any
    gain: Array
    rest: Any
    start: int = eqx.field(static=True)
    leaf_ranks = {"effects": 2, "gain": 2, "rest": 2}
    covariance_fields = ("effects", "rest")
    base_field = "rest"
    lost_digits = Conditioned.lost_digits

    def __init__(
        self, effects: MatrixLike, gain: ArrayInput, rest: MatrixLike, start: int | None = None
    ):
        effects, rest = as_covariance(effects, "effects"), as_covariance(rest, "rest")
        gain = as_field(gain, "gain", "n, k")
        k, n = (as_matrix(A).matrix_shape[0] for A in (effects, rest))
        self.start = k if start is None else int(start)
        if gain.shape[-2:] != (n, k) or not 0 <= self.start <= k:
            raise TangentError(
                f"WithEffects needs a gain of shape (..., {n}, {k}) and a start from 0 to {k}, but "
                f"got {gain.shape} and {start}."
            )
        fields = in_common_precision(effects, gain, rest)
        self.effects, self.gain, self.rest = align_batches(fields, [MATRIX, 2, MATRIX])

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return sum(self.gain.shape[-2:]), sum(self.gain.shape[-2:])

    @property
    def matrix_traits(self) -> Traits:
        is_definite = all(A.matrix_traits.definite for A in self.parts())
        return Traits(
            hermitian=True, symmetric=True, definite=is_definite, may_be_singular=not is_definite
        )

    def cost_of(self, method: str) -> Cost:
        if method == "smooth_root" or not self.implements(method):
            return Cost.DENSE if method == "smooth_root" else self._cost_of_default(method)
        if method == "root" and not may_be_singular(self):
            return Cost.DENSE
        return as_matrix(self.rest).cost_of(method)

    def parts(self) -> tuple[AbstractMatrix, AbstractMatrix]:
        return as_matrix(self.effects), as_matrix(self.rest)

    @property
    def block(self) -> range:
        """The coordinates that are not effects."""
        return range(self.start, self.start + self.gain.shape[-2])

    def _pulled(self, x: Array) -> tuple[Array, Array]:
        """What weights on the coordinates are on β, and on f."""
        on_effects, on_block = split_around(x, self.block)
        return on_effects + matmul(self.gain.T, on_block), on_block

    def _pushed(self, effects: Array, rest: Array) -> Array:
        return joined_around(effects, matmul(self.gain, effects) + rest, self.block)

    def _solvable(self) -> tuple[AbstractMatrix, AbstractMatrix]:
        effects, rest = self.parts()
        return effects, factorise(rest, "singular").matrix if holds_inverse(rest) else rest

    def matmul_columns(self, x: Array) -> Array:
        pairs = zip(self._solvable(), self._pulled(x), strict=True)
        return self._pushed(*(A.matmul_columns(y) for A, y in pairs))

    def quad_columns(self, x: Array) -> Array:
        pairs = zip(self._solvable(), self._pulled(x), strict=True)
        return plus(*(A.quad_columns(y) for A, y in pairs))

    def diagonal(self) -> Array:
        effects, rest = self._solvable()
        of_block = effects.quad_columns(self.gain.T) + rest.diagonal()
        return joined_around(effects.diagonal(), of_block, self.block)

    def solve_columns(self, x: Array) -> Array:
        (effects, rest), (beta, block) = self.parts(), split_around(x, self.block)
        solved = factorise(rest).solve(block - matmul(self.gain, beta))
        own = factorise(effects).solve(beta) - matmul(self.gain.T, solved)
        return joined_around(own, solved, self.block)

    def logdet(self) -> Array:
        return plus(*(factorise(A).logdet() for A in self.parts()))

    def semidefiniteness(self) -> Array:
        return has_image(self.effects) & has_image(self.rest) & jnp.all(jnp.isfinite(self.gain))

    def covariance_form(self) -> AbstractMatrix:
        effects, rest = (factorise(A).matrix for A in self.parts())
        return WithEffects(effects, self.gain, rest, self.start)

    def _roots(self) -> list[AbstractMatrix]:
        return [factorise(A, "singular").matrix.sampling_root() for A in self.parts()]

    def normals_per_draw(self) -> int:
        return sum(root.matrix_shape[1] for root in self._roots())

    def draws_from(self, normals: Array) -> Array:
        roots = self._roots()
        pairs = zip(roots, jnp.split(normals, [roots[0].matrix_shape[1]]), strict=True)
        return self._pushed(*(root.matmul_columns(z) for root, z in pairs))

    def smooth_root(self) -> AbstractMatrix:
        """Only dense results use it."""
        return (
            Semidefinite(self.checked_dense()).root() if may_be_singular(self) else self.cholesky()
        )

    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        effects, rest = (A.positive_multiple(factor, root) for A in self.parts())
        return WithEffects(as_result(effects), self.gain, as_result(rest), self.start)

    def marginal_form(self, indices: range | Array) -> AbstractMatrix:
        """A slice of the structured block keeps its structure, plus low rank."""
        block, (effects, rest) = self.block, self.parts()
        if not (isinstance(indices, range) and indices[0] in block and indices[-1] in block):
            return super().marginal_form(indices)
        run = range(indices.start - block.start, indices.stop - block.start)
        root = factorise(effects, "singular").root().checked_dense()
        return Sum(marginal_of(rest, run), LowRank(matmul(self.gain[run.start : run.stop], root)))


def split_around(x: Array, block: range) -> tuple[Array, Array]:
    """The rows outside a block, and those within it."""
    return jnp.concatenate([x[: block.start], x[block.stop :]]), x[block.start : block.stop]


def joined_around(outside: Array, inside: Array, block: range) -> Array:
    return jnp.concatenate([outside[: block.start], inside, outside[block.start :]])
