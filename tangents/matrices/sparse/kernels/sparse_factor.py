"""A sparse Cholesky factor as a value, and what is read from it.

The compiled method holds the factor in supernodes. The portable one holds it in the padded fronts
of `multifrontal.py`, which take far longer to plan and to compile. The factor's size is fixed while
tracing, before the platform is known. So its storage suits the method that the default device
takes, and a portable method that is handed supernodes factorises the values for itself. XLA merges
those copies. The matrix is real, is given by its lower entries, and has a diagonal near 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import promote
from tangents.kernels.xla import native
from tangents.kernels.xla.kernel import Kernel
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.sparse.kernels import multifrontal
from tangents.matrices.sparse.kernels.fronts import FILL_LIMIT, Analysis, TooMuchFill
from tangents.matrices.sparse.kernels.multifrontal import Panel


@dataclass(frozen=True, eq=False)  # hashed by identity, so that it can be a static argument
class Plan:
    size: int  # of the factor's storage
    tables: tuple[np.ndarray, ...] | None  # of the supernodes, if it holds those
    analysis: Callable[[], Analysis]  # the fronts, which are planned only if they are needed
    is_diagonal: np.ndarray  # for each value

    def counts(self, dtype: Any) -> Array:
        """How many entries of the matrix each value fills."""
        return jnp.where(lax.optimization_barrier(self.is_diagonal), 1, 2).astype(dtype)


def holds_supernodes() -> bool:
    return native.has_native_kernels() and jax.default_backend() == "cpu"


def plan_for(
    rows: np.ndarray, columns: np.ndarray, order: np.ndarray, analysis: Callable[[], Analysis]
) -> Plan:
    """That of a matrix with these distinct lower entries, eliminated in this `order`."""
    if not holds_supernodes():
        return Plan(sum(map(prod, _panel_shapes(analysis()))), None, analysis, rows == columns)
    size, (order, nodes, *pairs) = native.analyse(rows, columns, order, FILL_LIMIT)
    if size > FILL_LIMIT:
        raise TooMuchFill(size)
    tables = order, nodes.reshape(-1, 4), *(x.reshape(-1, 2) for x in pairs)
    return Plan(size, tables, analysis, rows == columns)


def _panel_shapes(analysis: Analysis) -> list[tuple[int, int, int]]:
    sizes = ((*group.pivots.shape, group.boundary.shape[1]) for group in analysis.groups)
    return [(count, rows, p) for count, p, b in sizes for rows in (p, p, b)]


def panels(plan: Plan, values: Array, factor: Array) -> list[Panel]:
    """The factor as the portable method holds it, with derivatives in the values."""
    if plan.tables:
        return multifrontal.factorise_fronts(plan.analysis(), values)
    shapes = _panel_shapes(plan.analysis())
    parts = list(map(jnp.reshape, lax.split(factor, list(map(prod, shapes))), shapes))
    known = list(map(Panel, parts[::3], parts[1::3], parts[2::3]))
    return multifrontal.moving_factor(plan.analysis(), values, known)


def _checked_factor(values: Array, *, plan: Plan, s: int) -> tuple[Array, Array, Array]:
    found, is_definite = multifrontal.checked_factor(plan.analysis(), values)
    parts = [jnp.zeros(s, values.dtype)] if plan.tables else jax.tree.leaves(found)
    return jnp.concatenate([x.ravel() for x in parts]), multifrontal.logdet_of(found), is_definite


def _applied(values: Array, factor: Array, x: Array, *, plan: Plan, **flags: bool) -> list[Array]:
    found = panels(plan, values, factor)
    return [
        multifrontal.apply_factor(plan.analysis(), found, x, flags["inverse"], flags["transposed"])
    ]


def _inverted(values: Array, factor: Array, *, plan: Plan) -> list[Array]:
    return [multifrontal.selected_inverse(plan.analysis(), panels(plan, values, factor))]


def _curved(values: Array, factor: Array, direction: Array, *, plan: Plan) -> list[Array]:
    (change,) = jax.jvp(partial(_inverted, factor=factor, plan=plan), (values,), (direction,))[1]
    return [plan.counts(values.dtype) * change]


_factorise = Kernel("sparse_factorise", "v->s,,?", _checked_factor)
_apply: Kernel = Kernel(
    "sparse_apply",
    "v,s,nk->nk",
    _applied,
    columns="k",
    transposes={
        2: lambda *xs, transposed, **rest: _apply(*xs, transposed=not transposed, **rest)[0]
    },
)
_inverse = Kernel("sparse_inverse", "v,s->v", _inverted)
# The Hessian of the log-determinant, times a direction. It is its own transpose.
_curvature: Kernel = Kernel(
    "sparse_curvature",
    "v,s,v->v",
    _curved,
    transposes={2: lambda *xs, plan: _curvature(*xs, plan=plan)[0]},
)


def checked_factor(plan: Plan, values: Array) -> list[Array]:
    """The factor, the log-determinant, and whether it is definite by more than rounding."""
    return _factorise(lax.stop_gradient(values), plan=plan, s=plan.size)


def apply(
    plan: Plan, values: Array, factor: Array, x: Array, inverse: bool, transposed: bool
) -> Array:
    """L x, Lᵀ x, L⁻¹ x or L⁻ᵀ x. Rows and columns of L keep the order of the coordinates."""
    return _apply(*promote(values, factor, x), plan=plan, inverse=inverse, transposed=transposed)[0]


@partial(lasting_jvp, static=1)
def selected_inverse(plan: Plan, values: Array, factor: Array) -> Array:
    """The inverse, at the places of the values."""
    return _inverse(values, factor, plan=plan)[0]


@selected_inverse.defjvp
def _(plan: Plan, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (change,) = _curvature(primals[0], lax.stop_gradient(primals[1]), tangents[0], plan=plan)
    return selected_inverse(plan, *primals), change / plan.counts(change.dtype)


@partial(lasting_jvp, static=1)
def logdet(plan: Plan, values: Array, factor: Array, known: Array) -> Array:
    """The `known` log-determinant, with derivatives."""
    return known


@logdet.defjvp
def _(plan: Plan, primals: Any, tangents: Any) -> tuple[Array, Array]:
    gradient = plan.counts(primals[0].dtype) * selected_inverse(plan, *primals[:2])
    return logdet(plan, *primals), jnp.sum(gradient * tangents[0])
