"""The symbolic part of a sparse Cholesky factorisation: which dense blocks it is made of.

A *front* is a small dense matrix. Its *pivots* are columns that are eliminated together, and its
*boundary* is the later rows that they touch. Eliminating the pivots leaves an update on the
boundary, which is added into the front of the parent.

A compiled program must not have a step for each front. So each column gets a *level*, the logarithm
of the size of its subtree, and columns of one level that are joined in the tree share a front.
There are then O(log n) levels, whatever the tree's shape, and a front's children lie in lower ones.
Fronts of one level are padded to a few sizes, and each such *group* is factorised as one batch.

Everything here runs in NumPy while tracing.
"""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from tangents.matrices.sparse.kernels.ordering import elimination_tree

LEAF = 16  # a subtree of at most this many columns is one front
GROWTH = 4  # of the size of a subtree, from one level to the next
FILL_LIMIT = 2**30  # entries in all the fronts together
# Each group takes time to compile, so one is split only to save this share of its level's padded
# entries, and at least this many of them.
WORTH_SHARE, WORTH_ENTRIES = 0.15, 200_000


class TooMuchFill(Exception):
    """Its argument is a lower bound on the number of entries that the fronts need."""


class Link(NamedTuple):
    """The members of a group whose parents lie in one level, and where in it their updates go."""

    level: int
    members: slice
    row_starts: np.ndarray  # (members, boundary): where each row starts in the level's storage
    columns: np.ndarray  # (members, boundary): how far along a row each column lies


class Group(NamedTuple):
    """Fronts of one padded size. Padding has the coordinate n, and lies outside its parent."""

    start: int  # in the storage of its level
    shape: tuple[
        int, int, int
    ]  # of what is stored: a leaf gets no update, so only its pivots' columns
    pivots: np.ndarray  # (fronts, pivots): the coordinates, in the order of elimination
    boundary: np.ndarray  # (fronts, boundary)
    links: list[Link]


class Level(NamedTuple):
    """Its fronts lie end to end in one vector, and their lower triangles hold the matrix."""

    size: int
    groups: list[Group]
    entries: np.ndarray  # which of the matrix's values belong to these fronts
    places: np.ndarray  # where each goes


@dataclass(frozen=True, eq=False)  # hashed by identity, so that it can be a static argument
class Analysis:
    n: int
    levels: list[Level]
    by_entry: np.ndarray  # puts the levels' entries, joined, back into the order of the values

    @property
    def groups(self) -> list[Group]:
        return [group for level in self.levels for group in level.groups]


