"""Fisher (natural-gradient) descent for Gaussians.

With G the natural derivative of the loss in the covariance, and g that in the mean, a step at
rate ρ in the natural parameters is

    Σ⁻¹ ← Σ⁻¹ + 2ρ G        μ ← μ − ρ Σ g, with the new Σ.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from tangents.core.batching import MATRIX, leaf_batches, reduce_shared, vectorize
from tangents.core.errors import TangentError
from tangents.core.projection import project
from tangents.core.staging import compiled
from tangents.core.trees import flatten, is_inexact
from tangents.distributions.free.roles import rewrapped, unwrapped
from tangents.distributions.normal import MvNormal
from tangents.kernels.arrays import cast, hermitian_part, matmul, times
from tangents.kernels.dense.triangular import cholesky, invert_triangular
from tangents.matrices import BlockDiagonal, Cholesky, Inverse, PDMat
from tangents.matrices.abstract.definite import definite
from tangents.matrices.diagonal import AbstractDiagonal
from tangents.optim.positive import difference, require_params
from tangents.optim.shortening import as_applied, longest_valid

# Given the fraction of the step to take, the stored matrix after it.
Path = Callable[[Array], Any]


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
            Cholesky(factor)
            if isinstance(A, Cholesky)
            else PDMat(hermitian_part(matmul(factor, factor.T)))
        )

    return at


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
    if find_path is None:
        raise TangentError(
            f"fisher_descent has no step that stays within {type(A).__name__}. Use "
            "keep_positive(optax.adam(...)) for it, or a dense, diagonal or block covariance."
        )
    path = find_path(A, g, rate, inverted)
    fraction = longest_valid(A, lambda f: as_applied(A, path(f)))
    return path(fraction), jnp.broadcast_to(fraction, A.matrix_shape[:1])


def _gaussian_update(q: MvNormal, gradient: Any, rate: Array) -> MvNormal:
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
    shift = definite(cov).matmul_columns(times(-rate * fractions, g.mean)[..., None])[..., 0]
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
        return jax.tree.map(lambda g: -cast(rate, g.dtype) * g.conj() if is_inexact(g) else None, g)

    return jax.tree.map(
        update, params, gradients, is_leaf=lambda x: x is None or isinstance(x, MvNormal)
    )


def fisher_descent(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """Fisher descent for each `MvNormal` in the parameters, and plain descent for other leaves.

    From a `PDMat`, a `Cholesky` or the inverse of either, one step at rate 1 reaches a conjugate
    posterior. Diagonal, scaled and block covariances step within their family; others are
    refused. A step is halved only for as long as it would leave a covariance invalid.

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
        return rewrapped(steps, params), state

    return optax.GradientTransformation(init, update)
