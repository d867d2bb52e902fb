"""The library's own rules for KL, in the order in which they are tried."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from tangents.distributions.divergences import kl_forms
from tangents.distributions.divergences.kl_forms import Divergence
from tangents.distributions.divergences.kl_kronecker import kronecker_kl
from tangents.distributions.divergences.like_pairs import alike, family
from tangents.kernels.arrays import nan_unless, promote, stack
from tangents.matrices import BlockDiagonal, Inverse
from tangents.matrices.abstract.costs import Cost, cost_of_parts, trace_member
from tangents.matrices.block_diagonal import same_blocks
from tangents.matrices.block_tridiagonal import BlockTridiagonal, stored_triangles
from tangents.matrices.dispatch.coupling import plan_trace
from tangents.matrices.dispatch.table import (
    BUILT_IN,
    BY_CLASS,
    BY_PARTS,
    KL,
    LAST_RESORT,
    Plan,
    built_in,
)
from tangents.matrices.equivalents import equivalent, factorised, with_equivalents
from tangents.matrices.inverse import inverted, opened
from tangents.matrices.kronecker import same_grid
from tangents.matrices.reading.operands import as_matrix
from tangents.rules.linalg import quad_rule

_CLOSED_FORMS: dict[str | None, tuple[Cost, Callable[..., Divergence]]] = {
    "dense": (Cost.DENSE, kl_forms.dense_kl),
    "diagonal": (Cost.LINEAR, kl_forms.diagonal_kl),
    "low-rank": (Cost.LINEAR, kl_forms.low_rank_kl),
    "banded": (Cost.LINEAR, kl_forms.banded_kl),
    "sparse": (Cost.SPARSE, kl_forms.sparse_kl),
}


class _Route(NamedTuple):
    """A `Plan` that has yet to be given the difference of the means."""

    method: str
    cost: Cost | None
    run: Callable[[Array], Divergence]

    def plan(self, p_mean: Array, q_mean: Array) -> Plan:
        return Plan(self.method, self.cost, lambda: self.run(p_mean - q_mean).value)


def _route_by_table(P: Any, Q: Any) -> _Route:
    """For the parts of a pair, which may have rules of their own."""

    def run(offset: Array) -> Divergence:
        value = KL(P, Q, offset, jnp.zeros_like(offset)).run()
        return Divergence(value, jnp.zeros_like(value))  # only like pairs are asked for the excess

    return _Route(*method_and_cost(P, Q), run)


def method_and_cost(P: Any, Q: Any) -> tuple[str, Cost | None]:
    """The method and the cost of the rule for two covariances, of which nothing is computed."""
    found = []

    def ask(P: Any, Q: Any) -> None:
        A = as_matrix(P)
        mean = jnp.zeros(A.matrix_shape[0], A.dtype)
        plan = KL(P, Q, mean, mean)
        found.append((plan.method, plan.cost))  # not the plan itself, which holds tracers

    trace_member(lambda pair: ask(*pair), (P, Q))
    return found[0]


def _route_by_parts(P: Any, Q: Any, route: Callable[[Any, Any], _Route]) -> _Route | None:
    """For the pairs whose KL is that of their parts, whatever those are."""
    if pair := same_blocks(P, Q):
        p, q = pair
        costs = [x.cost for x in map(route, p.stored_parts, q.stored_parts)]
        run = partial(_by_blocks, route, p, q)
        return _Route("block by block", cost_of_parts(costs, Cost.LINEAR), run)
    if isinstance(P, Inverse) and isinstance(Q, Inverse):
        swapped = route(Q.operand, P.operand)
        run = partial(_by_precisions, swapped, Q.operand)
        return _Route(f"precisions, swapped: {swapped.method}", swapped.cost, run)
    return None


def _route_for_alike(P: Any, Q: Any) -> _Route:
    """The form that does not cancel, for a pair that `alike` returned."""
    if route := _route_by_parts(P, Q, _route_for_alike):
        return route
    if same_grid(P, Q):
        costs = [x.cost for x in map(_route_for_alike, P.matrix_parts, Q.matrix_parts)]
        run = partial(kronecker_kl, P=P, Q=Q, of_factors=_without_means)
        return _Route("factor by factor", cost_of_parts(costs, Cost.FACTORS), run)
    cost, form = _CLOSED_FORMS[family(P)]
    return _Route(f"{family(P)} closed form", cost, partial(form, P=P, Q=Q))


def _without_means(P: Any, Q: Any) -> Divergence:
    return _route_for_alike(P, Q).run(jnp.zeros(P.matrix_shape[0], P.dtype))


def _by_blocks(
    route: Callable[[Any, Any], _Route], P: BlockDiagonal, Q: BlockDiagonal, offset: Array
) -> Divergence:
    offsets = P.split_by_block(offset)
    found = P.map_blocks(lambda _, p, q, x: route(p, q).run(x), P.blocks, Q.blocks, offsets)
    if not P.is_stacked:
        found = [stack(promote(*column)) for column in zip(*found, strict=True)]
    total, excess = map(jnp.sum, found)
    # One bad block spoils every block's gradient.
    return Divergence(nan_unless(~jnp.isnan(total), total), excess)


def _by_precisions(swapped: _Route, precision: Any, offset: Array) -> Divergence:
    """The covariance terms of KL(A⁻¹ ‖ B⁻¹) are those of KL(B ‖ A)."""
    balanced = Inverse(with_equivalents(as_matrix(precision))).balanced_form()
    value, excess = swapped.run(jnp.zeros_like(offset))
    total = value + quad_rule(inverted(balanced.matrix), balanced.divided(offset)) / 2
    return Divergence(nan_unless(~jnp.isnan(total), total), excess)


@built_in("kl", object, object, BUILT_IN)
def _as_stored_parts(P: Any, Q: Any, *means: Array) -> Any:
    """This comes first, so that users' rules see the parts in the classes that they were given."""
    route = _route_by_parts(P, Q, _route_by_table)
    return route.plan(*means) if route else NotImplemented


