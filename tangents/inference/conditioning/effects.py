"""A few dense effects β beside a structured block f, seen as y = X β + Z f + ε.

Each row of Z reads one coordinate of f. So given β, the data add only the diagonal Zᵀ R⁻¹ Z to the
precision of f, as if each coordinate were seen once. That is an update that the block's own route
serves. The columns of X go through it beside y, and their posterior means G say how f follows β.
The data then add Xᵀ R⁻¹ (X − Z G) to the precision of β.

Below, the rows have been divided by the noise's deviations, so R = I.
"""

from math import log, pi
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.inference.conditioning.improper import LEFT_FLAT
from tangents.inference.conditioning.observation import NoStructure, Observation, Solver
from tangents.inference.conditioning.summed import TOO_VAGUE
from tangents.kernels.arrays import diagonal, epsilon, matmul, symmetric_part
from tangents.kernels.linalg import general
from tangents.kernels.linalg.triangular import is_semidefinite
from tangents.kernels.singularity import generic_column, least_share_with_digits
from tangents.kernels.units import inverse_root, root_or_zero, sum_of_logs
from tangents.kernels.xla.lasting import nan_derivative_unless
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.blocks.filling import filling_block
from tangents.matrices.blocks.matrix import listed_blocks
from tangents.matrices.covariance.density import normalising_constant
from tangents.matrices.covariance.factor import Factor, factorise
from tangents.matrices.covariance.status import Fault, Status
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.diagonal.matrix import Diagonal, ScaledIdentity
from tangents.matrices.dispatch.posterior import Conditional
from tangents.matrices.implicit.effects import WithEffects, joined_around
from tangents.matrices.improper.flat import Flat
from tangents.matrices.inverse import unwrap_inverse
from tangents.matrices.sparse.algebra import holds_sparse
from tangents.matrices.sparse.selection import Selection, split_design

_UNEVEN = Fault(
    "This prior keeps its structure only if every coordinate is observed with the same weight, but "
    "H's entries differ. Wrap the large block in Estimated(A, error=…), or pass dense=True.",
    TangentError,
)


class _Prior(NamedTuple):
    block: range
    large: AbstractMatrix
    effects: Array  # the covariance of β, with the identity's rows where it is flat
    is_flat: np.ndarray
    gain: Array | None = None  # if f already follows β, as after an earlier update


def _read_prior(cov: AbstractMatrix, dtype: Any) -> _Prior | None:
    if isinstance(cov, WithEffects):
        effects, rest = cov.parts()
        return _Prior(
            cov.block, rest, effects.checked_dense(), np.zeros(cov.gain.shape[1], bool), cov.gain
        )
    blocks, large = listed_blocks(cov), filling_block(cov)
    if large is None or any(holds_improper(A) and not isinstance(A, Flat) for A in blocks):
        return None
    sizes, place = [A.matrix_shape[0] for A in blocks], [A is large for A in blocks].index(True)
    start, small = sum(sizes[:place]), blocks[:place] + blocks[place + 1 :]
    dense = [jnp.eye(A.n, dtype=dtype) if isinstance(A, Flat) else A.checked_dense() for A in small]
    is_flat = np.array([isinstance(A, Flat) for A in small for _ in range(A.matrix_shape[0])], bool)
    stacked = block_diag(*dense) if dense else jnp.zeros((0, 0), dtype)
    return _Prior(range(start, start + sizes[place]), large, stacked, is_flat)


class _Given(NamedTuple):
    """The update of f for known effects."""

    posterior: Conditional
    Z: Selection
    weights: Array  # the diagonal of Zᵀ Z

    def _merged(self, y: Array) -> Array:
        """One observation of each coordinate, which tells as much as its rows do."""
        scale = inverse_root(jnp.where(self.weights > 0, self.weights, 1))
        return scale[:, None] * self.Z.transposed_times(y)

    def shift(self, y: Array) -> Array:
        return self.posterior.shift(self._merged(y))

    def log_evidence(self, y: Array) -> Array:
        """That of the merged observations, and that of the rows' scatter about them."""
        merged = self._merged(y[:, None])
        scale = inverse_root(jnp.where(self.weights > 0, self.weights, 1))
        scatter = y[:, None] - self.Z.times(scale[:, None] * merged)
        constants = normalising_constant(merged) - normalising_constant(y)
        return (
            self.posterior.log_evidence(merged[:, 0]) - jnp.sum(scatter * scatter) / 2 + constants
        )


def _given_effects(
    large: AbstractMatrix, Z: Selection, scale: Array, seen: Observation, solve: Solver
) -> _Given:
    """`scale` is 1 over each row's deviation."""
    prior, dtype = factorise(large, "improper", scale.dtype), scale.dtype
    identity = ScaledIdentity(jnp.ones((), dtype), Z.n)
    unit, own = (
        Factor(identity, identity, True, None, Status()),
        Z._replace(weights=scale * Z.weights),
    )
    weights, curvature = own.summed(own.weights**2), None
    if seen.curvature is not None:
        signed = own.summed(seen.curvature.diagonal() * own.weights**2)
        is_concave = signed == weights
        curvature = Diagonal(jnp.where(is_concave, 1, signed / jnp.where(is_concave, 1, weights)))
    try:
        merged = Observation(Diagonal(root_or_zero(weights)), unit, curvature=curvature)
        return _Given(solve(prior, merged, False), own, weights)
    except NoStructure:
        if curvature is not None or not (
            isinstance(seen.noise.cov, ScaledIdentity) and Z.is_even()
        ):
            raise
    # Some structures last only under equal weights. The pattern allows for those, and the values
    # must bear it out. No entry of Z can then move by itself, so there is no derivative in them.
    squares = Z.summed(nan_derivative_unless(jnp.array(False), Z.weights) ** 2)
    weights = scale[0] ** 2 * squares
    found = solve(prior, Observation(ScaledIdentity(jnp.sqrt(weights[0]), Z.n), unit), False)
    is_even = jnp.all(jnp.abs(squares - squares[0]) <= 4 * epsilon(squares) * squares[0])
    return _Given(found.requiring(_UNEVEN.unless(is_even), of_input=True), own, weights)


