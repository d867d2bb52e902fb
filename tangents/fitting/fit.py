"""`fit` and its result, as users meet them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any, NoReturn, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from tangents.core.errors import TangentError
from tangents.fitting.coordinates import Coordinates, as_data, unravelled
from tangents.fitting.failures import (
    MEETS_WALL,
    RUNS_OFF,
    STILL_MOVING,
    UNDETERMINED,
    FitError,
    Unfit,
)
from tangents.fitting.integration import IMPROPER, MOST_DIMENSIONS, mean_of
from tangents.fitting.search import Maximum, maximise
from tangents.fitting.surface import (
    Point,
    Surface,
    as_scalar,
    evaluator,
    progress,
)
from tangents.fitting.table import Table
from tangents.kernels.xla.tiered import Tiered

NOT_FINITE_AT_START = (
    "The objective, or its gradient, is not finite at the start. Start inside the support, and "
    "look for NaN in the data. `jax.debug_nans` shows where one first arises."
)


class _Problem:
    """An objective of the parameters alone, and its compiled form."""

    def __init__(self, objective: Callable[[PyTree], Any], start: PyTree):
        self.objective, self.space = objective, Coordinates(start)
        self.evaluate = evaluator(objective, self.space)

    def fields_that_differ(self, point: Point, x: np.ndarray) -> np.ndarray:
        there = point if np.array_equal(x, point.x) else self.evaluate(x)
        return there.fields != point.fields

    def error(self, failure: Unfit, point: Point) -> FitError:
        # A move shows which stored numbers depend on a free one, if it ends at an ordinary value.
        moved = np.where(failure.is_involved, np.euler_gamma, point.x)
        *names, last = list(compress(self.space.field_names, self.fields_that_differ(point, moved)))
        listed = ", ".join(names[:8]) + " and " + (last if len(names) <= 8 else "others")
        return FitError(failure.cause.format(listed if names else last))

    def explain(self, point: Point) -> None:
        """Under `jit` a fault is only NaN. Run eagerly, the library says what it is."""
        self.objective(self.space.parameters(point.x))


@contextmanager
def _holding_point(problem: _Problem, last: Callable[[], Point]) -> Iterator[None]:
    """Whatever ends the work, even an interrupt, leaves with the best point so far."""
    try:
        yield
    except BaseException as error:
        error.parameters = problem.space.like_start(last().fields)  # type: ignore[attr-defined]
        error.add_note("This exception's `parameters` is the fit's best point so far.")
        raise


def _search(problem: _Problem, surface: Surface) -> Maximum:
    if not surface.best.is_valid:
        problem.explain(surface.best)
        raise FitError(NOT_FINITE_AT_START)
    try:
        return maximise(surface)
    except Unfit as failure:
        error, has_met_wall = problem.error(failure, surface.best), failure.cause is MEETS_WALL
    if has_met_wall and surface.invalid:
        try:
            problem.explain(surface.invalid)
        except TangentError as reason:
            raise FitError(
                f"{error} Just past the best point, the objective says: {reason}"
            ) from reason
    raise error


def _flattened(
    f: Callable[[PyTree], PyTree], space: Coordinates, shapes: list[Any]
) -> Callable[[Array], Array]:
    """f of the free numbers, as one vector. Tracing it leaves its result's form in `shapes`."""

    def flat(x: Array) -> Array:
        found = f(space.parameters(x))
        shapes[:] = [jax.tree.map(lambda y: np.empty(jnp.shape(y)), found)]
        return jnp.concatenate([jnp.ravel(y).astype(float) for y in jax.tree.leaves(found)])

    return flat


