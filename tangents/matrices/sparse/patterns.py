"""Sparsity patterns, and the patterns of their sums and products.

Patterns are static, so all of this runs in NumPy while tracing, and is cached. Beside each new
pattern come the indices by which its values are gathered from the old ones.
"""

import operator
from functools import lru_cache
from hashlib import blake2b
from typing import Any, final
from zlib import crc32

import numpy as np

from tangents.core.errors import TangentError
from tangents.core.trees import is_traced, to_numpy
from tangents.matrices.reading.inputs import ArrayInput
from tangents.matrices.reading.labels import require_one_order
from tangents.matrices.sparse.kernels import ordering

TERM_LIMIT = 2**27  # of the entries in a pattern that the library makes, or the terms of a product

USUAL_ORDER = 7834691  # the label that `order_label` finds for it

cached = lru_cache(maxsize=64)


def read_places(indices: Any, name: str, size: int) -> np.ndarray:
    if is_traced(indices):
        raise TangentError(
            f"A pattern is static, but its {name} are traced. Build the pattern, or call "
            "`from_matrix`, outside `jit`, `grad` and `vmap`, and pass in only the values."
        )
    found = to_numpy(indices)
    if found.dtype.kind in "fO" and np.all(found.astype(float) % 1 == 0):
        found = found.astype(int)  # as an empty list arrives, or a column of a data frame
    if found.ndim != 1 or found.dtype.kind not in "iu":
        raise TangentError(
            f"A pattern's {name} must be a vector of integers, but are {found.dtype} of shape "
            f"{found.shape}. For labels, take the codes from `np.unique(x, return_inverse=True)`."
        )
    if found.size and not 0 <= found.min() <= found.max() < size:
        raise TangentError(
            f"A pattern's {name} are out of range: they run from {found.min()} to {found.max()}, "
            f"but its shape allows 0 to {size - 1}. Indices count from 0."
        )
    found = found.astype(np.int32)
    found.flags.writeable = False
    return found


@final
class SparsePattern:
    """The places of a sparse matrix's values: `values[i]` is entry `(rows[i], columns[i])`.

    It is static, so a new pattern compiles a new program. It hashes and compares by its content, in
    constant time. Patterns that the library makes are sorted by row, then column.

    Args:
        rows: Concrete integers, in any order.
        columns: One for each of `rows`. No place may appear twice.
        shape: The numbers of rows and of columns.

    Examples:
        >>> import tangents as tg
        >>> pattern = tg.SparsePattern([0, 1, 1], [0, 0, 2], (2, 3))
        >>> tg.to_dense(tg.SparseMatrix([1, 2, 3], pattern)).tolist()
        [[1.0, 0.0, 0.0], [2.0, 0.0, 3.0]]
    """

    rows: np.ndarray
    columns: np.ndarray
    shape: tuple[int, int]
    _digest: bytes
    _order: np.ndarray | None

    def __init__(self, rows: ArrayInput, columns: ArrayInput, shape: tuple[int, int]):
        try:
            m, n = map(operator.index, shape)
        except (TypeError, ValueError):
            m = n = -1
        if not 0 <= min(m, n) <= max(m, n) < 2**31 - 1:
            raise TangentError(
                f"A pattern's shape must be two sizes below 2**31 that are known while tracing, "
                f"(rows, columns), but is {shape!r}."
            )
        require_one_order({"rows": (rows, -1), "columns": (columns, -1)})
        rows, columns = read_places(rows, "rows", m), read_places(columns, "columns", n)
        if len(rows) != len(columns):
            raise TangentError(
                f"A pattern needs one column for each row, but got {len(rows)} rows and "
                f"{len(columns)} columns."
            )
        keys = _keys(rows, columns, n)
        ordered = np.sort(keys, kind="stable")
        if (repeated := ordered[1:][np.diff(ordered) == 0]).size:
            raise TangentError(
                f"The pattern has a duplicate: entry {divmod(int(repeated[0]), n)} appears more "
                "than once. To add up duplicates, give `from_matrix` a `scipy.sparse.coo_array`."
            )
        digest = blake2b(np.append(keys, (m, n)).tobytes()).digest()
        vars(self).update(rows=rows, columns=columns, shape=(m, n), _digest=digest, _order=None)

    def __len__(self) -> int:
        return len(self.rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SparsePattern) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A SparsePattern cannot be changed. Build a new one.")

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        if self._order is None:
            return SparsePattern, (self.rows, self.columns, self.shape)
        return with_order, (SparsePattern(self.rows, self.columns, self.shape), self._order)

    def __repr__(self) -> str:
        return f"SparsePattern({len(self)} entries in {self.shape}, {self._digest[:3].hex()})"


