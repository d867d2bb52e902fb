"""The root, the log-determinant and the inverse's diagonal of the M of `eigenbasis.py`.

Their derivatives must not pass through the eigenbasis. The root is differentiated as a sum of
solves. The other two have derivatives in closed form, which are in turn differentiated through a
slower formula that is made of solves.
"""

from collections.abc import Callable
from functools import partial, reduce
from math import isqrt, pi, prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from tangents.protocol import lasting_jvp, nan_unless

from .eigenbasis import (
    Core,
    Factors,
    Spectrum,
    adjoints,
    apply_factors,
    identities,
    outer_grid,
    power_of_core,
    precise_dot,
    solve_with_core,
    spectrum_of,
)

# Two eigenvalues count as near if their gap changes M⁻¹ by less than 2 ** -NEAR_BITS of itself.
NEAR_BITS = 4


def _linear_map(fast: Callable[[Any], Any], exact: Callable[[Any], Any], x: PyTree) -> PyTree:
    """`fast(x)`, differentiated as `exact(x)`, for two ways to compute one linear map.

    A `custom_jvp` would be lost when JAX transposes the map, but a linear solve is not. So this
    solves the system (u, y − exact(u)) = (x, 0) for y. Only derivatives ever run `exact`.
    """
    example = x, jax.tree.map(jnp.zeros_like, jax.eval_shape(fast, x))
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*jax.tree.leaves(example))

    # JAX 0.10 can transpose the derivative of a solve only if it has a single array of unknowns.
    def join(tree: PyTree) -> Array:
        return jnp.concatenate([leaf.ravel().astype(dtype) for leaf in jax.tree.leaves(tree)])

    def split(vector: Array) -> PyTree:
        pieces = iter(lax.split(vector, [leaf.size for leaf in jax.tree.leaves(example)]))

        def like(leaf: Array) -> Array:
            piece = next(pieces).reshape(leaf.shape)
            return piece if jnp.iscomplexobj(leaf) else piece.real

        return jax.tree.map(like, example)

    def sheared(function: Callable[[Any], Any], sign: int, vector: Array) -> Array:
        u, y = split(vector)
        return join((u, jax.tree.map(lambda y, image: y + sign * image, y, function(u))))

    solve = partial(sheared, fast, 1)
    solution = lax.custom_linear_solve(
        partial(sheared, exact, -1),
        join(example),
        solve=lambda _, b: solve(b),
        transpose_solve=lambda _, b: jax.linear_transpose(solve, b)(b)[0],
    )
    return split(solution)[1]


def inverse_root_of_core(core: Core, x: Array) -> Array:
    """M^(-1/2) x. With m the least eigenvalue, that is (2√m / π) ∫ (M + m sinh² t)⁻¹ x cosh t dt.

    The integral runs over t > 0, and the midpoint rule converges geometrically. Its far end hardly
    depends on M, so for derivatives it can stop soon after m sinh² t passes the largest eigenvalue.
    """
    spectrum, digits = spectrum_of(core), jnp.finfo(x.dtype).nmant
    eigenvalues = spectrum.products + lax.stop_gradient(core.shift)
    least, count = jnp.min(eigenvalues), digits + 12
    spacing = (jnp.log(4 * jnp.max(eigenvalues) / least) / 2 + digits / 4) / count

    def by_solves(x: Array) -> Array:
        @jax.checkpoint
        def add_node(total: Array, t: Array) -> tuple[Array, None]:
            shifted = core._replace(shift=core.shift + least * jnp.sinh(t) ** 2)
            weight = 2 * jnp.sqrt(least) / pi * spacing * jnp.cosh(t)
            return total + weight.astype(x.dtype) * solve_with_core(shifted, spectrum, x), None

        return lax.scan(add_node, 0 * x, (jnp.arange(count, dtype=least.dtype) + 0.5) * spacing)[0]

    x = x * jnp.ones_like(least, x.dtype)
    return _linear_map(partial(power_of_core, core, spectrum, -0.5), by_solves, x)


def _with_derivatives(
    value: Callable[..., Any], tangent: Callable[[Any, Any], Any], exact: Callable[..., Any]
) -> Callable[..., Any]:
    """`value`, whose derivative is `tangent`, and whose higher ones are those of `exact`."""
    function = lasting_jvp(value)

    @function.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
        slowly = lambda tangents: jax.jvp(exact, primals, tangents)[1]  # noqa: E731
        return function(*primals), _linear_map(partial(tangent, primals), slowly, tangents)

    return function


def _diagonal_value(core: Core, left: Factors, right: Factors) -> Array:
    """The diagonal of F M⁻¹ Gᴴ, where F and G are the Kronecker products of `left` and `right`."""
    spectrum = spectrum_of(core)
    reciprocals = 1 / (spectrum.products.reshape(-1, 1) + core.shift)
    return apply_factors(_overlaps(spectrum, left, right), reciprocals.astype(left[0].dtype))[:, 0]


def _overlaps(spectrum: Spectrum, left: Factors, right: Factors) -> Factors:
    pairs = zip(left, right, spectrum.vectors, strict=True)
    return [precise_dot(f, v) * precise_dot(g, v).conj() for f, g, v in pairs]


