"""A posterior covariance that stays implicit: Σ − Σ Hᵀ S⁻¹ H Σ, where S = H Σ Hᵀ + R.

That difference cancels under a vague prior, so it gives the meaning and not the method. With the
gain G = Σ Hᵀ S⁻¹, the same matrix is Joseph's sum

    (I − G H) Σ (I − G H)ᵀ + G R Gᵀ

in which an error in G counts only to second order. If H = I, it is also the product Σ S⁻¹ R.
"""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, NamedTuple, final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.batching import align_batches
from tangents.core.errors import TangentError
from tangents.kernels.arrays import matmul, nan_unless
from tangents.kernels.chunks import sum_over_columns
from tangents.kernels.singularity import least_share_left
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike, may_be_singular
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.definite import definite
from tangents.matrices.abstract.derivatives import balanced_logdet
from tangents.matrices.abstract.factorised import has_solves
from tangents.matrices.abstract.iterative import iterative_parts
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.blocks.filling import filling_block
from tangents.matrices.covariance.arguments import as_covariance, as_linear_map
from tangents.matrices.covariance.density import log_density
from tangents.matrices.covariance.equivalents import without_factors
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.status import Fault
from tangents.matrices.covariance.validity import has_image, is_covariance
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.diagonal.matrix import ScaledIdentity
from tangents.matrices.dispatch.pairs import (
    structured_congruence,
    structured_sum,
)
from tangents.matrices.dispatch.table import (
    ADD_NOISE,
)
from tangents.matrices.implicit.base import AbstractImplicit
from tangents.matrices.implicit.observations import log_density_by_whitener, whitened_observations
from tangents.matrices.inverse import holds_inverse, unwrap_inverse
from tangents.matrices.reading.inputs import common_dtype, with_precision
from tangents.matrices.reading.operands import as_matrix, as_result
from tangents.matrices.sparse.algebra import holds_sparse

Columns = Callable[[Array], Array]

# The variances that the observations shrink most are found again by Joseph's sum: this many.
MOST_REFINED = 32


class Gain(NamedTuple):
    total: AbstractMatrix  # S, factorised
    apply: Columns  # G x
    transposed: Columns  # Gᵀ x
    log_evidence: Callable[[Array], Array]  # log N(x; 0, S)


def structured_total(prior: AbstractMatrix, H: Any, noise: AbstractMatrix) -> tuple[Any, Any]:
    """S, or `None` if it has no structure. For H = I, perhaps a function for diag(S⁻¹ Σ) too."""
    prior, noise = (unwrap_inverse(without_factors(A)) for A in (prior, noise))
    if H is not None and (holds_inverse(prior) or H.matrix_traits.stores_dense):
        return None, None
    if (
        holds_sparse(H)
        and prior.stored_parts
        and not iterative_parts(prior)
        and filling_block(prior)
    ):
        return None, None
    signal = prior if H is None else structured_congruence(prior, H)
    if signal is None or may_be_singular(noise):
        return None, None
    total, shares = ADD_NOISE(signal, noise) or (structured_sum(signal, noise), None)
    return total, shares if H is None else None


