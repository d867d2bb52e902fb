"""Forward rules whose tangents may be of any kind."""

from collections.abc import Callable
from typing import Any, TypeVar

from jaxtyping import PyTree

from tangents.core.conversions import TANGENT, field_tangent
from tangents.core.custom import Rule, instantiate, keep_symbolic_zeros
from tangents.core.custom_vjp import with_constraints
from tangents.core.errors import Site, TangentError
from tangents.core.kinds import Sum, Tangent
from tangents.core.resolve import resolve
from tangents.core.terms import Term
from tangents.core.trees import Packed, describe
from tangents.kernels.xla.lasting import with_jvp

F = TypeVar("F", bound=Callable[..., tuple[PyTree, Tangent]])


class custom_jvp(Rule):
    """Like `jax.custom_jvp`, but the rule may return a tangent of any kind.

    The rule receives field tangents, which `pushforward` turns into matrices. What it returns
    goes through `project_tangent`.

    Examples:
        >>> import jax, tangents as tg
        >>> factorise = tg.custom_jvp(tg.Cholesky.from_matrix)
        >>> @factorise.defjvp
        ... def _(primals, tangents):  # as a matrix, the output moves as the input does
        ...     return factorise(*primals), tg.pushforward(*primals, *tangents)
        >>> jax.jvp(factorise, [tg.Diagonal([4])], [tg.Diagonal([1])])[1].factor.tolist()
        [[0.25]]
    """

    jvp: Any = None

    def defjvp(self, jvp: F, symbolic_zeros: bool = False) -> F:
        """Set `jvp(primals, tangents) -> (out, tangent)`, and return it."""
        self.jvp, self.symbolic_zeros = jvp, symbolic_zeros
        return jvp

    def defjvps(self, *jvps: Callable[..., Tangent] | None) -> None:
        """Set one `jvp(tangent, out, *primals)` for each argument; `None` stands for zero."""
        if self.nondiff_argnums:
            raise TangentError("defjvps cannot be used with nondiff_argnums. Use defjvp.")

        def jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
            out = self(*primals)
            pairs = zip(jvps, tangents, strict=True)
            return out, Sum(tuple(rule(t, out, *primals) for rule, t in pairs if rule))

        self.defjvp(jvp)

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if self.jvp is None:
            raise TangentError(f"`{self.name}` has no rule yet. Call `{self.name}.defjvp` first.")
        call = self._bind(
            tuple(map(with_constraints, args)), {k: with_constraints(v) for k, v in kwargs.items()}
        )

        def primal(arrays: list[Any]) -> Packed:
            return Packed.of(self.fun(*call.all_arguments(arrays)))

        def jvp(primals: tuple[list[Any]], tangents: tuple[list[Any]]) -> tuple[Packed, Packed]:
            (arrays,), (dots,) = primals, tangents
            args = call.layout.unpack(arrays)
            raw = call.layout.unpack(instantiate(arrays, dots), fill=None)
            fields = field_tangent(args, raw)
            if self.symbolic_zeros:
                fields = keep_symbolic_zeros(call.layout, fields, dots)
            result = self.jvp(*call.fixed_arguments(arrays), args, fields)
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise TangentError(
                    f"The rule of `{self.name}` must return (output, tangent), but returned "
                    f"{describe(result)}."
                )
            out = Packed.of(result[0])
            moved = resolve(result[0], [Term(result[1])], TANGENT, Site("output", self.name))
            return out, Packed(out.select(moved), out.static)

        primal.__name__ = self.name
        return with_jvp(primal, jvp, symbolic_zeros=True)(call.release()).unpack()
