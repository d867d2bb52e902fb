"""Each observation given all the others.

With S for the covariance of y, and e for y less its mean, the variance is 1 / (S⁻¹)ᵢᵢ and the
residual is that times (S⁻¹ e)ᵢ. Where S is at hand, that is all. Otherwise both follow from the
posterior, by a difference that cancels if the noise is far below the variance.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import TangentError
from tangents.inference.conditioning.updating import read_observations, update
from tangents.inference.variances import variances
from tangents.kernels.arrays import epsilon, nan_unless, symmetric_part
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.abstract.iterative import iterative_parts
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.refusals import refuse, with_density
from tangents.matrices.covariance.status import Fault
from tangents.matrices.covariance.validity import has_image
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.diagonal.matrix import ScaledIdentity
from tangents.matrices.dispatch.pairs import structured_sum
from tangents.matrices.inverse import Inverse, holds_inverse, unwrap_inverse
from tangents.matrices.reading.inputs import in_common_dtype
from tangents.matrices.reading.operands import as_matrix, operation

_CANCELS = Fault(
    "Some observation is fitted almost by itself alone, so at this precision the others say "
    "nothing about it. It may be the only one to fix a flat effect, as a category with one "
    "member is: drop it, or give that effect a proper prior. If the noise is just very small, "
    "use float64.",
    TangentError,
)


def _of_observations(cov: AbstractMatrix, H: AbstractMatrix | None, noise: Any) -> Any:
    """S, if the diagonal of its inverse costs no more than the posterior's variances would."""
    if holds_improper(cov) or holds_inverse(cov) or iterative_parts(cov):
        return None
    if cov.matrix_traits.stores_dense and (H is None or H.matrix_shape[0] <= H.matrix_shape[1]):
        signal = cov.checked_dense()
        signal = signal if H is None else H.matmul_columns(H.matmul_columns(signal).T)
        return PDMat(symmetric_part(signal) + jnp.diag(noise.diagonal()))
    S = structured_sum(cov, noise) if H is None else None
    return S if S is not None and Inverse(S).cost_of("diagonal") < Cost.CHUNKED else None


@operation
def _directly(mean: Array, cov: Any, H: Any, y: Array, noise: Any) -> Any:
    def one(mean: Array, y: Array, cov: Any, H: Any, noise: Any) -> Any:
        if (S := _of_observations(cov, H, noise)) is None:
            return None
        S = factorise(S).matrix
        surprise = y[:, None] - (mean[:, None] if H is None else H.matmul_columns(mean[:, None]))
        variance = nan_unless(has_image(cov) & jnp.isfinite(S.logdet()), 1 / Inverse(S).diagonal())
        return y - variance * S.solve_columns(surprise)[:, 0], variance

    H = None if H is None else as_matrix(H)
    given = in_common_dtype(mean, y, as_matrix(cov), H, as_matrix(noise))
    return vectorize(one, 1, 1, MATRIX, MATRIX, MATRIX)(*given)


@operation
def _from_posterior(mean: Array, cov: Any, H: Any, y: Array, noise: Any) -> Any:
    def one(mean: Array, y: Array, H: Any, noise: Any, fitted: Array) -> Any:
        share = 1 - fitted / noise.diagonal()
        has_digits = share > epsilon(share) ** 0.5
        residual = y - H.matmul_columns(mean[:, None])[:, 0]
        found = y - residual / share, noise.diagonal() / share
        status = _CANCELS.when(jnp.any(~has_digits & ~jnp.isnan(share)))
        return tuple(nan_unless(has_digits, x) for x in found), status

    H = ScaledIdentity(jnp.ones((), mean.dtype), y.shape[-1]) if H is None else as_matrix(H)
    given = in_common_dtype(mean, y, H, as_matrix(noise), variances(cov, H))
    return vectorize(one, 1, 1, MATRIX, MATRIX, 1)(*given)


def leave_one_out(mean: Array, cov: Any, H: Any, y: Any, noise: Any) -> tuple[Array, Array]:
    H, y, noise, _ = read_observations(mean.shape[-1], H, y, noise, None)
    if noise is None or not unwrap_inverse(as_matrix(noise)).matrix_traits.diagonal:
        raise TangentError(
            "leave_one_out needs diagonal noise, such as `ScaledIdentity(variance, m)` or a "
            "`Diagonal`. Move any correlated part of it into the prior."
        )
    if (found := _directly(mean, cov, H, y, noise)) is not None:
        return with_density(found, "density of its observations", cov, points=(mean, H, y, noise))
    new_mean, new_cov, _ = update(mean, cov, H, y, noise, None, False, True)
    found, status = _from_posterior(new_mean, new_cov, H, y, noise)
    refuse(status)
    return found
