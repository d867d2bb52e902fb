"""Fisher (natural-gradient) descent for Gaussians.

With G the natural derivative of the loss in the covariance, and g that in the mean, a step at
rate ρ in the natural parameters is

    Σ⁻¹ ← Σ⁻¹ + 2ρ G        μ ← μ − ρ Σ g, with the new Σ.

Most structures cannot hold that new precision. They step along −ρ F⁺ g in their own fields, which
is the same to first order. Such a step is shortened until that order describes it.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, PyTree

from tangents.core.batching import MATRIX, leaf_batches, reduce_shared, vectorize
from tangents.core.conversions import field_tangent
from tangents.core.errors import TangentError
from tangents.core.projection import project
from tangents.core.staging import compiled
from tangents.core.trees import flatten, is_inexact, push_forward, split
from tangents.distributions.free.roles import (
    COVARIANCE,
    FREE,
    has_hook,
    holds_hook,
    rewrapped,
    unwrapped,
)
from tangents.distributions.normal import MvNormal
from tangents.kernels.arrays import (
    cast,
    halved_while,
    hermitian_part,
    matmul,
    times,
    without_derivatives,
)
from tangents.kernels.linalg.triangular import cholesky, invert_triangular
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.diagonal.matrix import AbstractDiagonal
from tangents.matrices.inverse import Inverse
from tangents.matrices.low_rank.plus_diagonal import LowRankPlusDiagonal
from tangents.matrices.reading.operands import as_matrix, as_result
from tangents.optim.fisher_forms import solve_for_low_rank
from tangents.optim.information import require_information, require_solved, solve_for_covariance
from tangents.optim.positive import difference, require_params
from tangents.optim.retraction import retract_part, walk
from tangents.optim.shortening import as_applied, longest_valid, map_floats

# Given the fraction of the step to take, the stored matrix after it.
Path = Callable[[Array], Any]
# The most by which a step in the fields may multiply a variance, less 1.
MOST_GROWTH = 3


def _diagonal_path(A: Any, g: Any, rate: Array, inverted: bool) -> Path:
    natural = g.per_entry()

    def moved(x: Array, G: Array, step: Array) -> Array:
        return x * (1 - step * G * x) if inverted else x / (1 + step * G * x)

    return lambda f: jax.tree.map(lambda x, G: moved(x, G, 2 * rate * f), A, natural)


def _dense_path(A: Any, g: Any, rate: Array, inverted: bool) -> Path:
    """In coordinates that whiten A, the new precision is I ± 2ρ Lᵀ G L."""
    root = A.root().to_dense()
    if isinstance(A, Cholesky):  # Lᵀ G L, straight from the factor's gradient 2 tril(G L)
        half = matmul(root.T, g.factor) / 2
        whitened = jnp.tril(half) + jnp.tril(half, -1).T
    else:
        whitened = hermitian_part(matmul(root.T, matmul(g.matrix, root)))

    def at(fraction: Array) -> Any:
        identity, change = jnp.eye(len(root), dtype=root.dtype), 2 * rate * fraction * whitened
        if inverted:
            factor = matmul(root, cholesky(identity - change))
        else:  # factorised from the last row up, so that its inverse is a lower factor
            factor = matmul(
                root, jnp.flip(invert_triangular(cholesky(jnp.flip(identity + change)))).T
            )
        return (
            Cholesky(factor, lower=True)
            if isinstance(A, Cholesky)
            else PDMat(hermitian_part(matmul(factor, factor.T)))
        )

    return at


def _spread(A: AbstractMatrix, change: Callable[[Array], Array]) -> Array:
    """About the largest factor by which a change multiplies a variance of A, less 1."""

    def iterate(_: Any, x: Array) -> Array:
        x /= jnp.sqrt(jnp.maximum(A.invquad_columns(x), jnp.finfo(x.dtype).tiny))[None]
        return change(A.solve_columns(x))

    start = jnp.sin(jnp.arange(1, A.matrix_shape[0] + 1, dtype=A.dtype) ** 1.5)[:, None]
    x = lax.fori_loop(0, 8, iterate, A.smooth_root().matmul_columns(start))
    return jnp.sqrt(A.invquad_columns(x)[0])


def _shrinking_rate(A: Any, g: Any, inverted: bool) -> Array | None:
    """2 tr(G Σ) / n, where the loss asks for a smaller Σ. `None` if the type cannot be scaled."""
    one = jnp.ones((), as_matrix(A).dtype)
    if flatten(jax.eval_shape(_scaled, A, one))[1] != flatten(A)[1]:
        return None
    along = jax.jvp(lambda c: split(_scaled(A, c), is_inexact)[0], (one,), (one,))[1]
    slope = sum(jnp.sum(x * t) for x, t in zip(split(g, is_inexact)[0], along, strict=True))
    return jnp.maximum(2 * (-slope if inverted else slope) / as_matrix(A).matrix_shape[0], 0)


def _scaled(A: Any, factor: Array) -> Any:
    return as_result(as_matrix(A).positive_multiple(factor, jnp.sqrt(factor)))


def _path_in_fields(A: Any, g: Any, rate: Array, inverted: bool) -> tuple[Path, Array]:
    """The path, and the largest fraction that may be taken along it."""
    if inverted and as_matrix(A).matrix_traits.linear and not holds_hook(A):  # natural parameters
        x = solve_for_covariance(A, g)
        return lambda f: map_floats(lambda a, x: a - f * rate * x, A, x), jnp.ones_like(rate)
    x = solve_for_low_rank(A, g, rate) if isinstance(A, LowRankPlusDiagonal) else NotImplemented
    x = solve_for_covariance(A, g, rate) if x is NotImplemented else x

    def moved(f: Array) -> Any:
        return walk(retract_part, A, COVARIANCE, map_floats(lambda x: -f * rate * x, x))

    def first_order(v: Array) -> Array:
        return push_forward(lambda A: as_matrix(A).matmul_columns(v), A, x)

    def is_too_long(f: Array) -> Array:
        """A factor that is nearly zero takes a huge step, which shows only at second order."""
        new = as_matrix(moved(f))
        return _spread(old, lambda v: new.matmul_columns(v) - old.matmul_columns(v)) > MOST_GROWTH

    old = factorise(A).matrix
    longest = jnp.minimum(1, 1 / jnp.abs(rate * _spread(old, first_order)))
    most = halved_while(without_derivatives(is_too_long, longest), lax.stop_gradient(longest))
    shrinking = _shrinking_rate(A, g, inverted)
    if shrinking is None:
        return moved, most

    def with_scale(f: Array) -> Any:
        """The overall scale has a natural parameter, so it takes the part that was cut, too.

        Otherwise a vague start needs many cut steps, each of which also bends its shape.
        """
        growth = 1 + (f / jnp.where(most > 0, most, 1) - f) * rate * shrinking
        return _scaled(moved(f), growth if inverted else 1 / growth)

    return with_scale, most


_PATHS = {AbstractDiagonal: _diagonal_path, PDMat: _dense_path, Cholesky: _dense_path}


def _step(A: Any, g: Any, rate: Array, inverted: bool = False) -> tuple[Any, Array]:
    """One stored matrix after its step, and the fraction of the rate that each coordinate got."""
    if isinstance(A, Inverse):
        operand, fractions = _step(A.operand, g.operand, rate, not inverted)
        return Inverse(operand), fractions
    if isinstance(A, BlockDiagonal):
        steps = A.map_blocks(lambda block, g: _step(block, g, rate, inverted), g.blocks)
        blocks, pieces = steps if A.is_stacked else map(list, zip(*steps, strict=True))
        return BlockDiagonal(blocks), A.join_blocks(pieces)
    find_path = next((path for kind, path in _PATHS.items() if isinstance(A, kind)), None)
    path, most = (
        (find_path(A, g, rate, inverted), 1) if find_path else _path_in_fields(A, g, rate, inverted)
    )
    fraction = most * longest_valid(A, lambda f: as_applied(A, path(most * f)))
    return path(fraction), jnp.broadcast_to(fraction, as_matrix(A).matrix_shape[:1])


def _gaussian_update(q: MvNormal, gradient: Any, rate: Array) -> MvNormal:
    require_information(q)
    g, members = project(q, gradient), prod(q.batch_shape)
    if q.mean.shape[:-1] != q.batch_shape:
        raise TangentError(
            "fisher_descent needs a mean for each covariance in the batch. Broadcast the mean to "
            f"shape {(*q.batch_shape, q.event_size)}, or use keep_positive."
        )
    # A covariance that k members share has k times the Fisher information of one.
    leaves, structure = flatten(g.cov)
    shares = [prod(batch or ()) / max(members, 1) for batch in leaf_batches([q.cov], [MATRIX])]
    g_cov = structure.unflatten(
        x * s if is_inexact(x) else x for x, s in zip(leaves, shares, strict=True)
    )
    rate = cast(rate, q.mean.dtype)
    cov, fractions = vectorize(lambda A, g: _step(A, g, rate), MATRIX, MATRIX)(q.cov, g_cov)
    shift = factorise(cov).apply(times(-rate * fractions, g.mean)[..., None])[..., 0]
    update = difference(q.cov, reduce_shared(q.cov, cov, jnp.mean))
    return jax.tree.unflatten(jax.tree.structure(q), [shift, *jax.tree.leaves(update)])


@compiled
def _updates(params: PyTree, gradients: PyTree, rate: Array) -> PyTree:
    def update(x: Any, g: Any) -> Any:
        if isinstance(x, MvNormal) and jax.tree.leaves(g):
            if (
                len(jax.tree.leaves(g)) < len(jax.tree.leaves(x))
                or x.mean is None
                or not jax.tree.leaves(x.cov)
            ):
                raise TangentError(
                    "fisher_descent moves a Gaussian's mean and covariance together, but part of "
                    "one is frozen. Freeze all of it, or use keep_positive."
                )
            return _gaussian_update(x, g, rate)
        step = jax.tree.map(lambda g: -cast(rate, g.dtype) * g.conj() if is_inexact(g) else None, g)
        if has_hook(x) and jax.tree.leaves(step):
            return difference(x, retract_part(x, FREE, field_tangent(x, step)))
        return step

    return jax.tree.map(
        update,
        params,
        gradients,
        is_leaf=lambda x: x is None or isinstance(x, MvNormal) or has_hook(x),
    )


def fisher_descent(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """Fisher descent for each `MvNormal` in the parameters, and plain descent for other leaves.

    From a `PDMat`, a `Cholesky` or the inverse of either, one step at rate 1 reaches a conjugate
    posterior. Every other type steps within its family, along `fisher_gradient`. A step is
    shortened if it would leave a covariance invalid. For a type that is not dense, diagonal or a
    linearly stored precision, a step is also shortened to about doubling or halving a variance.

    Raises:
        TangentError: If an iterative solve does not converge. Traced, the step is NaN.

    Examples:
        >>> import jax, optax, tangents as tg
        >>> from tangents.optim import fisher_descent
        >>> q, target = tg.MvNormal(0, [[1]]), tg.MvNormal(3, [[4]])
        >>> optimizer = fisher_descent(1.0)
        >>> step, _ = optimizer.update(jax.grad(tg.kl_divergence)(q, target), optimizer.init(q), q)
        >>> round(float(optax.apply_updates(q, step).mean[0]), 4)
        3.0
    """

    def init(params: PyTree) -> optax.ScaleByScheduleState:
        return optax.ScaleByScheduleState(count=jnp.zeros((), jnp.int32))

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        require_params(params, "fisher_descent")
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        state = optax.ScaleByScheduleState(optax.safe_increment(state.count))
        steps = _updates(unwrapped(params), unwrapped(updates), jnp.asarray(rate, float))
        require_solved(steps, (params, updates, rate))
        return rewrapped(steps, params), state

    return optax.GradientTransformation(init, update)
