"""F⁺ g, for the Fisher information F of a Gaussian's fields.

F is the Hessian of KL at p = q, and has no block that joins the mean to the covariance. So products
with F serve any type. `fisher_forms.py` has closed forms for most of the built-in ones.
"""

from collections.abc import Callable
from functools import singledispatch
from math import prod
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from tangents.core import registry
from tangents.core.batching import MATRIX, batch_shape, shares_leaves, vectorize
from tangents.core.errors import NotPositiveDefiniteError, TangentError
from tangents.core.kinds import Tangent
from tangents.core.projection import project
from tangents.core.staging import compiled
from tangents.core.trees import is_inexact, is_traced, split
from tangents.distributions.divergences.kl import kl_divergence
from tangents.distributions.free.roles import rewrapped, unwrapped
from tangents.distributions.normal import MvNormal
from tangents.kernels.conjugate_gradients import solve_iteratively, solve_least_norm
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.validity import nan_unless_valid
from tangents.matrices.reading.operands import as_matrix
from tangents.optim.shortening import map_floats

F = TypeVar("F", bound=Callable[..., object])

# Up to this many stored numbers, F is formed.
FORMED_UP_TO = 128
DRAWS = 64
MOST_DAMPING = 0.1


@singledispatch
def closed_form(cov: Any, gradient: Any) -> Any:
    return NotImplemented


def register_fisher(cls: type) -> Callable[[F], F]:
    """Decorate `fn(cov, gradient)` as F⁺ `gradient`, for one covariance of class `cls`.

    F is the Fisher information of its fields, ½ tr(Σ⁻¹ ∂ᵢΣ Σ⁻¹ ∂ⱼΣ). The gradient and the result
    have the covariance's own class. The function serves the type as a precision, a block and a
    Kronecker factor too. It may decline by returning `NotImplemented`.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> from tangents.optim import fisher_gradient, register_fisher
        >>> class Logs(tg.AbstractPDMatrix):
        ...     logs: jax.Array
        ...     def to_dense(self):
        ...         return jnp.diag(jnp.exp(self.logs))
        >>> @register_fisher(Logs)
        ... def _(cov, gradient):
        ...     return Logs(2 * gradient.logs)
        >>> q = tg.MvNormal(0, Logs(jnp.zeros(2)))
        >>> fisher_gradient(q, jax.grad(tg.MvNormal.entropy)(q)).cov.logs.tolist()
        [1.0, 1.0]
    """

    def decorate(fn: F) -> F:
        closed_form.register(cls, fn)
        registry.invalidate()
        return fn

    return decorate


def _by_products(
    fields: PyTree, gradient: PyTree, gaussian: Callable[[Any], MvNormal], rate: Array | None = None
) -> PyTree:
    """F⁺ g for any fields that make a Gaussian, or a batch of them.

    Fields that are nearly redundant would take huge steps, which cancel only to first order. So
    for a step at some `rate`, the diagonal of F is raised, by a share that vanishes with the step.
    """
    leaves, rebuild = split(fields, is_inexact)
    (point, unravel), q = ravel_pytree(leaves), gaussian(fields)
    b = ravel_pytree(split(gradient, is_inexact)[0])[0]
    if not point.size:
        return gradient

    def at(x: Array) -> MvNormal:
        return gaussian(rebuild(unravel(x)))

    def divergence(x: Array) -> Array:
        # For a linear type, the trace in KL has no second derivative.
        if fields is q.cov and as_matrix(fields).matrix_traits.linear:
            return -jnp.sum(at(x).entropy())
        return jnp.sum(kl_divergence(at(x), q))

    def add_square(total: Array, key: Array) -> tuple[Array, None]:
        """F is the covariance of the score, so a few draws give each field's scale."""
        score = jax.grad(lambda x: jnp.sum(at(x).log_prob(q.sample(key))))(point)
        return total + score * score / DRAWS, None

    apply = jax.linearize(jax.grad(divergence), point)[1]
    if point.size <= FORMED_UP_TO:
        matrix = lax.map(apply, jnp.eye(len(b), dtype=b.dtype))
        diagonal = jnp.diagonal(matrix)
    else:
        diagonal = lax.scan(add_square, 0 * point, jax.random.split(jax.random.key(0), DRAWS))[0]
    added = jnp.zeros_like(b)
    if rate is not None:
        step = jnp.max(jnp.where(diagonal > 0, jnp.abs(rate * b) * lax.rsqrt(diagonal), 0))
        added = MOST_DAMPING * jnp.minimum(step, 1) * diagonal
    if point.size <= FORMED_UP_TO:
        return rebuild(unravel(solve_least_norm(matrix + jnp.diag(added), b)))
    return rebuild(unravel(solve_iteratively(lambda x: apply(x) + added * x, b, diagonal)))


