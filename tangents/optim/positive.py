"""Any optax optimiser, with its steps sent through `retract`."""

from typing import Any

import jax
import optax
from jaxtyping import PyTree

from tangents.core.conversions import field_tangent
from tangents.core.errors import TangentError
from tangents.core.staging import compiled
from tangents.core.trees import is_inexact
from tangents.optim.retraction import keep_valid, needs_retraction, retract_part, walk


def require_params(params: PyTree, name: str) -> None:
    if params is None:
        raise TangentError(f"{name} needs the parameters. Call `update(grads, state, params)`.")


def difference(old: PyTree, new: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: y - x if is_inexact(x) else None, old, new)


def _safe_update(x: Any, update: Any, definite: bool) -> Any:
    if not needs_retraction(x, definite) or not jax.tree.leaves(update):
        return update
    new = retract_part(x, field_tangent(x, update), definite)
    return difference(x, keep_valid(x, new) if definite else new)


_safe_updates = compiled(lambda params, updates: walk(params, updates, _safe_update))


def keep_positive(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimiser so that `optax.apply_updates` lands where `retract` would.

    Every covariance is then still positive definite after the update has been rounded. Wrap the
    whole chain, or put this last in it: a later transformation would change the step again.

    Examples:
        >>> import jax, optax, tangents as tg
        >>> from tangents.optim import keep_positive
        >>> A, optimizer = tg.PDMat([[0.1]]), keep_positive(optax.sgd(0.5))
        >>> step, _ = optimizer.update(jax.grad(tg.trace)(A), optimizer.init(A), A)
        >>> round(float(optax.apply_updates(A, step).matrix[0, 0]), 4)
        0.0545
    """
    inner = optax.with_extra_args_support(optimizer)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, Any]:
        require_params(params, "keep_positive")
        updates, state = inner.update(updates, state, params, **extra)
        return _safe_updates(params, updates), state

    return optax.GradientTransformationExtraArgs(inner.init, update)