@final
class Fit:
    """What `fit` found. Print it for a table of the estimates and their errors.

    In `parameters` and `errors`, plain numbers are NumPy's, in float64. Matrices, kernels and
    distributions hold JAX's arrays, in its current precision.

    Attributes:
        parameters: The optimum, as a pytree like `start`.
        value: The maximum.
        aic: Twice the count of free numbers, less twice the maximum.
        errors: The standard error of each stored number, in a pytree like `start`. They come from
            the inverse Hessian, and so take the objective to be a log-density.
        at_boundary: The names of the stored numbers that went to a bound, as a variance may go to
            zero. Their errors are NaN, and the others' hold them fixed.

    Examples:
        >>> import tangents as tg
        >>> found = tg.fit(lambda x: -((x - 3) ** 2) / 8, 0)
        >>> round(float(found.errors), 4), round(float(found.errors_of(lambda x: x * x)), 4)
        (2.0, 12.0)
    """

    parameters: PyTree
    value: float
    aic: float
    errors: PyTree
    at_boundary: tuple[str, ...]

    def __init__(self, problem: _Problem, found: Maximum, is_at_bound: np.ndarray):
        self._problem, self._found, space, point = problem, found, problem.space, found.point
        errors = np.where(
            is_at_bound, np.nan, np.linalg.norm(found.curvature.root_of_fields, axis=1)
        )
        self.parameters, self.errors = space.like_start(point.fields), space.like_start(errors)
        self.value, self.aic = -point.loss, 2 * len(point.x) + 2 * point.loss
        self.at_boundary = tuple(compress(space.field_names, is_at_bound))
        numbers = list(zip(space.field_names, point.fields, errors, strict=True))
        self._table = Table.of(numbers, self.value, self.aic)

    def errors_of(self, f: Callable[[PyTree], PyTree]) -> PyTree:
        """The standard errors of the arrays `f(parameters)`, by the delta method, in float64.

        This is the parameters' share of a prediction's uncertainty. Add its square to the variance
        that the prediction has at known parameters. It is NaN for an entry that depends only on
        numbers at a bound. `f` is compiled, with forward derivatives.
        """
        point, curvature, _ = self._found
        form: list[Any] = []
        flat = _flattened(f, self._problem.space, form)
        with jax.enable_x64(True):
            run = Tiered(lambda given: jax.jvp(flat, given[:1], given[1:]), (point.x,) * 2)
            values, released = (run((x, 0 * x))[0] for x in (point.x, self._found.released))
            squares = sum((run((point.x, step))[1] ** 2 for step in curvature.root.T), 0 * values)
            if np.isnan(values).any():  # run eagerly, the library says why
                f(self._problem.space.parameters(point.x))
        return unravelled(
            np.where((squares == 0) & (released != values), np.nan, np.sqrt(squares)), *form
        )

    def expectation(self, f: Callable[[PyTree], PyTree]) -> PyTree:
        """The mean of the arrays `f(parameters)`, where the objective is a log-density.

        That density is over the stored numbers, of which there may be up to 7. The quadrature
        spreads from the optimum, so it misses a distant second peak. It is refined until it moves
        by under 1% of f's deviation.

        Raises:
            FitError: If the posterior is improper, or the quadrature does not settle.
        """
        problem, point, space = self._problem, self._found.point, self._problem.space
        if len(point.x) > MOST_DIMENSIONS:
            raise TangentError(
                f"expectation integrates over at most {MOST_DIMENSIONS} numbers, but this fit has "
                f"{len(point.x)}. Use `errors_of`, or sample with NumPyro."
            )
        form: list[Any] = []
        flat = _flattened(f, space, form)

        def density_and_values(x: Array) -> tuple[Array, Array]:
            return as_scalar(problem.objective(space.parameters(x))) + space.log_jacobian(x), flat(
                x
            )

        with (
            _holding_point(problem, lambda: point),
            jax.enable_x64(True),
            progress("expectation") as bar,
        ):
            run = Tiered(density_and_values, point.x)
            volume = Tiered(jax.value_and_grad(space.log_jacobian), point.x)

            def with_volume(x: np.ndarray) -> Point:
                at_x, (change, slope) = problem.evaluate(x), volume(x)
                return at_x._replace(loss=at_x.loss - change, slope=at_x.slope - slope)

            def integrand(x: np.ndarray) -> tuple[float, np.ndarray]:
                bar.update()
                return run(x)

            try:
                peak, curvature, _ = maximise(Surface(with_volume, self._found.released, bar))
                mean = mean_of(integrand, peak.x, curvature.root)
            except Unfit as failure:
                if failure.cause in (RUNS_OFF, UNDETERMINED, STILL_MOVING):
                    failure.cause = IMPROPER
                raise problem.error(failure, point) from None
        return unravelled(mean, *form)

    def __repr__(self) -> str:
        return self._table.text()

    def _repr_html_(self) -> str:
        return self._table.html()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Fit holds a compiled program, and cannot be pickled. Store its `parameters` and "
            "`errors`. A new fit that starts from those parameters needs no search."
        )


def fit(objective: Callable[..., ArrayLike], start: PyTree, *data: PyTree) -> Fit:
    """Maximise the scalar `objective(parameters, *data)`, and find the standard errors.

    It computes in float64 whatever JAX's setting is, and traces one program: the value with its
    gradient. The parameters may be in any units, and the objective may be NaN in places.

    Args:
        objective: Such as a log-likelihood. It must be smooth, and traceable by JAX.
        start: Any pytree, of up to 4,096 numbers. Its matrices, kernels and distributions stay
            valid, as with `unconstrained`. Its plain numbers are free.
        data: Passed on, with their values known. Lists of numbers, and pandas' series and frames,
            become NumPy's arrays. A frame still gives its columns by name, and does only that if it
            holds text. Keep data in NumPy, since JAX may round them.

    Raises:
        FitError: If there is no maximum, if the search does not converge, or if the data leave a
            direction undetermined. It names the parameters. This exception, and any other that
            ends the search, such as an interrupt, holds the best point so far as `parameters`.

    Examples:
        >>> import tangents as tg
        >>> print(tg.fit(lambda p, x: p.log_prob(x).sum(), tg.MvNormal(0, [[1]]), [[1], [2], [6]]))
                          estimate  error
        mean[0]              3.000   1.25
        cov.matrix[0, 0]     4.667   3.81
        maximum -6.567483161, AIC 17.13496632
    """
    with jax.enable_x64(True):
        given = as_data(data)
        problem = _Problem(lambda parameters: objective(parameters, *given), start)
    with progress("fit") as bar:
        with jax.enable_x64(True):
            surface = Surface(problem.evaluate, problem.space.origin, bar)
        with _holding_point(problem, lambda: surface.best), jax.enable_x64(True):
            found = _search(problem, surface)
            is_at_bound = problem.fields_that_differ(found.point, found.released)
    return Fit(problem, found, is_at_bound)
