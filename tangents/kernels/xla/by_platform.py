"""Any function of arrays whose method is chosen at lowering."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jaxtyping import Array, PyTree

from tangents.kernels.arrays import largest_in_batch
from tangents.kernels.xla.closures import as_pytree
from tangents.kernels.xla.primitives import Target, define, define_batching


class _Style(NamedTuple):
    together: bool  # the members of a batch are not taken in turn
    is_sum: bool = False  # the first operand is a count, and the method is summed over the indices


def by_platform(
    method: Callable[..., PyTree],
    like: PyTree,
    *args: PyTree,
    together: bool = False,
    differentiable: bool = False,
) -> PyTree:
    """`method(target, *args)`, whose result has the shapes of `like`.

    Only the method of the platform in use is ever traced. A CPU takes the members of a batch in
    turn, unless they are to go `together`. If it is `differentiable`, each derivative is that of
    the chosen method, and runs it again. Otherwise it has none.
    """
    arrays, structure = jax.tree.flatten(args if differentiable else lax.stop_gradient(args))
    shapes, of_result = jax.tree.flatten(like)

    def flat(target: Target, *arrays: Array) -> list[Array]:
        return jax.tree.leaves(method(target, *jax.tree.unflatten(structure, arrays)))

    return jax.tree.unflatten(of_result, _bind(flat, arrays, shapes, _Style(together)))


def sum_over(count: Array, term: Callable[[Array], PyTree]) -> PyTree:
    """The sum of `term(i)` for i below a traced `count`, with derivatives in both modes.

    JAX cannot run such a loop backwards. But each derivative of a sum is the sum of the terms' own,
    so the loop is added only at lowering. Under `vmap`, it runs to the largest count.
    """
    count = largest_in_batch(count)
    closed = as_pytree(term, count)
    if axes := set().union(*map(_varying_axes, jax.tree.leaves(closed))) - _varying_axes(count):
        count = lax.pcast(count, tuple(axes), to="varying")
        closed = as_pytree(term, count)
    arrays, structure = jax.tree.flatten(closed)
    shapes, of_result = jax.tree.flatten(jax.eval_shape(closed, count))

    def flat(_: Target, i: Array, *arrays: Array) -> list[Array]:
        return jax.tree.leaves(jax.tree.unflatten(structure, arrays)(i))

    return jax.tree.unflatten(of_result, _bind(flat, [count, *arrays], shapes, _Style(True, True)))


def _varying_axes(x: Any) -> frozenset[Any]:
    """Those of `shard_map` along which it differs between devices."""
    return (x.aval if ad.is_undefined_primal(x) else jax.typeof(x)).manual_axis_type.varying


def _bind(
    method: Callable[..., Any], arrays: Any, shapes: Any, style: _Style, one: Array | None = None
) -> Any:
    # Each result takes its type from a blank operand. Under `shard_map`, that must differ between
    # devices wherever any argument does, and under `vmap` it must be sharded as the batch is.
    one = jnp.ones((), bool) if one is None else one
    for x in arrays:
        one &= jnp.ones_like(x, bool, shape=())
    blanks = [
        jnp.zeros(x.shape, x.dtype)
        * one.reshape(one.shape + (1,) * (x.ndim - one.ndim)).astype(x.dtype)
        for x in shapes
    ]
    return _primitive.bind(*arrays, *blanks, method=method, count=len(arrays), style=style)


def _lower(
    target: Target, *operands: Array, method: Callable[..., Any], count: int, style: _Style
) -> Any:
    if not style.is_sum:
        return method(target, *operands[:count])

    def add(i: Array, totals: list[Array]) -> list[Array]:
        return list(map(jnp.add, totals, method(target, i, *operands[1:count])))

    return lax.fori_loop(0 * operands[0], operands[0], add, list(operands[count:]))


def _batch(
    operands: Any, axes: Any, *, method: Callable[..., Any], count: int, style: _Style
) -> Any:
    moved = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(operands, axes, strict=True)]
    mapped = {i: x for i, x in enumerate(moved) if axes[i] is not None}
    places = [i for i in mapped if i < count]

    def for_each(target: Target, *arrays: Array) -> Any:
        def member(own: dict[int, Array]) -> Any:
            return method(target, *_with_others(arrays, own))

        # One CPU is fastest at one member at a time, which also holds only that member's work.
        members = {i: arrays[i] for i in places}
        in_turn = target.cpu and not (target.partitioned or style.together)
        return lax.map(member, members) if in_turn else jax.vmap(member)(members)

    one = jax.vmap(partial(jnp.ones_like, dtype=bool, shape=()))(mapped[places[0]])
    shapes = [
        jax.ShapeDtypeStruct(x.shape if i in mapped else (*one.shape, *x.shape), x.dtype)
        for i, x in enumerate(moved[count:], count)
    ]
    return _bind(for_each, moved[:count], shapes, style, one), [0] * len(shapes)


def _with_others(arrays: Any, others: dict[int, Array]) -> list[Array]:
    return [others.get(i, x) for i, x in enumerate(arrays)]


def _jvp(operands: Any, tangents: Any, *, method: Any, count: int, style: _Style) -> Any:
    places = [i for i in range(count) if not isinstance(tangents[i], ad.Zero)]

    def moved(target: Target, *arrays: Array) -> Any:
        def at(own: dict[int, Array]) -> Any:
            return method(target, *_with_others(arrays[:count], own))

        changes = dict(zip(places, arrays[count:], strict=True))
        return jax.jvp(at, ({i: arrays[i] for i in places},), (changes,))[1]

    found = _primitive.bind(*operands, method=method, count=count, style=style)
    return found, _bind(moved, [*operands[:count], *(tangents[i] for i in places)], found, style)


def _transpose(cts: Any, *operands: Any, method: Any, count: int, style: _Style) -> Any:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    known = [x for i, x in enumerate(operands[:count]) if i not in linear]
    axes = _varying_axes(operands[0]) if style.is_sum else frozenset()
    shared = {i: tuple(axes - _varying_axes(operands[i])) for i in linear}
    if together := tuple(set().union(*shared.values())):
        # Each term then adds up a shared operand's gradient, so the devices must loop in step.
        known[0] = lax.pcast(lax.pmax(known[0], together), together, to="varying")

    def pulled(target: Target, *arrays: Array) -> Any:
        def at(own: dict[int, Array]) -> Any:
            supply = iter(arrays)
            return list(
                method(target, *(own[i] if i in own else next(supply) for i in range(count)))
            )

        zeros = {i: jnp.zeros(x.shape, x.dtype) for i, x in linear.items()}
        zeros = {
            i: lax.pcast(x, tuple(axes - set(shared[i])), to="varying") for i, x in zeros.items()
        }
        found = jax.vjp(at, zeros)[1](list(arrays[len(known) :]))[0]
        return [lax.pcast(x, shared[i], to="varying") for i, x in found.items()]

    found = iter(_bind(pulled, [*known, *map(ad.instantiate_zeros, cts)], linear.values(), style))
    return [
        lax.pmean(next(found), shared[i]) if i in linear else None for i in range(len(operands))
    ]


def _has_plain_types(avals: Any, *, style: _Style, **_: Any) -> bool:
    """A sum's terms were traced in the user's program, where `shard_map` may have marked them."""
    return not (style.is_sum and avals[0].manual_axis_type.varying)


_primitive = define("tangents_by_platform", _lower, results=2, plain_types=_has_plain_types)
_primitive.def_abstract_eval(lambda *avals, count, **_: list(avals[count:]))
ad.primitive_jvps[_primitive], ad.primitive_transposes[_primitive] = _jvp, _transpose
define_batching(_primitive, _batch)
