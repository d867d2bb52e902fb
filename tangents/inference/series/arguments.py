"""A state-space model's arguments and data, as users bring them."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.core.registry import is_embedded
from tangents.core.staging import eagerly_if_known
from tangents.inference.conditioning.masks import as_mask
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.covariance.arguments import as_covariance, as_linear_map
from tangents.matrices.covariance.validation import validated
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.improper.flat import Flat
from tangents.matrices.reading.inputs import as_array
from tangents.matrices.reading.labels import require_one_order
from tangents.matrices.reading.operands import (
    as_matrix,
    as_operand,
    as_real_vectors,
    require_square,
)

# Each argument that may vary in time, and its number of axes at one time.
RANKS = {
    "transition": 2,
    "noise": 2,
    "observation": 2,
    "observation_noise": 2,
    "drift": 1,
    "offset": 1,
}
BETWEEN_TIMES = ("transition", "noise", "drift")


def as_transition(F: Any) -> Any:
    F = as_operand(F, "The transition")
    return as_linear_map(
        F, "The transition", require_square(as_matrix(F), "The transition").matrix_shape[0]
    )


def as_shocks(noise: Any, size: int, name: str, of: str) -> Any:
    """A covariance that may be singular, whatever its type. A plain array is a `Semidefinite`."""
    with eagerly_if_known(noise):
        read = as_covariance(noise, name)
        if holds_improper(read, Flat):
            raise TangentError(f"{name} cannot be Flat. Only the start can.")
        read = validated(read, None, name)
        if not is_embedded(noise) and read.matrix_traits.stores_dense:
            read = Semidefinite(read.matrix)
    if as_matrix(read).matrix_shape[0] != size:
        raise TangentError(
            f"{name} must be {size} × {size} to match {of}, but has shape {as_matrix(read).shape}."
        )
    return read


def as_shift(b: Any, size: int, name: str, of: str) -> Array:
    b = as_array(b, name)
    return as_real_vectors(b if b.ndim else jnp.broadcast_to(b, (size,)), name, size, of)


def as_varying(varying: str | Iterable[str], fields: dict[str, Any]) -> tuple[str, ...]:
    names = {varying} if isinstance(varying, str) else set(varying)
    if unknown := names - {name for name, x in fields.items() if x is not None}:
        raise TangentError(
            f"varying names {sorted(unknown)}, but only those of {[*RANKS]} that you gave can vary."
        )
    for name in names:
        if len(_shape(name, fields[name])) == RANKS[name]:
            raise TangentError(
                f"{name} is said to vary, but has shape {_shape(name, fields[name])}, with no axis "
                "for time. Stack its values along a leading axis, or leave it out of `varying`."
            )
    return tuple(name for name in RANKS if name in names)


def _shape(name: str, x: Any) -> tuple[int, ...]:
    return as_matrix(x).shape if RANKS[name] == 2 else x.shape


def require_length(model: Any, T: int) -> None:
    """Refuse a model whose varying arguments are not for T times."""
    if T < 1:
        raise TangentError("A series needs at least one time.")
    for name in model.varying:
        given = _shape(name, getattr(model, name))[-RANKS[name] - 1]
        needed = T - (name in BETWEEN_TIMES)
        if given != needed:
            advice = (
                " If yours at t moves the state from t to t + 1, as in statsmodels and KFAS, drop "
                "the last. If it moves the state from t − 1 to t, drop the first."
            )
            raise TangentError(
                f"{name} varies over {given} steps, but a series of {T} times needs {needed}."
                + (advice if given == T else " Time is its last leading axis.")
            )


def as_data(ys: Any, observed: Any, m: int) -> tuple[Array, Array]:
    """The series as `(..., T, m)`, and its mask."""
    for axis, name in ((0, "times"), (-1, "columns")):
        require_one_order({f"ys's {name}": (ys, axis), f"observed's {name}": (observed, axis)})
    ys = as_array(ys, "ys")
    is_vector = m == 1 and ys.ndim == 1
    if ys.ndim < 2 - is_vector or not (is_vector or ys.shape[-1] == m):
        raise TangentError(
            f"ys must have shape (..., T, {m}) to match the observation, but has shape {ys.shape}. "
            "Time runs along the rows. For a batch of scalar series, pass ys[..., None]."
        )
    ys = as_real_vectors(ys[:, None] if is_vector else ys, "ys", m, "the observation")
    T = ys.shape[-2]
    with eagerly_if_known(observed):
        if observed is None:
            return ys, jnp.ones((T, m), bool)
        is_vector = m == 1 and np.ndim(observed) == 1
        mask = as_mask(observed, T, "ys")[:, None] if is_vector else as_mask(observed, m, "ys")
    if mask.shape[-2:] != (T, m):
        raise TangentError(
            f"observed must have shape (..., {T}, {m}) to match ys, but has shape {mask.shape}."
        )
    return ys, mask
