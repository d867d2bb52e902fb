"""The one table of rules for operations on two matrices. `register_pair` states the precedence."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from types import GenericAlias, UnionType
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core import registry
from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import TangentError
from tangents.matrices.abstract.costs import Cost

F = TypeVar("F", bound=Callable[..., object])

PairOperation = Literal[
    "add", "matmul", "solve", "congruence", "trace_product", "kl", "condition", "add_noise"
]
# A class, `Inverse.of_class(cls)`, or a union of those.
Pattern = type | GenericAlias | UnionType

# The priorities of the library's own rules. The simpler the structure that a rule uses, the
# earlier it is tried.
BUILT_IN = -1
BY_DIAGONAL = -10
BY_CLASS = -20
BY_THIN_FACTORS = -30
BY_PARTS = -40
BY_BANDS = -50
BY_ENTRIES = -60
BY_FORMING = -69  # the sums and products from here down are dense
BY_DENSE_CLASS = -70
LAST_RESORT = -100


@dataclass(frozen=True)
class Plan:
    """A number that a rule has yet to compute, with what `explain_kl` should say of it.

    Attributes:
        method: A few words for how it is computed.
        cost: Its order of cost, or `None` if that is not known.
        run: Computes it.
        run_in_units: For tr(A B) alone, and optional. Given integers e, it computes tr(A S B S)
            with S = diag(2ᵉ). KL then balances both matrices, and cannot overflow in any units.

    Examples:
        >>> import tangents as tg
        >>> from tangents.protocol import plan_trace
        >>> plan = plan_trace(tg.Diagonal([1, 2]), tg.Diagonal([3, 4]))
        >>> plan.method, plan.cost.name, float(plan.run())
        ('diagonals', 'LINEAR', 11.0)
    """

    method: str
    cost: Cost | None
    run: Callable[[], Array]
    run_in_units: Callable[[Array], Array] | None = None


def _matches(x: Any, pattern: Any) -> bool:
    if isinstance(pattern, GenericAlias):
        outer: Any = pattern.__origin__
        return isinstance(x, outer) and all(map(_matches, x.stored_parts, pattern.__args__))
    return isinstance(x, pattern)


def _is_within(pattern: Any, other: Any) -> bool:
    """Whether everything that matches `pattern` matches `other`."""
    our_parts, their_parts = get_args(pattern), get_args(other)
    return (
        issubclass(get_origin(pattern) or pattern, get_origin(other) or other)
        and len(our_parts) >= len(their_parts)
        and all(map(_is_within, our_parts, their_parts))
    )


def _name(pattern: Any) -> str:
    if isinstance(pattern, GenericAlias):
        return f"{pattern.__origin__.__name__}.of_class({_name(*pattern.__args__)})"
    return pattern.__name__


class _Match(NamedTuple):
    priority: float
    patterns: tuple[Any, ...]  # in the order of the operands
    swapped: bool
    rule: Callable[..., Any]

    def outranks(self, other: "_Match") -> bool:
        if self.priority != other.priority:
            return self.priority > other.priority
        narrower = all(map(_is_within, self.patterns, other.patterns))
        return narrower and self.patterns != other.patterns


@dataclass
class Rules:
    """One operation's part of the table."""

    name: str
    commutes: bool = False
    extra_ranks: tuple[int, ...] = ()  # of the arguments that follow the two matrices
    # Each result passes through this, with the function that gave it.
    read: Callable[[Any, Callable[..., Any]], Any] = lambda result, _: result
    _rules: dict[tuple[float, Any, Any], Callable[..., Any]] = field(default_factory=dict)

    def add(self, first: Any, second: Any, priority: float, rule: Callable[..., Any]) -> None:
        for pair in product(_alternatives(first), _alternatives(second)):
            self._rules[priority, *pair] = rule
        registry.invalidate()

    def reading(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        def read(*args: Any) -> Any:
            result = rule(*args)
            return result if result is NotImplemented else self.read(result, rule)

        return read

    def built_in(
        self, first: Pattern, second: Pattern, priority: float = BUILT_IN
    ) -> Callable[[F], F]:
        def decorate(rule: F) -> F:
            self.add(first, second, priority, self.reading(rule))
            return rule

        return decorate

    def _matching(self, A: Any, B: Any) -> Iterator[_Match]:
        for (priority, first, second), rule in self._rules.items():
            if _matches(A, first) and _matches(B, second):
                yield _Match(priority, (first, second), False, rule)
            if self.commutes and _matches(B, first) and _matches(A, second):
                yield _Match(priority, (second, first), True, rule)

    def __call__(self, A: Any, B: Any, *extra: Any, structured: bool = False) -> Any:
        """The result of the best rule that does not decline, or `None` if all do.

        With `structured`, the rules that form a dense result are left out.
        """
        waiting = [m for m in self._matching(A, B) if not structured or m.priority > BY_FORMING]
        while waiting:
            best = [m for m in waiting if not any(other.outranks(m) for other in waiting)]
            best = [m for m in best if not m.swapped] or best
            results = [(m, m.rule(*((B, A) if m.swapped else (A, B)), *extra)) for m in best]
            accepted = [(m, result) for m, result in results if result is not NotImplemented]
            if len(accepted) > 1:
                tied = " and ".join(f"({', '.join(map(_name, m.patterns))})" for m, _ in accepted)
                classes = f"{type(A).__name__}, {type(B).__name__}"
                name, remedy = self.name, f"register_pair({self.name!r}, "
                name, remedy = ("KL", "register_kl(") if self is KL else (name, remedy)
                raise TangentError(
                    f"The {name} rules for {tied} match equally well. Break the tie with "
                    f"{remedy}{classes})."
                )
            if accepted:
                return accepted[0][1]
            waiting = [m for m in waiting if m not in best]
        return None


def _alternatives(pattern: Any) -> tuple[Any, ...]:
    return get_args(pattern) if isinstance(pattern, UnionType) else (pattern,)


def _as_plan(result: Any, rule: Callable[..., Any]) -> Plan:
    if isinstance(result, Plan):
        return result
    result = jnp.asarray(result)
    if result.shape:
        raise TangentError(
            f"This rule must return a scalar, but {rule!r} returned shape {result.shape}."
        )
    return Plan(f"{getattr(rule, '__name__', repr(rule))} (registered)", None, lambda: result)


ADD = Rules("add", commutes=True)
MATMUL = Rules("matmul")
SOLVE = Rules("solve")
CONGRUENCE = Rules("congruence")
TRACE_PRODUCT = Rules("trace_product", commutes=True, read=_as_plan)
KL = Rules("kl", extra_ranks=(1, 1), read=_as_plan)
CONDITION = Rules("condition", extra_ranks=(MATRIX,))
ADD_NOISE = Rules("add_noise")

_TABLE = {
    x.name: x for x in (ADD, MATMUL, SOLVE, CONGRUENCE, TRACE_PRODUCT, KL, CONDITION, ADD_NOISE)
}


def register_pair(
    operation: PairOperation,
    first: Pattern,
    second: Pattern,
    *,
    priority: int = 0,
    batched: bool = False,
) -> Callable[[F], F]:
    """Decorate a function as the rule for an operation on matrices of two classes.

    | operation | rule | returns |
    |---|---|---|
    | `"add"`, `"matmul"`, `"solve"`, `"congruence"` | `(A, B)` | a matrix or an array |
    | `"trace_product"` | `(A, B)` | tr(A B), or a `Plan` for it |
    | `"kl"` | `(P, Q, p_mean, q_mean)` | the divergence, or a `Plan` for it |
    | `"condition"` | `(cov, H, noise)` | a `Posterior` |
    | `"add_noise"` | `(cov, noise)` | S = cov + noise, and `None` or a function for diag(S⁻¹ cov) |

    `"add_noise"` serves posteriors with `dense=False`. Without it, they use the rule for `"add"`.

    A rule declines by returning `NotImplemented`, and the next is tried. Rules of a higher
    priority go first. Among those of one priority the most specific goes first, and if two that
    are equally good both accept, the operation raises. Rules for `"add"` and `"trace_product"`
    also serve the swapped pair, where a rule for the pair as given is no less specific.
    Registering again, for the same classes and priority, replaces.

    Args:
        operation: One of those above.
        first: A matrix class, `Inverse.of_class(cls)`, or a union of those.
        second: The same, for the second operand.
        priority: The library's own rules have priorities from −1 to −100, so yours come first.
        batched: By default the rule sees single matrices, and is mapped over batches. With
            `True` it sees the whole batch, and can leave a field shared among its members.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> class Constant(tg.AbstractMatrix):
        ...     value: jax.Array
        ...     def to_dense(self):
        ...         return jnp.full((2, 2), self.value)
        >>> @tg.register_pair("add", Constant, Constant)
        ... def _(A, B):
        ...     return Constant(A.value + B.value)
        >>> float(tg.add(Constant(jnp.ones(())), Constant(jnp.ones(()))).value)
        2.0
    """
    if operation not in _TABLE:
        raise TangentError(f"register_pair's operation is one of {[*_TABLE]}, not {operation!r}.")
    for pattern in (*_alternatives(first), *_alternatives(second)):
        is_class = isinstance(pattern, type | GenericAlias)
        # KL sees a covariance as it is stored. The others see any other class as its dense array.
        if not is_class or not (operation == "kl" or hasattr(pattern, "matrix_traits")):
            raise TangentError(
                f"A rule for {operation} needs subclasses of AbstractMatrix, such as Diagonal, but "
                f"got {pattern!r}. To match any matrix or array, give AbstractMatrix itself."
            )

    def decorate(rule: F) -> F:
        rules = _TABLE[operation]
        single = rules.reading(rule)
        mapped = single if batched else vectorize(single, MATRIX, MATRIX, *rules.extra_ranks)
        rules.add(first, second, priority, mapped)
        return rule

    return decorate


def built_in(
    operation: PairOperation, first: Pattern, second: Pattern, priority: float = BUILT_IN
) -> Callable[[F], F]:
    """`register_pair` for the library's own rules, which see the whole batch."""
    return _TABLE[operation].built_in(first, second, priority)
