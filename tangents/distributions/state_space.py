"""Linear Gaussian state-space models, as users call them. `inference/series` holds the methods."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from tangents.core.batching import MATRIX, align_batches, vectorize
from tangents.core.custom_vjp import projected
from tangents.core.errors import TangentError
from tangents.core.trees import is_traced
from tangents.distributions.base import AbstractDistribution, AbstractModel
from tangents.distributions.normal import MvNormal, as_sample_shape
from tangents.inference.series import passes, predictions
from tangents.inference.series.arguments import (
    RANKS,
    as_data,
    as_shift,
    as_shocks,
    as_transition,
    as_varying,
    require_length,
)
from tangents.kernels.arrays import plus
from tangents.matrices.abstract.base import MatrixLike
from tangents.matrices.covariance.arguments import as_linear_map
from tangents.matrices.covariance.refusals import refuse
from tangents.matrices.covariance.status import Fault, Status
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.reading.inputs import (
    ArrayInput,
    common_dtype,
    in_common_precision,
    with_precision,
)
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import as_matrix, operation
from tangents.matrices.series.matrix import Quasiseparable

# In the order of the flags that the passes give.
_FAULTS = (
    Fault(
        "Rounding would decide the variance of an observation. Either exact observations are "
        "redundant, since they follow from the others or from a state that is known: hide those "
        "with `observed`, or give them noise. Or the state was at some time so much vaguer than the"
        " noise that it hides it: use float64."
    ),
    Fault(
        "The data never fix a flat direction of the start, or one that is too vague for this "
        "precision. Add observations, drop a state that the others make redundant, such as a level "
        "beside an intercept, or give that state a proper start. A regressor with a large origin "
        "can look like an intercept: centre it."
    ),
    Fault(
        "The data fix some flat direction of the start too weakly for this precision, as they do if"
        " a regressor is nearly constant beside an intercept. Centre the regressor, or use float64."
    ),
)


@final
class StateSpace(AbstractDistribution):
    """The distribution of a series y₀ … y_{T−1} that is read from a hidden state.

        x₀ ~ start
        xₜ₊₁ = transition xₜ + drift + N(0, noise)
        yₜ = observation xₜ + offset + N(0, observation_noise)

    Args:
        start: It may be singular or vague, and its covariance may be or hold a `Flat`.
        transition: An array or matrix `(..., d, d)`.
        noise: A covariance of any type, which may be singular, or `None`. A plain array becomes a
            `Semidefinite`.
        observation: An array or matrix `(..., m, d)`.
        observation_noise: As `noise`. With `None`, the observations are exact.
        drift: Shape `(..., d)`, or a scalar.
        offset: Shape `(..., m)`, or a scalar.
        varying: The names of the arguments that vary in time. Time is their last leading axis, of
            length T − 1 for `transition`, `noise` and `drift`, and T for the others. Any other
            leading axes are a batch.

    Examples:
        >>> import tangents as tg
        >>> level = tg.StateSpace(tg.MvNormal(0, tg.Flat(1)), [[1]], [[1]], [[1]], [[2]])
        >>> round(float(level.log_prob([3, 4])), 4)  # the difference is N(0, 5)
        -1.8237
    """

    start: MvNormal
    transition: Any
    noise: Any
    observation: Any
    observation_noise: Any
    drift: Array | None
    offset: Array | None
    varying: tuple[str, ...] = eqx.field(static=True)

    covariance_fields = ("noise", "observation_noise")

    def __init__(
        self,
        start: MvNormal,
        transition: MatrixLike,
        noise: MatrixLike | None,
        observation: MatrixLike,
        observation_noise: MatrixLike | None,
        *,
        drift: ArrayInput | None = None,
        offset: ArrayInput | None = None,
        varying: str | Iterable[str] = (),
    ):
        if not isinstance(start, MvNormal):
            raise TangentError(
                f"start must be an MvNormal, but is a {type(start).__name__}. Wrap a covariance as "
                "MvNormal(0, cov), or pass MvNormal(0, Flat(d)) if nothing is known."
            )
        of_state = {"observation's columns": (observation, -1), "drift": (drift, -1)}
        require_one_order(
            of_state | both_axes("transition", transition) | both_axes("noise", noise)
        )
        of_series = {"observation's rows": (observation, 0), "offset": (offset, -1)}
        require_one_order(of_series | both_axes("observation_noise", observation_noise))
        d = start.event_size
        F = as_linear_map(as_transition(transition), "The transition", d)
        H = as_linear_map(observation, "The observation", d)
        if not (m := as_matrix(H).matrix_shape[0]):
            raise TangentError("The observation has no rows. A series needs at least one entry.")
        R = observation_noise
        fields = {
            "transition": F,
            "noise": None if noise is None else as_shocks(noise, d, "noise", "the start"),
            "observation": H,
            "observation_noise": None
            if R is None
            else as_shocks(R, m, "observation_noise", "the observation"),
            "drift": None if drift is None else as_shift(drift, d, "drift", "the start"),
            "offset": None if offset is None else as_shift(offset, m, "offset", "the observation"),
        }
        self.varying = as_varying(varying, fields)
        try:
            values = align_batches(
                in_common_precision(start, *fields.values()), [*self.leaf_ranks.values()]
            )
        except TangentError as error:
            raise TangentError(
                f"{error} If an axis is time, name its argument in `varying`."
            ) from None
        for name, value in zip(
            self.leaf_ranks, projected(values) if is_traced(values) else values, strict=True
        ):
            setattr(self, name, value)

    @property
    def leaf_ranks(self) -> dict[str, int]:
        """The axes of each field in one model, with time among them."""
        return {"start": MATRIX} | {
            name: rank + (name in self.varying) for name, rank in RANKS.items()
        }

    def log_prob(self, ys: ArrayInput, *, observed: ArrayInput | None = None) -> Array:
        """The log-likelihood of `ys`, `(..., T, m)`. If m is 1, a vector of length T serves too.

        With a boolean mask `observed`, it is that of the entries which the mask selects. The others
        may hold NaN, and get gradient zero. Flat states are integrated out.

        Raises:
            NotPositiveDefiniteError: If exact observations are redundant, or the data never fix a
                flat state. Traced, the result is NaN. `filter` and `smooth` do the same.
        """
        return _checked(passes.log_prob, self, *_read(self, ys, observed))

    def filter(
        self, ys: ArrayInput, *, observed: ArrayInput | None = None
    ) -> tuple[MvNormal, Array]:
        """`(states, evidence)`: a batch of each xₜ given y₀ … yₜ, and the T terms of `log_prob`.

        A coordinate that is still flat has an infinite variance, and a mean that says nothing. The
        terms are 0 while the start is not fixed, and the step that fixes it carries their sum.
        """
        means, covs, evidence = _checked(passes.filtered, self, *_read(self, ys, observed))
        return MvNormal(means, Semidefinite(covs), validate=False), evidence

    def one_step(
        self, ys: ArrayInput, *, observed: ArrayInput | None = None
    ) -> tuple[Array, Array]:
        """`(mean, variance)` of each entry of yₜ, given the data before t. Each is `(..., T, m)`.

        (y − mean) / √variance are the standardised residuals, and hidden steps at the end get
        forecasts. An entry that still depends on a flat state has an infinite variance, and a mean
        that says nothing: leave it out of the residuals.

        Examples:
            >>> import tangents as tg
            >>> level = tg.StateSpace(tg.MvNormal(0, tg.Flat(1)), [[1]], [[1]], [[1]], [[2]])
            >>> level.one_step([3, 4])[1][:, 0].round(4).tolist()
            [inf, 5.0]
        """
        return _checked(predictions.one_step, self, *_read(self, ys, observed))

    def smooth(self, ys: ArrayInput, *, observed: ArrayInput | None = None) -> "SmoothedPath":
        """The states given all of `ys`. To forecast, append steps that `observed` hides."""
        ys, observed = _read(self, ys, observed)
        means, covs, crossed, evidence = _checked(passes.smoothed, self, ys, observed)
        model, seen, _ = align_batches([self, observed, evidence], [MATRIX, 2, 0])
        return SmoothedPath(
            MvNormal(means, Semidefinite(covs), validate=False), crossed, evidence, model, seen
        )

    def sample(
        self, key: PRNGKeyArray, steps: int, shape: int | Sequence[int] = ()
    ) -> tuple[Array, Array]:
        """Reparameterised `(states, ys)`, of shapes `shape + batch_shape + (steps, d or m)`."""
        return _drawn(
            passes.drawn_series,
            self,
            _all_seen(self, steps),
            key,
            as_sample_shape(shape),
            self.batch_shape,
            False,
        )

    def covariance(self, steps: int) -> Quasiseparable:
        """That of a series of this many times, flattened so that each time's m entries adjoin."""
        return _covariance(self, _all_seen(self, steps))


