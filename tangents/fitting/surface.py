"""An objective as a function of one vector, compiled once, and a record of its best point."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from tqdm import tqdm

from tangents.core.errors import TangentError
from tangents.core.trees import is_number
from tangents.fitting.coordinates import Coordinates
from tangents.kernels.xla.tiered import Tiered

SECONDS_BEFORE_PROGRESS = 3


class Point(NamedTuple):
    """The loss is the negated objective. It is infinite if that or its slope is not finite."""

    x: np.ndarray
    loss: float
    slope: np.ndarray
    fields: np.ndarray

    @property
    def is_valid(self) -> bool:
        return self.loss < np.inf

    @property
    def tolerance(self) -> float:
        """A change in the loss that counts for nothing."""
        return 1e-7 + 1e-12 * abs(self.loss)


def as_scalar(value: Any) -> Array:
    if (
        not is_number(value)
        or jnp.ndim(value)
        or not jnp.issubdtype(jnp.result_type(value), jnp.floating)
    ):
        found = jax.typeof(value).str_short() if is_number(value) else f"a {type(value).__name__}"
        raise TangentError(
            f"The objective must give one real scalar, but gave {found}. Sum its terms. Of the "
            "pair that `update` or `laplace` gives, return the second."
        )
    return jnp.asarray(value, float)


def evaluator(
    objective: Callable[[PyTree], Any], space: Coordinates
) -> Callable[[np.ndarray], Point]:
    """The one program: the value, its gradient, and the stored numbers that it was taken at."""

    def value(x: Array) -> tuple[Array, Array]:
        parameters = space.parameters(x)
        return as_scalar(objective(parameters)), space.fields(parameters)

    run = Tiered(jax.value_and_grad(value, has_aux=True), space.origin)

    def evaluate(x: np.ndarray) -> Point:
        (found, fields), slope = run(x)
        is_finite = np.isfinite(found) and np.isfinite(slope).all()
        return Point(x, -float(found) if is_finite else np.inf, -slope, fields)

    return evaluate


def progress(name: str) -> tqdm:
    """A count of evaluations, which shows only where someone watches, and waits."""
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=name,
        unit=" evaluations",
        delay=SECONDS_BEFORE_PROGRESS,
        mininterval=1,
        leave=False,
        disable=not is_watched,
    )


class Surface:
    """Evaluates points, and remembers the best one and the latest that was not valid."""

    def __init__(self, evaluate: Callable[[np.ndarray], Point], start: np.ndarray, bar: tqdm):
        self._evaluate, self._bar = evaluate, bar
        self.best = evaluate(start)
        self.invalid = None if self.best.is_valid else self.best

    def __call__(self, x: np.ndarray) -> Point:
        point = self._evaluate(x)
        if not point.is_valid:
            self.invalid = point
        elif point.loss < self.best.loss:
            self.best = point
            self._bar.set_postfix_str(f"objective {-point.loss:.10g}", refresh=False)
        self._bar.update()
        return point

    def has_beaten(self, here: Point) -> bool:
        return self.best.loss < here.loss - here.tolerance
