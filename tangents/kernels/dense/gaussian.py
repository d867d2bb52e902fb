"""KL divergence and log-density of dense Gaussians, with their gradients in closed form.

Write L for a Cholesky factor, W = L⁻¹, and Δ = Wq Lp − I, which is lower triangular with
diagonal e = r − 1. With z = Wq (μp − μq), each term of

    KL = ½‖Δ‖² + Σ (e − log r) + ½‖z‖²

is non-negative, and each gradient is a product with Δ as a factor:

    ∂/∂Σp = ½ sym((Wq + Wp)ᵀ Δ Wp)    since Δ Wp = Wq − Wp
    ∂/∂Σq = −½ Wqᵀ (M + z zᵀ) Wq      M = Δ + Δᵀ + Δ Δᵀ

So everything is as accurate as Δ, and exactly zero when Δ is. Results that a caller does not
use are removed as dead code.
"""

from functools import partial, reduce
from math import log, pi
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import nan_unless
from tangents.kernels.dense.grid import Grid, Layout, cut, shared
from tangents.kernels.dense.tiles import factorise, invert, with_layout
from tangents.kernels.scalar import excess_over_log
from tangents.kernels.singularity import least_definite_eigenvalue
from tangents.kernels.units import log_of_power, power_of_two, unit_of_deviation, unit_of_variance


class Gradients(NamedTuple):
    """What the gradients in p and q are made of.

    The caller adds the term of the means to `q`, so a batch that differs only in its means computes
    the rest once. For a matrix, it then multiplies the rows and columns by `q_scale`. Doing that
    first could make one of the two terms underflow. Last, it takes a matrix's symmetric part.
    """

    p: Array
    q: Array
    q_scale: Array
    whitened: Array  # z, as a column. With several columns, their terms add up.
    solved: Array  # Wqᵀ z, in the units of `q_scale`


class Divergence(NamedTuple):
    value: Array
    excess: Array  # tr(Σq⁻¹ Σp) − n
    solved: Array  # Σq⁻¹ (μp − μq)
    gradients: Gradients


class Covariances(NamedTuple):
    """A pair with equal means, and q's factorisation in the units of `q_scale`."""

    kl: Divergence
    q_whitener: Array  # Wq
    q_precision: Array  # Wqᵀ Wq


class Density(NamedTuple):
    value: Array
    solved: Array  # Σ⁻¹ (x − μ)
    precision: Array


class _Root(NamedTuple):
    """The factor of Σ, and its inverse, after each coordinate is multiplied by `scale`.

    `scale` is 2 ** −`unit`, and brings the variances near 1. Both are lists, with a piece for each
    row of tiles. The pivots are read from the inverse's diagonal, so that XLA need not assemble a
    factor that has no other use.
    """

    unit: list[Array]
    scale: list[Array]
    factor: Grid
    inverse: Grid
    is_stored: bool  # a factor that the user holds has lost nothing to a factorisation


def _sum_of_entries(parts: Any) -> Array:
    return reduce(add, map(jnp.sum, parts))


def _symmetric_tiles(layout: Layout, matrix: Array, scale: list[Array]) -> tuple[Grid, Grid]:
    """Half of each lower tile and half of its mirror image, with both sides scaled."""
    halves = [s / 2 for s in scale]
    lower = Grid.lower_tiles(layout, partial(cut, matrix))
    mirror = Grid.lower_tiles(layout, lambda rows, columns: cut(matrix, columns, rows).T)
    return lower.scaled(scale, halves), mirror.scaled(scale, halves)


def _root(layout: Layout, matrix: Array, is_factor: bool) -> _Root:
    unit_of = unit_of_deviation if is_factor else unit_of_variance
    on_diagonal = Grid(layout, {(i, i): cut(matrix, at, at) for i, at in enumerate(layout)})
    unit = shared(layout, list(map(unit_of, on_diagonal.diagonal())))
    scale = shared(layout, [power_of_two(-e, matrix.dtype) for e in unit])
    if is_factor:
        factor = Grid.lower_tiles(layout, partial(cut, matrix)).scaled(scale)
        return _Root(unit, scale, factor, invert(factor), True)
    return _Root(unit, scale, *factorise(add(*_symmetric_tiles(layout, matrix, scale))), False)


