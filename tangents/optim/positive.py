"""Any optax optimiser, with its steps sent through `retract`."""

import warnings
from functools import partial
from typing import Any

import jax
import optax
from jaxtyping import PyTree

from tangents.core import registry
from tangents.core.conversions import field_tangent
from tangents.core.errors import TangentError
from tangents.core.staging import compiled
from tangents.core.trees import flatten, is_array, is_inexact
from tangents.distributions.free.roles import FREE, Role, has_hook, rewrapped, unwrapped
from tangents.optim import factored
from tangents.optim.adaptivity import behaviours
from tangents.optim.retraction import keep_valid, needs_retraction, retract_part, walk


def require_params(params: PyTree, name: str) -> None:
    if params is None:
        raise TangentError(f"{name} needs the parameters. Call `update(grads, state, params)`.")


def difference(old: PyTree, new: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: y - x if is_inexact(x) else None, old, new)


def _is_factored(x: Any, role: Role, adaptive: Any) -> bool:
    return (
        role.is_covariance
        and not has_hook(x)
        and factored.has_factor(x)
        and all(jax.tree.leaves(adaptive))
    )


def _where_moving(update: PyTree, values: PyTree) -> PyTree:
    """`values`, without the leaves that a filter has taken out of `update`."""
    return jax.tree.map(lambda u, x: x if is_array(u) else u, update, values, is_leaf=_is_empty)


def _is_empty(x: Any) -> bool:
    return not jax.tree.leaves(x)


def _safe_update(x: Any, role: Role, update: Any, adaptive: Any) -> Any:
    if not needs_retraction(x, role) or _is_empty(update):
        return update
    step = jax.tree.map(lambda u: None if _is_empty(u) else u, update, is_leaf=_is_empty)
    if _is_factored(x, role, adaptive):
        new = jax.tree.map(lambda a, t: a + factored.change_of_entries(x, t), x, step)
    else:
        new = retract_part(x, role, step := field_tangent(x, step))
    new = keep_valid(x, new, 1, step) if role.is_covariance else new
    return _where_moving(update, difference(x, new))


@compiled
def _safe_updates(params: PyTree, updates: PyTree, adaptive: PyTree) -> PyTree:
    return walk(_safe_update, params, FREE, updates, adaptive)


@compiled
def _in_factors(params: PyTree, gradients: PyTree, adaptive: PyTree) -> tuple[PyTree, PyTree]:
    """The gradients and the parameters, as an adaptive optimiser should see them."""

    def gradient(x: Any, role: Role, g: Any, adaptive: Any) -> Any:
        if not _is_factored(x, role, adaptive):
            return g
        return jax.tree.map(partial(factored.gradient_in_factor, x), g)

    def value(x: Any, role: Role, adaptive: Any) -> Any:
        return (
            jax.tree.map(lambda _: factored.factor_of(x), x)
            if _is_factored(x, role, adaptive)
            else x
        )

    return walk(gradient, params, FREE, gradients, adaptive), walk(value, params, FREE, adaptive)


def _adaptive_leaves(optimizer: Any, gradients: Any, state: Any, params: Any, extra: Any) -> PyTree:
    """For each leaf of the bare parameters, whether it is to be stepped through its factor."""

    def could_be(x: Any, role: Role) -> Any:
        return jax.tree.map(lambda _: _is_factored(x, role, True), x)

    bare = unwrapped(params)
    could = jax.tree.leaves(walk(could_be, bare))
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    asked = [path for path, is_asked in zip(paths, could, strict=True) if is_asked]
    found = behaviours(optimizer, gradients, state, params, extra, asked) if asked else {}
    if any(map(all, found.values())):
        warnings.warn(
            "This adaptive optimiser keeps the parameters' values in its state, so keep_positive "
            "cannot step a covariance through its factor, and it may stall near a singular "
            "matrix. Hold the covariance as a Cholesky, or optimise `tg.unconstrained(params)`.",
            stacklevel=3,
        )
    chosen = {path for path, x in found.items() if x.is_adaptive and not x.holds_parameter}
    return flatten(bare)[1].unflatten(path in chosen for path in paths)


def _refuse_lbfgs(state: PyTree) -> None:
    def is_lbfgs(x: Any) -> bool:
        return isinstance(x, optax.ScaleByLBFGSState)

    def refuse(x: Any, role: Role) -> None:
        if needs_retraction(x, role):
            raise TangentError(
                "keep_positive changes each step after the optimiser has chosen it, so L-BFGS "
                "would learn the wrong curvature, and stall. Run L-BFGS on "
                "`tg.unconstrained(params)`, and call `tg.constrained` inside the loss."
            )

    for part in filter(is_lbfgs, jax.tree.leaves(state, is_leaf=is_lbfgs)):
        walk(refuse, unwrapped(part.params))


def keep_positive(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimiser so that `optax.apply_updates` lands where `retract` would.

    Every covariance is then still positive definite after the update has been rounded. Wrap the
    whole chain, or put this last in it: a later transformation would change the step again.

    An optimiser that scales each entry's step, as Adam does, would stall near a singular matrix. So
    if it is wrapped, it steps a dense or banded covariance through its Cholesky factor.

    Raises:
        TangentError: For L-BFGS, which needs `unconstrained` instead.

    Examples:
        >>> import jax, optax, tangents as tg
        >>> from tangents.optim import keep_positive
        >>> A, optimizer = tg.PDMat([[0.1]]), keep_positive(optax.sgd(0.5))
        >>> step, _ = optimizer.update(jax.grad(tg.trace)(A), optimizer.init(A), A)
        >>> round(float(optax.apply_updates(A, step).matrix[0, 0]), 4)
        0.0545
    """
    inner = optax.with_extra_args_support(optimizer)
    known: dict[Any, PyTree] = {}  # so that an eager loop does not trace the optimiser at each step

    def init(params: PyTree) -> Any:
        state = inner.init(params)
        _refuse_lbfgs(state)
        return state

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, Any]:
        require_params(params, "keep_positive")
        bare, seen = unwrapped(params), params
        leaves, structure = flatten((updates, state, params))
        key = (
            structure,
            *(jax.typeof(x) if is_array(x) else type(x) for x in leaves),
            registry.revision,
        )
        if key not in known:
            known[key] = _adaptive_leaves(inner, updates, state, params, extra)
        adaptive = known[key]
        if any(jax.tree.leaves(adaptive)):
            found = _in_factors(bare, unwrapped(updates), adaptive)
            updates, seen = map(rewrapped, found, (updates, params))
        updates, state = inner.update(updates, state, seen, **extra)
        return rewrapped(_safe_updates(bare, unwrapped(updates), adaptive), updates), state

    return optax.GradientTransformationExtraArgs(init, update)
