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

from tangents.inference.approximate.likelihoods import as_varied_as
from tangents.inference.conditioning.masks import scaled_rows
from tangents.inference.conditioning.observation import Observation
from tangents.inference.conditioning.routes import find_posterior, route_posterior
from tangents.inference.conditioning.zero_variances import with_floor
from tangents.kernels.arrays import at_least, diagonal
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.abstract.base import AbstractMatrix, may_be_singular
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.covariance.density import normalising_constant
from tangents.matrices.covariance.factor import Factor, factorise
from tangents.matrices.covariance.status import Status
from tangents.matrices.dense.symmetric import Symmetric
from tangents.matrices.diagonal.matrix import Diagonal, ScaledIdentity
from tangents.matrices.dispatch.posterior import Conditional
from tangents.matrices.forms import balanced_squares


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
    """One Gaussian prior, and a log-likelihood of H x."""

    mean: Array
    prior: Factor  # with a floor under each variance of zero
    H: AbstractMatrix
    terms: Callable[[Array], Array]
    width: int
    is_direct: bool  # the user gave no H
    dense: bool

    @classmethod
    def of(
        cls, mean: Array, cov: AbstractMatrix, H: AbstractMatrix, terms: Any, *options: Any
    ) -> "Model":
        """`options` are the fields from `width` on."""
        terms = jax.jit(terms)  # so that it, and each derivative of it, is traced once
        mean = as_varied_as(terms, mean, H)
        bare = cls(mean, Factor(cov, cov, False), H, terms, *options)
        weights = jnp.abs(diagonal(bare.curvature(lax.stop_gradient(bare.image(mean))))).ravel()
        floored = with_floor(cov, H, jnp.where(jnp.isfinite(weights) & (weights > 0), weights, 1))
        return bare._replace(prior=factorise(floored, "improper", mean.dtype))

    def image(self, x: Array) -> Array:
        return self.H.matmul_columns(x[:, None]).reshape(-1, self.width)

    def slope(self, eta: Array) -> Array:
        return jax.grad(lambda eta: jnp.sum(self.terms(eta)))(eta)

    def curvature(self, eta: Array) -> Array:
        def column(direction: Array) -> Array:
            return -jax.jvp(self.slope, (eta,), (jnp.ones_like(eta) * direction[None],))[1]

        return jax.vmap(column, out_axes=2)(jnp.eye(self.width, dtype=eta.dtype))

    def _observation(self, scales: Array, curvature: AbstractMatrix | None = None) -> Observation:
        noise = ScaledIdentity(jnp.ones((), scales.dtype), scales.size)
        H, unit = scaled_rows(self.H, scales.ravel()), Factor(noise, noise, True, None, Status())
        return Observation(H, unit, self.is_direct, curvature=curvature)

    def posterior(self, weights: Weights, is_search: bool = False) -> Conditional:
        """It `has_curvature`, unless its class could only take C as I."""
        C, solve = weights.shape, route_posterior if is_search else find_posterior
        curvature = Diagonal(C.ravel()) if self.width == 1 else BlockDiagonal(Symmetric(C))
        return solve(self.prior, self._observation(weights.scales, curvature), self.dense)

    def squares(self, shift: Array, pull: Array, scales: Array) -> Array:
        """shiftᵀ Σ⁻¹ shift, for a shift with Σ⁻¹ shift = Hᵀ `pull`."""
        flat = self.prior.directions
        prior = flat.whole if flat else self.prior.matrix
        if prior is not None and not may_be_singular(prior):
            return balanced_squares(prior, shift)
        if flat and not may_be_singular(tied := self.prior.tied_down()[0].matrix):
            return flat.squares(tied, shift[:, None])[0]
        # Σ has no inverse. The sum of pull · H shift would do, but under strong data the pull is a
        # small difference of large terms. The shift is also what observing S H x as S H shift +
        # pull / S would give, so the strong rows' part is read from the evidence of that.
        moved, S = self.image(shift), lax.stop_gradient(scales)
        is_strong, seen = jnp.abs(pull) < S * S * jnp.abs(moved), S * moved + pull / S
        strong, weak = jnp.where(is_strong, seen, 0), jnp.where(is_strong, 0, seen)
        found = route_posterior(self.prior, self._observation(S), self.dense)
        of_strong = found.log_evidence(0 * strong.ravel()) - found.log_evidence(strong.ravel())
        crossed = weak * S * self.image(found.shift((2 * strong + weak).reshape(-1, 1))[:, 0])
        rest = jnp.where(
            is_strong,
            -((jnp.where(is_strong, pull, 0) / S) ** 2),
            moved * (S * S * moved + 2 * pull),
        )
        return 2 * of_strong + jnp.sum(rest - crossed)

    def kept_volume(self, found: Conditional) -> Array:
        """½ log det of the posterior's covariance over the prior's: the evidence of no surprise."""
        nothing = jnp.zeros_like(self.image(self.mean).ravel())
        return found.log_evidence(nothing) + normalising_constant(nothing)

    def newton(
        self, weights: Weights, shift: Array, weight: Array | float = 1.0
    ) -> tuple[Array, Weights]:
        """x − μ after one step, and the weights that it used. The mode is a fixed point."""
        posterior = self.posterior(weights, is_search=True)
        if not posterior.has_curvature:
            weights = weights.made_positive(jnp.array(True))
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