@cached
def elimination_order(pattern: SparsePattern) -> np.ndarray:
    """The order in which a symmetric matrix with these lower entries is factorised."""
    if pattern._order is not None:
        return pattern._order
    return ordering.dissection_order(pattern.rows, pattern.columns, pattern.shape[0])


def order_label(pattern: SparsePattern) -> int | None:
    """A number for its order of elimination, or `None` if that is the usual one.

    The usual order is that of METIS on glibc, which is known by what it makes of one grid.
    """
    if np.all(pattern.rows == pattern.columns):
        return None

    def label(order: np.ndarray) -> int:
        return crc32(order.astype("<i4").tobytes()) % 2**24 + 1

    nodes = np.arange(24 * 24).reshape(24, 24)
    edges = np.append(nodes[1:], nodes[:, 1:]), np.append(nodes[:-1], nodes[:, :-1])
    grid = SparsePattern(np.append(nodes, edges[0]), np.append(nodes, edges[1]), (nodes.size,) * 2)
    is_usual = pattern._order is None and label(elimination_order(grid)) == USUAL_ORDER
    return None if is_usual else label(elimination_order(pattern))


def pinned(pattern: SparsePattern, order: np.ndarray) -> SparsePattern:
    """The pattern with an order of its own, which its pickle keeps. It equals no plain one."""
    copy, order = object.__new__(SparsePattern), order.astype(np.int32)
    digest = blake2b(pattern._digest + order.tobytes()).digest()
    vars(copy).update(vars(pattern), _order=order, _digest=digest)
    return copy


def with_order(pattern: SparsePattern, order: np.ndarray) -> SparsePattern:
    """What opens a pickle of a pinned pattern: a plain one, if this platform has that order."""
    return pattern if np.array_equal(elimination_order(pattern), order) else pinned(pattern, order)


def _keys(rows: np.ndarray, columns: np.ndarray, width: int) -> np.ndarray:
    return rows.astype(np.int64) * width + columns


def require_few_terms(count: int, what: str) -> None:
    if count > TERM_LIMIT:
        raise TangentError(
            f"{what} needs at least {count:,} terms, which is over the limit of 2**27 for a sparse "
            "result. Look for a dense row or block, and keep it out of the sparse matrix."
        )


