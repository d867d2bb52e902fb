"""Parts of NumPyro's automatic guides, extended to sites whose values are matrices.

`Delta`, `AutoDelta` and `plate` call `jax.numpy` on a site's value, and NumPyro offers no hook
there. Making matrices convert to arrays would form them in silence everywhere else. So a few
methods are wrapped, and each does just what it did unless a value is one of our matrices.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.distributions import Delta
from numpyro.infer import Predictive, autoguide
from numpyro.infer.autoguide import AutoDelta
from numpyro.primitives import plate

from tangents.core.batching import MATRIX, vectorize
from tangents.distributions.members import broadcast, members
from tangents.matrices.abstract.base import AbstractMatrix


def _extends(cls: Any, applies: Callable[..., bool]) -> Callable[[Callable[..., Any]], None]:
    def decorate(ours: Callable[..., Any]) -> None:
        theirs = getattr(cls, ours.__name__)

        @wraps(theirs)
        def method(*args: Any, **kwargs: Any) -> Any:
            return (ours if applies(*args, **kwargs) else theirs)(*args, **kwargs)

        setattr(cls, ours.__name__, method)

    return decorate


def _repeated(tree: Any, shape: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*shape, *jnp.shape(x))), tree)


def _is_at_matrix(delta: Delta, *_: Any, **__: Any) -> bool:
    return isinstance(delta.v, AbstractMatrix)


@_extends(Delta, _is_at_matrix)
def sample(self: Delta, key: Any, sample_shape: tuple[int, ...] = ()) -> AbstractMatrix:
    return _repeated(self.v, sample_shape)


@_extends(Delta, _is_at_matrix)
def log_prob(self: Delta, value: AbstractMatrix) -> Array:
    def are_equal(a: Any, b: Any) -> Array:
        return jnp.all(jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))))

    # `AutoDelta` leaves the matrix's axes in the batch, and then sums over them itself.
    equal = vectorize(are_equal, MATRIX, MATRIX)(value, self.v)[..., None, None]
    equal = jnp.all(equal, axis=tuple(range(-self.event_dim, 0)))
    return jnp.where(equal, 0, -jnp.inf) + self.log_density


def _has_matrix(guide: AutoDelta, rng_key: Any, params: Any, *_: Any, **__: Any) -> bool:
    return any(isinstance(x, AbstractMatrix) for x in guide.median(params).values())


@_extends(AutoDelta, _has_matrix)
def sample_posterior(
    self: AutoDelta,
    rng_key: Any,
    params: Any,
    *args: Any,
    sample_shape: tuple[int, ...] = (),
    **kwargs: Any,
) -> dict[str, Any]:
    draws = _repeated(self.median(params), sample_shape)
    derived = [
        name for name, site in self.prototype_trace.items() if site["type"] == "deterministic"
    ]
    if not derived:
        return draws
    predictive = Predictive(self.model, draws, return_sites=derived, batch_ndims=len(sample_shape))
    return draws | predictive(rng_key, *args, **kwargs)


def _taken(A: AbstractMatrix, indices: Any, dim: int) -> AbstractMatrix:
    """Members of a batch, along the axis `dim` of its dense twin."""
    return members(A, (..., indices, *[slice(None)] * (-3 - dim)))


@_extends(autoguide, lambda x, *_: isinstance(x, AbstractMatrix))
def periodic_repeat(x: AbstractMatrix, size: int, dim: int) -> AbstractMatrix:
    return broadcast(_taken(x, np.arange(size) % x.shape[dim], dim))


def _is_subsampled_matrix(self: plate, msg: Any) -> bool:
    value, event_dim = msg["value"], msg.get("kwargs", {}).get("event_dim")
    if msg["type"] not in ("subsample", "param") or not isinstance(value, AbstractMatrix):
        return False
    dim = None if None in (self.dim, event_dim) else self.dim - event_dim
    return (
        dim is not None
        and value.ndim >= -dim
        and value.shape[dim] == self.size > self.subsample_size
    )


@_extends(plate, _is_subsampled_matrix)
def postprocess_message(self: plate, msg: Any) -> None:
    msg["value"] = _taken(msg["value"], self._indices, self.dim - msg["kwargs"]["event_dim"])
