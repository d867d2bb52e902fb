"""Errors that say where, what was expected, what came, and what to do."""

from math import prod
from typing import Literal, NamedTuple

Mismatch = Literal["tree", "field", "shape", "dtype", "device", "layout"]

DENSE_LIMIT = 2**30


class TangentError(ValueError):
    """The base of every error that `tangents` raises about its input.

    Examples:
        >>> import tangents as tg
        >>> try:
        ...     tg.solve(tg.Diagonal([1, 2]), [1, 2, 3])
        ... except tg.TangentError as error:
        ...     print(isinstance(error, ValueError))
        True
    """


class TangentMismatchError(TangentError):
    """A tangent or cotangent does not fit its primal.

    Attributes:
        kind: `"tree"`, `"field"`, `"shape"`, `"dtype"`, `"device"` or `"layout"`.
        path: Where in the primal, such as `['q'].cov.factor`.
        rule: The name of the rule that produced it, if one did.

    Examples:
        >>> import jax.numpy as jnp, tangents as tg
        >>> try:
        ...     tg.project({"w": jnp.ones(2)}, {"w": jnp.ones(3)})
        ... except tg.TangentMismatchError as error:
        ...     print(error.kind, error.path)
        shape ['w']
    """

    kind: Mismatch
    path: str
    rule: str | None


class NotPositiveDefiniteError(TangentError):
    """A covariance is indefinite, not finite or not symmetric, or is singular where it may not be.

    Examples:
        >>> import tangents as tg
        >>> try:
        ...     tg.MvNormal(0, [[1, 2], [2, 1]])
        ... except tg.NotPositiveDefiniteError as error:
        ...     print(str(error)[:39])
        The covariance is not positive definite
    """


class Site(NamedTuple):
    """A place in a primal, and the rule whose result is being read there."""

    path: str = ""
    rule: str | None = None

    def child(self, step: str) -> "Site":
        return Site(self.path + step, self.rule)

    def __str__(self) -> str:
        place = f"at {self.path}" if self.path else "at the root"
        return f"{place}, from the rule of `{self.rule}`" if self.rule else place

    def mismatch(
        self, kind: Mismatch, expected: object, received: object, remedy: str
    ) -> TangentMismatchError:
        error = TangentMismatchError(
            f"Wrong {kind} {self}: expected {expected}, but got {received}. {remedy}"
        )
        error.kind, error.path, error.rule = kind, self.path, self.rule
        return error


def is_formable(shape: tuple[int, ...]) -> bool:
    """Whether the library will form a dense matrix of this shape from structured input.

    Examples:
        >>> from tangents.protocol import is_formable
        >>> is_formable((1000, 1000)), is_formable((40_000, 40_000))
        (True, False)
    """
    return prod(shape[-2:]) <= DENSE_LIMIT


def require_formable(
    shape: tuple[int, ...],
    *sources: object,
    remedy: str = "Use an operation that keeps the structure",
) -> None:
    """Refuse, while tracing, to form a dense matrix that is unlikely to fit in memory."""
    if not is_formable(shape):
        names = " and ".join(type(source).__name__ for source in sources)
        raise TangentError(
            f"This would form a dense matrix of shape {shape[-2:]} from {names}, which is over the "
            f"limit of 2**30 entries. {remedy}, or call `to_dense` first to insist."
        )


class NotAnArrayError(TangentError, TypeError):
    pass