def gathered(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> tuple[SparsePattern, np.ndarray]:
    """The sorted pattern of places that may repeat, and the index in it of each."""
    width = max(shape[1], 1)
    keys, index = np.unique(_keys(rows, columns, width), return_inverse=True)
    return SparsePattern(*np.divmod(keys, width), shape), index.astype(np.int32)


@cached
def by_rows(pattern: SparsePattern) -> tuple[np.ndarray, np.ndarray]:
    """The order that sorts the entries, and where each row then starts."""
    order = np.argsort(_keys(pattern.rows, pattern.columns, pattern.shape[1]), kind="stable")
    starts = np.searchsorted(pattern.rows[order], np.arange(pattern.shape[0] + 1))
    return order.astype(np.int32), starts.astype(np.int32)


@cached
def located(asked: SparsePattern, pattern: SparsePattern, symmetric: bool) -> np.ndarray:
    """The index in `pattern` of each place that is `asked`, or its length for one that it lacks.

    If `symmetric`, a place above the diagonal is looked for below it.
    """
    places = asked.rows, asked.columns
    rows, columns = (np.maximum(*places), np.minimum(*places)) if symmetric else places
    order, width = by_rows(pattern)[0], pattern.shape[1]
    keys, wanted = _keys(pattern.rows, pattern.columns, width)[order], _keys(rows, columns, width)
    at = np.searchsorted(keys, wanted)
    found = np.append(keys, -1)[at] == wanted
    return np.where(found, np.append(order, np.int32(0))[at], len(pattern)).astype(np.int32)


@cached
def union(a: SparsePattern, b: SparsePattern) -> SparsePattern:
    return gathered(np.append(a.rows, b.rows), np.append(a.columns, b.columns), a.shape)[0]


@cached
def transposed(pattern: SparsePattern) -> tuple[SparsePattern, np.ndarray]:
    """The pattern of the transpose, and the index in it of each entry."""
    return gathered(pattern.columns, pattern.rows, pattern.shape[::-1])


@cached
def folded(pattern: SparsePattern) -> SparsePattern:
    """The lower triangle of a square pattern and its transpose."""
    places = pattern.rows, pattern.columns
    return gathered(np.maximum(*places), np.minimum(*places), pattern.shape)[0]


@cached
def band(n: int, below: int, above: int) -> SparsePattern:
    require_few_terms(n * (below + above + 1), "This band")
    rows = np.repeat(np.arange(n), below + above + 1)
    columns = rows + np.tile(np.arange(-below, above + 1), n)
    inside = (columns >= 0) & (columns < n)
    return SparsePattern(rows[inside], columns[inside], (n, n))


@cached
def full(shape: tuple[int, int]) -> SparsePattern:
    require_few_terms(shape[0] * shape[1], f"A dense part of shape {shape}")
    rows, columns = np.indices(shape).reshape(2, -1)
    return SparsePattern(rows, columns, shape)


@cached
def of_product(
    a: SparsePattern, b: SparsePattern, lower: bool
) -> tuple[SparsePattern, np.ndarray, np.ndarray, np.ndarray]:
    """The pattern of A B or of its lower triangle, and for each term its index in that, A and B."""
    order, starts = by_rows(b)
    counts = np.diff(starts)[a.columns].astype(np.int64)
    require_few_terms(int(counts.sum()), "This product of sparse matrices")
    left = np.repeat(np.arange(len(a), dtype=np.int32), counts)
    right = order[np.arange(len(left)) + (starts[a.columns] + counts - np.cumsum(counts))[left]]
    kept = a.rows[left] >= b.columns[right] if lower else slice(None)
    left, right = left[kept], right[kept]
    return *gathered(a.rows[left], b.columns[right], (a.shape[0], b.shape[1])), left, right


@cached
def kronecker(a: SparsePattern, b: SparsePattern) -> tuple[SparsePattern, np.ndarray]:
    """The pattern of A ⊗ B, and the index in it of each entry of the values' outer product."""
    require_few_terms(len(a) * len(b), "This Kronecker product")
    rows = np.add.outer(a.rows.astype(np.int64) * b.shape[0], b.rows).ravel()
    columns = np.add.outer(a.columns.astype(np.int64) * b.shape[1], b.columns).ravel()
    return gathered(rows, columns, (a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]))


@cached
def along_diagonal(blocks: tuple[SparsePattern, ...]) -> tuple[SparsePattern, np.ndarray]:
    """The pattern of a block-diagonal matrix, and the index in it of its blocks' values, joined."""
    counts, shapes = list(map(len, blocks)), np.array([block.shape for block in blocks])
    require_few_terms(sum(counts), "This block-diagonal matrix")
    tops, lefts = np.repeat(np.cumsum(shapes, axis=0) - shapes, counts, axis=0).T
    rows = tops + np.concatenate([block.rows for block in blocks])
    columns = lefts + np.concatenate([block.columns for block in blocks])
    return gathered(rows, columns, tuple(shapes.sum(axis=0)))