class _Effects(NamedTuple):
    """The update of β, with f integrated out.

    Let Σ be the prior's `effects`, J the identity with zeros where β is flat, and P what the data
    add to the precision. The covariance is (J + Σ P)⁻¹ Σ, which is smooth as a variance vanishes.
    """

    prior: _Prior
    given: _Given
    X: Array
    curvature: Array  # a column, for each row
    G: Array
    system: Array  # J + Σ P

    @classmethod
    def of(cls, prior: _Prior, given: _Given, X: Array, curvature: Array) -> "_Effects":
        G, own = given.shift(curvature * X), jnp.diag((~prior.is_flat).astype(X.dtype))
        gained = symmetric_part(matmul(X.T, curvature * (X - given.Z.times(G))))
        return cls(prior, given, X, curvature, G, own + matmul(prior.effects, gained))

    def means(self, y: Array) -> tuple[Array, Array, Array]:
        """Those of β, and of f less what the prior's own gain gives it, and Σ⁻¹ β."""
        G, system, means = self.G, self.system, self.given.shift(y)
        pull = general.solve(
            system.T, matmul(self.X.T, y - self.curvature * self.given.Z.times(means))
        )
        beta = matmul(self.prior.effects, pull)
        return beta, means - matmul(G, beta), pull

    def shift(self, y: Array) -> Array:
        beta, rest, _ = self.means(y)
        rest += 0 if self.prior.gain is None else matmul(self.prior.gain, beta)
        return joined_around(beta, rest, self.prior.block)

    def log_evidence(self, y: Array) -> Array:
        (beta, _, pull), is_flat = self.means(y[:, None]), self.prior.is_flat
        squares = jnp.sum(jnp.where(is_flat[:, None], 0, beta * pull))
        volume = general.logdet(self.system) - int(is_flat.sum()) * log(2 * pi)
        return self.given.log_evidence(y - matmul(self.X, beta)[:, 0]) - (squares + volume) / 2

    def conditional(self) -> Conditional:
        G, system, prior = self.G, self.system, self.prior
        cov = symmetric_part(general.solve(system, prior.effects))
        # P is a difference, with the rounding of Xᵀ X.
        doubt = diagonal(cov) * jnp.sum(self.X * self.X, axis=0) * least_share_with_digits(cov)
        valid = jnp.all(doubt < 1) & is_semidefinite(lax.stop_gradient(cov))
        gain, inner = -G if prior.gain is None else prior.gain - G, self.given.posterior
        return inner._replace(
            cov=WithEffects(Semidefinite(cov), gain, inner.cov, prior.block.start),
            shift=self.shift,
            log_evidence=self.log_evidence,
        ).requiring((LEFT_FLAT if prior.is_flat.any() else TOO_VAGUE).unless(valid))


def _zero_unless_cancelled(given: _Given, noise: AbstractMatrix) -> Array:
    """Zero, whose gradient in the noise is NaN once the data leave too little residual.

    That gradient is a difference of terms in 1 / r². A probe measures the share that is left.
    """
    x = generic_column(noise.matrix_shape[0], noise.dtype)
    left = lax.stop_gradient(jnp.sum(x * (x - given.Z.times(given.shift(x)))) / jnp.sum(x * x))
    return 0 * nan_derivative_unless(left * left > epsilon(x), jnp.sum(noise.diagonal()))


def beside_effects(
    prior: Factor, seen: Observation, dense: bool, solve: Solver
) -> Conditional | None:
    """The posterior as a `WithEffects`, or in the block's own class if there are no effects."""
    noise, W = unwrap_inverse(seen.noise.matrix), seen.curvature
    are_diagonal = noise.matrix_traits.diagonal and (W is None or W.matrix_traits.diagonal)
    if dense or not (are_diagonal and seen.noise.is_definite and holds_sparse(seen.H)):
        return None
    read = _read_prior(prior.cov, noise.dtype)
    if read is None or (design := split_design(seen.H, read.block)) is None:
        return None
    (X, Z), scale = design, inverse_root(noise.diagonal())
    try:
        given = _given_effects(read.large, Z, scale, seen, solve)
    except NoStructure:
        return None
    found = given.posterior._replace(shift=given.shift, log_evidence=given.log_evidence)
    if X.shape[1]:
        X = scale[:, None] * (X if read.gain is None else X + Z.times(read.gain))
        curvature = W.diagonal() if W is not None and found.has_curvature else jnp.ones_like(scale)
        found = _Effects.of(read, given, X, curvature[:, None]).conditional()

    def log_evidence(surprise: Array) -> Array:
        value = found.log_evidence(scale * surprise) + sum_of_logs(scale)
        return value if W is not None else value + _zero_unless_cancelled(given, noise)

    return found._replace(
        shift=lambda x: found.shift(scale[:, None] * x), log_evidence=log_evidence
    )