@final
class Conditioned(AbstractImplicit):
    """The covariance of x given H x + ε, held as the `prior`, the `design` H and the `noise`.

    It is what `update` gives with `dense=False`, and forms no n × n array in its products, its
    variances or its samples. A variance that rounding would decide is NaN.

    Args:
        prior: The covariance of x, of any type.
        design: An array or matrix `(..., m, n)`. `None` is the identity.
        noise: The covariance of ε, of any type.

    Examples:
        >>> import tangents as tg
        >>> C = tg.Conditioned(tg.Diagonal([1, 4]), [[1, 0]], [[1]])
        >>> [round(x, 4) for x in tg.diag(C).tolist()]
        [0.5, 4.0]
    """

    prior: Any
    design: Any
    noise: Any

    leaf_ranks = {"prior": 2, "design": 2, "noise": 2}
    covariance_fields = ("prior", "noise")
    base_field = "prior"
    lost_digits = Fault(
        "Rounding would decide these variances: the observations leave too small a share of the "
        "prior's. Ask for a few at a time with `variance(A)`, which keeps twice the digits, or use "
        "float64, or pass dense=True."
    )

    def __init__(self, prior: MatrixLike, design: MatrixLike | None, noise: MatrixLike):
        prior, noise = as_covariance(prior, "The prior"), as_covariance(noise, "The noise")
        n, m = (as_matrix(A).matrix_shape[0] for A in (prior, noise))
        H = None if design is None else as_linear_map(design, "H", n)
        if m != (rows := n if H is None else as_matrix(H).matrix_shape[0]):
            raise TangentError(f"The noise must be {rows} × {rows} to match H, but has size {m}.")
        fields = with_precision([prior, H, noise], common_dtype([prior, H, noise]))
        self.prior, self.design, self.noise = align_batches(fields, [2, 2, 2])

    @property
    def matrix_traits(self) -> Traits:
        singular = may_be_singular(self.prior) or may_be_singular(self.noise)
        return Traits(
            hermitian=True, symmetric=True, definite=not singular, may_be_singular=singular
        )

    def cost_of(self, method: str) -> Cost:
        if not self.implements(method) or method in ("root", "smooth_root"):
            return self._cost_of_default(method)
        own = "solve_columns" if method == "solve_columns" else "matmul_columns"
        of_prior = as_matrix(self.prior).cost_of(method if method == "logdet" else own)
        return max(of_prior, Cost.FACTORS)

    def parts(self) -> tuple[AbstractMatrix, AbstractMatrix, AbstractMatrix]:
        """Σ, H and R. A covariance that must be solved to be applied comes factorised."""
        prior, noise = (factorise(A, "singular").matrix for A in (self.prior, self.noise))
        if self.design is None:
            return prior, ScaledIdentity(jnp.ones((), self.dtype), self.matrix_shape[0]), noise
        return prior, as_matrix(self.design), noise

    def _structured_total(self) -> tuple[Any, Any]:
        H = None if self.design is None else as_matrix(self.design)
        return structured_total(as_matrix(self.prior), H, as_matrix(self.noise))

    def gain(self) -> Gain:
        """That of one matrix."""
        (prior, H, noise), total = self.parts(), self._structured_total()[0]
        has_roots = (
            not self.matrix_traits.may_be_singular and prior.cost_of("root") is not Cost.DENSE
        )
        if total is None and has_roots:
            found = whitened_observations(
                prior, H.checked_dense(), noise.smooth_root().checked_dense()
            )
            gain = matmul(found.crossed, found.whitener.T)
            return Gain(
                Cholesky(found.factor, lower=True),
                partial(matmul, gain),
                partial(matmul, gain.T),
                partial(log_density_by_whitener, found.whitener),
            )
        if total is None:
            crossed = prior.matmul_columns(H.checked_dense().T)
            total = Semidefinite(H.matmul_columns(crossed) + noise.checked_dense())
        total, back = factorise(total).matrix, H.transpose()
        return Gain(
            total,
            lambda x: prior.matmul_columns(back.matmul_columns(total.solve_columns(x))),
            lambda x: total.solve_columns(H.matmul_columns(prior.matmul_columns(x))),
            partial(log_density, cov=total),
        )

    def _split(self, gain: Gain, x: Array) -> tuple[Array, Array]:
        """(I − G H)ᵀ x and Gᵀ x, on which Σ and R act in Joseph's sum."""
        (_, H, noise), of_noise = self.parts(), gain.transposed(x)
        if self.design is None:
            return gain.total.solve_columns(noise.matmul_columns(x)), of_noise
        return x - H.transpose().matmul_columns(of_noise), of_noise

    def _joined(self, gain: Gain, of_prior: Array, of_noise: Array) -> Array:
        """The transpose of `_split`."""
        _, H, noise = self.parts()
        if self.design is None:
            return noise.matmul_columns(gain.total.solve_columns(of_prior)) + gain.apply(of_noise)
        return of_prior + gain.apply(of_noise - H.matmul_columns(of_prior))

    def matmul_columns(self, x: Array) -> Array:
        (prior, _, noise), gain = self.parts(), self.gain()
        if self.design is None:
            return gain.apply(noise.matmul_columns(x))
        of_prior, of_noise = self._split(gain, x)
        return self._joined(gain, prior.matmul_columns(of_prior), noise.matmul_columns(of_noise))

    def quad_columns(self, x: Array) -> Array:
        (prior, _, noise), (of_prior, of_noise) = self.parts(), self._split(self.gain(), x)
        found = prior.quad_columns(of_prior) + noise.quad_columns(of_noise)
        if self.design is None or may_be_singular(noise):
            return found
        return _unless_rounding(found, prior.quad_columns(x) * least_share_left(x))

    def diagonal(self) -> Array:
        (prior, H, noise), gain = self.parts(), self.gain()
        if self.design is None and noise.matrix_traits.diagonal:
            if shares := self._structured_total()[1]:
                return noise.diagonal() * shares()
            whole, most = noise.diagonal(), MOST_REFINED
            rest = whole * (1 - whole * gain.total.inverse_diagonal())
        else:

            def explained(columns: Array, _: Array) -> Array:
                crossed = prior.matmul_columns(H.transpose().matmul_columns(columns))
                return jnp.sum(gain.apply(columns) * crossed, axis=1)

            whole, most = prior.diagonal(), min(MOST_REFINED, 2 * H.matrix_shape[0])
            rest = whole - sum_over_columns(explained, H.matrix_shape[0], self.dtype)
        worst = lax.top_k(-lax.stop_gradient(rest / whole), min(most, len(rest)))[1]
        chosen = jnp.arange(len(rest), dtype=worst.dtype)[:, None] == worst[None]
        is_refined = jnp.any(chosen, axis=1)
        refined = jnp.zeros_like(rest).at[worst].set(self.quad_columns(chosen.astype(self.dtype)))
        return jnp.where(
            is_refined, refined, _unless_rounding(rest, jnp.where(is_refined, -inf, whole))
        )

    def solve_columns(self, x: Array) -> Array:
        prior, H, noise = self.parts()
        weighed = factorise(noise).solve(H.matmul_columns(x))
        return factorise(prior).solve(x) + H.transpose().matmul_columns(weighed)

    def logdet(self) -> Array:
        prior, _, noise = self.parts()
        of_prior, of_noise = (factorise(A).logdet() for A in (prior, noise))
        return of_prior + (of_noise - balanced_logdet(self.gain().total))

    def semidefiniteness(self) -> Array:
        valid = has_image(self.prior) & is_covariance(as_matrix(self.noise))
        return valid & has_solves(self.gain().total)

    def normals_per_draw(self) -> int:
        return sum(A.sampling_root().matrix_shape[1] for A in self.parts()[::2])

    def draws_from(self, normals: Array) -> Array:
        """(I − G H) x + G ε, for a draw x of the prior and a draw ε of the noise."""
        of_prior, of_noise = (A.sampling_root() for A in self.parts()[::2])
        first, second = jnp.split(normals, [of_prior.matrix_shape[1]])
        draws = of_prior.matmul_columns(first), of_noise.matmul_columns(second)
        return self._joined(self.gain(), *draws)

    def block_on(self, indices: Array, chosen: Array) -> Array:
        (prior, _, noise), (x, y) = self.parts(), self._split(self.gain(), chosen)
        return matmul(x.T, prior.matmul_columns(x)) + matmul(y.T, noise.matmul_columns(y))

    def covariance_form(self) -> AbstractMatrix:
        if not self.matrix_traits.may_be_singular:
            return self
        return Conditioned(definite(self.prior), self.design, definite(self.noise))

    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        prior, noise = (
            as_matrix(A).positive_multiple(factor, root) for A in (self.prior, self.noise)
        )
        return Conditioned(as_result(prior), self.design, as_result(noise))


def _unless_rounding(rest: Array, whole: Array) -> Array:
    """What a subtraction left of `whole`, or NaN if it kept under a third of the digits."""
    return nan_unless(rest >= least_share_left(rest) * whole, rest)
