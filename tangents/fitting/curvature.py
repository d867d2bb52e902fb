"""The Hessian at a maximum, by differences of the gradient, and its checks.

Differences have about eight digits, which collinear parameters would use up. So the lines that they
are taken along are turned to the Hessian's own axes, and measured again, until it is well
conditioned there. A ridge then shows as a line that never bends, whatever the parameters' units.
"""

from itertools import compress, product
from typing import NamedTuple

import numpy as np

from tangents.fitting.failures import MEETS_WALL, ROUGH, UNDETERMINED, Unfit
from tangents.fitting.lines import Line, as_columns, is_flat_behind, measure, without_maximum
from tangents.fitting.surface import Point, Surface

# Of a line's step. The second serves an objective with noise, as from an inner iteration.
SHARES = (1e-3, 3e-2)
# How many times its error with the others fixed a number's standard error may be.
MOST_INFLATION = 1e7
MOST_TURNS = 5


class Curvature(NamedTuple):
    """Roots of the covariances of the free numbers and of the stored ones."""

    root: np.ndarray
    root_of_fields: np.ndarray

    def newton_step(self, point: Point) -> np.ndarray:
        return -self.root @ (point.slope @ self.root)

    def distance(self, point: Point) -> float:
        """From the maximum, in standard errors."""
        return float(np.linalg.norm(point.slope @ self.root)) if point.is_valid else np.inf


def _differences(
    surface: Surface, here: Point, steps: np.ndarray, share: float, units: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The Hessian, and the Jacobian of the stored numbers, in the coordinates of these columns."""
    slopes, fields = [], []
    for step in steps.T:
        ahead, behind = surface(here.x + share * step), surface(here.x - share * step)
        if not (ahead.is_valid and behind.is_valid):
            raise Unfit(MEETS_WALL, [step / units])
        slopes.append(ahead.slope - behind.slope)
        fields.append(ahead.fields - behind.fields)
    return np.array(slopes) @ steps / (2 * share), np.transpose(fields) / (2 * share)


def _require_bends(
    surface: Surface, here: Point, lines: list[Line], hessian: np.ndarray, units: np.ndarray
) -> None:
    """A straight line soon leaves a curved ridge, and so rises far more than its curvature says."""
    rises = np.array([min(line.rise, line.rise_behind) for line in lines])
    weak = list(compress(lines, np.diag(hessian) <= 0.005 * np.abs(rises)))
    for line, share in product(weak, (0.3, -0.3, 0.03, -0.03)):
        surface(here.x + share * line.step)  # at a saddle, this finds the way down
    if weak:
        raise Unfit(UNDETERMINED, [line.step / units for line in weak])


def curvature_at(surface: Surface, here: Point, lines: list[Line], units: np.ndarray) -> Curvature:
    """Within the span of these lines. Raises `Unfit` unless it is definite, and is confirmed."""
    if not lines:
        return Curvature(np.zeros((len(here.x), 0)), np.zeros((len(here.fields), 0)))
    shares = list(SHARES)
    for _ in range(MOST_TURNS):
        steps = as_columns(lines, len(here.x))
        hessian, jacobian = _differences(surface, here, steps, shares[0], units)
        _require_bends(surface, here, lines, hessian, units)
        scales = np.diag(hessian)[:, None] ** -0.5
        values, vectors = np.linalg.eigh(scales * (hessian + hessian.T) / 2 * scales.T)
        whitener = scales * vectors / np.sqrt(np.maximum(np.abs(values), 1e-8))
        axes = steps @ whitener
        if values[0] > 1e-3:
            other = _differences(surface, here, steps, 2 * shares[0], units)[0]
            doubts = np.max(np.abs(whitener.T @ other @ whitener - np.eye(len(lines))), axis=0)
            if np.max(doubts) < 1e-3 / shares[0] ** 0.25:
                return Curvature(axes, jacobian @ whitener)
            if values[0] > 0.1 and not (shares := shares[1:]):
                raise Unfit(ROUGH, [axes[:, np.argmax(doubts)] / units])
        lines = [
            measure(surface, here, axis / 2, MOST_INFLATION / np.max(np.abs(axis / units)))
            for axis in axes.T
        ]
        if flat := [line for line in lines if is_flat_behind(line, here)]:
            raise without_maximum(flat, units)
    raise Unfit(UNDETERMINED, [lines[0].step / units])
