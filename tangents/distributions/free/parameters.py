"""Free parameters, for optimisers and samplers that know nothing of constraints.

Each matrix type declares its own map. This file finds the parts of a model that need one.
"""

import warnings
from dataclasses import dataclass
from typing import Any, Literal, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from tangents.core.batching import MATRIX, batch_shape, leaf_batches, shares_leaves, vectorize
from tangents.core.errors import NotPositiveDefiniteError, TangentError
from tangents.core.exporting import register_for_export
from tangents.core.registry import is_embedded
from tangents.core.staging import compiled
from tangents.core.trees import flatten, is_array, is_inexact, is_leaf, is_number, is_traced, split
from tangents.distributions.free.roles import (
    FREE,
    Role,
    has_hook,
    is_whole_covariance,
    map_fields,
    unwrapped,
)
from tangents.kernels.arrays import nan_unless, promote, stack
from tangents.kernels.linalg import general
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.composite import AbstractComposite
from tangents.matrices.abstract.linear import AbstractDenseMatrix
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.reading.operands import as_matrix
from tangents.matrices.sparse import patterns
from tangents.matrices.sparse.symmetric import SparseSymmetric, with_pinned_order


@dataclass(frozen=True)
class Template:
    """A pytree with shapes in place of its arrays, in a form that can be a static field."""

    structure: Any
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, shapes: PyTree) -> "Template":
        leaves, structure = flatten(shapes)
        return cls(structure, tuple(leaves))

    @classmethod
    def of_member(cls, A: PyTree) -> "Template":
        """That of one matrix in a batch."""
        leaves, structure = flatten(A)
        shapes = (
            jax.ShapeDtypeStruct(x.shape[len(batch or ()) :], x.dtype) if is_array(x) else x
            for x, batch in zip(leaves, leaf_batches([A], [MATRIX]), strict=True)
        )
        return cls(structure, tuple(shapes))

    def __call__(self) -> Any:
        return self.structure.unflatten(self.leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        return Template.of, (
            self(),
        )  # a tree pickles, but the structure of an Equinox one does not


def _map_sparse(function: Any, tree: PyTree) -> PyTree:
    def is_sparse(x: Any) -> bool:
        return isinstance(x, SparseSymmetric)

    return jax.tree.map(lambda x: function(x) if is_sparse(x) else x, tree, is_leaf=is_sparse)


def _warn_of_unknown_order(A: SparseSymmetric) -> None:
    if np.any(A.pattern.rows != A.pattern.columns):
        warnings.warn(
            "This pickle holds the free parameters of a SparseSymmetric, but not the order of "
            "elimination that they belong to. They give the same matrix only on the kind of "
            "platform that stored them. Open it there and pickle it again, which stores the order.",
            stacklevel=2,
        )


def _order_mark(like: Any, free: PyTree) -> Array | None:
    """An empty leaf whose shape names the order of elimination, unless that is the usual one.

    A file of leaves holds nothing static, but Equinox checks each leaf's shape as it loads one. So
    free parameters that belong to another order are refused, and not read as another matrix.
    """
    label = patterns.order_label(like.pattern) if isinstance(like, SparseSymmetric) else None
    if label is None or not jax.tree.leaves(free):
        return None
    return jnp.zeros((*free.shape[:-1], 0, label), free.dtype)


@final
class FreeNumber(eqx.Module):
    """The logarithm of how far a positive number lies above its bound."""

    free: Array
    above: float = eqx.field(static=True)

    def value(self) -> Array:
        return self.above + jnp.exp(self.free)

    def log_jacobian(self) -> Array:
        return jnp.sum(self.free)


@final
class FreeMatrix(eqx.Module):
    """What a matrix's `to_free` gave, and the types that bring it back."""

    order_mark: Array | None
    free: PyTree
    like: Template = eqx.field(static=True)  # the type whose map is used
    stored_as: Template = eqx.field(static=True)  # the structure that then holds the leaves
    ranks: tuple[int, ...] = eqx.field(static=True)  # of the free leaves of one matrix

    def __init__(self, free: PyTree, like: Template, stored_as: Template, ranks: tuple[int, ...]):
        self.free, self.like, self.stored_as, self.ranks = free, like, stored_as, ranks
        self.order_mark = _order_mark(like(), free)

    # The free parameters of a sparse matrix hold the pivots of a factorisation. Its order varies
    # between platforms, so a pickle must bring its own.
    def __reduce__(self) -> tuple[Any, ...]:
        like = Template.of(_map_sparse(with_pinned_order, self.like()))
        return FreeMatrix, (self.free, like, self.stored_as, self.ranks)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only a pickle that holds no order is opened this way."""
        vars(self).update(state, order_mark=_order_mark(state["like"](), state["free"]))
        _map_sparse(_warn_of_unknown_order, self.like())

    def _for_each(self, function: Any) -> Any:
        leaves, structure = flatten(self.free)
        return vectorize(lambda *xs: function(structure.unflatten(xs)), *self.ranks)(*leaves)

    def value(self) -> PyTree:
        matrix = self._for_each(self.like().from_free)
        return self.stored_as.structure.unflatten(jax.tree.leaves(matrix))

    def log_jacobian(self) -> Array:
        def one(free: PyTree) -> Array:
            own = self.like().free_log_jacobian(free)
            return _by_autodiff(self.like(), free) if own is None else own

        return jnp.sum(self._for_each(one))


def _by_autodiff(like: AbstractMatrix, free: PyTree) -> Array:
    point, unravel = ravel_pytree(free)

    def fields(point: Array) -> Array:
        return ravel_pytree(split(like.from_free(unravel(point)), is_inexact)[0])[0]

    stored = jax.eval_shape(fields, point).size
    if stored != point.size or stored > 2**13:
        raise TangentError(
            f"{type(like).__name__} stores {stored} numbers for {point.size} free ones. Autodiff "
            "finds its log-Jacobian only if those are equal, and at most 2**13. Give it "
            "`free_log_jacobian`."
        )
    return general.logdet(jax.jacfwd(fields)(point))


def _is_free(x: Any) -> bool:
    return isinstance(x, FreeNumber | FreeMatrix)


@compiled
def _to_free(A: Any, covariance: Any) -> PyTree:
    """The free arrays of `A`, with NaN for each member of a `covariance` that is not valid."""
    free = vectorize(lambda A: A.to_free(), MATRIX)(A)
    if covariance is None:
        return free
    valid = factorise(covariance).status.ok
    return jax.tree.map(
        lambda y: nan_unless(valid[(..., *[None] * (y.ndim - valid.ndim))], y), free
    )


def _free_matrix(x: Any, bare: Any, must_be_definite: bool) -> FreeMatrix:
    is_dense = is_array(bare) or isinstance(bare, AbstractDenseMatrix)
    A = PDMat(as_matrix(bare).matrix) if must_be_definite and is_dense else bare
    if shares_leaves(A):
        raise TangentError(
            f"The members of this batch of {type(A).__name__} share a field, but its map takes one "
            "matrix at a time. Call `tg.broadcast` first, or declare the type's `positive_fields`."
        )
    free, depth = _to_free(A, bare if must_be_definite else None), len(batch_shape(A))
    ranks = tuple(y.ndim - depth for y in jax.tree.leaves(free))
    return FreeMatrix(free, Template.of_member(A), Template.of(jax.tree.map(lambda _: 0, x)), ranks)


def _unconstrained(x: Any, role: Role) -> Any:
    if role.above is not None and is_number(x):
        return FreeNumber(jnp.log(jnp.asarray(x) - role.above), role.above)
    if not jax.tree.leaves(x):
        return x
    bare = unwrapped(x)
    is_matrix = isinstance(x, AbstractMatrix)
    if is_matrix and not isinstance(x, AbstractComposite):
        traits = bare.matrix_traits
        role = Role(role.is_covariance or traits.taken_as_definite or traits.may_be_singular)
    must_be_definite = is_whole_covariance(bare, role)
    if (is_matrix or must_be_definite) and jnp.issubdtype(
        as_matrix(bare).dtype, jnp.complexfloating
    ):
        raise TangentError(
            f"Free parameters are real, but this {type(x).__name__} is complex. Hold its real and "
            "imaginary parts as arrays, or optimise it as it is, with `keep_positive`."
        )
    is_dense = is_array(bare) and must_be_definite
    if is_dense or (is_matrix and x.implements("to_free")):
        return _free_matrix(x, bare, must_be_definite)
    if has_hook(x):
        raise TangentError(
            f"A {type(x).__name__} moves by a registered retraction, so its fields are not free. "
            "Optimise the model as it is, with `keep_positive`. Or give the matrix that holds it "
            "`to_free` and `from_free`."
        )
    if must_be_definite and not (
        is_matrix and (x.positive_fields is not None or x.covariance_fields)
    ):
        raise TangentError(
            f"{type(x).__name__} must stay positive definite, but declares no map to free "
            "parameters. Give it `positive_fields`, or `to_free` and `from_free`. Or optimise it "
            "as it is, with `keep_positive`."
        )
    return x if is_leaf(x) else map_fields(_unconstrained, x, role)


def _parts(tree: PyTree, kind: Any) -> list[tuple[Any, Any]]:
    found = jax.tree.leaves_with_path(tree, is_leaf=kind)
    return [(path, x) for path, x in found if kind(x)]


def unconstrained(x: PyTree) -> PyTree:
    """A pytree whose leaves are free real arrays, from one that holds distributions and matrices.

    There is one free number for each stored entry that is read. Covariances and positive fields are
    mapped so that any values of those give a valid model again. Outside a distribution, the types
    that can be covariances as they stand are taken as such, `Diagonal` and the bands included. Any
    other leaf passes through.

    Raises:
        TangentError: If a concrete part is on the boundary or beyond it, as a variance of zero is.
            Traced, it gives a leaf that is not finite. Also if a definite type declares no map.

    Examples:
        >>> import jax, tangents as tg
        >>> u = tg.unconstrained(tg.MvNormal([5, 6], [[1, 2], [2, 5]]))
        >>> [leaf.tolist() for leaf in jax.tree.leaves(u)]
        [[5.0, 6.0], [0.0, 2.0, 0.0]]
    """
    if _parts(x, _is_free):
        raise TangentError(
            "This is already the result of `unconstrained`. Did you mean `constrained`?"
        )
    u = _unconstrained(x, FREE)
    for path, part in _parts(u, _is_free):
        if not is_traced(part) and not all(np.isfinite(y).all() for y in jax.tree.leaves(part)):
            raise TangentError(
                f"The parameter at {jax.tree_util.keystr(path) or 'the root'} is on the boundary "
                "or beyond it: it is singular, not positive, or not finite. No free value stands "
                "for it. Start from inside, by adding a small multiple of the identity, or use "
                "`keep_positive`, which can reach a boundary. If a matrix is not meant to be "
                "definite, hold its fields as plain arrays."
            )
    return u


_value = compiled(lambda part: part.value())
_log_jacobian = compiled(lambda part: part.log_jacobian())


_is_definite = compiled(lambda A: jnp.all(factorise(A).status.ok))


def _checked_value(part: FreeNumber | FreeMatrix) -> PyTree:
    value = _value(part)
    if is_traced(value) or not all(np.isfinite(x).all() for x in jax.tree.leaves(part)):
        return value

    def check(A: SparseSymmetric) -> None:
        if not _is_definite(A):
            raise NotPositiveDefiniteError(
                "These free parameters give a SparseSymmetric that is singular or infinite at this "
                "precision. On a large graph, each pivot that falls makes the later rows grow, so "
                "most free values do. Build the matrix from a few positive parameters, or optimise "
                "it as it is, with `keep_positive`."
            )

    _map_sparse(check, unwrapped(value))
    return value


def constrained(u: PyTree) -> PyTree:
    """The inverse of `unconstrained`: the same classes and matrices, and valid for every `u`.

    That holds in exact arithmetic. A `Cholesky` also survives rounding, so prefer it for a full
    covariance. Leading axes on the leaves, such as a sampler's draws, become a batch.

    Examples:
        >>> import jax, tangents as tg
        >>> u = jax.tree.map(lambda leaf: 0 * leaf, tg.unconstrained(tg.Diagonal([2, 3])))
        >>> tg.constrained(u).diag.tolist()
        [1.0, 1.0]
    """
    return jax.tree.map(lambda x: _checked_value(x) if _is_free(x) else x, u, is_leaf=_is_free)


def log_jacobian(u: PyTree, *, of: Literal["fields", "matrix"]) -> Array:
    """log |det| of the map from the free parameters `u`, summed over all of them.

    Add it to a log-density, to sample that density in `u`. The wrong `of` gives a biased sampler
    and no error, so it has no default.

    Args:
        u: From `unconstrained`.
        of: What the density is over. `"fields"` is the stored entries that are read, such as a
            `Cholesky`'s factor. `"matrix"` is the free entries of the matrix that each type stands
            for, as for a `Wishart`. A type whose matrices fill no linear space has none.

    Examples:
        >>> import tangents as tg
        >>> u = tg.unconstrained(tg.Cholesky([[1]]))
        >>> [round(float(tg.log_jacobian(u, of=x)), 4) for x in ("fields", "matrix")]
        [0.0, 0.6931]
    """
    if of not in ("fields", "matrix"):
        raise TangentError(f'log_jacobian\'s `of` is "fields" or "matrix", but got {of!r}.')
    terms = [_log_jacobian(part) for _, part in _parts(u, _is_free)]
    for path, A in _parts(unwrapped(constrained(u)), is_embedded) if of == "matrix" else []:
        volume = as_matrix(A).log_volume(False)
        if volume is None:
            raise TangentError(
                f"The {type(A).__name__} at {jax.tree_util.keystr(path) or 'the root'} has no "
                "density over its matrix's entries: its fields do not map one to one onto them. "
                "Put the prior"
                'on its fields or its parts, and use of="fields", or pass each part by itself.'
            )
        terms.append(jnp.sum(volume))
    return jnp.sum(stack(promote(*terms))) if terms else jnp.zeros(())


register_for_export("tangents", [FreeNumber, FreeMatrix])
