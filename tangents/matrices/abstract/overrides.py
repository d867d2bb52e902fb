"""What the library wraps around a type's methods, so that each is simple to write."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

import jax
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.custom_vjp import with_constraints
from tangents.core.staging import switch, traced_steps
from tangents.core.trees import Packed, push_forward
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.reading.inputs import in_common_dtype

F = TypeVar("F", bound=Callable[..., object])

# The methods that have been entered and have not yet returned, each with its matrix's structure.
_running: ContextVar[frozenset[tuple[str, Any]]] = switch("running", frozenset())


def is_running(A: Any, method: str) -> bool:
    return (method, jax.tree.structure(A)) in _running.get()


def per_matrix(*ranks: int | None, name: str | None = None) -> Callable[[F], F]:
    """Let a method, and every override of it, be written for one matrix in one dtype.

    Each of `ranks` is that of an argument; `None` marks one that is passed on untouched.
    """

    def decorate(method: Any) -> Any:
        def single(self: Any, *args: Any) -> Any:
            entry = name or method.__name__, jax.tree.structure(self)
            token = _running.set(_running.get() | {entry})
            try:
                return method(self, *args)
            finally:
                _running.reset(token)

        @wraps(method)
        def batched(self: Any, *args: Any) -> Any:
            pairs = list(zip((with_constraints(self), *args), (MATRIX, *ranks), strict=True))
            promoted = iter(in_common_dtype(*(x for x, rank in pairs if rank is not None)))
            ready = [x if rank is None else next(promoted) for x, rank in pairs]
            return vectorize(single, MATRIX, *ranks)(*ready)

        batched.argument_ranks = ranks  # type: ignore[attr-defined]
        return batched

    return decorate


def whole_batch(*ranks: int | None) -> Callable[[F], F]:
    """Mark an override that takes the whole batch itself, so that shared fields stay shared.

    `ranks` are the numbers of axes that its arguments have for one matrix. Overrides in
    subclasses are mapped over the batch again, unless they are marked too.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> from tangents.protocol import whole_batch
        >>> class Outer(tg.AbstractMatrix):
        ...     size: jax.Array
        ...     direction: jax.Array
        ...     leaf_ranks = {"size": 0, "direction": 1}
        ...     def to_dense(self):
        ...         return self.size * jnp.outer(self.direction, self.direction)
        ...     @whole_batch(0, 0)
        ...     def positive_multiple(self, factor, root):
        ...         return Outer(factor * self.size, self.direction)
        >>> tg.scale(Outer(jnp.ones(1), jnp.ones((1, 5))), [1, 2, 3]).direction.shape
        (1, 5)
    """

    def decorate(method: F) -> F:
        method.argument_ranks = ranks  # type: ignore[attr-defined]
        return method

    return decorate


def _iterates(solve: Callable[[Any, Array], Array], A: Any, b: Array) -> bool:
    """Whether the solver has a loop or a callback through which JAX would have to differentiate."""
    program = jax.make_jaxpr(lambda packed: solve(*packed.unpack()))(Packed.of((A, b)))
    steps = traced_steps(program.jaxpr, opaque=("custom_jvp_call", "custom_linear_solve"))
    return any(step.primitive.name in ("while", "pure_callback") for step, _ in steps)


def differentiable_solve(solve: Callable[[Any, Array], Array]) -> Callable[[Any, Array], Array]:
    """A type's `solve_columns`, with derivatives in both modes even if it iterates.

    JAX cannot run a `while_loop` backwards. But x = A⁻¹ b moves by A⁻¹ (db − dA x) however it was
    found, and that needs only products and further solves.
    """

    @lasting_jvp
    def implicit(packed: Packed) -> Array:
        return solve(*packed.unpack())

    @implicit.defjvp
    def _(primals: tuple[Packed], tangents: tuple[Packed]) -> tuple[Array, Array]:
        (A, _), (dA, db) = primals[0].unpack(), tangents[0].unpack()
        x = implicit(*primals)
        return x, lax.custom_linear_solve(
            A.matmul_columns,
            db - push_forward(lambda A: A.matmul_columns(x), A, dA),
            solve=lambda _, b: solve(A, b),
            transpose_solve=lambda _, b: A.transpose().solve_columns(b),
        )

    @wraps(solve)
    def solve_columns(self: Any, x: Array) -> Array:
        if self.has_direct_solve or not _iterates(solve, self, x):
            return solve(self, x)
        return implicit(Packed.of((self, x)))

    return solve_columns