@final
class SmoothedPath(AbstractModel):
    """The states of a `StateSpace` given a whole series, as `smooth` returns them.

    Attributes:
        marginals: A batch of T `MvNormal`s.
        cross_covariances: That of xₜ₊₁ with xₜ, of shape `(..., T − 1, d, d)`.
        log_evidence: The model's `log_prob` of the series.
        model: The model, from which `sample` draws.
        observed: The mask, `(..., T, m)`.

    Examples:
        >>> import tangents as tg
        >>> level = tg.StateSpace(tg.MvNormal(0, tg.Flat(1)), [[1]], [[1]], [[1]], [[2]])
        >>> [round(x, 4) for x in level.smooth([3, 4]).marginals.mean[:, 0].tolist()]
        [3.4, 3.6]
    """

    marginals: MvNormal
    cross_covariances: Array
    log_evidence: Array
    model: StateSpace
    observed: Array

    def sample(self, key: PRNGKeyArray, shape: int | Sequence[int] = ()) -> Array:
        """Reparameterised draws of the whole path, of shape `shape + batch_shape + (T, d)`."""
        means = self.marginals.mean
        return plus(
            means,
            _drawn(
                passes.drawn_errors,
                self.model,
                self.observed,
                key,
                as_sample_shape(shape),
                means.shape[:-2],
                _starts_hidden(self.observed),
            ),
        )


