"""Derivative rules that the families share: for a fused kernel, and for a log-determinant."""

from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from typing import Any

from jaxtyping import Array

from tangents.core.custom_vjp import custom_vjp, rule
from tangents.kernels.arrays import matmul
from tangents.matrices.abstract.base import AbstractMatrix


def fused_rule(
    kernel: Callable[..., Any],
    pullback: Callable[..., Any],
    output: Callable[[Any], Any] = attrgetter("value"),
    nondiff_argnums: tuple[int, ...] = (),
) -> custom_vjp:
    """The rule for `output(kernel(...))`, whose pullback receives the kernel's whole result."""

    @wraps(kernel)
    def value(*args: Any) -> Any:
        return output(kernel(*args))

    def forward(*args: Any) -> tuple[Any, Any]:
        result = kernel(*args)
        return output(result), result

    rule = custom_vjp(value, nondiff_argnums, forward_mode=True)
    rule.defvjp(forward, pullback)
    return rule


def half_outer(ct: Array, solved: Array) -> Array:
    """ct a aᵀ / 2, for the columns a of `solved`.

    It is written as a matrix product, so that a batch that shares a covariance adds up its outer
    products in a single one.
    """
    return matmul(ct / 2 * solved, solved.T)


@rule
def logdet_rule(A: AbstractMatrix) -> Array:
    return A.logdet()


logdet_rule.defvjp(lambda A: (logdet_rule(A), A), lambda A, ct: (ct * A.logdet_cotangent(),))


def balanced_logdet(A: AbstractMatrix) -> Array:
    """`logdet_rule`, with an error that does not depend on the units of the coordinates."""
    balanced = A.balanced_form()
    return logdet_rule(balanced.matrix) + balanced.logdet_of_units()
