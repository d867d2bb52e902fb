"""The search for a maximum, and the proof that it is one.

Each round gives SciPy's L-BFGS coordinates in which a step of 1 is about a standard error, and
then examines where it stopped. Any better point that turns up on the way starts another round.
"""

from typing import NamedTuple

import numpy as np
import scipy

from tangents.fitting.curvature import Curvature, curvature_at
from tangents.fitting.failures import MEETS_WALL, RUNS_OFF, STILL_MOVING, UNDETERMINED, Unfit
from tangents.fitting.lines import Line, as_columns, is_flat_behind, measure, without_maximum
from tangents.fitting.surface import Point, Surface

MOST_ROUNDS, STEPS_PER_ROUND = 20, 500
LONGEST = 1e18  # how far a free number's unit may lie above the last guess at it
CLOSE = 1e-3  # in standard errors. One of Newton's steps follows.


class Maximum(NamedTuple):
    """Each column of `releases` is a step that would take one number away from its bound."""

    point: Point
    curvature: Curvature
    releases: np.ndarray

    @property
    def released(self) -> np.ndarray:
        """The optimum, with every number moved away from its bound."""
        return self.point.x + self.releases.sum(axis=1)


def _descend(surface: Surface, here: Point, basis: np.ndarray) -> Point:
    latest = anchor = here

    def loss(z: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal latest
        latest = surface(here.x + basis @ z) if z.any() else here
        promised = abs(anchor.slope @ (latest.x - anchor.x))
        if latest.loss < anchor.loss + 100 * promised + 1:
            return latest.loss, latest.slope @ basis
        # SciPy gives up at NaN, and takes a vast loss for convergence. Here it gets a parabola
        # whose lowest point lies a quarter of the way along the step.
        return anchor.loss + promised, -3 * anchor.slope @ basis

    def accept(_: np.ndarray) -> None:
        nonlocal anchor
        anchor = latest if latest.loss <= anchor.loss else anchor

    options = {"maxiter": STEPS_PER_ROUND, "maxcor": 30, "maxls": 40, "ftol": 1e-14, "gtol": 2e-5}
    origin = np.zeros(basis.shape[1])
    scipy.optimize.minimize(
        loss, origin, jac=True, method="L-BFGS-B", callback=accept, options=options
    )
    return anchor


def _has_bound(surface: Surface, here: Point, line: Line) -> bool:
    """Whether the stored numbers have a limit on the line's flat side, as a variance does at 0."""
    if not line.bends:
        return False
    # A low hill may stand between the plateau and the bend, some e-folds short of that.
    for short in (1, 2, 4, 8):
        surface(here.x + line.step * (1 - short / max(np.max(np.abs(line.step)), 9)))
    behind, ahead = (surface(here.x + sign * line.step).fields - here.fields for sign in (-1, 1))
    return bool(np.max(np.abs(behind)) < 0.1 * np.max(np.abs(ahead)))


def _examine(surface: Surface, here: Point, lines: list[Line], units: np.ndarray) -> Maximum:
    """The curvature in those numbers that are not at a bound."""
    flat = [line for line in lines if is_flat_behind(line, here)]
    if loose := [line for line in flat if not _has_bound(surface, here, line)]:
        raise without_maximum(loose, units)
    inner = [line for line in lines if not is_flat_behind(line, here)]
    return Maximum(here, curvature_at(surface, here, inner, units), as_columns(flat, len(units)))


def _along_axes(
    surface: Surface, here: Point, guesses: np.ndarray
) -> tuple[list[Line], np.ndarray]:
    lines = [measure(surface, here, axis, LONGEST) for axis in np.diag(guesses)]
    return lines, np.diag(as_columns(lines, len(guesses)))


@np.errstate(all="ignore")
def maximise(surface: Surface) -> Maximum:
    """Raises `Unfit` unless it ends at a maximum that the data determine."""
    units = _along_axes(surface, surface.best, np.maximum(np.abs(surface.best.x), 1) / 10)[1]
    basis = np.diag(units)
    for _ in range(MOST_ROUNDS):
        start = surface.best
        here = _descend(surface, start, basis)
        lines, units = _along_axes(surface, here, units)
        basis = np.diag(units)
        if surface.has_beaten(here):
            continue
        if (
            surface.invalid
            and np.max(np.abs(here.slope * units)) > 0.01
            and any(is_flat_behind(line, here) for line in lines)
        ):
            raise Unfit(MEETS_WALL, [here.slope * units])
        try:
            found = _examine(surface, here, lines, units)
        except Unfit as failure:
            # Far out among separated data, every direction is flat. The way back is not.
            if failure.cause is UNDETERMINED and here.x.any():
                back = measure(surface, here, -here.x, 1)
                if back.bends and is_flat_behind(back, here):
                    failure.cause = RUNS_OFF
            if surface.has_beaten(here):
                continue
            raise
        curvature, distance = found.curvature, found.curvature.distance(here)
        polished = surface(here.x + curvature.newton_step(here))
        is_closer = curvature.distance(polished) < distance
        if distance < CLOSE and surface.best.loss > here.loss - distance**2 - here.tolerance:
            return found._replace(point=polished) if is_closer else found
        # Near the end, slopes have more digits left than values do.
        if is_closer and polished.loss < surface.best.loss + 1e3 * here.tolerance:
            surface.best = polished
        basis = np.hstack([curvature.root, found.releases])
    raise Unfit(STILL_MOVING, [(surface.best.x - start.x) / units, here.slope * units])
