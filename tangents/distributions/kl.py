"""The KL divergence: which rule serves a pair of covariances, and what it costs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core import registry
from tangents.core.batching import MATRIX, batch_shape, vectorize
from tangents.core.errors import TangentError
from tangents.core.trees import Packed
from tangents.distributions.covariance import definite
from tangents.distributions.kl_kronecker import kronecker_kl
from tangents.distributions.kl_rules import (
    KL,
    banded_kl,
    dense_kl,
    diagonal_kl,
    low_rank_kl,
    structured_kl,
)
from tangents.distributions.like_pairs import BANDED, DENSE, alike
from tangents.distributions.normal import MvNormal
from tangents.kernels.arrays import at_least, nan_unless, plus, promote
from tangents.matrices import AbstractMatrix, Inverse, Kronecker, LowRankPlusDiagonal
from tangents.matrices.block_diagonal import same_blocks
from tangents.matrices.coupling import Cost, opened, own_cost, plan_trace, within
from tangents.matrices.diagonal import AbstractDiagonal
from tangents.matrices.inputs import in_common_precision
from tangents.matrices.operands import operation
from tangents.rules.linalg import quad_rule

F = TypeVar("F", bound=Callable[..., Any])

_user_rules: dict[tuple[type, type], Callable[..., Array]] = {}

_CLOSED_FORMS: list[tuple[Any, str, Cost, Callable[..., KL]]] = [
    (DENSE, "dense", Cost.DENSE, dense_kl),
    (AbstractDiagonal, "diagonal", Cost.LINEAR, diagonal_kl),
    (LowRankPlusDiagonal, "low-rank", Cost.LINEAR, low_rank_kl),
    (BANDED, "banded", Cost.LINEAR, banded_kl),
]

_ORDERS = {
    Cost.LINEAR: ("O(n)", "O(n)"),
    Cost.FACTORS: ("O(n m + m³) for factors of size m", "O(n + m²) for factors of size m"),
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


class _Choice(NamedTuple):
    name: str
    cost: Cost | None
    run: Callable[[Array], KL]  # of the difference of the means


def register_kl(P: type, Q: type) -> Callable[[F], F]:
    """Decorate `fn(p, q)` as the KL divergence for covariances of classes `P` and `Q`.

    `fn` receives two single `MvNormal`s, and is mapped over batches. Of the rules that match a
    pair, the most specific wins, and a tie raises. Registering again replaces.
    """
    if not (isinstance(P, type) and isinstance(Q, type)) or MvNormal in (P, Q):
        raise TangentError(
            f"register_kl takes two covariance classes, such as Diagonal, but got {P!r} and {Q!r}."
        )

    def decorate(fn: F) -> F:
        _user_rules[P, Q] = fn
        registry.invalidate()
        return fn

    return decorate


def _user_rule(P: Any, Q: Any) -> Callable[..., Array] | None:
    matches = [key for key in _user_rules if isinstance(P, key[0]) and isinstance(Q, key[1])]
    best = [a for a in matches if not any(a != b and all(map(issubclass, b, a)) for b in matches)]
    if len(best) > 1:
        tied = " and ".join(f"({a.__name__}, {b.__name__})" for a, b in best)
        raise TangentError(
            f"The KL rules for {tied} match equally well. Break the tie with "
            f"register_kl({type(P).__name__}, {type(Q).__name__})."
        )
    return _user_rules[best[0]] if best else None


def _choose(P: Any, Q: Any, means: tuple[Array, Array] | None = None) -> _Choice:
    if fn := _user_rule(P, Q):
        name = getattr(fn, "__name__", repr(fn))
        return _Choice(f"{name} (registered)", None, partial(_run_user_rule, fn, P, Q, means))
    if choice := _choose_by_parts(P, Q, _choose):
        return choice
    P, Q = definite(P), definite(Q)
    if pair := alike(P, Q):
        return _choose_for_alike(*pair)
    if choice := _choose_by_parts(opened(P), opened(Q), _choose):
        return choice
    trace = plan_trace(Inverse(Q), P)
    cost = max(
        trace.cost, own_cost(P, "logdet"), own_cost(Q, "logdet", "solve_columns", "matmul_columns")
    )
    return _Choice(f"closed form, trace by {trace.method}", cost, partial(structured_kl, P=P, Q=Q))


def _choose_by_parts(P: Any, Q: Any, choose: Callable[[Any, Any], _Choice]) -> _Choice | None:
    """For the pairs whose KL is that of their parts, whatever those are."""
    if pair := same_blocks(P, Q):
        p, q = pair
        costs = [choose(x, y).cost for x, y in zip(p._stored, q._stored, strict=True)]
        cost = None if None in costs else within(p, costs)  # type: ignore[arg-type]
        return _Choice("block by block", cost, partial(_by_blocks, choose, p, q))
    if isinstance(P, Inverse) and isinstance(Q, Inverse):
        swapped = choose(Q.operand, P.operand)
        run = partial(_by_precisions, swapped, Q.operand)
        return _Choice(f"precisions, swapped: {swapped.name}", swapped.cost, run)
    return None


def _choose_for_alike(P: Any, Q: Any) -> _Choice:
    """The form that does not cancel, for a pair that `alike` returned."""
    if choice := _choose_by_parts(P, Q, _choose_for_alike):
        return choice
    if isinstance(P, Kronecker):
        costs: Any = [choice.cost for choice in map(_choose_for_alike, P._parts, Q._parts)]
        run = partial(kronecker_kl, P=P, Q=Q, of_factors=_without_means)
        return _Choice("factor by factor", within(P, costs), run)
    name, cost, form = next(row[1:] for row in _CLOSED_FORMS if isinstance(P, row[0]))
    return _Choice(f"{name} closed form", cost, partial(form, P=P, Q=Q))


def _without_means(P: AbstractMatrix, Q: AbstractMatrix) -> KL:
    return _choose_for_alike(P, Q).run(jnp.zeros(P._size[0], P.dtype))


def _run_user_rule(fn: Any, P: Any, Q: Any, means: Any, offset: Array) -> KL:
    p_mean, q_mean = means or (offset, jnp.zeros_like(offset))
    value = jnp.asarray(
        fn(MvNormal(p_mean, P, validate=False), MvNormal(q_mean, Q, validate=False))
    )
    if value.shape:
        raise TangentError(
            f"A KL rule must return a scalar, but {fn!r} returned shape {value.shape}."
        )
    return KL(value, jnp.full_like(value, jnp.nan))  # no Kronecker pair asks a user's rule


def _by_blocks(choose: Callable[[Any, Any], _Choice], P: Any, Q: Any, offset: Array) -> KL:
    found = P._each(lambda _, p, q, x: choose(p, q).run(x), P.blocks, Q.blocks, P._split(offset))
    if not P._is_stacked:
        found = [jnp.stack(promote(*column)) for column in zip(*found, strict=True)]
    total, excess = map(jnp.sum, found)
    # One bad block spoils every block's gradient.
    return KL(nan_unless(~jnp.isnan(total), total), excess)


def _by_precisions(swapped: _Choice, precision: Any, offset: Array) -> KL:
    """The covariance terms of KL(A⁻¹ ‖ B⁻¹) are those of KL(B ‖ A)."""
    balanced = Inverse(definite(precision))._balanced()
    value, excess = swapped.run(jnp.zeros_like(offset))
    total = value + quad_rule(balanced.matrix._inverted(), balanced.divided(offset)) / 2
    return KL(nan_unless(~jnp.isnan(total), total), excess)


def check_pair(p: MvNormal, q: MvNormal) -> None:
    if not (isinstance(p, MvNormal) and isinstance(q, MvNormal)):
        raise TangentError(
            f"Expected two MvNormals, but got {type(p).__name__} and {type(q).__name__}. Wrap a "
            "covariance as MvNormal(mean, cov)."
        )
    if p.event_size != q.event_size:
        raise TangentError(
            f"p has size {p.event_size} and q has size {q.event_size}. Both must be over the same "
            "space; a size of 1 is not broadcast."
        )
    batch_shape([p, q])


def _one_pair(p: MvNormal, q: MvNormal) -> Array:
    return _choose(p.cov, q.cov, (p.mean, q.mean)).run(p.mean - q.mean).value


@operation
def _kl_divergence(p: MvNormal, q: MvNormal) -> Array:
    return at_least(0.0, vectorize(_one_pair, MATRIX, MATRIX)(*in_common_precision(p, q)))


def kl_divergence(p: MvNormal, q: MvNormal) -> Array:
    """KL(p ‖ q), for any two covariance types, of the broadcast batch shape.

    It is never negative, and is NaN if a covariance is invalid. `explain_kl` gives its cost.

    Example:
        >>> import tangents as tg
        >>> p = tg.MvNormal([1, 0], tg.Diagonal([1, 4]))
        >>> round(float(tg.kl_divergence(p, tg.MvNormal(0, [[2, 1], [1, 2]]))), 4)
        0.8562
    """
    check_pair(p, q)
    return _kl_divergence(p, q)


def cross_entropy(p: MvNormal, q: MvNormal) -> Array:
    """−E[log q(x)] for x drawn from p: KL(p ‖ q) plus the entropy of p."""
    return plus(kl_divergence(p, q), p.entropy())


def explain_kl(p: MvNormal, q: MvNormal) -> KLExplanation:
    """Which rule `kl_divergence(p, q)` runs, and its order of time and memory.

    Nothing is computed, so this is safe at any size.
    """
    check_pair(p, q)
    found = []
    jax.eval_shape(
        lambda pair: found.append(_choose(*pair.unpack())[:2]), Packed.of((p.cov, q.cov))
    )
    name, cost = found[0]
    return KLExplanation(name, *_ORDERS[cost], None if cost is None else cost is Cost.DENSE)
