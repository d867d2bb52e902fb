"""The table of KL's closed forms, which do not cancel as p nears q.

Each is for KL(N(offset, P) ‖ N(0, Q)), for two valid, factorised covariances of one family.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from jax import lax
from jaxtyping import Array

from tangents.matrices.abstract.costs import Cost
from tangents.matrices.dispatch.table import BY_CLASS, Pattern, Plan, Rules

CLOSED_FORMS = Rules("closed form")


class KLTerms(NamedTuple):
    value: Array
    # tr(Q⁻¹ P) − n, as accurate as the value, for a Kronecker product of this pair with another.
    # It has no derivative.
    excess: Array


def as_kl(result: Any) -> KLTerms:
    return KLTerms(result.value, lax.stop_gradient(result.excess))


class KLForm(NamedTuple):
    """A `Plan` that has yet to be given the difference of the means."""

    method: str
    cost: Cost | None
    run: Callable[[Array], KLTerms]

    def plan(self, p_mean: Array, q_mean: Array) -> Plan:
        return Plan(self.method, self.cost, lambda: self.run(p_mean - q_mean).value)


Form = TypeVar("Form", bound=Callable[..., KLTerms])


def register_closed_form(family: str, classes: Pattern, cost: Cost) -> Callable[[Form], Form]:
    """Decorate `form(offset, P, Q)` as the closed form for two matrices of these classes."""

    def decorate(form: Form) -> Form:
        @CLOSED_FORMS.built_in(classes, classes, BY_CLASS)
        def _(P: Any, Q: Any) -> KLForm:
            return KLForm(f"{family} closed form", cost, partial(form, P=P, Q=Q))

        return form

    return decorate
