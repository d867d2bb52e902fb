"""Orders of cost: the words in which a type declares them, and how a traced program shows them."""

from collections import Counter
from collections.abc import Callable, Sequence
from enum import IntEnum
from math import prod
from typing import Any

import jax
import jax.numpy as jnp

from tangents.core.batching import MATRIX, leaf_batches
from tangents.core.staging import traced_steps
from tangents.core.trees import Packed, flatten, is_array


class Cost(IntEnum):
    """The order of a method's cost for one n × n matrix, from cheapest to dearest.

    Rank, bandwidth, block size and logarithms count as constants.

    Attributes:
        LINEAR: O(n) time and memory.
        FACTORS: O(n m + m³) time and O(n + m²) memory, for Kronecker factors of size m.
        SPARSE: That of a sparse Cholesky factorisation, which depends on the pattern.
        CHUNKED: n products or solves with a vector, in O(n) memory.
        DENSE: It holds an n × n array.

    Examples:
        >>> import tangents as tg
        >>> tg.Diagonal([1, 2]).cost_of("logdet") < tg.Cost.DENSE
        True
    """

    LINEAR = 0
    FACTORS = 1
    SPARSE = 2
    CHUNKED = 3
    DENSE = 4


def cost_of_parts(costs: Sequence[Cost | None], dense: Cost) -> Any:
    """The cost of a whole, or `None` if a part's is not known.

    A part is small beside the whole, so one that is `DENSE` counts only as `dense`.
    """
    if None in costs:
        return None
    return max(dense if cost is Cost.DENSE else cost for cost in costs)  # type: ignore[type-var]


def _column(A: Any) -> tuple[Any, ...]:
    return (jnp.ones((A.matrix_shape[1], 1), A.dtype),)


def _places(A: Any) -> tuple[Any, ...]:
    return (jnp.arange(min(A.matrix_shape)),) * 2


# The methods that have a cost, each with the smallest arguments that show it.
PRICED: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    **dict.fromkeys(
        ["matmul_columns", "solve_columns", "quad_columns", "invquad_columns"], _column
    ),
    **dict.fromkeys(["entries", "inverse_entries"], _places),
    **dict.fromkeys(["lower_bands", "inverse_bands"], lambda _: (1,)),
    **dict.fromkeys(["logdet", "trace", "diagonal", "inverse_diagonal"], lambda _: ()),
    **dict.fromkeys(["cholesky", "root", "smooth_root"], lambda _: ()),
}


def trace_member(function: Callable[[Any], Any], A: Any) -> Any:
    """The program of `function` for one member of a batch. Nothing is computed."""
    leaves, structure = flatten(A)
    member = [
        jax.ShapeDtypeStruct(x.shape[len(batch or ()) :], x.dtype) if is_array(x) else None
        for x, batch in zip(leaves, leaf_batches([A], [MATRIX]), strict=True)
    ]

    def run(member: list[Any]) -> Packed:
        pairs = zip(leaves, member, strict=True)
        return Packed.of(function(structure.unflatten(x if y is None else y for x, y in pairs)))

    return jax.make_jaxpr(run)(member).jaxpr


def traced_cost(A: Any, function: Callable[[Any], Any]) -> Cost:
    """The least cost that the program of `function(A)` allows.

    One program shows the arrays that it holds, and its loops over the matrix's rows or columns. It
    cannot tell `FACTORS` from `LINEAR`.
    """
    shape, cost = A.matrix_shape, Cost.LINEAR
    for step, runs in traced_steps(trace_member(function, A)):
        for value in (*step.invars, *step.outvars):
            axes = getattr(value.aval, "shape", ())
            if Counter(shape) <= Counter(axes):
                return Cost.DENSE
            holds_vectors = any(size in axes for size in shape)
            if holds_vectors and 1 < runs <= max(shape) and runs * prod(axes) >= prod(shape):
                cost = Cost.CHUNKED
    return cost


# The method to which each default hands its work.
DELEGATES = {
    "quad_columns": "matmul_columns",
    "invquad_columns": "solve_columns",
    "trace": "diagonal",
    "diagonal": "lower_bands",
    "lower_bands": "entries",
    "inverse_diagonal": "inverse_bands",
    "inverse_bands": "inverse_entries",
    "smooth_root": "root",
    "root": "cholesky",
}


# Each method, and the one that does its work for the inverse.
MIRRORED = {
    "matmul_columns": "solve_columns",
    "quad_columns": "invquad_columns",
    "diagonal": "inverse_diagonal",
    "lower_bands": "inverse_bands",
    "entries": "inverse_entries",
}


MIRRORED |= {theirs: ours for ours, theirs in MIRRORED.items()}
