"""Custom derivative rules that last through a `scan`.

When JAX runs a scan backwards, it moves the work that every step shares out of the loop. On the
way, it replaces each call that has a custom rule by the function's body. A second derivative then
differentiates that body, and is wrong in silence wherever the rule was needed.

JAX leaves the inside of a `checkpoint` alone. So each body here is a checkpoint around a second
copy of the call, with the same rule. That copy is differentiated only if the first has been lost.
"""

from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from tangents.kernels.arrays import nan_unless, varying_like
from tangents.kernels.xla.closures import plain_partial

Function = Callable[..., PyTree]
F = TypeVar("F", bound=Function)


def lasting(attach_rule: Callable[[Function], Function], function: Function) -> Function:
    """`attach_rule(function)`, for a function of pytrees of arrays."""

    @wraps(function)
    def body(*args: Any) -> Any:
        # Inside a scan every argument is traced. Elsewhere the function may read known values.
        leaves = jax.tree.leaves(args)
        # JAX names the mesh when it runs a rule, even if there is none. Naming it here too lets the
        # function and its rule share the traces of the jitted kernels that both call.
        with jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh()):
            if not leaves or not all(map(_is_traced_array, leaves)):
                return function(*args)
            return jax.checkpoint(lambda: attach_rule(function)(*args), prevent_cse=False)()

    return attach_rule(body)


def _is_traced_array(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and isinstance(x, jax.Array)


def with_jvp(function: Function, jvp: Function, symbolic_zeros: bool = False) -> Function:
    """`function`, differentiated by `jvp(primals, tangents)`."""

    def attach_rule(body: Function) -> Function:
        wrapped = jax.custom_jvp(body)
        wrapped.defjvp(jvp, symbolic_zeros=symbolic_zeros)
        return wrapped

    return lasting(attach_rule, function)


class lasting_jvp:
    """`jax.custom_jvp` for plain arrays, with a rule that also serves higher derivatives of a scan.

    The first `static` arguments are not differentiated, and are passed to the rule first.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from tangents.protocol import lasting_jvp
        >>> rounded = lasting_jvp(jnp.rint)
        >>> @rounded.defjvp
        ... def _(primals, tangents):
        ...     return rounded(*primals), tangents[0]
        >>> squared = lambda x: jax.lax.scan(lambda x, _: (rounded(x) ** 2, 0), x, length=1)[0]
        >>> float(jax.hessian(squared)(3.1))  # with jax.custom_jvp, this is 0
        2.0
    """

    def __init__(self, function: Function, static: int = 0):
        update_wrapper(self, function)
        self.function, self.static = function, static

    def defjvp(self, jvp: F) -> F:
        """Set `jvp(primals, tangents) -> (out, tangent)`, and return it."""
        self.jvp = jvp
        return jvp

    def __call__(self, *args: PyTree) -> PyTree:
        function, jvp = (plain_partial(f, *args[: self.static]) for f in (self.function, self.jvp))
        return with_jvp(function, jvp)(*args[self.static :])


def with_derivatives_of(
    reference: Callable[..., PyTree],
    value: PyTree,
    *args: PyTree,
    stationary_in: tuple[Any, ...] = (),
) -> PyTree:
    """`value`, which is `reference(*args)` found in a better way, with the derivatives of that.

    `reference` is traced only if a derivative is asked for, and so must close over no traced array.
    Arguments in which it is stationary come first, and matter only to higher derivatives.
    """

    @lasting_jvp
    def known(value: PyTree, args: PyTree, held: PyTree) -> PyTree:
        return value

    @known.defjvp
    def _(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        return known(*primals), jax.jvp(partial(reference, *primals[2]), primals[1], tangents[1])[1]

    return known(lax.stop_gradient(value), args, stationary_in)


def with_known_value(value: Array, x: Array) -> Array:
    """`value`, with the derivatives of `x`, which is the same array found in a worse way.

    Unlike `with_value`, it never reads `x`, even a NaN. XLA removes the work of finding it.
    """
    value, x = varying_like(value, x), varying_like(x, value)
    # The tangent is batched wherever `x` is, and this choice has the result batched alike.
    return with_derivatives_of(lambda x: x, jnp.where(True, value, x), x)


def nan_derivative_unless(ok: Array, x: Array) -> Array:
    """`x`, whose derivatives are NaN unless `ok`: a value may be right where they would not be."""
    return with_derivatives_of(nan_unless, varying_like(jnp.where(ok, x, x), ok), ok, x)
