"""Batching, once for every type: code is written for one value, and `vectorize` does the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

from tangents.core.errors import TangentError
from tangents.core.registry import lookup
from tangents.core.trees import Packed, flatten, is_array, open_node

# The rank by which a registered value is named, whatever its own fields are.
MATRIX = 2

Shape = tuple[int, ...]


def leaf_ranks(x: PyTree, rank: int | None = MATRIX) -> list[int | None]:
    """How many axes each leaf has in one value: `None` for a leaf that is never batched."""
    if x is None:
        return []
    if is_array(x):
        return [rank]
    declared = lookup(x).ranks
    declared = declared(x) if callable(declared) else declared
    if rank is None or (declared is None and type(x) not in (list, tuple)):
        return [None] * len(jax.tree.leaves(x))
    node = open_node(x)
    ranks: list[int | None] = []
    for name, child in zip(node.names, node.children, strict=True):
        if declared is None:
            ranks += leaf_ranks(child, rank)
        elif name in declared:
            ranks += leaf_ranks(child, declared[name] + rank - MATRIX)
        elif any(map(is_array, jax.tree.leaves(child))):
            raise TangentError(
                f"{type(x).__name__} declares ranks for {list(declared)}, but not for its field "
                f"{name!r}. Declare every field that holds arrays."
            )
        else:
            ranks += leaf_ranks(child, None)
    return ranks


def leaf_batches(args: Sequence[PyTree], ranks: Sequence[int | None]) -> list[Shape | None]:
    """The batch shape of each leaf of `args`: `None` for a leaf that is never batched."""
    batches: list[Shape | None] = []
    for arg, arg_rank in zip(args, ranks, strict=True):
        for leaf, rank in zip(jax.tree.leaves(arg), leaf_ranks(arg, arg_rank), strict=True):
            if rank is not None and leaf.ndim < rank:
                raise TangentError(
                    f"Expected at least {rank} axes, but got shape {leaf.shape}"
                    + ("." if leaf is arg else f" in a {type(arg).__name__}.")
                )
            batches.append(None if rank is None else leaf.shape[: leaf.ndim - rank])
    return batches


def _broadcast(batches: Sequence[Shape | None]) -> Shape:
    shapes = list(dict.fromkeys(batch for batch in batches if batch))
    try:
        return jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise TangentError(
            f"Batch shapes {shapes} do not broadcast. Batch axes lead, and must be equal or 1; "
            "add axes of size 1 to pair every member with every other."
        ) from None


def batch_shape(x: PyTree, rank: int = MATRIX) -> Shape:
    return _broadcast(leaf_batches([x], [rank]))


def shares_leaves(x: PyTree) -> bool:
    """Whether some leaf serves several members of the batch."""
    batches = leaf_batches([x], [MATRIX])
    return any((batch or ()) != _broadcast(batches) for batch in batches)


def align_batches(args: Sequence[PyTree], ranks: Sequence[int]) -> list[PyTree]:
    """Give all leaves one batch rank, so that an axis added by `vmap` lines up across them.

    A constructor passes its fields through this. `ranks` are their numbers of axes in one value,
    where a matrix type counts as 2. Batch shapes that do not broadcast are refused.

    Examples:
        >>> import jax.numpy as jnp
        >>> from tangents.protocol import align_batches
        >>> [x.shape for x in align_batches([jnp.ones((5, 3, 2)), jnp.ones(3)], [2, 1])]
        [(5, 3, 2), (1, 3)]
    """
    batches = leaf_batches(args, ranks)
    depth = len(_broadcast(batches))
    leaves, structure = flatten(list(args))
    return structure.unflatten(
        leaf if batch is None or len(batch) == depth else leaf[(None,) * (depth - len(batch))]
        for leaf, batch in zip(leaves, batches, strict=True)
    )


def _on_each_shard(
    mapped: Callable[..., Packed], arrays: list[Any], axes: list[list[int]], depth: int
) -> Packed:
    """`mapped(*arrays)`, run by each device on its own members if the batch is explicitly sharded.

    JAX would otherwise ask how each gather, loop and factorisation is sharded. `axes` says which of
    the batch's axes each array leads with, counted from the end.
    """
    shardings = [jax.typeof(x).sharding for x in arrays]
    names = {
        axis: name
        for sharding, own in zip(shardings, axes, strict=True)
        for axis, name in zip(own, sharding.spec, strict=False)
        if name is not None
    }
    if not names:
        return mapped(*arrays)
    mesh = next(sharding.mesh for sharding in shardings if any(sharding.spec))
    specs = [PartitionSpec(*map(names.get, own)) for own in axes]
    arrays = [
        jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*spec, *old.spec[len(spec) :])))
        for x, spec, old in zip(arrays, specs, shardings, strict=True)
    ]
    return jax.shard_map(
        mapped,
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=PartitionSpec(*map(names.get, range(-depth, 0))),
        axis_names=set(jax.tree.leaves(names)),
        check_vma=False,
    )(*arrays)


def vectorize(function: Callable[..., Any], *ranks: int | None) -> Callable[..., Any]:
    """Map a function of single values over broadcast batch axes, given each argument's rank.

    A leaf is not mapped along an axis where its size is 1, so what the batch shares, such as
    the factor of a prior, is computed once.
    """

    def vectorized(*args: PyTree) -> Any:
        batches = [batch or () for batch in leaf_batches(args, ranks)]
        shape = _broadcast(batches)
        if not shape:
            return function(*args)
        leaves, structure = flatten(args)
        # A function that runs on each shard cannot close over arrays, so it is passed them all.
        batched = [i for i, x in enumerate(leaves) if batches[i] or isinstance(x, jax.Array)]

        def single(*members: Any) -> Packed:
            chosen = dict(zip(batched, members, strict=True))
            return Packed.of(
                function(*structure.unflatten(chosen.get(i, x) for i, x in enumerate(leaves)))
            )

        def is_mapped(i: int, axis: int) -> bool:
            return -axis <= len(batches[i]) and batches[i][axis] == shape[axis]

        def squeezed(i: int) -> Any:
            rank = len(batches[i])
            shared = [k for k in range(rank) if not is_mapped(i, k - rank)]
            return jnp.squeeze(leaves[i], shared) if rank else leaves[i]

        mapped = single
        for axis in range(-1, -len(shape) - 1, -1):
            mapped = jax.vmap(mapped, tuple(0 if is_mapped(i, axis) else None for i in batched))
        axes = [[k for k in range(-len(shape), 0) if is_mapped(i, k)] for i in batched]
        return _on_each_shard(mapped, list(map(squeezed, batched)), axes, len(shape)).unpack()

    return vectorized


def reduce_shared(x: PyTree, per_member: PyTree, reduction: Callable[..., Any]) -> PyTree:
    """Reduce results for each member of the batch into the leaves of `x` that they share."""
    if not shares_leaves(x):
        return per_member
    (_, structure), depth = flatten(x), len(batch_shape(x))

    def reduced(batch: Shape | None, g: Any) -> Any:
        if not is_array(g) or g.dtype == jax.dtypes.float0:
            return g
        missing = depth - len(batch or ())
        g = reduction(g, tuple(range(missing)))
        return reduction(g, [k for k, size in enumerate(batch or ()) if size == 1], keepdims=True)

    parts = structure.flatten_up_to(per_member)
    return structure.unflatten(map(reduced, leaf_batches([x], [MATRIX]), parts))
