"""A sum whose number of terms is traced, with derivatives in both modes.

JAX cannot run such a loop backwards. But each derivative of a sum is the sum of the terms' own. So
this is a primitive, whose rules transform one term, and the loop is added only at lowering.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jaxtyping import Array, PyTree

from tangents.kernels.arrays import largest_in_batch
from tangents.kernels.xla.closures import as_pytree
from tangents.kernels.xla.primitives import Target, define, define_batching, varying_axes

# It takes the index and the arrays that it closed over. The primitive has the count for the index.
Term = Callable[..., list[Array]]


def sum_over(count: Array, term: Callable[[Array], PyTree]) -> PyTree:
    """The sum of `term(i)` for i below `count`. Under `vmap`, it runs to the largest count."""
    count = largest_in_batch(count)
    closed = as_pytree(term, count)
    if axes := set().union(*map(varying_axes, jax.tree.leaves(closed))) - varying_axes(count):
        count = lax.pcast(count, tuple(axes), to="varying")
        closed = as_pytree(term, count)
    arrays, structure = jax.tree.flatten(closed)
    shapes, of_result = jax.tree.flatten(jax.eval_shape(closed, count))

    def flat(i: Array, *arrays: Array) -> list[Array]:
        return jax.tree.leaves(jax.tree.unflatten(structure, arrays)(i))

    return jax.tree.unflatten(of_result, _bind(flat, [count, *arrays], shapes))


def _bind(term: Term, arrays: Any, shapes: Any, one: Array | None = None) -> Any:
    # Each sum starts from zeros, which give it its type. Under `shard_map`, that must differ
    # between devices wherever any argument does. Under `vmap`, it must be sharded as the batch is.
    one = jnp.ones((), bool) if one is None else one
    for x in arrays:
        one &= jnp.ones_like(x, bool, shape=())
    zeros = [
        jnp.zeros(x.shape, x.dtype)
        * one.reshape(one.shape + (1,) * (x.ndim - one.ndim)).astype(x.dtype)
        for x in shapes
    ]
    return _primitive.bind(*arrays, *zeros, term=term, given=len(arrays))


def _lower(_: Target, count: Array, *operands: Array, term: Term, given: int) -> Any:
    def add(i: Array, totals: list[Array]) -> list[Array]:
        return list(map(jnp.add, totals, term(i, *operands[: given - 1])))

    return lax.fori_loop(0 * count, count, add, list(operands[given - 1 :]))


def _with_others(term: Term, arrays: Any, others: dict[int, Array]) -> list[Array]:
    return term(*(others.get(i, x) for i, x in enumerate(arrays)))


def _batch(operands: Any, axes: Any, *, term: Term, given: int) -> Any:
    moved = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(operands, axes, strict=True)]
    places = [i for i in range(given) if axes[i] is not None]

    def for_each(*arrays: Array) -> Any:
        return jax.vmap(partial(_with_others, term, arrays))({i: arrays[i] for i in places})

    one = jax.vmap(partial(jnp.ones_like, dtype=bool, shape=()))(moved[places[0]])
    shapes = [
        jax.ShapeDtypeStruct((*one.shape, *x.shape) if axis is None else x.shape, x.dtype)
        for x, axis in zip(moved[given:], axes[given:], strict=True)
    ]
    return _bind(for_each, moved[:given], shapes, one), [0] * len(shapes)


def _jvp(operands: Any, tangents: Any, *, term: Term, given: int) -> Any:
    places = [i for i in range(given) if not isinstance(tangents[i], ad.Zero)]

    def moved(*arrays: Array) -> Any:
        at, changes = {i: arrays[i] for i in places}, dict(zip(places, arrays[given:], strict=True))
        return jax.jvp(partial(_with_others, term, arrays[:given]), (at,), (changes,))[1]

    found = _primitive.bind(*operands, term=term, given=given)
    return found, _bind(moved, [*operands[:given], *(tangents[i] for i in places)], found)


def _transpose(cts: Any, *operands: Any, term: Term, given: int) -> Any:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    known = [x for i, x in enumerate(operands[:given]) if i not in linear]
    axes = varying_axes(operands[0])
    shared = {i: tuple(axes - varying_axes(operands[i])) for i in linear}
    if together := tuple(set().union(*shared.values())):
        # Each term then adds up a shared operand's gradient, so the devices must loop in step.
        known[0] = lax.pcast(lax.pmax(known[0], together), together, to="varying")

    def pulled(*arrays: Array) -> Any:
        def at(own: dict[int, Array]) -> Any:
            supply = iter(arrays)
            return list(term(*(own[i] if i in own else next(supply) for i in range(given))))

        zeros = {i: jnp.zeros(x.shape, x.dtype) for i, x in linear.items()}
        zeros = {
            i: lax.pcast(x, tuple(axes - set(shared[i])), to="varying") for i, x in zeros.items()
        }
        found = jax.vjp(at, zeros)[1](list(arrays[len(known) :]))[0]
        return [lax.pcast(x, shared[i], to="varying") for i, x in found.items()]

    found = iter(_bind(pulled, [*known, *map(ad.instantiate_zeros, cts)], linear.values()))
    return [
        lax.pmean(next(found), shared[i]) if i in linear else None for i in range(len(operands))
    ]


def _has_plain_types(avals: Any, **_: Any) -> bool:
    """The terms were traced in the user's program, where `shard_map` may have marked them."""
    return not avals[0].manual_axis_type.varying


_primitive = define("tangents_sum_over", _lower, results=2, plain_types=_has_plain_types)
_primitive.def_abstract_eval(lambda *avals, given, **_: list(avals[given:]))
ad.primitive_jvps[_primitive], ad.primitive_transposes[_primitive] = _jvp, _transpose
define_batching(_primitive, _batch)
