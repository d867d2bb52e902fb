"""What the core needs to know about pytrees and their leaves."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from tangents.core.errors import TangentError
from tangents.kernels.arrays import cast
from tangents.kernels.xla.internals import Tracer


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def is_ref(x: Any) -> bool:
    """Whether a leaf is one of JAX's mutable arrays, traced or not."""
    return isinstance(x, jax.Ref)


def is_number(x: Any) -> bool:
    """Whether a leaf is something that JAX can hold: a numeric array or a Python scalar."""
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind in "biufcV"
    return isinstance(x, jax.Array | int | float | complex)


def is_inexact(x: Any) -> bool:
    return is_number(x) and jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def is_float0(x: Any) -> bool:
    return is_array(x) and x.dtype == jax.dtypes.float0


def is_leaf(x: Any) -> bool:
    return x is None or jax.tree_util.all_leaves([x])


def flatten(tree: PyTree) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose own annotation of the structure type checkers cannot resolve."""
    return jax.tree.flatten(tree)


def held_fixed(tree: PyTree) -> PyTree:
    """`lax.stop_gradient` on the array leaves alone, so that the others stay as they are."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_array(x) else x, tree)


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def to_numpy(x: Any) -> np.ndarray:
    """`np.asarray`, which would silently uncover the hidden values of a masked array."""
    if any(isinstance(leaf, np.ma.MaskedArray) for leaf in jax.tree.leaves(x)):
        raise TangentError(
            "NumPy's masked arrays are not read, since their hidden values would count. Pass "
            "`x.filled(np.nan)`, and for missing observations `observed=~x.mask` too."
        )
    return np.asarray(x)


def without_wrapping(x: Any) -> Any:
    """`x`, or floats in place of integers that are too large for JAX's, and would wrap around."""
    if is_traced(x) or isinstance(x, jax.Array):
        return x
    values = to_numpy(x)
    if values.dtype == object:  # as NumPy holds integers that are too large for it too
        fits = not all(isinstance(value, int | float) for value in values.flat)
    elif values.dtype.kind in "iu" and values.size:
        limits = np.iinfo(
            jax.dtypes.canonicalize_dtype(int if isinstance(x, int) else values.dtype)
        )
        fits = limits.min <= values.min() and values.max() <= limits.max
    else:
        fits = True
    return x if fits else float(x) if isinstance(x, int) else values.astype(float)


def to_jax(x: Any) -> Array:
    return jnp.asarray(without_wrapping(x))


def describe(x: Any) -> str:
    if is_array(x):
        return f"an array of shape {x.shape}"
    return "None" if x is None else f"a {type(x).__name__}"


class Node(NamedTuple):
    """One level of a pytree."""

    names: list[str]
    steps: list[str]  # how each child extends a path
    children: list[Any]
    structure: Any


def open_node(x: PyTree) -> Node:
    structure: Any
    keyed, structure = jax.tree.flatten_with_path(x, is_leaf=lambda child: child is not x)
    keys = [path[0] for path, _ in keyed]
    if any(isinstance(key, jax.tree_util.FlattenedIndexKey) for key in keys):
        # Registered without keys: see which attribute each child is unflattened into.
        markers = [object() for _ in keys]
        attributes: dict[str, Any] = {}
        with suppress(Exception):  # one that looks at its children keeps their indices as names
            attributes = dict(vars(structure.unflatten(markers)))
        found = {id(value): jax.tree_util.GetAttrKey(name) for name, value in attributes.items()}
        keys = [found.get(id(marker), key) for marker, key in zip(markers, keys, strict=True)]
    names = [jax.tree_util.keystr((key,), simple=True) for key in keys]
    if len(set(names)) < len(names):  # keys such as 1 and "1": only a string keeps its own name
        names = [
            name if isinstance(getattr(key, "key", None), str) else f"{key} (child {index})"
            for index, (name, key) in enumerate(zip(names, keys, strict=True))
        ]
    return Node(names, list(map(str, keys)), [child for _, child in keyed], structure)


def split(tree: PyTree, keep: Callable[[Any], bool]) -> tuple[list[Any], Callable[..., PyTree]]:
    """The leaves that pass `keep`, and a function that puts others in their place.

    With `alone=True`, that function puts `None` in place of the rest.
    """
    leaves, structure = flatten(tree)
    kept = [keep(leaf) for leaf in leaves]

    def rebuild(new: Sequence[Any], alone: bool = False) -> PyTree:
        supply = iter(new)
        rest = [None] * len(leaves) if alone else leaves
        return structure.unflatten(
            next(supply) if k else x for k, x in zip(kept, rest, strict=True)
        )

    return [leaf for leaf, k in zip(leaves, kept, strict=True) if k], rebuild


def pull_back(function: Callable[[PyTree], Array], x: PyTree, cotangent: Any) -> PyTree:
    """`jax.vjp` for any pytree, with `None` for the leaves that have no derivative."""
    leaves, rebuild = split(x, is_inexact)
    out, vjp = jax.vjp(lambda leaves: function(rebuild(leaves)), leaves)
    # The product gives the cotangent the output's shape and sharding.
    return rebuild(vjp(cast(cotangent, out.dtype) * jnp.ones_like(out))[0], alone=True)


def push_forward(function: Callable[[PyTree], Array], x: PyTree, tangent: PyTree) -> Array:
    """`jax.jvp` for any pytree, along a tangent in canonical form."""
    leaves, rebuild = split(x, is_inexact)
    return jax.jvp(lambda *xs: function(rebuild(xs)), leaves, split(tangent, is_inexact)[0])[1]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Any pytree as one that JAX transformations accept: other leaves than numbers are static."""

    arrays: list[Any]
    static: tuple[Any, tuple[Any, ...]] = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree) -> "Packed":
        leaves, structure = flatten(tree)
        # Python integers stay static, because they are usually sizes.
        dynamic = [is_ref(x) or (is_number(x) and not isinstance(x, int)) for x in leaves]
        rest = tuple(None if d else x for d, x in zip(dynamic, leaves, strict=True))
        return cls([x for d, x in zip(dynamic, leaves, strict=True) if d], (structure, rest))

    def unpack(self, arrays: Sequence[Any] | None = None, fill: Any = ...) -> PyTree:
        """The tree, or the same with other `arrays`, and `fill` in place of its static leaves."""
        structure, rest = self.static
        supply = iter(self.arrays if arrays is None else arrays)
        return structure.unflatten(
            next(supply) if x is None else x if fill is ... else fill for x in rest
        )

    def select(self, tree: PyTree) -> list[Any]:
        """What a tree of the same structure has where this one has its arrays."""
        structure, rest = self.static
        return [y for x, y in zip(rest, structure.flatten_up_to(tree), strict=True) if x is None]
