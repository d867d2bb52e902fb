"""Reverse rules whose cotangents are made canonical before JAX adds them to anything."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, zero_from_primal
from jaxtyping import PyTree

from tangents.core.custom import Call, Rule, instantiate, keep_symbolic_zeros
from tangents.core.errors import Site, TangentError
from tangents.core.kinds import Tangent
from tangents.core.projection import COTANGENT
from tangents.core.registry import is_constrained
from tangents.core.resolve import resolve
from tangents.core.staging import pullbacks_run_directly
from tangents.core.structural import declare
from tangents.core.terms import Canonical, Term, is_embedding
from tangents.core.trees import Packed, describe, is_inexact, is_number, is_ref, is_traced, split
from tangents.kernels.xla.lasting import lasting, with_jvp

# JAX has no one error for a function that it cannot transpose.
_TRANSPOSITION_ERRORS = (AssertionError, AttributeError, NotImplementedError, TypeError, ValueError)


class custom_vjp(Rule):
    """Like `jax.custom_vjp`, but the pullback may return any tangent kind for each argument.

    Each result is projected onto its argument. The pullback receives a canonical cotangent; for
    an output that reads differently as fields and as a matrix, it receives a `Structural`.

    Args:
        fun: The function.
        nondiff_argnums: Arguments without derivatives. The pullback receives them first.
        nondiff_argnames: The same, by name.
        forward_mode: Derive forward mode, and every higher order, by transposing the pullback,
            which must then be linear in its cotangent and made of transposable operations.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> total = tg.custom_vjp(lambda A: tg.to_dense(A).sum(), forward_mode=True)
        >>> total.defvjp(
        ...     lambda A: (total(A), jnp.ones(A.shape[-1])),
        ...     lambda ones, ct: (ct * tg.Outer(ones, ones),),
        ... )
        >>> float(jax.grad(total)(tg.ScaledIdentity(2.0, 3)).scale)
        3.0
    """

    def __init__(
        self,
        fun: Callable[..., PyTree],
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
        *,
        forward_mode: bool = False,
    ):
        super().__init__(fun, nondiff_argnums, nondiff_argnames)
        self.forward_mode = forward_mode
        self.fwd: Any = None
        self.bwd: Any = None

    def defvjp(
        self,
        fwd: Callable[..., tuple[PyTree, PyTree]],
        bwd: Callable[..., tuple[Tangent, ...]],
        symbolic_zeros: bool = False,
        optimize_remat: bool = False,
    ) -> None:
        """Set `fwd(*args) -> (out, residuals)` and `bwd(residuals, ct) -> one cotangent each`.

        `symbolic_zeros` means what it does in JAX. `optimize_remat` is accepted and ignored.
        """
        self.fwd, self.bwd, self.symbolic_zeros = fwd, bwd, symbolic_zeros

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if self.fwd is None:
            raise TangentError(f"`{self.name}` has no rule yet. Call `{self.name}.defvjp` first.")
        call = self._bind(args, kwargs)

        def primal(arrays: list[Any]) -> Packed:
            return Packed.of(self.fun(*call.all_arguments(arrays)))

        primal.__name__ = self.name
        transposed = self.forward_mode and not pullbacks_run_directly.get()
        wrapped = (self._by_transposition if transposed else self._reverse_only)(primal, call)
        return wrapped(call.release()).unpack()

    def _forward(self, call: Call, arrays: list[Any], needed: Sequence[bool]) -> tuple[Packed, Any]:
        free = call.layout.unpack(arrays)
        if self.symbolic_zeros:
            free = jax.tree.map(
                lambda x, wanted: CustomVJPPrimal(x, wanted) if is_number(x) or is_ref(x) else x,
                free,
                call.layout.unpack(needed, fill=False),
            )
        result = self.fwd(*call.all_arguments(arrays, free))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TangentError(
                f"The forward function of `{self.name}` must return (output, residuals), but "
                f"returned {describe(result)}."
            )
        return Packed.of(result[0]), result[1]

    def _pull(
        self,
        call: Call,
        arrays: list[Any],
        needed: Sequence[bool],
        out: Packed,
        residuals: Any,
        cts: list[Any],
    ) -> list[Any]:
        """One canonical cotangent for each of the arrays."""
        raw = Term(out.unpack(instantiate(out.arrays, cts), fill=None), structural=True)
        ct = resolve(out.unpack(), [raw], COTANGENT, Site("the output", self.name))
        if self.symbolic_zeros:
            ct = keep_symbolic_zeros(out, ct, cts)
        results = self.bwd(*call.fixed_arguments(arrays), residuals, declare(ct))
        if not isinstance(results, tuple | list) or len(results) != len(call.names):
            received = f"{len(results)}" if isinstance(results, tuple | list) else describe(results)
            expected = f"a tuple of {len(call.names)} cotangents, for {call.names}"
            remedy = "Return one for each argument with a derivative; None stands for zero."
            raise Site(rule=self.name).mismatch("tree", expected, received, remedy)
        args, flags = call.layout.unpack(arrays), call.layout.unpack(needed, fill=False)
        canonical = [
            resolve(x, [Term(g)], COTANGENT, Site(name, self.name), jax.tree.leaves(wanted))
            for x, g, name, wanted in zip(args, results, call.names, flags, strict=True)
        ]
        return call.layout.select(tuple(canonical)) + [None] * (len(arrays) - call.count)

    def _reverse_only(self, primal: Callable[..., Packed], call: Call) -> Callable[..., Packed]:
        # JAX cannot pass a Ref on to the pullback while it reports which inputs are perturbed.
        # So in a call with a Ref, every input counts as perturbed.
        reports = not call.has_refs

        def forward(primals: list[Any]) -> tuple[Packed, Packed]:
            primals = primals if reports else [CustomVJPPrimal(x, True) for x in primals]
            arrays = [x.value for x in primals]
            needed = call.needed(arrays, [x.perturbed for x in primals])
            out, residuals = self._forward(call, arrays, needed)
            return out, Packed.of((arrays, needed, out, residuals))

        def backward(saved: Packed, ct: Packed) -> tuple[list[Any]]:
            arrays, needed, out, residuals = saved.unpack()
            pulled = self._pull(call, arrays, needed, out, residuals, ct.arrays)
            return ([g if wanted else None for g, wanted in zip(pulled, needed, strict=True)],)

        def attach_rule(body: Callable[..., Packed]) -> Callable[..., Packed]:
            wrapped = jax.custom_vjp(body)
            wrapped.defvjp(forward, backward, symbolic_zeros=reports)
            return wrapped

        return lasting(attach_rule, primal)

    def _by_transposition(self, primal: Callable[..., Packed], call: Call) -> Callable[..., Packed]:
        def jvp(primals: tuple[list[Any]], tangents: tuple[list[Any]]) -> tuple[Packed, Packed]:
            (arrays,), (dots,) = primals, tangents
            needed = call.needed(arrays, [not isinstance(t, SymbolicZero) for t in dots])
            out, residuals = self._forward(call, arrays, needed)
            zeros = [zero_from_primal(x, symbolic_zeros=True) for x in out.arrays]
            floats, _ = split(out.arrays, is_inexact)

            def among_zeros(values: Sequence[Any]) -> list[Any]:
                supply = iter(values)
                return [
                    next(supply) if is_inexact(x) else z
                    for x, z in zip(out.arrays, zeros, strict=True)
                ]

            def pullback(*cts: Any) -> list[Any]:
                pulled = self._pull(call, arrays, needed, out, residuals, among_zeros(cts))
                return [g for g, wanted in zip(pulled, needed, strict=True) if wanted]

            transpose = jax.linear_transpose(pullback, *map(jnp.asarray, floats))
            try:
                moved = transpose([t for t, wanted in zip(dots, needed, strict=True) if wanted])
            except _TRANSPOSITION_ERRORS as error:
                raise TangentError(
                    f"The pullback of `{self.name}` cannot be transposed, as forward_mode=True "
                    "requires. Its cotangent must pass only through linear operations, and through "
                    "no while_loop, iterative solver, callback, `.at[].set` or `jax.custom_vjp`, "
                    "and it must write no Ref. Rewrite it, or drop the flag to use reverse mode."
                ) from error
            return out, Packed(among_zeros(moved), out.static)

        return with_jvp(primal, jvp, symbolic_zeros=True)


# The library's own rules all have both modes.
rule = partial(custom_vjp, forward_mode=True)


def _identity(x: PyTree) -> PyTree:
    return x


# A rule's cotangent arrives canonical, and so already projected.
_projected = rule(_identity)
_projected.defvjp(lambda x: (x, None), lambda _, ct: (Canonical(ct),))


def projected(x: PyTree) -> PyTree:
    """The identity, whose cotangent goes through `project`.

    Use it to make `jax.grad` apply a constraint, or to clean a gradient that came through raw
    fields.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> corner = lambda A: tg.projected(A).matrix[0, 1]
        >>> jax.grad(corner)(tg.Symmetric(jnp.eye(2))).matrix.tolist()
        [[0.0, 0.5], [0.5, 0.0]]
    """
    return _projected(x)


def with_constraints(x: PyTree) -> PyTree:
    """`x`, passed through `projected` if a gradient could need one of its constraints."""
    return projected(x) if not is_embedding.get() and is_traced(x) and is_constrained(x) else x
