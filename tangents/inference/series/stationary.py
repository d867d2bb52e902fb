"""The covariance that a stable system settles to."""

from typing import Any

import numpy as np
from jaxtyping import Array

from tangents.core.batching import vectorize
from tangents.core.trees import is_traced
from tangents.inference.series.arguments import as_shocks, as_transition
from tangents.kernels.arrays import nan_unless, symmetric_part
from tangents.matrices.abstract.base import MatrixLike
from tangents.matrices.covariance.refusals import holds_nan, refuse_nan
from tangents.matrices.covariance.status import Fault
from tangents.matrices.covariance.validity import has_image
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.reading.operands import as_matrix, in_one_precision, operation
from tangents.matrices.series.kernels import stationary as kernel


@operation
def _stationary(transition: Any, noise: Any) -> Array:
    F, Q = in_one_precision(transition, noise)
    valid = has_image(Q)[..., None, None]
    Q = nan_unless(valid, symmetric_part(Q.checked_dense()))
    return vectorize(kernel.stationary, 2, 2)(F.checked_dense(), Q)


def _cause(transition: Any) -> str:
    F = np.nan_to_num(np.asarray(as_matrix(transition).checked_dense()))
    if np.abs(np.linalg.eigvals(F.astype(float))).max() < 1 - 4 * np.finfo(F.dtype).eps:
        return (
            "The transition is stable, but its powers grow so far, or fade so slowly, that this "
            "precision cannot sum them. Use float64."
        )
    return (
        "The transition is unstable: it has an eigenvalue on or outside the unit circle, or within "
        "rounding of it, so the state has no stationary covariance. Start such states as Flat."
    )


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
    if not is_traced(found) and holds_nan(found):
        refuse_nan(found, (transition, noise), Fault(_cause(transition)), valid=(noise,))
    return Semidefinite(found)
