"""A matrix type as a NumPyro constraint, with the transform that `biject_to` gives for it."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree
from numpyro.distributions import constraints, transforms

from tangents.core.batching import MATRIX, batch_shape, vectorize
from tangents.core.errors import TangentError
from tangents.core.staging import compiled
from tangents.core.trees import is_array
from tangents.distributions.free.parameters import (
    Template,
    constrained,
    log_jacobian,
    unconstrained,
)
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.inverse import Inverse, inverted


def held_as(like: Any, A: AbstractMatrix) -> AbstractMatrix:
    """A full matrix in the class of `like`."""
    if isinstance(like, Inverse):
        return Inverse(held_as(like.operand, inverted(A)))
    if not isinstance(like, PDMat | Cholesky):
        raise TangentError(
            f"A Wishart draw or a dense array fills the whole matrix, so a {type(like).__name__} "
            "cannot hold it. Pass as `like` a PDMat, a Cholesky, or the Inverse of one."
        )
    return PDMat(A.to_dense()) if isinstance(like, PDMat) else Cholesky.from_matrix(A)


@compiled  # so that an invalid value gives NaN, and not an error
def _has_free_values(transform: "ToStructured", x: Any) -> Array:
    return jnp.all(jnp.isfinite(transform.inv(x)), axis=-1)


class Structured(constraints.Constraint):
    event_dim = 2

    def __init__(self, like: Template, free: Template, of: Any):
        self.like, self.free, self.of = like, free, of

    def __call__(self, x: Any) -> Array:
        try:
            valid = _has_free_values(ToStructured(self), x)
        except TangentError:  # it has another class or shape
            return jnp.zeros(jnp.shape(x)[:-2], bool)
        return valid & jnp.all(jnp.isclose(x, x.mT), axis=(-2, -1)) if is_array(x) else valid

    def feasible_like(self, prototype: Any) -> AbstractMatrix:
        transform = ToStructured(self)
        return transform(jnp.zeros(transform.inverse_shape(prototype.shape)))

    def eq(self, other: object, static: bool = False) -> bool:
        return isinstance(other, Structured) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.like, self.of))

    def tree_flatten(self) -> Any:
        return (), ((), dict(vars(self)))


class ToStructured(transforms.Transform):
    """From vectors of free numbers, on the last axis, to matrices."""

    domain = constraints.real_vector

    def __init__(self, constraint: Structured):
        self.constraint = constraint

    @property
    def codomain(self) -> Structured:
        return self.constraint

    def _free(self, x: Array) -> PyTree:
        zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, x.dtype), self.constraint.free())
        return ravel_pytree(zeros)[1](x)

    def __call__(self, x: Array) -> AbstractMatrix:
        return vectorize(lambda x: constrained(self._free(x)), 1)(jnp.asarray(x))

    def _inverse(self, y: Any) -> Array:
        if is_array(y):  # as a mean is, or a value that the user gave
            y = held_as(self.constraint.like(), PDMat(y))
        if y.shape[-2:] != self.forward_shape(self.inverse_shape((0, 0))):
            raise TangentError(f"This site's values have `like`'s shape, but one has {y.shape}.")
        if jax.tree.structure(y) != self.constraint.like.structure:
            raise TangentError(
                f"This site holds a {type(self.constraint.like()).__name__}, but was given a "
                f"{type(y).__name__}. Give its value the class and static fields of `like`."
            )
        return vectorize(lambda y: ravel_pytree(unconstrained(y))[0], MATRIX)(y)

    def log_abs_det_jacobian(self, x: Array, y: Any, intermediates: Any = None) -> Array:
        if (of := self.constraint.of) is None:
            raise TangentError(
                'A latent site needs to know what its density is over. Pass of="fields" or '
                'of="matrix" to `structured`, as `tg.log_jacobian` explains.'
            )
        return vectorize(lambda x: log_jacobian(self._free(x), of=of), 1)(jnp.asarray(x))

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[:-1] + jax.eval_shape(self, jnp.zeros(shape[-1])).shape

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], sum(leaf.size for leaf in self.constraint.free.leaves))

    def eq(self, other: object, static: bool = False) -> bool:
        return isinstance(other, ToStructured) and self.constraint == other.constraint

    def tree_flatten(self) -> Any:
        return (self.constraint,), (("constraint",), {})


transforms.biject_to.register(Structured, ToStructured)


def structured(
    like: AbstractMatrix, *, of: Literal["fields", "matrix"] | None = None
) -> constraints.Constraint:
    """The constraint to valid matrices of one type, for a `param` or the support of a latent site.

    Its `biject_to` is `tg.constrained`, from one vector of free numbers for each matrix.

    Args:
        like: One matrix, whose classes and shapes the values have. Its own values are not read.
        of: What a latent site's density is over, as in `tg.log_jacobian`. A `param` needs none.

    Examples:
        >>> import jax.numpy as jnp, tangents as tg
        >>> from numpyro.distributions import biject_to
        >>> from tangents.interop.numpyro import structured
        >>> biject_to(structured(tg.Diagonal([2, 3])))(jnp.zeros(2)).diag.tolist()
        [1.0, 1.0]
    """
    if not isinstance(like, AbstractMatrix) or batch_shape(like):
        raise TangentError(
            f"structured takes one matrix of one of our types, but got a {type(like).__name__} of "
            f"shape {getattr(like, 'shape', None)}. The site's own values may still be a batch."
        )
    return Structured(
        Template.of_member(like), Template.of(jax.eval_shape(unconstrained, like)), of
    )
