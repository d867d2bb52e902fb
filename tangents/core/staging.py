"""Compilation of the library's own operations."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

import jax

from tangents.core import registry
from tangents.core.trees import Packed, is_traced
from tangents.kernels.xla.internals import eval_context, jaxprs_in_params

F = TypeVar("F", bound=Callable[..., Any])

T = TypeVar("T")

_switches: list[ContextVar[Any]] = []


def switch(name: str, default: T) -> ContextVar[T]:
    """State that changes what a trace does. `compiled` keeps a trace for each value of it."""
    _switches.append(variable := ContextVar(name, default=default))
    return variable


pullbacks_run_directly = switch("pullbacks_run_directly", False)


@contextmanager
def direct_pullbacks() -> Iterator[None]:
    """Run pullbacks as written, untransposed, so that a checker can see whether they are linear."""
    token = pullbacks_run_directly.set(True)
    try:
        yield
    finally:
        pullbacks_run_directly.reset(token)


def eagerly_if_known(tree: Any) -> AbstractContextManager[Any]:
    """Keep a constant's values known inside `jit`, where converting it would trace it."""
    return nullcontext() if is_traced(tree) else eval_context()


def compiled(function: F) -> F:
    """`jax.jit` for any pytrees, keyed also on the state that decides which rules run."""

    def run(state: Any, args: Packed) -> Packed:
        return Packed.of(function(*args.unpack()))

    run.__name__ = getattr(function, "__name__", "operation")
    jitted = jax.jit(run, static_argnums=0)

    @wraps(function)
    def wrapper(*args: Any) -> Any:
        state = registry.revision, *(variable.get() for variable in _switches)
        return jitted(state, Packed.of(args)).unpack()

    return wrapper  # type: ignore[return-value]


def traced_steps(jaxpr: Any, opaque: Collection[str] = ()) -> Iterator[tuple[Any, int]]:
    """Each equation of a program at any depth, and how many times the `scan`s around it run it.

    The bodies of the primitives that `opaque` names are not entered.
    """
    for step in jaxpr.eqns:
        yield step, 1
        if step.primitive.name not in opaque:
            length = step.params["length"] if step.primitive.name == "scan" else 1
            for body in jaxprs_in_params(step.params):
                yield from ((inner, length * runs) for inner, runs in traced_steps(body, opaque))
