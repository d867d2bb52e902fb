"""A guard for pandas objects, which the library reads by position."""

import sys
from itertools import combinations
from typing import Any

import numpy as np

from tangents.core.errors import TangentError


def _labels(x: Any, axis: int) -> Any:
    # Anyone who passes a pandas object has imported pandas, so we never need to.
    pandas = sys.modules.get("pandas")
    return x.axes[axis] if pandas and isinstance(x, pandas.Series | pandas.DataFrame) else None


def without_missing(objects: np.ndarray) -> np.ndarray:
    """An array of objects, with NaN for each `pd.NA`, which is how nullable columns hold a gap."""
    pandas = sys.modules.get("pandas")
    return np.where(pandas.isna(objects), np.nan, objects) if pandas else objects


def require_one_order(axes: dict[str, tuple[Any, int]]) -> None:
    """Refuse axes that run over one set of labels in different orders.

    Each entry names an argument and its axis, and all of them are to be matched by position.
    Axes whose labels differ as sets say nothing about each other, and pass.
    """
    named = [(name, _labels(*place)) for name, place in axes.items()]
    labelled = [(name, labels) for name, labels in named if labels is not None]
    for (first, ours), (second, theirs) in combinations(labelled, 2):
        if len(ours) != len(theirs) or ours.equals(theirs) or set(ours) != set(theirs):
            continue
        # `equals` also compares dtypes and time zones, so equal labels can come this far.
        pairs = enumerate(zip(ours, theirs, strict=True))
        if (at := next((i for i, (a, b) in pairs if {a} != {b}), None)) is not None:
            shown = slice(max(0, at - 2), at + 4)
            raise TangentError(
                f"{first} and {second} have the same labels in different orders: "
                f"{list(ours[shown])} against {list(theirs[shown])}. They would be matched by "
                "position. Put them in one order with `.loc` or `.reindex`, or, if position is "
                "what you mean, pass `.to_numpy()`."
            )


def both_axes(name: str, matrix: Any) -> dict[str, tuple[Any, int]]:
    """The entries of `require_one_order` for a matrix whose rows and columns are one space."""
    return {f"{name}'s rows": (matrix, 0), f"{name}'s columns": (matrix, -1)}
