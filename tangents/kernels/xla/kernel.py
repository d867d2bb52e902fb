"""A numerical step with two methods: a compiled one for a CPU, and a portable one in plain JAX.

The portable method is the definition. It is written for one member of a batch, is traced only where
it is used, and gives the step its derivatives. The compiled method takes the whole batch at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, partial_eval
from jaxtyping import Array

from tangents.kernels.xla import native
from tangents.kernels.xla.primitives import Target, define, define_batching, varying_axes

Options = tuple[tuple[str, Any], ...]
# For each `vmap` around a call, from the outermost in: which of the operands it maps.
Levels = tuple[tuple[bool, ...], ...]
_DTYPES = {"?": "bool", "#": "int32"}


@dataclass(frozen=True, eq=False)
class Kernel:
    """Calling it on arrays gives a list of results.

    Keywords of the call are passed to both methods. One that is a single letter is also the size of
    that axis. The keyword `plan` has `tables`, which the compiled method takes after the operands.

    Attributes:
        name: That of the compiled method.
        signature: The axes of each operand and result, with a letter for each size, as in
            `"nn,nk->nk"`. A result has the first operand's dtype, unless it starts with `?` for a
            boolean or `#` for an int32. A digit stands for itself.
        portable: The function of the same operands and keywords.
        columns: An axis whose entries are independent. A `vmap` over the operands that have it
            joins that axis, so what the members share is computed once.
        transposes: For each operand in which a step with one result is linear, by its place: the
            function of the operands and keywords that gives its cotangent. The cotangent of the
            result stands in for that operand.
        finds_every_result: The compiled method saves nothing by skipping one. It is then asked for
            all of them, so that XLA can merge calls whose callers read different ones.
    """

    name: str
    signature: str
    portable: Callable[..., Sequence[Array]]
    columns: str | None = None
    transposes: dict[int, Callable[..., Array]] = field(default_factory=dict)
    finds_every_result: bool = False

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def operands(self) -> list[str]:
        return self.signature.split("->")[0].split(",")

    @cached_property
    def results(self) -> list[str]:
        return self.signature.split("->")[1].split(",")

    def __call__(self, *arrays: Any, **options: Any) -> list[Array]:
        wanted = tuple(range(len(self.results)))
        return _bind(arrays, kernel=self, options=(*options.items(),), levels=(), wanted=wanted)


def _bind(arrays: Sequence[Any], **params: Any) -> list[Array]:
    # Under `shard_map`, JAX sums a cotangent over devices only if it sees its primal start to vary.
    if axes := frozenset().union(*map(varying_axes, arrays)):
        arrays = [lax.pcast(x, tuple(axes - varying_axes(x)), to="varying") for x in arrays]
    return _primitive.bind(*arrays, **params)


def _result_types(
    *avals: Any, kernel: Kernel, options: Options, levels: Levels, wanted: tuple[int, ...]
) -> list[Any]:
    """Each axis has the size that it has in the operands, and on a mesh, their sharding."""
    axes: dict[Any, tuple[Any, Any]] = {name: (size, None) for name, size in options}
    for i, (aval, own) in enumerate(zip(avals, kernel.operands, strict=True)):
        names = [*(depth for depth, mapped in enumerate(levels) if mapped[i]), *own]
        for name, size, spec in zip(names, aval.shape, aval.sharding.spec, strict=True):
            axes[name] = size, spec or axes.get(name, (size, None))[1]
    mesh = next((x.sharding for x in avals if not x.sharding.mesh.empty), avals[0].sharding)

    def result(own: str) -> Any:
        names: list[Any] = [*range(len(levels)), *own.lstrip("?#")]
        found = [axes.get(name) or (int(name), None) for name in names]
        spec = [
            x[1] if names.count(name) == 1 else None for name, x in zip(names, found, strict=True)
        ]
        return avals[0].update(
            shape=tuple(size for size, _ in found),
            dtype=jnp.dtype(_DTYPES.get(own[:1], avals[0].dtype)),
            weak_type=False,
            sharding=mesh.update(spec=spec),
        )

    return [result(kernel.results[i]) for i in wanted]


def _mapped(function: Callable[..., Any], levels: Levels) -> Callable[..., Any]:
    for mapped in reversed(levels):
        function = jax.vmap(function, [0 if is_mapped else None for is_mapped in mapped])
    return function


def _portable(
    *arrays: Array, kernel: Kernel, options: Options, levels: Levels, wanted: tuple[int, ...]
) -> list[Array]:
    def method(*arrays: Array) -> list[Array]:
        found = kernel.portable(*arrays, **dict(options))
        return [found[i] for i in wanted]

    return _mapped(method, levels)(*arrays)


@partial(jax.jit, static_argnums=0)
def _tables(plan: Any) -> list[Array]:
    """XLA is slow to read a large constant. As a function, each is in the program only once."""
    return list(map(jnp.asarray, plan.tables))


def _lower(target: Target, *arrays: Array, **params: Any) -> list[Array]:
    kernel, levels, options = params["kernel"], params["levels"], dict(params["options"])
    plan = options.pop("plan", None)
    if (plan and plan.tables is None) or not target.has_native(arrays[0].dtype):
        return _portable(*arrays, **params)
    types = dict(
        zip(params["wanted"], _result_types(*map(jax.typeof, arrays), **params), strict=True)
    )
    results = [
        jax.ShapeDtypeStruct(types[i].shape, types[i].dtype) if i in types else None
        for i in range(len(kernel.results))
    ]
    operands = [
        jnp.expand_dims(x, [depth for depth, mapped in enumerate(levels) if not mapped[i]])
        for i, x in enumerate(arrays)
    ]
    tables = _tables(plan) if plan else []
    return native.call(kernel.name, [*operands, *tables], results, len(levels), **options)


def _batch(arrays: Any, axes: Any, *, levels: Levels, **params: Any) -> tuple[list[Array], list]:
    kernel = params["kernel"]
    mapped = tuple(axis is not None for axis in axes)
    has_columns = tuple(kernel.columns in list(own) for own in kernel.operands)
    moved = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(arrays, axes, strict=True)]
    if mapped != has_columns:
        found = _bind(moved, levels=(mapped, *levels), **params)
        return found, [0] * len(found)

    # The columns are the first axis or the last, and are counted from the end, after any batch.
    i = mapped.index(True)
    place = kernel.operands[i].index(kernel.columns) - len(kernel.operands[i])
    x = jnp.moveaxis(moved[i], 0, place - 1)
    before, both, after = x.shape[: place - 1], x.shape[place - 1 :][:2], x.shape[place:][1:]
    moved[i] = x.reshape(*before, both[0] * both[1], *after)
    results, result_axes = _bind(moved, levels=levels, **params), []
    for j, own in enumerate(kernel.results[k] for k in params["wanted"]):
        axis = (
            results[j].ndim - len(own) + own.index(kernel.columns)
            if kernel.columns in own
            else None
        )
        if axis is not None:
            shape = results[j].shape
            results[j] = results[j].reshape(*shape[:axis], *both, *shape[axis + 1 :])
        result_axes.append(axis)
    return results, result_axes


def _jvp(arrays: Any, tangents: Any, **params: Any) -> tuple[list[Array], list[Any]]:
    found = _primitive.bind(*arrays, **params)
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    terms = [
        _bind([*arrays[:i], moving.pop(i), *arrays[i + 1 :]], **params)
        for i in params["kernel"].transposes
        if i in moving
    ]
    if moving:

        def at(own: dict[int, Array]) -> list[Array]:
            return _portable(*(own.get(i, x) for i, x in enumerate(arrays)), **params)

        terms.append(jax.jvp(at, ({i: arrays[i] for i in moving},), (moving,))[1])
    return found, [
        sum(others, first)
        if jnp.issubdtype(x.dtype, jnp.inexact)
        else ad.Zero(jax.typeof(x).to_tangent_aval())
        for x, first, *others in zip(found, *terms, strict=True)
    ]


def _transpose(
    cts: Any, *arrays: Any, kernel: Kernel, options: Options, levels: Levels, wanted: Any
) -> list[Any]:
    (i,) = (i for i, x in enumerate(arrays) if ad.is_undefined_primal(x))
    transpose = _mapped(
        partial(kernel.transposes[i], **dict(options)),
        tuple((*mapped[:i], True, *mapped[i + 1 :]) for mapped in levels),
    )
    found = transpose(*arrays[:i], ad.instantiate_zeros(*cts), *arrays[i + 1 :])
    shared = [depth for depth, mapped in enumerate(levels) if not mapped[i]]
    return [jnp.sum(found, shared) if j == i else None for j in range(len(arrays))]


def _without_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """XLA cannot see inside a compiled method, so the method is told which results to skip."""
    step = rest[-1]  # newer versions of JAX pass more before it
    if not any(used):
        return [False] * len(step.invars), None
    if step.params["kernel"].finds_every_result:
        return [True] * len(step.invars), step
    wanted, results = (
        [x for x, is_used in zip(xs, used, strict=True) if is_used]
        for xs in (step.params["wanted"], step.outvars)
    )
    params = step.params | {"wanted": tuple(wanted)}
    return [True] * len(step.invars), step.replace(outvars=results, params=params)


_primitive = define("tangents_kernel", _lower, results=2, plain_types=lambda *_, **__: True)
_primitive.def_abstract_eval(_result_types)
ad.primitive_jvps[_primitive], ad.primitive_transposes[_primitive] = _jvp, _transpose
partial_eval.dce_rules[_primitive] = _without_unused
define_batching(_primitive, _batch)
