"""The covariance that a stable system settles to."""

from typing import Any

from jaxtyping import Array

from tangents.core.batching import vectorize
from tangents.distributions.series.arguments import as_shocks, as_transition
from tangents.distributions.singular import refuse_nan
from tangents.distributions.validity import has_image
from tangents.kernels.arrays import nan_unless, symmetric_part
from tangents.kernels.series import stationary as kernel
from tangents.matrices.abstract.base import MatrixLike
from tangents.matrices.reading.operands import as_matrix, in_one_precision, operation
from tangents.matrices.semidefinite import Semidefinite


@operation
def _stationary(transition: Any, noise: Any) -> Array:
    F, Q = in_one_precision(transition, noise)
    valid = has_image(Q)[..., None, None]
    Q = nan_unless(valid, symmetric_part(Q.checked_dense()))
    return vectorize(kernel.stationary, 2, 2)(F.checked_dense(), Q)


def stationary(transition: MatrixLike, noise: MatrixLike) -> Semidefinite:
    """The covariance P = F P Fᵀ + Q of a state that has always moved by F, with noise Q.

    Raises:
        NotPositiveDefiniteError: If F has an eigenvalue on or outside the unit circle, or within
            rounding of it. Traced, the result is NaN.

    Examples:
        >>> import tangents as tg
        >>> round(float(tg.stationary([[0.5]], [[3]]).matrix[0, 0]), 4)
        4.0
    """
    transition = as_transition(transition)
    noise = as_shocks(noise, as_matrix(transition).matrix_shape[0], "noise", "the transition")
    found = _stationary(transition, noise)
    message = (
        "The transition is unstable: it has an eigenvalue on or outside the unit circle, or within "
        "rounding of it, so the state has no stationary covariance. Start such states as Flat."
    )
    refuse_nan(found, (transition, noise), message)
    return Semidefinite(found)
