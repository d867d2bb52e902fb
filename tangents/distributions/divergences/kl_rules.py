"""The library's own rules for KL, in the order in which they are tried."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.distributions.divergences.like_pairs import alike
from tangents.kernels.arrays import nan_unless, promote, stack
from tangents.kernels.units import log_of_power
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost, cost_of_parts, trace_member
from tangents.matrices.abstract.derivatives import logdet_rule
from tangents.matrices.blocks.matrix import BlockDiagonal, same_blocks
from tangents.matrices.covariance.equivalents import equivalent, with_equivalents
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.dispatch.closed_forms import CLOSED_FORMS, KLForm, KLTerms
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
from tangents.matrices.forms import mean_term, quad_rule
from tangents.matrices.inverse import Inverse, inverted, unwrap_inverse
from tangents.matrices.kronecker.gaussian import kronecker_kl
from tangents.matrices.kronecker.matrix import same_grid
from tangents.matrices.reading.operands import as_matrix


def _form_by_table(P: Any, Q: Any) -> KLForm:
    """For the parts of a pair, which may have rules of their own."""

    def run(offset: Array) -> KLTerms:
        value = KL(P, Q, offset, jnp.zeros_like(offset)).run()
        return KLTerms(value, jnp.zeros_like(value))  # only like pairs are asked for the excess

    return KLForm(*method_and_cost(P, Q), run)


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


def _form_by_parts(P: Any, Q: Any, form: Callable[[Any, Any], KLForm]) -> KLForm | None:
    """For the pairs whose KL is that of their parts, whatever those are."""
    if pair := same_blocks(P, Q):
        p, q = pair
        costs = [x.cost for x in map(form, p.stored_parts, q.stored_parts)]
        run = partial(_by_blocks, form, p, q)
        return KLForm("block by block", cost_of_parts(costs, Cost.LINEAR), run)
    if isinstance(P, Inverse) and isinstance(Q, Inverse):
        swapped = form(Q.operand, P.operand)
        run = partial(_by_precisions, swapped, Q.operand)
        return KLForm(f"precisions, swapped: {swapped.method}", swapped.cost, run)
    return None


def _form_for_alike(P: Any, Q: Any) -> KLForm:
    """The form that does not cancel, for a pair that `alike` returned."""
    if form := _form_by_parts(P, Q, _form_for_alike):
        return form
    if same_grid(P, Q):
        costs = [x.cost for x in map(_form_for_alike, P.matrix_parts, Q.matrix_parts)]
        run = partial(kronecker_kl, P=P, Q=Q, of_factors=_without_means)
        return KLForm("factor by factor", cost_of_parts(costs, Cost.FACTORS), run)
    return CLOSED_FORMS(P, Q)


def _without_means(P: Any, Q: Any) -> KLTerms:
    return _form_for_alike(P, Q).run(jnp.zeros(P.matrix_shape[0], P.dtype))


def _by_blocks(
    form: Callable[[Any, Any], KLForm], P: BlockDiagonal, Q: BlockDiagonal, offset: Array
) -> KLTerms:
    offsets = P.split_by_block(offset)
    found = P.map_blocks(lambda _, p, q, x: form(p, q).run(x), P.blocks, Q.blocks, offsets)
    if not P.is_stacked:
        found = [stack(promote(*column)) for column in zip(*found, strict=True)]
    total, excess = map(jnp.sum, found)
    # One bad block spoils every block's gradient.
    return KLTerms(nan_unless(~jnp.isnan(total), total), excess)


def _by_precisions(swapped: KLForm, precision: Any, offset: Array) -> KLTerms:
    """The covariance terms of KL(A⁻¹ ‖ B⁻¹) are those of KL(B ‖ A)."""
    balanced = Inverse(with_equivalents(as_matrix(precision))).balanced_form()
    value, excess = swapped.run(jnp.zeros_like(offset))
    total = value + quad_rule(inverted(balanced.matrix), balanced.divided(offset)) / 2
    return KLTerms(nan_unless(~jnp.isnan(total), total), excess)


@built_in("kl", object, object, BUILT_IN)
def _as_stored_parts(P: Any, Q: Any, *means: Array) -> Any:
    """This comes first, so that users' rules see the parts in the classes that they were given."""
    form = _form_by_parts(P, Q, _form_by_table)
    return form.plan(*means) if form else NotImplemented


@built_in("kl", object, object, BY_CLASS)
def _as_like_pair(P: Any, Q: Any, *means: Array) -> Any:
    pair = alike(factorise(P).matrix, factorise(Q).matrix)
    return _form_for_alike(*pair).plan(*means) if pair else NotImplemented


@built_in("kl", object, object, BY_PARTS)
def _as_opened_parts(P: Any, Q: Any, *means: Array) -> Any:
    return _as_stored_parts(
        unwrap_inverse(factorise(P).matrix), unwrap_inverse(factorise(Q).matrix), *means
    )


@built_in("kl", object, object, LAST_RESORT + 1)
def _as_equivalents(P: Any, Q: Any, *means: Array) -> Any:
    p, q = equivalent(P), equivalent(Q)
    return NotImplemented if p is P and q is Q else KL(p, q, *means)


@built_in("kl", object, object, LAST_RESORT)
def _by_trace(P: Any, Q: Any, p_mean: Array, q_mean: Array) -> Plan:
    P, Q = factorise(P).matrix, factorise(Q).matrix
    trace = plan_trace(Inverse(Q), P)
    costs = [P.cost_of("logdet"), *map(Q.cost_of, ("logdet", "solve_columns", "matmul_columns"))]
    return Plan(
        f"closed form, trace by {trace.method}",
        None if trace.cost is None else max(trace.cost, *costs),
        lambda: _textbook_kl(p_mean - q_mean, P, Q, trace),
    )


def _textbook_kl(offset: Array, P: AbstractMatrix, Q: AbstractMatrix, trace: Plan) -> Array:
    """The textbook formula, in which only `trace`, the plan for tr(Q⁻¹ P), involves both types."""
    p, q = P.balanced_form(), Q.balanced_form()
    of_units = log_of_power(2 * jnp.sum(q.unit - p.unit, dtype=offset.dtype), offset.dtype)
    log_ratio = (logdet_rule(q.matrix) - logdet_rule(p.matrix)) + of_units
    in_units = trace.run_in_units and plan_trace(Inverse(q.matrix), p.matrix).run_in_units
    excess = (in_units(p.unit - q.unit) if in_units else trace.run()) - len(offset)
    return nan_unless(jnp.isfinite(log_ratio), (excess + log_ratio) / 2 + mean_term(offset, q))
