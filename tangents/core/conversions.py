"""The maps between fields and matrices: the embedding itself, J, J⁺ and (J⁺)ᵀ."""

from collections.abc import Callable
from functools import reduce
from math import sqrt
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from tangents.core import terms as terms_module
from tangents.core.batching import MATRIX, batch_shape, shares_leaves, vectorize
from tangents.core.custom_vjp import with_constraints
from tangents.core.errors import Site, TangentError, require_formable
from tangents.core.kinds import Natural, Tangent
from tangents.core.projection import project
from tangents.core.registry import is_embedded, is_registered, lookup
from tangents.core.resolve import FIELDS, Reading, resolve
from tangents.core.staging import compiled
from tangents.core.structural import Structural
from tangents.core.terms import (
    Term,
    as_natural,
    densify,
    embed,
    embedded_type,
    expand,
    natural_shape,
)
from tangents.core.trees import is_inexact, is_leaf, open_node, push_forward, split
from tangents.kernels.arrays import cast, epsilon, matmul, plus
from tangents.kernels.linalg import general

JACOBIAN_LIMIT = 2**26


def to_dense(x: Tangent) -> Array:
    """The array that a matrix, a natural tangent or a registered value stands for.

    Unlike other operations, this has no size limit.

    Examples:
        >>> import tangents as tg
        >>> tg.to_dense(tg.ScaledIdentity(3, 2)).tolist()
        [[3.0, 0.0], [0.0, 3.0]]
    """
    site = Site()
    terms = [as_natural(term, "a matrix", site) for term in expand(Term(x), site)]
    terms = [term._replace(value=with_constraints(term.value)) for term in terms]
    shapes = {natural_shape(term) for term in terms}
    if len(shapes) != 1:
        what = "a zero of no shape" if not terms else f"a sum of shapes {sorted(shapes)}"
        remedy = "Resolve it against a primal with `to_natural`."
        raise site.mismatch("shape", "one shape", what, remedy)
    return reduce(plus, (densify(term, insist=True) for term in terms))


# A pickle names a function by its module, and those of the first stored format name this one there.
vars(terms_module)["to_dense"] = to_dense


def _shortcut(name: str, primal: Any, argument: Any) -> Any:
    hook = getattr(lookup(primal).shortcuts, name)
    # A leaf that the batch shares couples its members, and only the default allows for that.
    return hook(primal, argument) if hook and not shares_leaves(primal) else NotImplemented


def _real_coordinates(x: Array) -> Array:
    return jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x


@compiled
def _least_squares(primal: Any, direction: Array) -> PyTree:
    """J⁺V from the Jacobian itself, over the reals."""
    leaves, rebuild = split(primal, is_inexact)
    point, unravel = ravel_pytree(
        [cast(_real_coordinates(x), direction.real.dtype) for x in leaves]
    )
    target = _real_coordinates(direction).reshape(-1, 1)
    if target.size * point.size > JACOBIAN_LIMIT:
        raise TangentError(
            f"Least squares for this {type(primal).__name__} needs a Jacobian of shape "
            f"{(target.size, point.size)}, which is over the limit of 2**26 entries. Work with "
            "the fields, which `project` and `pushforward` give at any size."
        )

    def fields(point: Array) -> list[Array]:
        return [
            cast(jax.lax.complex(*part) if jnp.iscomplexobj(x) else part, jax.typeof(x).dtype)
            for x, part in zip(leaves, unravel(point), strict=True)
        ]

    jacobian = jax.jacfwd(lambda p: _real_coordinates(embed(rebuild(fields(p)))).ravel())(point)
    inverse = general.pseudoinverse(10 * sqrt(max(jacobian.shape)) * epsilon(jacobian), jacobian)
    return rebuild(fields(matmul(inverse, target)[:, 0]), alone=True)


def _fit(primal: Any, direction: Any) -> PyTree:
    """The field tangent whose image is nearest to a matrix direction."""
    fitted = _shortcut("project_tangent", primal, direction)
    if fitted is not NotImplemented:
        return fitted
    dense = cast(densify(Term(direction)), embedded_type(primal).dtype)
    if shares_leaves(primal):
        return _least_squares(primal, dense)
    return vectorize(_least_squares, MATRIX, dense.ndim - len(batch_shape(primal)))(primal, dense)


