"""A type's projection against the law that defines it."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from tangents.core.checks import check_tangent
from tangents.core.conversions import pushforward, to_dense
from tangents.core.kinds import Natural, Outer, ZeroTangent
from tangents.core.projection import accumulate, project
from tangents.core.registry import is_embedded
from tangents.core.resolve import zero_tangent
from tangents.core.structural import Structural
from tangents.core.terms import embed, embedded_type
from tangents.core.trees import is_inexact, split
from tangents.kernels.arrays import matmul
from tangents.testing.compare import assert_close, coarsest_epsilon, errors_as_failures, floats
from tangents.testing.sampling import random_like, random_tangent, restrict


def dense_gradient(function: Any, x: PyTree) -> PyTree:
    """The gradient of a real function of `to_dense(x)` by plain autodiff, then constrained."""
    leaves, rebuild = split(x, is_inexact)
    gradient = jax.grad(lambda leaves: function(embed(rebuild(leaves))))(leaves)
    return restrict(x, split(zero_tangent(x), is_inexact)[1](gradient))


def _pairs(x: PyTree, key: PRNGKeyArray) -> dict[str, tuple[PyTree, PyTree]]:
    """For each property, what the library gives and what it should."""
    keys = iter(jax.random.split(key, 5))
    raw = random_like(next(keys), x)
    once = project(x, Structural.of(raw))
    check_tangent(x, once)
    pairs = {
        "The projection of a structural cotangent": (once, restrict(x, raw)),
        "Projecting twice, beside once,": (project(x, once), once),
        "Accumulating zeros": (accumulate(x, None, once, ZeroTangent()), once),
        "Accumulating a cotangent twice": (accumulate(x, once, raw), [2 * g for g in floats(once)]),
    }
    if not is_embedded(x):
        return pairs

    def law(G: Array) -> PyTree:
        return dense_gradient(lambda dense: jnp.sum(G * dense).real, x)

    dense = embedded_type(x)
    G = jax.random.normal(next(keys), dense.shape, dense.dtype)
    total = [a + b for a, b in zip(floats(law(G)), floats(once), strict=True)]
    tangent = random_tangent(next(keys), x)
    pairing = sum(jnp.sum(g * t).real for g, t in zip(floats(law(G)), floats(tangent), strict=True))
    pairs |= {
        "The law, for a dense cotangent,": (project(x, G), law(G)),
        "Accumulating natural, then structural,": (accumulate(x, G, once), total),
        "Accumulating structural, then natural,": (
            project(x, Structural.of(once) + Natural(G)),
            total,
        ),
        "pushforward, as the adjoint of the law,": (
            jnp.sum(G * to_dense(pushforward(x, tangent))).real,
            pairing,
        ),
    }
    if dense.ndim >= 2:
        *batch, m, n = dense.shape
        U, V = (jax.random.normal(next(keys), (*batch, size, 2), dense.dtype) for size in (m, n))
        pairs["The law, for an Outer,"] = project(x, Outer.from_factors(U, V)), law(matmul(U, V.mT))
    return pairs


def check_projection(x: PyTree, *, rtol: float | None = None, seed: int = 0) -> None:
    """Check that projection onto `x` obeys the law, is idempotent, and accumulates in any order.

    The law is checked if the type of `x` has an embedding. `rtol` is by default the square root
    of the machine epsilon.

    Examples:
        >>> import tangents as tg
        >>> from tangents.testing import check_projection
        >>> check_projection(tg.ScaledIdentity(2, 3))
    """
    with errors_as_failures():
        pairs = eqx.filter_jit(lambda x, key: [*_pairs(x, key).items()])(x, jax.random.key(seed))
    for what, (actual, expected) in pairs:
        assert_close(what, actual, expected, rtol or coarsest_epsilon(x) ** 0.5)
