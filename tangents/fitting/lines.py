"""The objective along one line through a point: how far it takes to bend, and on which sides.

That distance is the line's own unit, about a standard error. It is measured over a finite step,
since the curvature at the point says nothing on the plateau that a vanishing variance leaves.
"""

from typing import NamedTuple

import numpy as np

from tangents.fitting.failures import RUNS_OFF, UNDETERMINED, Unfit
from tangents.fitting.surface import Point, Surface

# A step has the right length if the loss leaves its tangent by an amount between these.
LEAST_BEND, MOST_BEND = 0.005, 2.0


class Line(NamedTuple):
    """Where it bends at all, it does so at `step`. The rises are those at ± `step`."""

    step: np.ndarray
    bends: bool
    rise: float
    rise_behind: float


def _bend(here: Point, there: Point) -> float:
    """In units of 1, or of the loss's own noise where that is far from any maximum."""
    return abs(there.loss - here.loss - here.slope @ (there.x - here.x)) / max(
        1, 1e-9 * abs(here.loss)
    )


def _reach(
    surface: Surface, here: Point, direction: np.ndarray, longest: float
) -> tuple[float, Point, bool]:
    """A multiple of the direction, the point there, and whether the loss has bent by then."""
    length, short, long, last, is_jump = min(1.0, longest), 0.0, np.inf, here, False
    for _ in range(64):
        there = surface(here.x + length * direction)
        bend = _bend(here, there)
        if LEAST_BEND <= bend <= MOST_BEND:
            return length, there, True
        if bend < LEAST_BEND:
            short, last = length, there
        else:
            long, is_jump = length, there.is_valid
        if short >= longest or long < max(1.001 * short, 1e-30):
            break
        length = min(length * np.clip(np.sqrt(0.1 / max(bend, 1e-30)), 1e-3, 1e3), longest)
        if short and long < np.inf:
            length = np.sqrt(short * long)
    return short or 1.0, last, is_jump and short > 0


def measure(surface: Surface, here: Point, direction: np.ndarray, longest: float) -> Line:
    """The line, with the step on whichever side bends sooner, and at most `longest` times this."""
    length, ahead, bends = _reach(surface, here, direction, longest)
    step = length * direction if bends else direction
    share, behind, bends_behind = _reach(surface, here, -step, 1 if bends else longest)
    if bends_behind and (share < 1 or not bends):
        step, behind, ahead = -share * step, surface(here.x + share * step), behind
    return Line(
        step if bends or bends_behind else direction,
        bends or bends_behind,
        ahead.loss - here.loss,
        behind.loss - here.loss,
    )


def as_columns(lines: list[Line], n: int) -> np.ndarray:
    return np.reshape([line.step for line in lines], (len(lines), n)).T


def is_flat_behind(line: Line, here: Point) -> bool:
    return not line.bends or line.rise_behind <= 10 * here.tolerance


def without_maximum(lines: list[Line], units: np.ndarray) -> Unfit:
    """The fault of lines that are flat on one side, or on both."""
    one_sided = [line for line in lines if line.bends]
    cause = RUNS_OFF if one_sided else UNDETERMINED
    return Unfit(cause, [line.step / units for line in one_sided or lines])