def _fronts(parent: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The front of each column, then the level and the parent of each front."""
    level = np.maximum(np.ceil(np.log(size / LEAF) / np.log(GROWTH)), 0)
    top = np.where(level[parent] == level, parent, np.arange(len(parent)))
    while np.any(top != (higher := top[top])):
        top = higher
    tops, front = np.unique(top, return_inverse=True)
    return front, np.unique(level[tops], return_inverse=True)[1], front[parent[tops]]


def _row_keys(
    rows: np.ndarray, owners: np.ndarray, front: np.ndarray, level: np.ndarray, parent: np.ndarray
) -> np.ndarray:
    """The sorted keys `front * n + row` of every front's rows. Its pivots come first.

    A front has the rows of its own entries, and those on its children's boundaries.
    """
    n, found, entries = len(front), [], 0
    waiting = np.concatenate([owners * n + rows, front * n + np.arange(n)])
    for current in range(level.max() + 1):
        ready = level[waiting // n] == current
        keys = np.sort(waiting[ready])
        found.append(keys := keys[np.diff(keys, prepend=-1) > 0])
        owners, rows = np.divmod(keys, n)
        if (entries := entries + int(np.sum(np.bincount(owners) ** 2))) > FILL_LIMIT:
            raise TooMuchFill(entries)
        passed_on = (parent[owners] * n + rows)[front[rows] != owners]
        waiting = np.concatenate([waiting[~ready], passed_on])
    return np.sort(np.concatenate(found))


def _of_like_size(members: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """The members in groups. `sizes` counts each front's pivots and boundary rows."""

    def padded(ordered: np.ndarray) -> np.ndarray:
        """The entries of one group that holds the first 1, 2, … of these."""
        widths = np.maximum.accumulate(sizes[ordered]).sum(axis=1)
        return np.arange(1, len(ordered) + 1) * widths**2

    def best_split(group: np.ndarray) -> tuple[int, list[np.ndarray]]:
        options = []
        for key in (*sizes[group].T, sizes[group].sum(axis=1)):
            ordered = group[np.argsort(key)]
            before, after = padded(ordered), np.append(padded(ordered[::-1])[-2::-1], 0)
            cut = np.argmin(before + after)
            options.append((before[-1] - before[cut] - after[cut], np.split(ordered, [cut + 1])))
        return max(options, key=lambda option: option[0])

    groups = [members]
    while True:
        splits = list(map(best_split, groups))
        best = np.argmax([saving for saving, _ in splits])
        total = sum(padded(group)[-1] for group in groups)
        if splits[best][0] <= max(WORTH_ENTRIES, WORTH_SHARE * total):
            return groups
        groups[best : best + 1] = splits[best][1]


def analyse(rows: np.ndarray, columns: np.ndarray, order: np.ndarray) -> Analysis:
    """The fronts of a matrix with these distinct lower entries, eliminated in this `order`."""
    n, position = len(order), np.argsort(order)
    columns, rows = np.sort([position[rows], position[columns]], axis=0)
    front, level, parent = _fronts(*elimination_tree(rows, columns, n))
    keys = _row_keys(rows, front[columns], front, level, parent)
    firsts = np.searchsorted(keys, np.arange(len(level) + 1) * n)
    pivots = np.bincount(front)
    sizes = np.column_stack([pivots, np.diff(firsts) - pivots])

    # Lay out each level's storage. Members whose parents share a level are kept side by side.
    grouped = [_of_like_size(np.flatnonzero(level == k), sizes) for k in range(level.max() + 1)]
    grouped = [[g[np.lexsort((parent[g], level[parent[g]]))] for g in groups] for groups in grouped]
    padded, start, totals = np.empty_like(sizes), np.empty_like(level), []
    for members in chain(*grouped):
        padded[members] = sizes[members].max(axis=0)
    height = padded.sum(axis=1)
    if (entries := int(np.sum(height**2))) > FILL_LIMIT:
        raise TooMuchFill(entries)
    width = np.where(level == 0, padded[:, 0], height)
    for members in map(np.concatenate, grouped):
        areas = (height * width)[members]
        start[members] = np.cumsum(areas) - areas
        totals.append(int(areas.sum()))

    def place(fronts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The index of each row within its padded front."""
        index = np.searchsorted(keys, fronts * n + rows) - firsts[fronts]
        return np.where(index < pivots[fronts], index, index + (padded[:, 0] - pivots)[fronts])

    def side(members: np.ndarray, which: int) -> np.ndarray:
        """The pivots (0) or the boundary (1) of each member, as positions in the order."""
        steps = np.arange(padded[members[0], which])
        at = (firsts[members] + which * pivots[members])[:, None] + steps
        return np.where(steps < sizes[members, which, None], keys.take(at, mode="clip") % n, n)

    def link(members: np.ndarray, boundary: np.ndarray, to: int) -> Link:
        chosen = np.flatnonzero(level[parent[members]] == to)
        parents, rows = parent[members[chosen], None], boundary[chosen]
        columns = place(parents, rows)
        # A padded row or column must land outside the storage, and so must the sum of the two.
        parts = start[parents] + columns * width[parents], columns
        outside = (np.where(rows < n, x, FILL_LIMIT - 1).astype(np.int32) for x in parts)
        return Link(to, slice(chosen[0], chosen[-1] + 1), *outside)

    def group(members: np.ndarray) -> Group:
        coordinates, boundary = np.append(order, n).astype(np.int32), side(members, 1)
        targets = np.unique(level[parent[members]]).tolist()
        links = [link(members, boundary, to) for to in targets if to > level[members[0]]]
        shape = len(members), int(height[members[0]]), int(width[members[0]])
        own = coordinates[side(members, 0)]
        return Group(int(start[members[0]]), shape, own, coordinates[boundary], links)

    owners = front[columns]
    places = start[owners] + place(owners, rows) * width[owners] + place(owners, columns)
    by_level = np.lexsort((places, level[owners])).astype(np.int32)
    of_level = np.split(by_level, np.cumsum(np.bincount(level[owners], minlength=len(totals)))[:-1])
    levels = [
        Level(total, list(map(group, groups)), own, places[own].astype(np.int32))
        for total, groups, own in zip(totals, grouped, of_level, strict=True)
    ]
    return Analysis(n, levels, np.argsort(by_level).astype(np.int32))
