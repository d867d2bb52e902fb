"""Points as users bring them, their order, and their nearest neighbours, in NumPy."""

from typing import Any

import numpy as np
from scipy.spatial import KDTree

from tangents.core.errors import TangentError
from tangents.core.trees import is_traced, to_numpy
from tangents.matrices.reading.labels import without_missing

# Each tree serves this many times the points of the last, so most of its points are earlier ones.
GROWTH = 1.3


def as_points(points: Any, name: str) -> np.ndarray:
    """Concrete coordinates `(n, d)` in float64, where a large origin costs no digits."""
    if is_traced(points):
        raise TangentError(
            f"{name} are traced, but neighbours are found from concrete coordinates. Pass them "
            "from outside `jit`, `grad` and `vmap`, as a NumPy array."
        )
    try:
        found = to_numpy(points)
        if found.dtype.kind not in "iufO":
            raise ValueError(f"they are {found.dtype}")
        found = np.array(without_missing(found) if found.dtype == object else found, float)
    except (TypeError, ValueError) as error:
        raise TangentError(
            f"{name} must be a rectangular array of real numbers ({error})."
        ) from None
    if found.ndim != 2 or not found.shape[1]:
        raise TangentError(
            f"{name} must have shape (n, d), with a row for each point, but have shape "
            f"{found.shape}. For points on a line, pass times[:, None]."
        )
    if not np.isfinite(found).all():
        raise TangentError(f"{name} hold NaN or infinity. Drop those rows.")
    return found


def as_order(order: Any, n: int) -> np.ndarray:
    found = None if is_traced(order) else to_numpy(order)
    if (
        found is None
        or found.dtype.kind not in "iuf"
        or found.ndim != 1
        or not np.array_equal(np.sort(found), np.arange(n))
    ):
        raise TangentError(
            f"order must be a concrete permutation, which holds each of 0 to {n - 1} once. "
            "`np.argsort` gives one."
        )
    return found.astype(int)


def spread_order(points: np.ndarray) -> np.ndarray:
    """One point from each half of the data, then from each quarter, and so on.

    A k-d tree lists the points cell by cell, so those are its list at the bit-reversed places.
    """
    listed, places = KDTree(points, leafsize=1, compact_nodes=False).indices, np.zeros(1, int)
    while len(places) < len(points):
        places = np.append(2 * places, 2 * places + 1)
    places = places * len(points) // len(places)
    return listed[places[np.sort(np.unique(places, return_index=True)[1])]]


def nearest(points: np.ndarray, queries: np.ndarray, count: int) -> np.ndarray:
    return KDTree(points).query(queries, list(range(1, count + 1)), workers=-1)[1]


def nearest_earlier(points: np.ndarray, count: int) -> np.ndarray:
    """For each point, the `count` nearest among those before it, with −1 for any that it lacks."""
    n, start = len(points), min(count + 1, len(points))
    found, places = np.empty((n, count), np.int32), np.arange(count)
    found[:start] = np.where(places < np.arange(start)[:, None], places, -1)
    while start < n:
        stop = min(n, int(GROWTH * start) + 1)
        tree, waiting, asked = KDTree(points[:stop]), np.arange(start, stop), count + count // 2 + 2
        while len(waiting):
            near = tree.query(points[waiting], list(range(1, min(asked, stop) + 1)), workers=-1)[1]
            is_earlier = near < waiting[:, None]
            seen = np.cumsum(is_earlier, axis=1)
            is_done = seen[:, -1] >= count
            chosen = is_earlier & (seen <= count) & is_done[:, None]
            found[waiting[is_done]] = near[chosen].reshape(-1, count)
            waiting, asked = waiting[~is_done], 2 * asked
        start = stop
    return found
