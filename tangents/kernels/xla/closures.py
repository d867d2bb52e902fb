"""Closures in the forms that JAX's transformations take."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array


def as_pytree(
    function: Callable[[Any], Any], example: Any, with_known: bool = False
) -> Callable[[Any], Any]:
    """The same function of arrays like `example`, which can be an argument of a custom rule.

    `jax.closure_convert` would leave traced integers inside, and a rule may run after their trace.
    `with_known` makes leaves of the concrete arrays too.
    """
    program, shapes = jax.make_jaxpr(lambda x: function(x), return_shape=True)(example)
    traced = {
        i: x for i, x in enumerate(program.consts) if with_known or isinstance(x, jax.core.Tracer)
    }
    jaxpr, known = program.jaxpr, [None if i in traced else x for i, x in enumerate(program.consts)]

    def run(traced: dict[int, Array], x: Any) -> Any:
        constants = [traced.get(i, c) for i, c in enumerate(known)]
        found = jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(x))
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    return jax.tree_util.Partial(run, traced)


def plain_partial(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """`functools.partial`, as a plain function.

    JAX names any other callable by printing it, with every array and program that it holds.
    """
    return lambda *rest: function(*first, *rest)