def _diagonal_tangent(primals: Any, tangents: Any) -> Array:
    """M⁻¹ moves by −M⁻¹ dM M⁻¹, and dM has one term for each factor."""
    (core, left, right), (d_core, d_left, d_right) = primals, tangents
    spectrum = spectrum_of(core)
    total = jax.jvp(
        lambda shift, *frames: _diagonal_value(core._replace(shift=shift), *frames),
        (core.shift, left, right),
        (d_core.shift, d_left, d_right),
    )[1]
    for axis, v in enumerate(spectrum.vectors):
        others = outer_grid([w for i, w in enumerate(spectrum.values) if i != axis])
        reciprocals = jnp.moveaxis(1 / (spectrum.products + core.shift), axis, 0)
        moved = _across_pairs(
            precise_dot(precise_dot(v.T.conj(), d_core.factors[axis]), v),
            (precise_dot(left[axis], v), precise_dot(right[axis], v).conj()),
            spectrum.values[axis],
            others.ravel(),
            reciprocals.reshape(len(v), -1),
        )
        maps = _overlaps(spectrum, left, right)
        maps[axis] = identities(core)[axis]
        moved = jnp.moveaxis(moved.reshape(reciprocals.shape), 0, axis)
        total -= apply_factors(maps, moved.reshape(-1, 1))[:, 0]
    return total


def _across_pairs(
    change: Array, frames: tuple[Array, Array], values: Array, others: Array, s: Array
) -> Array:
    """Σᵢₖ F[p, i] change[i, k] G[p, k] μⱼ sᵢⱼ sₖⱼ, where sᵢⱼ = 1 / (λᵢ μⱼ + c), by matrix products.

    `values` are the λ of one axis, and `others` the μ of the rest. For a distant pair, μ sᵢ sₖ is
    (sᵢ − sₖ) / (λₖ − λᵢ). For a near one that cancels, so sₖ is expanded as a series around λᵢ.
    """
    (f, g), dtype = frames, change.dtype
    rates = s * others[None]
    fastest = jnp.max(jnp.abs(rates), axis=1, keepdims=True)
    gaps = values[:, None] - values[None]
    near = jnp.abs(gaps) * fastest < 2.0**-NEAR_BITS
    quotients = change * jnp.where(near, 0, 1 / jnp.where(near, 1, gaps)).astype(dtype)
    total = precise_dot(
        precise_dot(f, quotients) * g - f * precise_dot(g, quotients.T), s.astype(dtype)
    )
    row_part, column_part = near.astype(s.dtype), rates
    ratios = jnp.where(near, gaps * fastest, 0), rates / jnp.where(fastest > 0, fastest, 1)
    for _ in range(jnp.finfo(dtype).nmant // NEAR_BITS + 1):
        term = f * precise_dot(g, (change * row_part.astype(dtype)).T)
        total += precise_dot(term, (column_part * s).astype(dtype))
        row_part, column_part = row_part * ratios[0], column_part * ratios[1]
    return total


def _diagonal_by_solves(core: Core, left: Factors, right: Factors) -> Array:
    spectrum, n = spectrum_of(core), prod(map(len, left))

    @jax.checkpoint
    def entry(index: Array) -> Array:
        column = (jnp.arange(n)[:, None] == index).astype(left[0].dtype)
        solved = solve_with_core(core, spectrum, apply_factors(adjoints(right), column))
        return jnp.sum(column * apply_factors(left, solved))

    return lax.map(entry, jnp.arange(n), batch_size=max(1, min(isqrt(n), 2**22 // n)))


inverse_diagonal_of_core = _with_derivatives(
    _diagonal_value, _diagonal_tangent, _diagonal_by_solves
)


def _logdet_slope(diagonal: Callable[..., Array], core: Core, change: Core) -> Array:
    """tr(M⁻¹ dM), through a `diagonal` that works as `_diagonal_value` does."""
    units = identities(core)
    slope = change.shift * jnp.sum(diagonal(core, units, units)).real
    for axis, moved in enumerate(change.factors):
        frames = [*core.factors[:axis], moved, *core.factors[axis + 1 :]]
        slope += jnp.sum(diagonal(core, frames, units)).real
    return slope


def _gradient_value(core: Core) -> Core:
    """The gradient of log det M. For each factor it is a partial trace of M⁻¹."""
    spectrum = spectrum_of(core)
    in_values = jax.grad(lambda values: jnp.sum(jnp.log(outer_grid(values) + core.shift)))
    in_shift = jnp.sum(1 / (spectrum.products + core.shift))
    valid = nan_unless(~jnp.isnan(in_shift), jnp.ones_like(in_shift))
    pairs = zip(spectrum.vectors, in_values(spectrum.values), strict=True)
    return Core(
        [precise_dot(v.conj() * (valid * w).astype(v.dtype)[None], v.T) for v, w in pairs], in_shift
    )


def _gradient_tangent(primals: tuple[Core], tangents: tuple[Core]) -> Core:
    to_first_order = lasting_jvp(_diagonal_value)
    to_first_order.defjvp(lambda x, dx: (_diagonal_value(*x), _diagonal_tangent(x, dx)))

    def curvature(change: Core) -> Array:
        slope = partial(_logdet_slope, to_first_order, change=change)
        return jax.jvp(slope, primals, tangents)[1]

    return jax.grad(curvature)(*primals)  # it is linear in `change`, so any point will do


def _gradient_by_solves(core: Core) -> Core:
    return jax.grad(partial(_logdet_slope, _diagonal_by_solves, core))(core)


_logdet_gradient = _with_derivatives(_gradient_value, _gradient_tangent, _gradient_by_solves)


@lasting_jvp
def logdet_of_core(core: Core) -> Array:
    return jnp.sum(jnp.log(spectrum_of(core).products + core.shift))


@logdet_of_core.defjvp
def _(primals: tuple[Core], tangents: tuple[Core]) -> tuple[Array, Array]:
    pairs = zip(*map(jax.tree.leaves, (_logdet_gradient(*primals), *tangents)), strict=True)
    return logdet_of_core(*primals), reduce(jnp.add, (jnp.sum(g * t).real for g, t in pairs))