def _nan_unless_definite(*roots: _Root) -> Array:
    """1 if every matrix is definite by more than rounding, and otherwise NaN.

    A negative pivot d is already NaN, and d + 1 / d is infinite at zero and at infinity. A bad
    entry elsewhere spoils the pivot of its row. A pivot that is made of rounding shows in the
    norm of its row of L⁻¹, as `is_clear_of_rounding` explains.
    """
    pivots = zip(*(root.inverse.diagonal() for root in roots), strict=True)
    total = _sum_of_entries(reduce(add, (d + 1 / d for d in alike)) for alike in pivots)
    valid = jnp.isfinite(total)
    if rows := [x for root in roots if not root.is_stored for x in root.inverse.row_squares()]:
        valid &= reduce(jnp.maximum, map(jnp.max, rows)) < 1 / least_definite_eigenvalue(total)
    return shared(roots[0].factor.layout, nan_unless(valid, jnp.ones_like(total)))


def _entrywise_products(xs: Any, ys: Any) -> list[Array]:
    return [x * y for x, y in zip(xs, ys, strict=True)]


def _solve(root: _Root, x: Array) -> tuple[list[Array], Array]:
    """L⁻¹ x, cut as the layout is, and Σ⁻¹ x."""
    whitened = root.inverse.apply(
        _entrywise_products((x[rows] for rows in root.factor.layout), root.scale)
    )
    return whitened, jnp.hstack(_entrywise_products(root.inverse.T.apply(whitened), root.scale))


def _deviation_of_matrices(
    p: Array, q: Array, p_root: _Root, q_root: _Root, ratios: list[Array], to_p_units: list[Array]
) -> tuple[Grid, list[Array]]:
    """The lower tiles of Δ, and its diagonal e, for covariances that are stored as matrices.

    Near p = q, the rounding of the two factors is larger than Δ itself, so Δ must come from the
    difference of the matrices. Wq (Σp − Σq) Wpᵀ equals Δ below the diagonal, and r − 1/r on it.

    That form cancels where a ratio r is small. There Σq is left out, since Wq Σp Wpᵀ = Δ + I. The
    two forms differ only in the factor of Σq, −1 or 0, so choosing needs no branch.
    """
    layout = p_root.factor.layout
    near = _sum_of_entries(1 / (r * r) for r in ratios) < 4 * len(p)
    of_p, of_q = (_symmetric_tiles(layout, x, q_root.scale) for x in (p, q))
    # The symmetric part of each matrix would be rounded, which could hide their difference. So the
    # lower tiles are subtracted, and the mirrored tiles, and only then are the two results added.
    sign = shared(layout, jnp.where(near, -1, 0).astype(p.dtype))
    middle = add(*(ours + theirs * sign for ours, theirs in zip(of_p, of_q, strict=True)))
    half = q_root.inverse.product(middle.mirrored(), lower=True).scaled(columns=to_p_units)
    both = half.divided_by(p_root.factor, p_root.inverse, transposed=True)
    parts = zip(both.diagonal(), ratios, strict=True)
    return both, [jnp.where(sign < 0, b * (r / (1 + r)), r - 1) for b, r in parts]


def _gradient_in_p(deviation: Grid, p_root: _Root, q_root: _Root, is_factor: bool) -> Grid:
    if not is_factor:
        difference = deviation.divided_by(p_root.factor, p_root.inverse)  # Wq − Wp
        mean = q_root.inverse.scaled(columns=_conversion(p_root, q_root)) + difference * -0.5
        return mean.T.product(difference).scaled(p_root.scale, p_root.scale)
    product = q_root.inverse.T.product(deviation, lower=True)
    product = product.scaled(q_root.scale)
    reciprocals = _entrywise_products(p_root.inverse.diagonal(), p_root.scale)
    parts = zip(product.diagonal(), deviation.diagonal(), reciprocals, strict=True)
    return product.with_diagonal([g + e * w for g, e, w in parts])


def _gradient_in_q(deviation: Grid, q_root: _Root, is_factor: bool) -> Grid:
    # M = half_m + half_mᵀ, and half_m has only lower tiles, which makes its products cheaper.
    half_m = deviation + deviation.product(deviation.T, lower=True).with_diagonal_tiles_halved()
    if is_factor:
        product = q_root.inverse.T.product(half_m.plus_transpose(), lower=True)
        product = product.scaled([-s for s in q_root.scale])
        return product.with_diagonal(product.diagonal())
    return q_root.inverse.T.product((half_m * -1).product(q_root.inverse))