def _centred(cov: Any) -> MvNormal:
    return MvNormal(0, cov, validate=False)


def solve_for_covariance(cov: Any, gradient: Any, rate: Array | None = None) -> Any:
    """F⁺ g for the fields of a covariance, or of a batch of independent ones."""
    if batch_shape(cov) and not shares_leaves(cov):
        return vectorize(solve_for_covariance, MATRIX, MATRIX)(cov, gradient)
    found = NotImplemented if batch_shape(cov) else closed_form(cov, gradient)
    return _by_products(cov, gradient, _centred, rate) if found is NotImplemented else found


def require_information(q: MvNormal) -> None:
    if holds_improper(q.cov):
        raise NotPositiveDefiniteError(
            "A flat or restricted Gaussian has no Fisher information in its fields. Use "
            "`variational`, which takes it as a prior, or `keep_positive`."
        )


def _of_gaussian(q: MvNormal, gradient: Any) -> MvNormal:
    require_information(q)
    g, A = project(q, gradient), factorise(q.cov).matrix
    if q.mean.shape[:-1] == q.batch_shape:
        of_mean = A.matmul_columns(g.mean[..., None])[..., 0]
    else:  # the members' precisions add up
        of_mean = _by_products(q.mean, g.mean, lambda x: MvNormal(x, q.cov, validate=False))
    # A covariance that k members share has k times the information of one.
    share = prod(batch_shape(q.cov)) / max(prod(q.batch_shape), 1)
    of_cov = map_floats(lambda x: share * x, solve_for_covariance(q.cov, g.cov))
    found = jax.tree.unflatten(jax.tree.structure(q), [of_mean, *jax.tree.leaves(of_cov)])
    return nan_unless_valid(jnp.isfinite(A.logdet()), found)


_fisher_gradient = compiled(_of_gaussian)


def require_solved(result: PyTree, sources: PyTree) -> None:
    """Raise if a concrete result is NaN, though all that it was made from is finite."""

    def is_finite(tree: PyTree) -> bool:
        return all(jnp.all(jnp.isfinite(x)) for x in split(tree, is_inexact)[0])

    if not is_traced((result, sources)) and not is_finite(result) and is_finite(sources):
        raise TangentError(
            "The solve with the Fisher information did not converge, or the covariance is singular "
            "or invalid. If its fields are redundant, the gradient must be that of a function of "
            "the Gaussian. Use float64, give the type a closed form with `register_fisher`, or use "
            "`keep_positive`."
        )


def fisher_gradient(q: MvNormal, gradient: Tangent) -> MvNormal:
    """F⁺ `gradient`, as a pytree like `q`, where F is the Fisher information of its fields.

    It serves every covariance type, and forms no n × n array unless the type itself does.

    Raises:
        TangentError: If an iterative solve does not converge. Traced, the result is NaN.

    Examples:
        >>> import jax, tangents as tg
        >>> from tangents.optim import fisher_gradient
        >>> q, target = tg.MvNormal(0, tg.Diagonal([4])), tg.MvNormal(3, tg.Diagonal([4]))
        >>> fisher_gradient(q, jax.grad(tg.kl_divergence)(q, target)).mean.tolist()
        [-3.0]
    """
    if not isinstance(q, MvNormal):
        raise TangentError(
            f"fisher_gradient takes an MvNormal, but got a {type(q).__name__}. For a model that "
            "holds several, use `fisher_descent`."
        )
    found = _fisher_gradient(unwrapped(q), unwrapped(gradient))
    require_solved(found, (q, gradient))
    return rewrapped(found, q)
