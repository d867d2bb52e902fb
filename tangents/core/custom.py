"""What `custom_vjp` and `custom_jvp` share: JAX's calling convention, for any pytrees."""

import inspect
from collections.abc import Callable, Sequence
from functools import update_wrapper
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import PyTree

from tangents.core.errors import TangentError
from tangents.core.trees import Packed


class Rule:
    """A function that carries its own derivative."""

    __call__: Callable[..., Any]

    def __init__(
        self,
        fun: Callable[..., Any],
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
    ):
        update_wrapper(self, fun)
        self.fun = fun
        self.name = getattr(fun, "__name__", repr(fun))
        self._signature = inspect.signature(fun)
        self._parameters = [
            name for name, p in self._signature.parameters.items() if p.kind < p.VAR_POSITIONAL
        ]
        named = map(self._parameters.index, nondiff_argnames)
        self.nondiff_argnums = tuple(sorted({*nondiff_argnums, *named}))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise TangentError(
                f"`{self.name}` has keyword-only arguments {list(bound.kwargs)}, which its rule "
                "could not receive. Make them positional."
            )
        return Call(bound.args, self.nondiff_argnums, self._parameters)


class Call:
    """The arguments of one call, split into those with derivatives and those without."""

    def __init__(self, args: tuple[Any, ...], nondiff: Sequence[int], parameters: Sequence[str]):
        self.fixed = {i: args[i] for i in nondiff}
        free = [i for i in range(len(args)) if i not in self.fixed]
        self.names = [parameters[i] if i < len(parameters) else f"args[{i}]" for i in free]
        packed = Packed.of(tuple(args[i] for i in free))
        self.arrays = _vary_together(packed.arrays)
        # Without the arrays, because JAX keeps the rule, and so this, after their trace has ended.
        self.layout = Packed([], packed.static)

    def release(self) -> list[Any]:
        arrays, self.arrays = self.arrays, []
        return arrays

    def all_arguments(self, arrays: Sequence[Any]) -> list[PyTree]:
        args = list(self.layout.unpack(arrays))
        for i, value in self.fixed.items():
            args.insert(i, value)
        return args


def _vary_together(arrays: list[Any]) -> list[Any]:
    """Under `shard_map`, have all arguments vary, so that JAX sums the shared ones' cotangents."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    everywhere = frozenset().union(*varying)
    return [
        x if axes == everywhere else jax.lax.pcast(x, tuple(everywhere - axes), to="varying")
        for x, axes in zip(arrays, varying, strict=True)
    ]


def instantiate(primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    return [
        zero_from_primal(x) if isinstance(t, SymbolicZero) else t
        for x, t in zip(primals, tangents, strict=True)
    ]


def keep_symbolic_zeros(layout: Packed, tree: PyTree, original: Sequence[Any]) -> PyTree:
    pairs = zip(layout.select(tree), original, strict=True)
    return layout.unpack([t if isinstance(t, SymbolicZero) else x for x, t in pairs], fill=None)
