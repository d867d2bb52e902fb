"""The mean of a function under a density that is known around its peak.

The rule is the trapezoid's, on a lattice in units of the standard errors. It is exact to many
digits for a smooth density, at any skew. Its points are visited outwards from the peak for as long
as they matter, so it follows a long tail or a curved valley, and notices one that never ends. The
lattice is stretched by sinh, so that a heavy tail takes few points.
"""

from collections import deque
from collections.abc import Callable
from itertools import count, product

import numpy as np

from tangents.fitting.failures import Unfit

# From a point to the log-density there, and the function's values.
Integrand = Callable[[np.ndarray], tuple[float, np.ndarray]]

MOST_DIMENSIONS, MOST_POINTS = 7, 300_000
TOLERANCE = 0.01  # of the function's deviation
STRETCH = 4  # in standard errors: where the lattice starts to widen
FARTHEST = 1e6

IMPROPER = (
    "The posterior is improper, or has no mean of f: it does not fall off along {}. Add a proper "
    "prior to the objective. Remember that it is a density over the stored numbers, so a flat one "
    "on a variance is not flat on its logarithm."
)
NOT_FINITE = (
    "The objective or f is NaN, or f is infinite, where the posterior has mass, along {}. Give "
    "−inf outside the support, or hold a positive number in a `Diagonal`."
)
UNSETTLED = (
    f"The expectation did not settle in {MOST_POINTS:,} points over {{}}. The posterior may be "
    "improper, or far from Gaussian. Add a prior, integrate over fewer numbers, or sample it."
)


def _require_decay(integrand: Integrand, peak: np.ndarray, errors: np.ndarray) -> None:
    """Look far along each axis, where a plateau may lie too low for the lattice to reach it."""
    for step in np.vstack([np.diag(errors), -np.diag(errors)]):
        logs = np.array([integrand(peak + 4.0**k * step)[0] for k in range(1, 9)])
        logs = logs[~np.isnan(logs)]
        if len(logs) > 3 and logs[-1] > -np.inf and logs[-1] > logs[-2] - 1.01 * np.log(4):
            raise Unfit(IMPROPER, [step])


def _on_lattice(
    integrand: Integrand, peak: np.ndarray, root: np.ndarray, level: int, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation. Each level has at least twice the points of the one before."""
    d, random = len(peak), np.random.default_rng(level)
    # Turned and shifted afresh, two lattices cannot agree just because both straddle a jump in f.
    turned, offset = (
        root @ np.linalg.qr(random.normal(size=(d, d)))[0],
        random.uniform(-0.5, 0.5, d),
    )
    spacing, least = (
        min(0.5 + d / 5, 1.6) * min(2 ** (-1 / d), 0.86) ** level,
        np.exp(-8 - d / 2 - level / 2),
    )
    (top, central), units = integrand(peak), np.linalg.norm(root, axis=1)
    waiting, seen = deque([((0,) * d, 1.0)]), {(0,) * d}
    total, lost, moments = 0.0, 0.0, np.zeros((2, len(central)))
    while waiting and len(seen) <= MOST_POINTS:
        place, neighbour = waiting.popleft()
        t = spacing * (place + offset) / STRETCH
        step = turned @ (STRETCH * np.sinh(t))
        if STRETCH * np.max(np.cosh(t)) > FARTHEST:
            raise Unfit(IMPROPER, [step / units])
        log_density, values = integrand(peak + step)
        weight = np.exp(log_density - top) * np.prod(np.cosh(t))
        if weight == 0 and len(seen) > 1:
            continue
        if not np.isfinite(weight * np.sum(values)):
            lost, where = lost + neighbour, step / units
            continue
        change = values - central
        total, moments = total + weight, moments + weight * np.array([change, change * change])
        if (share := weight * max(1, np.max(np.abs(change) / sizes, initial=0))) > least or len(
            seen
        ) == 1:
            for axis, move in product(range(d), (-1, 1)):
                if (new := (*place[:axis], place[axis] + move, *place[axis + 1 :])) not in seen:
                    seen.add(new)
                    waiting.append((new, share))
    if waiting:
        raise Unfit(UNSETTLED, [np.ones(d)])
    if lost > TOLERANCE / 10 * total:
        raise Unfit(NOT_FINITE, [where])
    mean, square = moments / total
    return central + mean, np.sqrt(np.maximum(square - mean * mean, 0))


@np.errstate(all="ignore")
def mean_of(integrand: Integrand, peak: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Refined until three lattices in a row agree. `root` is that of the covariance at the peak."""
    _require_decay(integrand, peak, np.linalg.norm(root, axis=1))
    central = integrand(peak)[1]
    near = [integrand(peak + step)[1] - central for step in np.vstack([root.T, -root.T])]
    # How much each value varies says how far out it matters. One that does not has no say.
    sizes = np.max(np.abs(np.nan_to_num(near, posinf=0, neginf=0)), axis=0)
    sizes = np.where(sizes > 1e-9 * np.abs(central), sizes, np.inf)
    means: list[np.ndarray] = []
    for level in count():
        mean, deviation = _on_lattice(integrand, peak, root, level, sizes)
        limit = TOLERANCE * deviation + 1e-12 * np.abs(mean)
        if level > 1 and np.all(np.abs(np.array(means[-2:]) - mean) <= limit):
            break
        means.append(mean)
    return mean
