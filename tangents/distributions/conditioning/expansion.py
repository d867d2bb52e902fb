"""A log-likelihood's quadratic expansion in η = H x, as a Gaussian observation.

With g and −W for its first and second derivatives, write W = S C S for a positive diagonal S. The
expansion is then an observation of S η with unit noise, if C = I. That is so for a concave term of
one predictor, and `curvature.py` takes care of any other C. So a step of Newton's method is an
`update`, and keeps whatever structure that does.

η is held as `(m, k)`, with a row for each term, and W as `(m, k, k)`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.distributions.conditioning.likelihoods import as_varied_as
from tangents.distributions.conditioning.masks import scaled_rows
from tangents.distributions.conditioning.posterior import (
    CurvedPosterior,
    Posterior,
    Request,
    find_posterior,
    normalising_constant,
)
from tangents.distributions.conditioning.zero_variances import with_floor
from tangents.distributions.density import balanced_squares
from tangents.distributions.validity import may_be_singular
from tangents.kernels.arrays import at_least, diagonal
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices import AbstractMatrix, ScaledIdentity
from tangents.matrices.block_diagonal import BlockDiagonal
from tangents.matrices.diagonal import Diagonal
from tangents.matrices.symmetric import Symmetric


def applied(W: Array, x: Array) -> Array:
    return jnp.sum(W * x[:, None], axis=2)


class Weights(NamedTuple):
    scales: Array  # S, `(m, k)`
    shape: Array  # C, whose eigenvalues are at most 1

    @classmethod
    def of(cls, W: Array) -> "Weights":
        if W.shape[1] == 1:
            signs = jnp.where(W < 0, -1, 1).astype(W.dtype)
            return cls(_root((signs * W)[:, 0]), signs)
        # No entry of W is above the product of its two sizes, even beside a diagonal of zeros.
        entries = jnp.abs(lax.stop_gradient(W))
        own = jnp.sqrt(_floored(diagonal(entries)))
        sizes = jnp.max(entries / jnp.maximum(own[:, None], jnp.sqrt(entries)), axis=2)
        scales = (2 * W.shape[1]) ** 0.5 * jnp.maximum(own, sizes)
        return cls(scales, W / scales[:, :, None] / scales[:, None])

    def made_positive(self, where: Array) -> "Weights":
        """If `where`, the same with C = I. A step with those always climbs."""
        return self._replace(
            shape=jnp.where(
                where, jnp.eye(self.shape.shape[1], dtype=self.shape.dtype)[None], self.shape
            )
        )

    def is_floored(self) -> Array:
        """Where S is only the floor that keeps it positive, since W is smaller still."""
        return self.scales**2 <= 4 * self.scales.shape[1] * curvature_floor(self.scales)

    def whole(self) -> Array:
        return self.scales[:, :, None] * self.shape * self.scales[:, None]


class Model(NamedTuple):
    mean: Array
    cov: AbstractMatrix
    H: AbstractMatrix
    terms: Callable[[Array], Array]
    width: int
    request: Request

    @classmethod
    def of(
        cls,
        mean: Array,
        cov: AbstractMatrix,
        H: AbstractMatrix,
        terms: Any,
        width: int,
        **options: bool,
    ) -> "Model":
        mean = as_varied_as(terms, mean, H)
        bare = cls(mean, cov, H, terms, width, Request(cov, jnp.array(True)))
        weights = jnp.abs(diagonal(bare.curvature(lax.stop_gradient(bare.image(mean))))).ravel()
        prior = with_floor(cov, H, jnp.where(jnp.isfinite(weights) & (weights > 0), weights, 1))
        return bare._replace(cov=prior, request=Request.of(prior, mean.dtype, **options))

    def image(self, x: Array) -> Array:
        return self.H.matmul_columns(x[:, None]).reshape(-1, self.width)

    def slope(self, eta: Array) -> Array:
        return jax.grad(lambda eta: jnp.sum(self.terms(eta)))(eta)

    def curvature(self, eta: Array) -> Array:
        def column(direction: Array) -> Array:
            return -jax.jvp(self.slope, (eta,), (jnp.ones_like(eta) * direction[None],))[1]

        return jax.vmap(column, out_axes=2)(jnp.eye(self.width, dtype=eta.dtype))

    def _observed(self, scales: Array, request: Request) -> Posterior:
        noise = ScaledIdentity(jnp.ones((), scales.dtype), scales.size)
        return find_posterior(self.cov, scaled_rows(self.H, scales.ravel()), noise, request)

    def posterior(self, weights: Weights, is_search: bool = False) -> Posterior:
        """It is a `CurvedPosterior`, unless its class could only take C as I."""
        C = weights.shape
        curvature = Diagonal(C.ravel()) if self.width == 1 else BlockDiagonal(Symmetric(C))
        return self._observed(
            weights.scales, self.request._replace(curvature=curvature, is_search=is_search)
        )

    def squares(self, shift: Array, pull: Array, scales: Array) -> Array:
        """shiftᵀ Σ⁻¹ shift, for a shift with Σ⁻¹ shift = Hᵀ `pull`."""
        anchored = self.request.anchored
        prior = anchored.whole if anchored else self.request.prior
        if prior is not None and not may_be_singular(prior):
            return balanced_squares(prior, shift)
        if anchored and not may_be_singular(solved := anchored.tied_down()[1]):
            return anchored.squares(solved, shift[:, None])[0]
        # Σ has no inverse. The sum of pull · H shift would do, but under strong data the pull is a
        # small difference of large terms. The shift is also what observing S H x as S H shift +
        # pull / S would give, so the strong rows' part is read from the evidence of that.
        moved, S = self.image(shift), lax.stop_gradient(scales)
        is_strong, seen = jnp.abs(pull) < S * S * jnp.abs(moved), S * moved + pull / S
        strong, weak = jnp.where(is_strong, seen, 0), jnp.where(is_strong, 0, seen)
        found: Any = self._observed(S, self.request._replace(is_search=True))
        of_strong = found.log_evidence(0 * strong.ravel()) - found.log_evidence(strong.ravel())
        crossed = weak * S * self.image(found.shift((2 * strong + weak).reshape(-1, 1))[:, 0])
        rest = jnp.where(
            is_strong,
            -((jnp.where(is_strong, pull, 0) / S) ** 2),
            moved * (S * S * moved + 2 * pull),
        )
        return 2 * of_strong + jnp.sum(rest - crossed)

    def kept_volume(self, found: Posterior) -> Array:
        """½ log det of the posterior's covariance over the prior's: the evidence of no surprise."""
        assert found.log_evidence
        nothing = jnp.zeros_like(self.image(self.mean).ravel())
        return found.log_evidence(nothing) + normalising_constant(nothing)

    def newton(
        self, weights: Weights, shift: Array, weight: Array | float = 1.0
    ) -> tuple[Array, Weights]:
        """x − μ after one step, and the weights that it used. The mode is a fixed point."""
        posterior = self.posterior(weights, is_search=True)
        weights = (
            weights
            if isinstance(posterior, CurvedPosterior)
            else weights.made_positive(jnp.array(True))
        )
        slope = weight * self.slope(self.image(self.mean + shift))
        surprise = (
            applied(weights.shape, weights.scales * self.image(shift)) + slope / weights.scales
        )
        return posterior.shift(surprise.reshape(-1, 1))[:, 0], weights


def curvature_floor(like: Array) -> float:
    return float(jnp.finfo(like.dtype).tiny) ** 0.75


def _floored(curvature: Array) -> Array:
    return at_least(curvature_floor(curvature), curvature)


@lasting_jvp
def _root(curvature: Array) -> Array:
    """√w. A term with no curvature may still have a slope, so w is kept just above zero."""
    return jnp.sqrt(_floored(curvature))


@_root.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """At w = 0, second derivatives through a root are made of rounding, if w moves at all.

    So there, the slope's own derivative is scaled until it overflows, unless it is exactly zero.
    """
    (w,), root = primals, _root(*primals)
    fixed = lax.stop_gradient(_floored(w))
    change = (w - lax.stop_gradient(w)) / fixed * jnp.where(w > 0, 1, jnp.finfo(w.dtype).max)
    return root, tangents[0] * (lax.rsqrt(fixed) / 2 * lax.rsqrt(1 + change))