@built_in("kl", object, object, BY_CLASS)
def _as_like_pair(P: Any, Q: Any, *means: Array) -> Any:
    pair = alike(factorised(P), factorised(Q))
    return _route_for_alike(*pair).plan(*means) if pair else NotImplemented


@built_in("kl", BlockTridiagonal, BlockTridiagonal, BY_CLASS + 1)
def _as_chains(P: Any, Q: Any, p_mean: Array, q_mean: Array) -> Any:
    if P.blocks.shape != Q.blocks.shape:
        return NotImplemented

    def run() -> Array:
        triangles = list(zip(stored_triangles(P), stored_triangles(Q), strict=True))
        return kl_forms.banded_kl(p_mean - q_mean, factorised(P), factorised(Q), triangles).value

    return Plan("banded closed form", Cost.LINEAR, run)


@built_in("kl", object, object, BY_PARTS)
def _as_opened_parts(P: Any, Q: Any, *means: Array) -> Any:
    return _as_stored_parts(opened(factorised(P)), opened(factorised(Q)), *means)


@built_in("kl", object, object, LAST_RESORT + 1)
def _as_equivalents(P: Any, Q: Any, *means: Array) -> Any:
    p, q = equivalent(P), equivalent(Q)
    return NotImplemented if p is P and q is Q else KL(p, q, *means)


@built_in("kl", object, object, LAST_RESORT)
def _by_trace(P: Any, Q: Any, p_mean: Array, q_mean: Array) -> Plan:
    P, Q = factorised(P), factorised(Q)
    trace = plan_trace(Inverse(Q), P)
    costs = [P.cost_of("logdet"), *map(Q.cost_of, ("logdet", "solve_columns", "matmul_columns"))]
    return Plan(
        f"closed form, trace by {trace.method}",
        None if trace.cost is None else max(trace.cost, *costs),
        lambda: kl_forms.structured_kl(p_mean - q_mean, P, Q, trace),
    )