def _conversion(source: _Root, target: _Root) -> list[Array]:
    """What multiplies each coordinate in the units of `source`, to give it in those of `target`."""
    pairs = zip(source.unit, target.unit, strict=True)
    powers = [power_of_two(ours - theirs, source.scale[0].dtype) for ours, theirs in pairs]
    return shared(source.factor.layout, powers)


def _divergence(
    layout: Layout, offset: Array | None, p: Array, q: Array, factors: tuple[bool, bool]
) -> tuple[Divergence, _Root]:
    p_root, q_root = _root(layout, p, factors[0]), _root(layout, q, factors[1])
    to_q_units = _conversion(p_root, q_root)
    reciprocals = zip(p_root.inverse.diagonal(), q_root.inverse.diagonal(), strict=True)
    ratios = _entrywise_products((wq / wp for wp, wq in reciprocals), to_q_units)
    ratios = shared(layout, ratios)
    if any(factors):
        below = q_root.inverse.product(p_root.factor.scaled(to_q_units) + q_root.factor * -1)
        excess = below.diagonal()
    else:
        to_p_units = _conversion(q_root, p_root)
        below, excess = _deviation_of_matrices(p, q, p_root, q_root, ratios, to_p_units)
    valid = _nan_unless_definite(p_root, q_root)
    # The value and every gradient are made of Δ, so a NaN in Δ marks them all as invalid. It is put
    # there by a division, because XLA stores the result of one. After a product, XLA would compute
    # Δ again for each entry of each gradient.
    below, excess = below / valid, [e / valid for e in excess]
    if offset is None:
        whitened = [jnp.zeros_like(e) for e in excess]
        solved = jnp.hstack(whitened)
    else:
        whitened, solved = _solve(q_root, offset)
    off_diagonal = below.squares_below_diagonal()
    value = off_diagonal / 2 + _sum_of_entries(
        (e * e + z * z) / 2 + excess_over_log(e, jnp.log(r))
        for e, r, z in zip(excess, ratios, whitened, strict=True)
    )
    deviation = below.with_diagonal(excess)
    solved, scale = solved * valid, jnp.hstack(q_root.scale)
    gradients = Gradients(
        _gradient_in_p(deviation, p_root, q_root, factors[0]).dense(),
        _gradient_in_q(deviation, q_root, factors[1]).dense(),
        scale,
        jnp.hstack(whitened)[:, None],
        (solved / scale)[:, None],
    )
    total_excess = off_diagonal + _sum_of_entries(e * (2 + e) for e in excess)
    return Divergence(shared(layout, value), total_excess, solved, gradients), q_root


@partial(jax.jit, static_argnums=3)  # so that it is traced once for each shape
def divergence(offset: Array, p: Array, q: Array, factors: tuple[bool, bool]) -> Divergence:
    """KL(N(offset, Σp) ‖ N(0, Σq)), and its gradients in `p` and `q`.

    Each is a matrix, of which the symmetric part is read, or, as `factors` says, a lower
    triangular factor with a positive diagonal.
    """
    return with_layout(lambda at, x, p, q: _divergence(at, x, p, q, factors)[0], offset, p, q)


@partial(jax.jit, static_argnums=2)
def of_covariances(p: Array, q: Array, factors: tuple[bool, bool]) -> Covariances:
    """The same, for a caller that has more to do with q, and should not factorise it again."""

    def in_layout(layout: Layout, p: Array, q: Array) -> Covariances:
        kl, root = _divergence(layout, None, p, q, factors)
        precision = root.inverse.T.product(root.inverse, lower=True).mirrored()
        return Covariances(kl, root.inverse.dense(), precision.dense())

    return with_layout(in_layout, p, q)


def _density(layout: Layout, offset: Array, covariance: Array) -> Density:
    root = _root(layout, covariance, is_factor=False)
    whitened, solved = _solve(root, offset)
    half_logdet = log_of_power(_sum_of_entries(root.unit), offset.dtype)
    half_logdet -= _sum_of_entries(map(jnp.log, root.inverse.diagonal()))
    value = (
        -_sum_of_entries(z * z for z in whitened) / 2 - half_logdet - len(offset) * log(2 * pi) / 2
    )
    valid = _nan_unless_definite(root)
    precision = root.inverse.T.product(root.inverse, lower=True)
    precision = precision.scaled(root.scale, [s * valid for s in root.scale])
    return Density(value * valid, solved * valid, precision.mirrored().dense())


@jax.jit
def log_density(offset: Array, covariance: Array) -> Density:
    """log N(offset; 0, Σ), with what its gradients are made of."""
    return with_layout(_density, offset, covariance)
