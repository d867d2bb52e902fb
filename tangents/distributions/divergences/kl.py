"""The KL divergence, and the way to ask which rule serves a pair or to add one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

from jaxtyping import Array

from tangents.core.batching import MATRIX, batch_shape, vectorize
from tangents.core.errors import TangentError
from tangents.distributions.base import AbstractDistribution
from tangents.distributions.divergences.kl_rules import method_and_cost
from tangents.distributions.improper import require_proper
from tangents.distributions.normal import MvNormal
from tangents.kernels.arrays import at_least, plus
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.covariance.refusals import with_density
from tangents.matrices.dispatch.table import KL, register_pair
from tangents.matrices.reading.inputs import in_common_precision
from tangents.matrices.reading.operands import operation

F = TypeVar("F", bound=Callable[..., object])

_ORDERS = {
    Cost.LINEAR: ("O(n)", "O(n)"),
    Cost.FACTORS: ("O(n m + m³) for factors of size m", "O(n + m²) for factors of size m"),
    Cost.SPARSE: ("that of a sparse Cholesky factorisation", "that of its factor"),
    Cost.CHUNKED: ("n products with a vector, O(n²) or more", "O(n), in chunks of columns"),
    Cost.DENSE: ("O(n³) at most", "O(n²)"),
    None: ("that of the registered rule", "that of the registered rule"),
}


@dataclass(frozen=True)
class KLExplanation:
    """What `explain_kl` found. Orders are for the value and gradient of one pair of size n.

    Rank, bandwidth and block size count as constants.

    Attributes:
        rule: The method that runs.
        time: Its order of time.
        memory: Its order of memory.
        forms_dense: Whether it holds an n × n array. `None` if a registered rule decides that.
    """

    rule: str
    time: str
    memory: str
    forms_dense: bool | None

    def __str__(self) -> str:
        return f"rule:   {self.rule}\ntime:   {self.time}\nmemory: {self.memory}"


def register_kl(P: type, Q: type) -> Callable[[F], F]:
    """Decorate `fn(p, q)` as the KL divergence for covariances of classes `P` and `Q`.

    This is `register_pair("kl", P, Q)`, for a function of two single `MvNormal`s. It comes before
    the library's own rules, and may decline by returning `NotImplemented`.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> class Unit(tg.AbstractPDMatrix):
        ...     def to_dense(self):
        ...         return jnp.eye(2)
        >>> @tg.register_kl(Unit, Unit)
        ... def half_squared_distance(p, q):
        ...     return jnp.sum((p.mean - q.mean) ** 2) / 2
        >>> float(tg.kl_divergence(tg.MvNormal([2, 0], Unit()), tg.MvNormal(0, Unit())))
        2.0
    """
    if not (isinstance(P, type) and isinstance(Q, type)) or MvNormal in (P, Q):
        raise TangentError(
            f"register_kl takes two covariance classes, such as Diagonal, but got {P!r} and {Q!r}."
        )

    def decorate(fn: F) -> F:
        @register_pair("kl", P, Q)
        @wraps(fn)
        def _(p_cov: Any, q_cov: Any, p_mean: Array, q_mean: Array) -> object:
            p, q = MvNormal(p_mean, p_cov, validate=False), MvNormal(q_mean, q_cov, validate=False)
            return fn(p, q)

        return fn

    return decorate


def check_pair(p: Any, q: Any) -> None:
    if not (isinstance(p, MvNormal) and isinstance(q, MvNormal)):
        raise TangentError(
            f"Expected two MvNormals, but got {type(p).__name__} and {type(q).__name__}. Wrap a "
            "covariance as MvNormal(mean, cov). For a pair with no closed form, average over "
            "samples."
        )
    if p.event_size != q.event_size:
        raise TangentError(
            f"p has size {p.event_size} and q has size {q.event_size}. Both must be over the same "
            "space; a size of 1 is not broadcast."
        )
    batch_shape([p, q])


def _one_pair(p: MvNormal, q: MvNormal) -> Array:
    return KL(p.cov, q.cov, p.mean, q.mean).run()


@operation
def _kl_divergence(p: MvNormal, q: MvNormal) -> Array:
    return at_least(0.0, vectorize(_one_pair, MATRIX, MATRIX)(*in_common_precision(p, q)))


def kl_divergence(p: AbstractDistribution, q: AbstractDistribution) -> Array:
    """KL(p ‖ q), for any two covariance types, of the broadcast batch shape.

    It is never negative, and is NaN if a covariance is invalid. `explain_kl` gives its cost.
    Distributions other than `MvNormal` are served by their own `kl_divergence` method.

    Examples:
        >>> import tangents as tg
        >>> p = tg.MvNormal([1, 0], tg.Diagonal([1, 4]))
        >>> round(float(tg.kl_divergence(p, tg.MvNormal(0, [[2, 1], [1, 2]]))), 4)
        0.8562
    """
    if isinstance(p, AbstractDistribution) and hasattr(p, "kl_divergence"):
        return p.kl_divergence(q)
    check_pair(p, q)
    assert isinstance(p, MvNormal) and isinstance(q, MvNormal)
    means = p.mean, q.mean
    for cov in (p.cov, q.cov):
        require_proper(cov, "KL divergence")
    return with_density(_kl_divergence(p, q), "KL divergence", p.cov, q.cov, points=means)


def cross_entropy(p: MvNormal, q: MvNormal) -> Array:
    """−E[log q(x)] for x drawn from p: KL(p ‖ q) plus the entropy of p.

    Examples:
        >>> import tangents as tg
        >>> p = tg.MvNormal(0, [[1]])
        >>> round(float(tg.cross_entropy(p, p)), 4)
        1.4189
    """
    return plus(kl_divergence(p, q), p.entropy())


def explain_kl(p: MvNormal, q: MvNormal) -> KLExplanation:
    """Which rule `kl_divergence(p, q)` runs, and its order of time and memory.

    Nothing is computed, so this is safe at any size.

    Examples:
        >>> import tangents as tg
        >>> p, q = tg.MvNormal(0, tg.Diagonal([1, 2])), tg.MvNormal(0, tg.ScaledIdentity(1, 2))
        >>> print(tg.explain_kl(p, q))
        rule:   diagonal closed form
        time:   O(n)
        memory: O(n)
    """
    check_pair(p, q)
    name, cost = method_and_cost(*in_common_precision(p.cov, q.cov))
    return KLExplanation(name, *_ORDERS[cost], None if cost is None else cost is Cost.DENSE)