def _read(model: StateSpace, ys: Any, observed: Any) -> tuple[Array, Array]:
    ys, observed = as_data(ys, observed, as_matrix(model.observation).matrix_shape[0])
    require_length(model, ys.shape[-2])
    return ys, observed


def _starts_hidden(observed: Array) -> bool:
    """Whether the first time may be wholly hidden, which takes a longer program."""
    return is_traced(observed) or not np.asarray(observed)[..., 0, :].any(axis=-1).all()


def _all_seen(model: StateSpace, steps: int) -> Array:
    if not isinstance(steps, int | np.integer):
        raise TangentError(f"steps must be a count that is known while tracing, but is {steps!r}.")
    require_length(model, int(steps))
    return jnp.ones((steps, as_matrix(model.observation).matrix_shape[0]), bool)


@operation
def _for_each(
    method: Callable[..., Any], model: StateSpace, ys: Array, observed: Array, starts_hidden: bool
) -> Any:
    dtype = common_dtype((model, ys))
    return vectorize(method, MATRIX, 2, 2, None)(
        with_precision(model, dtype), ys.astype(dtype), observed, starts_hidden
    )


def _checked(method: Callable[..., Any], model: StateSpace, ys: Array, observed: Array) -> Any:
    found, faults = _for_each(method, model, ys, observed, _starts_hidden(observed))
    if not is_traced(faults):
        status = Status(tuple(np.moveaxis(~np.asarray(faults), -1, 0)), _FAULTS)
        refuse(status, model, (model.start.cov, model.noise, model.observation_noise))
    return found


@operation
def _drawn(
    method: Callable[..., Any],
    model: StateSpace,
    observed: Array,
    key: PRNGKeyArray,
    shape: tuple[int, ...],
    batch: tuple[int, ...],
    starts_hidden: bool,
) -> Any:
    """The draws of one model are the columns of one recursion."""
    count = passes.count_of_draws(model, observed.shape[-2])
    draws = jax.random.normal(key, (*batch, count, prod(shape)), model.start.mean.dtype)
    found = vectorize(method, MATRIX, 2, 2, None)(model, observed, draws, starts_hidden)
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0).reshape(*shape, *x.shape[:-1]), found)


_covariance = operation(vectorize(passes.covariance, MATRIX, 2))
