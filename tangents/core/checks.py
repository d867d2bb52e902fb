"""Checks that a tangent fits its primal, each with its own message."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from tangents.core.errors import Site
from tangents.core.registry import is_embedded, lookup
from tangents.core.trees import describe, is_inexact, is_leaf, is_number, is_traced, open_node


def check_shape(expected: tuple[int, ...], received: tuple[int, ...], site: Site) -> None:
    if expected != received:
        remedy = (
            "Nothing is reshaped or broadcast: sum over broadcast axes, or reshape it yourself."
        )
        raise site.mismatch("shape", f"shape {expected}", f"shape {received}", remedy)


def check_same_node(primal: Any, expected: Any, received: Any, site: Site) -> None:
    if expected != received:
        (ours, keys), (theirs, given) = expected.node_data(), received.node_data()
        if ours is theirs is dict:
            raise site.mismatch("field", f"keys {keys}", given, "Check the spelling.")
        remedy = "Give it the primal's keys, length and static fields."
        if is_embedded(primal):
            remedy += " To give a matrix of the primal's class, wrap it in Natural(...)."
        raise site.mismatch("tree", expected, received, remedy)


def _devices(tree: PyTree) -> set[Any]:
    concrete = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and not is_traced(x)]
    return {device for x in concrete if x.committed for device in x.sharding.device_set}


def check_devices(primal: PyTree, tangent: PyTree, site: Site) -> None:
    """Refuse values that are committed to different devices, which no later sum could add."""
    expected, received = _devices(primal), _devices(tangent)
    if expected and received and expected != received:
        remedy = "Move it with `jax.device_put(tangent, primal.sharding)`."
        raise site.mismatch(
            "device", sorted(map(str, expected)), sorted(map(str, received)), remedy
        )


def check_tangent(primal: PyTree, tangent: PyTree) -> None:
    """Check that `tangent` has the form that `jax.grad` would give for `primal`.

    Nothing is converted: `project` does that.

    Raises:
        TangentMismatchError: With `kind` set to what differs: the `"tree"`, a `"field"` name,
            a `"shape"`, a `"dtype"`, the `"device"` or sharding, or the dense or sparse `"layout"`.

    Examples:
        >>> import tangents as tg
        >>> A = tg.Diagonal([1, 2])
        >>> tg.check_tangent(A, tg.project(A, [[1, 0], [0, 1]]))
    """
    _check(primal, tangent, Site())


def _layout(x: Any) -> str:
    return "sparse" if lookup(x).shortcuts.has_pattern else "dense"


def _check(primal: PyTree, tangent: PyTree, site: Site) -> None:
    convert = "`project(primal, tangent)` converts it."
    if _layout(primal) != _layout(tangent) and tangent is not None:
        expected, received = (f"{describe(x)} ({_layout(x)})" for x in (primal, tangent))
        raise site.mismatch("layout", expected, received, convert)
    if is_leaf(primal):
        if is_number(primal) != is_number(tangent) or not is_leaf(tangent):
            expected = describe(primal if is_number(primal) else None)
            raise site.mismatch("tree", expected, describe(tangent), convert)
        if is_number(primal):
            _check_leaf(primal, tangent, site)
        return
    if type(primal) is not type(tangent):
        raise site.mismatch("tree", describe(primal), describe(tangent), convert)
    ours, theirs = open_node(primal), open_node(tangent)
    check_same_node(primal, ours.structure, theirs.structure, site)
    for step, child, part in zip(ours.steps, ours.children, theirs.children, strict=True):
        _check(child, part, site.child(step))


def _check_leaf(primal: Any, tangent: Any, site: Site) -> None:
    check_shape(np.shape(primal), np.shape(tangent), site)
    expected, received = jax.typeof(primal), jax.typeof(tangent)
    dtype = expected.dtype if is_inexact(primal) else jax.dtypes.float0
    if dtype != received.dtype:
        wanted, got = ("float0" if d == jax.dtypes.float0 else d for d in (dtype, received.dtype))
        raise site.mismatch("dtype", wanted, got, "`project(primal, tangent)` casts it.")
    if not (isinstance(primal, jax.Array) and isinstance(tangent, jax.Array)):
        return
    if is_traced((primal, tangent)):  # only explicit sharding is known while tracing
        ours, theirs = expected.sharding.spec, received.sharding.spec
        same = ours == theirs
    else:
        ours, theirs = primal.sharding, tangent.sharding
        same = ours.is_equivalent_to(theirs, primal.ndim)
    if not same:
        remedy = "Move it with `jax.device_put(tangent, primal.sharding)`."
        raise site.mismatch("device", ours, theirs, remedy)
