"""The order in which a sparse symmetric matrix is eliminated, and the tree that this gives.

Everything here runs in NumPy while tracing. A matrix is given by the places of its lower entries.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.sparse.linalg import spilu

# A row is dense if it has more entries than this many times √n, as an intercept's has.
DENSE_ROW = 10


def _by_minimum_degree(graph: sparse.csr_array) -> np.ndarray:
    """SuperLU's order. It comes with a factorisation, from which every entry is dropped."""
    dominant = sparse.csc_matrix(
        graph.astype(float) + sparse.diags_array(np.diff(graph.indptr) + 1.0)
    )
    dominant.indices, dominant.indptr = (
        x.astype(np.int32) for x in (dominant.indices, dominant.indptr)
    )
    options = {"SymmetricMode": True}
    found = spilu(
        dominant,
        drop_tol=1,
        fill_factor=1,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        options=options,
    )
    return np.argsort(found.perm_c)


def _by_dissection(graph: sparse.csr_array) -> np.ndarray:
    try:
        import pymetis
    except ImportError:  # it is installed only on the platforms for which it has wheels
        return _by_minimum_degree(graph)
    adjacency = pymetis.CSRAdjacency(graph.indptr.astype(int), graph.indices.astype(int))
    return np.asarray(pymetis.nested_dissection(adjacency)[0])


def dissection_order(rows: np.ndarray, columns: np.ndarray, n: int) -> np.ndarray:
    """The coordinates in an order that keeps the factor sparse. It varies between platforms.

    Dense rows go last, where they cause no fill. They would only slow the search for separators.
    """
    apart = rows != columns
    graph = sparse.csr_array((np.ones(apart.sum(), bool), (rows[apart], columns[apart])), (n, n))
    graph = graph + graph.T
    dense = np.diff(graph.indptr) > DENSE_ROW * n**0.5
    linked = ~dense & (graph @ ~dense)
    order = np.flatnonzero(linked)
    if order.size:
        graph = graph[order][:, order]
        graph.sort_indices()
        order = order[_by_dissection(graph)]
    return np.concatenate([np.flatnonzero(~linked & ~dense), order, np.flatnonzero(dense)])


def elimination_tree(
    rows: np.ndarray, columns: np.ndarray, n: int
) -> tuple[np.ndarray, np.ndarray]:
    """The parent of each column, and the size of its subtree. A root is its own parent.

    A column's parent is the first later one that its elimination changes. So row i adopts the root
    of each subtree that it has an entry in. One entry for each subtree is enough, and a spanning
    tree that prefers early rows keeps just those.
    """
    places = rows.astype(np.int32), columns.astype(np.int32)  # as SciPy needs before 1.17.1
    weights = sparse.csr_array((rows.astype(float), places), (n, n))
    links = minimum_spanning_tree(weights).tocoo()
    early, late = np.minimum(links.row, links.col), np.maximum(links.row, links.col)
    by_row = np.argsort(late, kind="stable")
    parent, ancestor, size = list(range(n)), list(range(n)), [1] * n
    for node, row in zip(early[by_row].tolist(), late[by_row].tolist(), strict=True):
        while (above := ancestor[node]) != node:
            ancestor[node], node = row, above  # shortens the next walk from here
        parent[node] = ancestor[node] = row
        size[row] += size[node]
    return np.array(parent, int), np.array(size, int)


def filled_columns(rows: np.ndarray, columns: np.ndarray, n: int) -> Iterator[np.ndarray]:
    """The rows of each column of the Cholesky factor, with no reordering."""
    matrix = sparse.csc_array((np.ones(len(rows), bool), (rows, columns)), (n, n))
    inherited: list[list[np.ndarray]] = [[] for _ in range(n)]
    for j, own in enumerate(np.split(matrix.indices, matrix.indptr[1:-1])):
        column = np.unique(np.concatenate([[j], own, *inherited[j]], dtype=np.int32))
        if len(column) > 1:
            inherited[column[1]].append(column[2:])
        yield column
