"""What `custom_vjp` and `custom_jvp` share: JAX's calling convention, for any pytrees."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import update_wrapper
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import PyTree

from tangents.core.errors import TangentError
from tangents.core.trees import Packed, flatten, is_inexact, is_number, is_ref, is_traced


class Rule:
    """A function that carries its own derivative."""

    __call__: Callable[..., Any]

    def __init__(
        self,
        fun: Callable[..., PyTree],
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

    def __getattr__(self, name: str) -> Any:
        # As in JAX, the `def…` methods of a wrapper inside this one, such as `custom_vmap`'s.
        if not name.startswith("def"):
            raise AttributeError(name)
        return getattr(self.fun, name)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if passed := [name for name in bound.kwargs if name in kwargs]:
            raise TangentError(
                f"`{self.name}` was given the keyword-only arguments {passed}, which its rule "
                "could not receive. Make them positional, or leave them at their defaults."
            )
        return Call(bound.args, self.nondiff_argnums, self._parameters)


class Call:
    """The arguments of one call, split into those with derivatives and those without.

    JAX keeps a rule, and so this object, after the trace of its arguments has ended. So no tracer
    may stay here: `release` hands them all to JAX, which passes them back when it runs the rule.
    """

    def __init__(self, args: tuple[Any, ...], nondiff: Sequence[int], parameters: Sequence[str]):
        free = [i for i in range(len(args)) if i not in nondiff]
        self.names = [parameters[i] if i < len(parameters) else f"args[{i}]" for i in free]
        packed = Packed.of(tuple(args[i] for i in free))
        self.layout, self.count = Packed([], packed.static), len(packed.arrays)
        self._fixed: dict[int, Callable[[Iterator[Any]], Any]] = {}
        traced: list[Any] = []
        for i in nondiff:
            tracers, self._fixed[i] = _without_tracers(args[i])
            traced += [x if is_ref(x) else jax.lax.stop_gradient(x) for x in tracers]
        # The first `count` belong to the arguments with derivatives.
        self._arrays = _vary_together(packed.arrays + traced)
        self.has_refs = any(map(is_ref, self._arrays))

    def release(self) -> list[Any]:
        arrays, self._arrays = self._arrays, []
        return arrays

    def needed(self, arrays: Sequence[Any], perturbed: Sequence[bool]) -> list[bool]:
        """Which of the arrays are owed a cotangent."""
        return [i < self.count and perturbed[i] and is_inexact(x) for i, x in enumerate(arrays)]

    def fixed_arguments(self, arrays: Sequence[Any]) -> list[Any]:
        supply = iter(arrays[self.count :])
        return [restore(supply) for restore in self._fixed.values()]

    def all_arguments(self, arrays: Sequence[Any], free: Any = None) -> list[PyTree]:
        args = list(self.layout.unpack(arrays) if free is None else free)
        for i, value in zip(self._fixed, self.fixed_arguments(arrays), strict=True):
            args.insert(i, value)
        return args


def _without_tracers(value: Any) -> tuple[list[Any], Callable[[Iterator[Any]], Any]]:
    """The tracers in a pytree, and a function that rebuilds it from others and holds none."""
    if not is_traced(value):
        return [], lambda _: value
    leaves, structure = flatten(value)
    rest = [None if is_traced(x) else x for x in leaves]
    return (
        list(filter(is_traced, leaves)),
        lambda supply: structure.unflatten(next(supply) if x is None else x for x in rest),
    )


def _vary_together(arrays: list[Any]) -> list[Any]:
    """Under `shard_map`, have all arguments vary, so that JAX sums the shared ones' cotangents."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    everywhere = frozenset().union(*varying)
    return [
        x
        if axes == everywhere or is_ref(x)
        else jax.lax.pcast(x, tuple(everywhere - axes), to="varying")
        for x, axes in zip(arrays, varying, strict=True)
    ]


def instantiate(primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    return [
        None if is_ref(x) else zero_from_primal(x) if isinstance(t, SymbolicZero) else t
        for x, t in zip(primals, tangents, strict=True)
    ]


def keep_symbolic_zeros(layout: Packed, tree: PyTree, original: Sequence[Any]) -> PyTree:
    """A tangent as JAX gives it under `symbolic_zeros`. That of a Python integer is one too."""
    structure, rest = layout.static
    supply = iter(original)

    def leaf(static: Any, resolved: Any) -> Any:
        if static is not None:
            return zero_from_primal(static, symbolic_zeros=True) if is_number(static) else None
        return t if isinstance(t := next(supply), SymbolicZero) else resolved

    return structure.unflatten(map(leaf, rest, structure.flatten_up_to(tree)))
