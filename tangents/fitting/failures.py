"""Why a search has found no maximum, in the words that users get."""

import numpy as np
from jaxtyping import PyTree

from tangents.core.errors import TangentError

RUNS_OFF = (
    "The objective has no maximum: it never falls, far along {}. With binary or count data, look "
    "for a predictor that separates the outcomes, and drop it or add a prior. If this is the "
    "logarithm of a variance, hold the variance in a `Diagonal` or a `ScaledIdentity`, which may "
    "end at zero."
)
UNDETERMINED = (
    "The data do not determine {}: the objective is flat along a ridge there, or too nearly so. "
    "Drop or fix a redundant parameter, centre a regressor with a large origin, or add a prior."
)
MEETS_WALL = (
    "The objective still rises along {} where it, or its gradient, stops being finite. It may have "
    "no maximum, as when a model fits its data exactly. If a number must be positive, hold it in a "
    "`Diagonal` or a `ScaledIdentity`."
)
ROUGH = (
    "The objective is not smooth in {} at its best point, so it has no Hessian. Look for a kink, "
    "for a step that is rounded to float32, or for a derivative rule that is wrong."
)
STILL_MOVING = (
    "The search did not converge, and was still moving {}. The objective may have no maximum: "
    "check its sign, since `fit` maximises. If it has one, start again from this error's "
    "`parameters`."
)


class FitError(TangentError):
    """`fit` found no maximum that the data determine, or `expectation` no proper posterior.

    Attributes:
        parameters: The best point so far, as a pytree like `start`.

    Examples:
        >>> import tangents as tg
        >>> try:
        ...     tg.fit(lambda p: -((p["a"] + p["b"] - 3) ** 2), {"a": 0, "b": 0})
        ... except tg.FitError as error:
        ...     print(str(error)[:33], round(sum(error.parameters.values()), 3))
        The data do not determine a and b 3.0
    """

    parameters: PyTree


class Unfit(Exception):
    """A failure in terms of free numbers, which `fit` then names.

    Each of the `directions` is in the numbers' own units, and its large entries are to blame.
    """

    def __init__(self, cause: str, directions: list[np.ndarray]):
        sizes = np.abs(np.nan_to_num(directions))
        self.cause = cause
        self.is_involved = np.any(sizes >= np.max(sizes, axis=1, keepdims=True) / 20, axis=0)
