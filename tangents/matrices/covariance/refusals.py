"""The errors of eager calls, whose traced forms give NaN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tangents.core.staging import compiled
from tangents.core.trees import is_inexact, is_traced
from tangents.matrices.abstract.base import may_be_singular
from tangents.matrices.abstract.factorised import faults_of
from tangents.matrices.abstract.iterative import iterative_parts
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.status import Fault, Status
from tangents.matrices.covariance.validity import has_image

TOO_VAGUE_FOR_ENTRIES = Fault(
    "Rounding would decide the rank of the result: this Semidefinite is so much vaguer in some "
    "directions than in others that its entries cannot hold both. Start from a Cholesky, which "
    "holds a root, or use float64 or a tighter prior. If the noise is meant to be zero, pass "
    "noise=None."
)


def _floats(tree: Any) -> list[np.ndarray]:
    return [np.asarray(x) for x in jax.tree.leaves(tree) if is_inexact(x)]


def holds_nan(tree: Any) -> bool:
    return any(np.isnan(x).any() for x in _floats(tree))


_has_image = compiled(lambda cov: jnp.all(has_image(cov)))


def refuse(status: Status, sources: Any = (), valid: tuple[Any, ...] = ()) -> None:
    """Raise the first fault of a concrete `status`.

    A NaN among the `sources`, or an invalid covariance among those that should be `valid`, fails
    the checks too. The fault's message would then name the wrong cause, so the NaN is passed on.
    """
    if (fault := status.known_fault()) is None or is_traced(sources):
        return
    # A valid covariance may hold an infinite precision, and NaN in storage that is not read.
    checked = set(map(id, jax.tree.leaves(valid)))
    others = [x for x in jax.tree.leaves(sources) if id(x) not in checked]
    are_valid = all(cov is None or _has_image(cov) for cov in valid)
    if are_valid and all(np.isfinite(x).all() for x in _floats(others)):
        raise fault.error(fault.message)


def refuse_nan(result: Any, sources: Any, fault: Fault, valid: tuple[Any, ...] = ()) -> None:
    """`refuse`, for a call that has one way to fail, and whose result shows that by its NaN."""
    if not is_traced(result):
        refuse(fault.when(np.array(holds_nan(result))), sources, valid)  # type: ignore[arg-type]


def refuse_unsolved(result: Any, sources: Any) -> None:
    """Raise if an iterative method among the `sources` has left a concrete result NaN."""
    for part in iterative_parts(sources):
        refuse_nan(result, sources, part.failure)


_own_faults = compiled(lambda cov: faults_of(factorise(cov).matrix))


def refuse_own_faults(result: Any, cov: Any, others: Any = None) -> None:
    """The same for a result that needs a determinant, which a type may have reasons to refuse."""
    if not is_traced((result, cov, others)) and holds_nan(result):
        refuse(_own_faults(cov), (cov, others))
        refuse_unsolved(result, (cov, others))


_is_definite = compiled(lambda cov: factorise(cov).status.ok)


def with_density(result: Any, what: str, *covariances: Any, points: Any = None) -> Any:
    """The result of an operation that needs a density, unless a singular covariance left it NaN."""
    if is_traced((result, covariances, points)) or not holds_nan(result):
        return result
    for cov in covariances:
        refuse_own_faults(result, cov, points)
    for cov in covariances:
        faults = np.argwhere(~np.asarray(_is_definite(cov))).tolist()
        if not (faults or may_be_singular(cov)):
            continue
        place = f" at batch index {tuple(faults[0])}" if faults and faults[0] else ""
        refuse_nan(
            result,
            (covariances, points),
            Fault(
                f"This {type(cov).__name__} covariance{place} is singular to working precision, "
                f"so its Gaussian has no {what}. Take the marginal of coordinates that are "
                "independent, or add noise with `affine`. If it is not meant to be singular, use "
                "float64."
            ),
            valid=covariances,
        )
    return result