def _fit_naturals(primal: Any, terms: list[Term]) -> list[PyTree]:
    fitted, dense = [], []
    for term in terms:
        weight = 1 if term.weight is None else term.weight
        # J⁺ is linear over the reals alone, so only a real scalar may be applied after it.
        if is_embedded(term.value) and jnp.ndim(weight) == 0 and not jnp.iscomplexobj(weight):
            leaves, rebuild = split(_fit(primal, term.value), is_inexact)
            fitted.append(rebuild([x * cast(weight, x.dtype) for x in leaves]))
        else:
            dense.append(densify(term))
    return fitted + ([_fit(primal, reduce(plus, dense))] if dense else [])


TANGENT = Reading(_fit_naturals, is_cotangent=False)


def field_tangent(primal: PyTree, tangent: Any) -> PyTree:
    """A field tangent as the primal's own pytree. Naturals and views are refused."""
    return resolve(primal, [Term(tangent)], FIELDS, Site())


def project_tangent(primal: PyTree, tangent: Tangent) -> PyTree:
    """A tangent of any kind as the primal's own pytree, ready for `jax.jvp`.

    A matrix direction `V` becomes the smallest field tangent whose image is nearest to it, J⁺V.

    Examples:
        >>> import tangents as tg
        >>> float(tg.project_tangent(tg.ScaledIdentity(2.0, 2), [[1, 7], [7, 4]]).scale)
        2.5
    """
    return resolve(primal, [Term(tangent)], TANGENT, Site())


def _map_embedded(convert: Callable[[Any, Any], Any], primal: PyTree, fields: PyTree) -> Any:
    if is_embedded(primal):
        return Natural(convert(primal, fields))
    if is_leaf(primal):
        return fields
    node = open_node(primal)
    pairs = zip(node.children, open_node(fields).children, strict=True)
    parts = [_map_embedded(convert, child, part) for child, part in pairs]
    if is_registered(primal):  # its class would claim properties that a derivative lacks
        return Structural(**dict(zip(node.names, parts, strict=True)))
    return node.structure.unflatten(parts)


def _image(primal: Any, tangent: PyTree) -> Any:
    image = _shortcut("pushforward", primal, tangent)
    if image is not NotImplemented:
        return image
    require_formable(embedded_type(primal).shape, primal)
    return push_forward(embed, primal, tangent)


def pushforward(primal: PyTree, tangent: Tangent) -> Tangent:
    """How each matrix in `primal` moves along a field tangent: J t, as a `Natural`.

    Containers keep their structure, and an `MvNormal` gives a `Structural`.

    Examples:
        >>> import tangents as tg
        >>> moved = tg.pushforward(tg.Cholesky([[3]]), tg.Structural(factor=[[1]]))
        >>> tg.to_dense(moved).tolist()  # L² moves by 2 L dL
        [[6.0]]
    """
    return _map_embedded(_image, primal, field_tangent(primal, tangent))


def _least_norm(primal: Any, gradient: PyTree) -> Any:
    natural = _shortcut("to_natural", primal, gradient)
    if natural is not NotImplemented:
        return natural
    dense = embedded_type(primal)
    require_formable(dense.shape, primal)
    transpose = jax.linear_transpose(lambda V: split(_fit(primal, V), is_inexact)[0], dense)
    return transpose(list(map(jnp.asarray, split(gradient, is_inexact)[0])))[0]


def to_natural(primal: PyTree, cotangent: Tangent) -> Tangent:
    """A gradient as matrices: for each, the `Natural` of least norm that projects onto it.

    Containers keep their structure, and an `MvNormal` gives a `Structural`.

    Examples:
        >>> import jax, tangents as tg
        >>> A = tg.ScaledIdentity(2.0, 2)
        >>> tg.to_dense(tg.to_natural(A, jax.grad(tg.trace)(A))).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    return _map_embedded(_least_norm, primal, project(primal, cotangent))
